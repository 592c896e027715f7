import json

import numpy as np
import openai
import pytest
from openai.types import audio as sdk

from tests import recordings
from tests.server.wire import FILE_PART, FORM, TRANSCRIPTIONS, error_of
from tests.servers import KEY, WHISPER, client_for, wait_until_idle
from tests.shared import SAMPLE

SPEECH = recordings.read(SAMPLE)
WORDS = "walk to the market"
THREE_PIECES = recordings.encode(np.tile(np.pad(SPEECH, (0, 30 * 16_000)), 3))


@pytest.fixture(scope="module")
def transcribe(whisper_server):
    create = client_for(whisper_server).audio.transcriptions.create
    return lambda file=SAMPLE, model="whisper-1", **options: create(file=file, model=model, **options)


def test_every_format_has_the_sdks_shape_and_the_same_words(transcribe):
    brief = sdk.Transcription.model_validate(transcribe(include=["logprobs"]).to_dict())
    assert WORDS in brief.text
    assert "".join(token.token for token in brief.logprobs).strip() == brief.text
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    verbose = sdk.TranscriptionVerbose.model_validate(verbose.to_dict())
    assert (verbose.text, verbose.language) == (brief.text, "english")
    assert verbose.duration == pytest.approx(len(SPEECH) / 16_000, abs=0.01)
    assert len(verbose.words) == len(brief.text.split())
    assert transcribe(response_format="text").strip() == brief.text
    for format, opening in (("srt", "1\n00:00:0"), ("vtt", "WEBVTT\n")):
        subtitles = transcribe(response_format=format)
        assert subtitles.startswith(opening)
        lines = [line for line in subtitles.splitlines()[1:] if line and not line[0].isdigit()]
        assert " ".join(lines) == brief.text


def test_translations_have_the_sdks_shape(whisper_server):
    create = client_for(whisper_server).audio.translations.create
    reply = create(file=SAMPLE, model=WHISPER, response_format="verbose_json")
    assert "market" in sdk.TranslationVerbose.model_validate(reply.to_dict()).segments[-1].text


def test_bracketed_lists_and_objects_are_understood(transcribe):
    strategy = {"type": "server_vad", "threshold": 0.4, "silence_duration_ms": 900}
    reply = transcribe(
        languages=["en", "de"], keywords=["bread"], chunking_strategy=strategy, model="gpt-transcribe"
    )
    assert WORDS in reply.text
    assert [language.code for language in reply.languages] == ["en"]
    assert WORDS in transcribe(chunking_strategy="auto").text


def test_deltas_join_to_the_final_text(transcribe):
    *deltas, done = transcribe(THREE_PIECES, stream=True, include=["logprobs"])
    deltas = [sdk.TranscriptionTextDeltaEvent.model_validate(each.to_dict()) for each in deltas]
    done = sdk.TranscriptionTextDoneEvent.model_validate(done.to_dict())
    assert len(deltas) == 3
    assert "".join(each.delta for each in deltas) == done.text
    assert done.text.count(WORDS) == 3
    assert sum(len(each.logprobs) for each in deltas) == len(done.logprobs)
    assert done.usage.total_tokens == done.usage.input_tokens + done.usage.output_tokens


def test_a_verbose_stream_carries_times(transcribe):
    *deltas, done = transcribe(stream=True, response_format="verbose_json", timestamp_granularities=["word"])
    assert sum(len(delta.words) for delta in deltas) == len(done.text.split())
    assert 0 <= deltas[0].start < deltas[-1].end <= done.duration


def test_silence_is_empty_even_straight_after_speech(transcribe):
    assert transcribe().text
    assert transcribe(recordings.silence(45)).text == ""
    assert [event.text for event in transcribe(recordings.silence(1), stream=True)] == [""]


def test_what_was_skipped_is_reported_in_every_format(whisper_server):
    files = {"file": SAMPLE.read_bytes()[:60_000]}
    with whisper_server.http(KEY) as http:
        (skipped,) = http.post(TRANSCRIPTIONS, files=files).json()["skipped"]
        plain = http.post(TRANSCRIPTIONS, files=files, data={"response_format": "srt"})
        stream = http.post(TRANSCRIPTIONS, files=files, data={"stream": "true"})
    assert plain.headers["x-auricle-skipped"].startswith(f"{skipped['start']:.2f}-")
    assert json.loads(stream.text.split("data: ")[-1])["skipped"] == [skipped]


def test_headerless_telephone_audio_is_known_by_its_name_or_type(transcribe):
    raw = recordings.encode(recordings.read(SAMPLE, 8000), "mulaw", "pcm_mulaw", 8000)
    for file in (("call.ulaw", raw, "application/octet-stream"), ("call", raw, "audio/basic")):
        assert "market" in transcribe(file).text


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"file": b""}, "file", "empty"),
        ({"file": b"some text " * 100}, "file", "audio"),
        ({"file": b"some text " * 100, "stream": True}, "file", "audio"),
        ({"response_format": "diarized_json"}, "response_format", "Speaker labels"),
        ({"known_speaker_names": ["Ann"]}, "known_speaker_names", "Speaker labels"),
        ({"response_format": "xml"}, "response_format", "verbose_json"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "verbose_json"),
        ({"include": ["logprobs"], "response_format": "srt"}, "include", "json"),
        ({"stream": True, "response_format": "vtt"}, "stream", "Subtitles"),
        ({"temperature": float("nan")}, "temperature", "temperature"),
        ({"language": "Klingon"}, "language", "Klingon"),
        ({"extra_body": {"use_beam_search": True}}, "use_beam_search", "Beam search"),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_field(transcribe, options, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        transcribe(**options)
    assert caught.value.param == param


def field(name, value):
    return b'--b\r\ncontent-disposition: form-data; name="%b"\r\n\r\n%b\r\n' % (name, value)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (field(b"model", b"whisper-1") + b"--b--", 400, "no 'file'"),
        (FILE_PART + b"cut off", 400, "closing boundary"),
        (b"--b\r\nno colon here\r\n\r\n", 400, "not valid"),
        ((FILE_PART + b"x\r\n") * 2 + b"--b--", 400, "one 'file'"),
        (FILE_PART + b"x\r\n" + field(b"prompt", b"\xff") + b"--b--", 400, "UTF-8"),
        (field(b"a", b"b") * 2000, 413, "1024 fields"),
        (field(b"prompt", b"a" * 2**21), 413, "1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_form_is_refused_and_leaves_nothing(whisper_server, body, status, words):
    with whisper_server.http(KEY) as http:
        response = http.post(TRANSCRIPTIONS, content=body, headers={"content-type": FORM})
    assert words in error_of(response, status)["message"]
    wait_until_idle(whisper_server)


def test_models_are_listed_and_found_by_name_or_alias(whisper_server, transcribe):
    models = client_for(whisper_server).models
    assert [openai.types.Model.model_validate(model.to_dict()).id for model in models.list()] == [WHISPER]
    assert [models.retrieve(name).id for name in (WHISPER, "whisper-1")] == [WHISPER, "whisper-1"]
    for ask in (lambda: models.retrieve("other"), lambda: transcribe(model="other")):
        with pytest.raises(openai.NotFoundError, match="not served"):
            ask()


def test_phi4_transcribes_but_has_no_word_times(phi4_server):
    create = client_for(phi4_server).audio.transcriptions.create
    options = {
        "model": "whisper-1",
        "file": recordings.encode(SPEECH[:24_000]),
        "response_format": "verbose_json",
    }
    assert create(**options).duration == 1.5
    with pytest.raises(openai.BadRequestError, match=r"(?i)word"):
        create(**options, timestamp_granularities=["word"])
