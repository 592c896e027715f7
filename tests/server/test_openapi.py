import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from tests.server.wire import CHAT, TRANSCRIPTIONS
from tests.servers import wait_until_idle


@pytest.fixture(scope="module")
def schema(phi4_server):
    return schemathesis.openapi.from_url(f"{phi4_server.url}/openapi.json")


def test_the_document_is_valid_and_describes_the_real_bodies(schema):
    schema.validate()
    bodies = schema.raw_schema["components"]["schemas"]
    assert {"file", "response_format", "chunking_strategy"} <= bodies["AudioRequest"]["properties"].keys()
    assert "input_audio" in bodies["InputAudioPart"]["properties"]


@pytest.mark.parametrize(
    ("path", "method", "mode"),
    [
        *((path, "POST", mode) for path in (CHAT, TRANSCRIPTIONS) for mode in GenerationMode),
        ("/v1/audio/translations", "POST", GenerationMode.POSITIVE),
        ("/v1/models/{name}", "GET", GenerationMode.POSITIVE),
    ],
)
def test_no_generated_request_gets_a_5xx(phi4_server, schema, path, method, mode):
    @settings(
        max_examples=25,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(schema[path][method].as_strategy(generation_mode=mode))
    def check(case):
        if isinstance(case.body, dict):
            # Otherwise nearly every case would end at the model's name, or run to the end of the context.
            case.body.pop("model", None)
            case.body |= {"max_completion_tokens": 2} if path == CHAT else {}
        case.call_and_validate(checks=[not_a_server_error])

    check()
    wait_until_idle(phi4_server)
