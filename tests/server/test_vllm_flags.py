import pytest

from auricle.cli import vllm_flags
from auricle.errors import SetupError


@pytest.mark.parametrize(
    ("given", "translated"),
    [
        ("m --served-model-name a b --port 1", "m --served-model-name a --served-model-name b --port 1"),
        ("--api-key=a b", "--api-key a --api-key b"),
        ("--max_model_len=9 --enable-lora m -tp 1 --max-loras=2", "--max-model-len=9 m"),
        ("--lora-modules speech=a_b --trust-remote-code m", "--lora-modules speech=a_b m"),
    ],
)
def test_vllms_spellings_are_translated(given, translated):
    assert list(vllm_flags.translate(given.split())) == translated.split()


@pytest.mark.parametrize(
    ("text", "limit"),
    [('{"audio": 3}', 3), ("audio=3,image=2", 3), ('{"audio": {"count": 0}}', 0), ('{"image": 1}', None)],
)
def test_the_limit_on_clips_is_read_in_each_form(text, limit):
    assert vllm_flags.audio_limit(text) == limit


def test_the_speech_adapter_is_found_in_each_form():
    assert vllm_flags.speech_adapter(["speech=/a=b", "vision=/v"], None) == "/a=b"
    assert vllm_flags.speech_adapter(['{"name": "speech", "path": "/a"}'], '{"audio": "/a"}') == "/a"
    assert vllm_flags.speech_adapter(["vision=/v"], None) is None


def test_origins_are_read_as_words_or_json():
    assert vllm_flags.origins(['["https://A.test/"]', "*"]) == ("https://a.test", "*")


@pytest.mark.parametrize(
    "read",
    [
        lambda: vllm_flags.speech_adapter(["tuned=/a"], None),
        lambda: vllm_flags.speech_adapter(["speech"], None),
        lambda: vllm_flags.speech_adapter(["speech=/a"], '{"audio": "/b"}'),
        lambda: vllm_flags.audio_limit("three"),
        lambda: list(vllm_flags.translate(["--tensor-parallel-size", "2"])),
    ],
)
def test_what_would_change_answers_is_refused_not_ignored(read):
    with pytest.raises(SetupError):
        read()
