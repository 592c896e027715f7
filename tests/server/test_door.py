import json
import re

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.server import wire
from tests.server.wire import CHAT, TRANSCRIPTIONS, error_of
from tests.servers import ALLOWED_ORIGIN, KEY, SECOND_KEY, wait_until
from tests.shared import SAMPLE

FOREIGN = "https://elsewhere.example.com"


def socket_refusal(server, **options):
    """The error's code. No route is at this path, so a socket that passes the door is refused without one."""
    with pytest.raises(InvalidStatus) as caught:
        connect(f"ws://127.0.0.1:{server.port}/v1/nothing", proxy=None, **options)
    response = caught.value.response
    return json.loads(response.body)["error"]["code"] if response.body else None


@pytest.mark.parametrize(
    "target",
    [
        "/v1/models",
        "/metrics",
        "/openapi.json",
        "/version",
        "/nothing",
        "//v1/models",
        "/health/../v1/models",
        "/health%0A",
        "/v1/models?/health",
        "http://localhost/v1/models",
    ],
)
def test_every_path_needs_the_key(whisper_server, target):
    connection = wire.connect(whisper_server)
    connection.sendall(f"GET {target} HTTP/1.1\r\nhost: localhost/health?\r\n\r\n".encode())
    status, error = wire.read_error(connection)
    assert (status, error["code"]) == (401, "invalid_api_key")


def test_any_of_the_keys_opens_and_nothing_like_them(whisper_server):
    statuses = {KEY: 200, SECOND_KEY: 200, KEY[:-1]: 401, KEY + "x": 401, None: 401}
    for key, status in statuses.items():
        with whisper_server.http(key) as http:
            assert http.get("/v1/models").status_code == status
            assert http.get("/health").status_code == http.head("/health").status_code == 200


def test_the_key_is_checked_before_the_body_is_sent(whisper_server):
    assert wire.read_error(wire.begin(whisper_server, CHAT, 10**8, key="wrong"))[0] == 401


def test_a_client_that_sends_all_before_it_reads_still_sees_its_refusal(whisper_server):
    body = bytes(2**25)
    connection = wire.begin(whisper_server, CHAT, len(body), body, key="wrong", extra="connection: close\r\n")
    assert wire.read_error(connection)[0] == 401


def test_a_websocket_passes_the_same_door(whisper_server):
    header = {"authorization": f"Bearer {KEY}"}
    offers = ["realtime", f"openai-insecure-api-key.{KEY}"]
    assert socket_refusal(whisper_server) == "invalid_api_key"
    assert socket_refusal(whisper_server, subprotocols=["openai-insecure-api-key.x"]) == "invalid_api_key"
    assert socket_refusal(whisper_server, subprotocols=offers, origin=FOREIGN) == "origin_not_allowed"
    assert socket_refusal(whisper_server, subprotocols=offers, origin=ALLOWED_ORIGIN) is None
    assert socket_refusal(whisper_server, additional_headers=header) is None


@pytest.mark.parametrize("origin", [FOREIGN, "null", "http://127.0.0.1:1", ALLOWED_ORIGIN])
def test_a_foreign_page_cannot_post(phi4_server, origin):
    with phi4_server.http() as http:
        response = http.post(TRANSCRIPTIONS, files={"file": b"x"}, headers={"origin": origin})
    assert error_of(response, 403)["code"] == "origin_not_allowed"
    assert "access-control-allow-origin" not in response.headers


def test_our_own_page_can_even_behind_a_proxy(phi4_server):
    with phi4_server.http() as http:
        for headers in ({"origin": phi4_server.url}, {"origin": FOREIGN, "sec-fetch-site": "same-origin"}):
            assert http.get("/v1/models", headers=headers).status_code == 200


def test_an_allowed_page_passes_cors_and_can_read_errors(whisper_server):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    with whisper_server.http() as http:
        preflight = http.options(CHAT, headers={"origin": ALLOWED_ORIGIN} | asking)
        refusal = http.post(CHAT, headers={"origin": ALLOWED_ORIGIN})
    assert (preflight.status_code, refusal.status_code) == (200, 401)
    assert all(each.headers["access-control-allow-origin"] == ALLOWED_ORIGIN for each in (preflight, refusal))


def test_a_rebound_name_is_refused_unless_there_is_a_key(phi4_server, whisper_server):
    rebound = {"host": "elsewhere.example.com", "origin": "http://elsewhere.example.com"}
    with phi4_server.http() as keyless, whisper_server.http(KEY) as keyed:
        assert error_of(keyless.get("/v1/models", headers=rebound), 403)["code"] == "host_not_allowed"
        assert keyed.get("/v1/models", headers=rebound).status_code == 200
        for host in ("localhost:1", "[::1]:1", "app.localhost"):
            assert keyless.get("/v1/models", headers={"host": host}).status_code == 200


def test_routing_errors_have_openais_shape(phi4_server):
    with phi4_server.http() as http:
        error_of(http.get("/docs"), 404)
        error_of(http.post(TRANSCRIPTIONS, json={}), 400)
        error_of(http.post(CHAT, content=b"x", headers={"content-encoding": "gzip"}), 415)
        error_of(wrong_method := http.get(CHAT), 405)
    assert wrong_method.headers["allow"] == "POST"


def test_the_log_has_one_line_a_request_and_none_of_its_content(whisper_server):
    with whisper_server.http(KEY) as http:
        odd = http.get("/v1/%0Aforged%1B?private=query")
        spoken = http.post(
            TRANSCRIPTIONS, files={"file": ("private.flac", SAMPLE.read_bytes())}, data={"prompt": "private"}
        )
    wait_until(lambda: spoken.headers["x-request-id"] in whisper_server.log())
    log = whisper_server.log()
    assert log.count(spoken.headers["x-request-id"]) == 1
    assert re.search(rf"{odd.headers['x-request-id']} GET /v1/%0Aforged%1B 404 \d+ ms\n", log)
    assert not re.search(f"private|market|{KEY}|Traceback", log)


def test_metrics_count_the_work_under_fixed_labels(whisper_server):
    before = whisper_server.metrics(KEY)
    with whisper_server.http(KEY) as http:
        seconds = http.post(TRANSCRIPTIONS, files={"file": SAMPLE.read_bytes()}).json()["usage"]["seconds"]
        http.get("/v1/models/invented")
        http.get("/invented")
    after = whisper_server.metrics(KEY)
    assert after["audio_seconds_total"] - before["audio_seconds_total"] == pytest.approx(seconds, abs=0.01)
    for name in (
        "request_success_total",
        "time_to_first_token_seconds_count",
        "inter_token_latency_seconds_count",
    ):
        assert after[name] == before[name] + 1
    assert after["generation_tokens_total"] > before["generation_tokens_total"] + 10
    for place in ("device", "host"):
        assert 0 < after[f"used_bytes:{place}"] <= after[f"planned_bytes:{place}"]
    assert not any("invented" in name for name in after)
