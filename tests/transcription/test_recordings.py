"""Real recordings through real models."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from auricle.api.recognisers import recogniser_for
from auricle.api.transcribe import open_transcription
from auricle.api.transcript import TranscribeOptions
from auricle.audio.spool import BLOCK_BYTES
from auricle.bench.accuracy import count_errors
from auricle.errors import BadAudio, InvalidRequest, Overloaded
from tests.recordings import read, silence
from tests.shared import SAMPLE, SHARED, manifest, needs_shared

RATE = 16_000
SPEECH = read(SAMPLE)
HEARD = "walk to the market"
FORMS = SHARED / "audio-forms"


def quiet(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def joined(entries):
    return np.concatenate([read(each["audio"]) for each in entries]), " ".join(
        each["text"] for each in entries
    )


def spoken(language, count):
    return joined([each for each in manifest() if each["language"] == language][:count])


def words_of(transcript):
    return [word for segment in transcript.segments for word in segment.words]


@needs_shared
@pytest.mark.parametrize("path", sorted(FORMS.glob("*-*")), ids=lambda path: path.name)
def test_each_form_gives_what_its_name_states(whisper, path):
    result = path.name.split("-")[0]
    if result == "refused":
        with pytest.raises(BadAudio, match=r"no audio track|not audio"):
            whisper.transcribe(path)
        return
    transcript = whisper.transcribe(path, timestamps="none")
    assert bool(transcript.skipped) == (result == "most")
    if result == "empty":
        assert transcript.segments == []
        return
    words = (FORMS / "words.txt").read_text() * (2 if result == "twice" else 1)
    # Two words of the 22 are spelt the British way, and the model mishears one or two more.
    assert count_errors(words, transcript.text).percent < (30 if result == "most" else 20)


@pytest.mark.parametrize("gain", [1, 0.001])
def test_the_sample_is_heard_at_any_level(whisper, gain):
    transcript = whisper.transcribe(SPEECH * gain)
    assert HEARD in transcript.text
    assert transcript.language == "en"


@needs_shared
def test_less_than_a_second_of_speech_is_heard(whisper):
    start = round(0.1 * RATE)
    word = read(FORMS / "same-24bit-48k.wav")[start : start + round(0.6 * RATE)]
    assert "spread" in whisper.transcribe(word, language="en").text.lower()


@pytest.mark.parametrize(
    "num_samples", [0, 1, 399, 25 * RATE, 30 * RATE, 30 * RATE + 1, 45 * RATE, 600 * RATE]
)
def test_silence_of_any_length_is_empty(whisper, num_samples):
    transcript = whisper.transcribe(silence(num_samples / RATE))
    assert (transcript.text, transcript.segments, whisper.jobs) == ("", [], [])
    assert transcript.duration_s == num_samples / RATE


def test_speech_at_the_edge_of_the_window_is_heard(whisper):
    for num_samples in (30 * RATE, 30 * RATE + 1):
        assert HEARD in whisper.transcribe(np.pad(SPEECH, (num_samples - len(SPEECH), 0))).text


def test_times_do_not_drift_and_pauses_invent_nothing(whisper):
    onsets_s = [24.5, 54.4, 119.0, 293.7]
    samples = (0.001 * np.random.default_rng(0).standard_normal(300 * RATE)).astype(np.float32)
    for onset_s in onsets_s:
        samples[round(onset_s * RATE) :][: len(SPEECH)] += SPEECH
    transcript = whisper.transcribe(samples, language="en", timestamps="word")
    assert transcript.text.count(HEARD) == len(transcript.segments) == len(onsets_s)
    assert [segment.words[0].start for segment in transcript.segments] == pytest.approx(onsets_s, abs=0.3)
    assert [segment.id for segment in transcript.segments] == [0, 1, 2, 3]


@needs_shared
def test_a_long_recording_has_the_same_words_in_every_format(whisper):
    samples, text = joined([each for each in manifest() if each["speaker"] == "ls-19"][2:7])
    plain, timed = (whisper.transcribe(samples, timestamps=kind) for kind in ("none", "word"))
    assert len(plain.segments) > 2
    assert plain.text == timed.text == " ".join(word.word for word in words_of(timed))
    errors = count_errors(text, plain.text)
    assert errors.percent < 10
    assert errors.deleted + errors.inserted <= 5
    assert all(one.start < one.end <= other.start for one, other in pairwise(words_of(timed)))


@needs_shared
def test_language_is_detected_from_speech_whatever_the_prompt(whisper):
    samples = np.concatenate([quiet(35), spoken("de", 1)[0]])
    assert whisper.transcribe(samples).language == "de"
    assert (
        whisper.transcribe(samples, prompt="This is a talk in English, about the weather.").language == "de"
    )
    assert whisper.transcribe(samples, languages=["French", "nl"]).language in ("fr", "nl")


@needs_shared
def test_a_recording_may_change_language(whisper):
    samples = np.concatenate([spoken("de", 1)[0], quiet(20), spoken("es", 1)[0]])
    assert whisper.transcribe(samples).languages == ["de", "es"]


def test_a_long_prompt_and_keywords_hold_for_every_piece(whisper):
    samples = np.concatenate([SPEECH, quiet(30), SPEECH])
    options = {"prompt": "It was a fine day. " * 100, "keywords": [f"term{n}" for n in range(300)]}
    assert whisper.transcribe(samples, language="en", **options).text.count(HEARD) == 2
    (prompt,) = {job.opening.preface for job in whisper.jobs}
    context = whisper.service.prompts.tokenizer.decode(prompt)
    assert "term0" in context
    assert "fine day" in context


@pytest.mark.parametrize(
    ("repeats", "temperature", "looks_ahead"), [(1, 0, False), (8, 0, True), (8, 0.2, False)]
)
def test_only_the_greedy_pieces_of_a_cut_recording_look_ahead(whisper, repeats, temperature, looks_ahead):
    whisper.transcribe(np.tile(SPEECH, repeats), language="en", temperature=temperature, seed=0)
    assert whisper.jobs[0].sampling.looks_ahead == looks_ahead


@pytest.mark.parametrize(("changes", "max_s"), [({}, 22), ({"shortens_window": False}, 29.5)])
def test_pieces_fill_a_window_that_does_not_shrink(whisper, monkeypatch, changes, max_s):
    monkeypatch.setattr(whisper.service, "spec", replace(whisper.service.spec, **changes))

    async def rules():
        return recogniser_for(whisper.service, TranscribeOptions()).cut_rules

    assert whisper.run(rules()).max_s == max_s


def test_a_failed_request_does_not_change_the_next(whisper):
    before = whisper.transcribe(SAMPLE)
    with pytest.raises(BadAudio):
        whisper.transcribe(b"junk" * 100, prompt="ALL IN CAPITALS", language="de")
    assert whisper.transcribe(SAMPLE) == before


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"language": "Klingon"}, "language"),
        ({"language": "en", "languages": ["de"]}, "languages"),
        ({"languages": ["de", 5]}, "languages"),
        ({"language": "yue"}, "language"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": -0.1}, "temperature"),
        ({"seed": 2**70}, "seed"),
        ({"prompt": "a" * 100_000}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"keywords": ["a"] * 2000}, "keywords"),
        ({"task": "summarise"}, "task"),
        ({"timestamps": "letter"}, "timestamps"),
        ({"vad_threshold": 1.5}, "chunking_strategy"),
        ({"vad_silence_ms": 10**9}, "chunking_strategy"),
    ],
)
def test_a_bad_option_is_named(whisper, options, param):
    with pytest.raises(InvalidRequest) as raised:
        whisper.transcribe(SPEECH, **options)
    assert raised.value.param == param


def test_leaving_early_frees_everything(whisper):
    service = whisper.service

    async def leave():
        samples = np.tile(np.concatenate([SPEECH, quiet(4)]), 200)
        async with open_transcription(service, samples, TranscribeOptions()) as transcription:
            assert HEARD in (await anext(transcription)).text
            assert transcription.duration_s < 300, "it read far ahead"
        return asyncio.all_tasks()

    before = whisper.run(_all_tasks())
    assert len(whisper.run(leave())) == len(before)
    assert (service.memory.used_bytes, service.disk.used_bytes) == (0, 0)


async def _all_tasks():
    return asyncio.all_tasks()


def test_busy_budgets_mean_waiting_not_failing(whisper, monkeypatch):
    service = whisper.service
    monkeypatch.setattr(service.disk, "total_bytes", 2 * BLOCK_BYTES)  # One piece at a time.
    monkeypatch.setattr(service.memory, "total_bytes", 6 * 2**20)  # One reader at a time.
    samples = np.concatenate([SPEECH, quiet(30), SPEECH])

    async def together():
        return await asyncio.gather(*(whisper.atranscribe(samples, language="en") for _ in range(2)))

    assert [each.text.count(HEARD) for each in whisper.run(together())] == [2, 2]


def test_room_that_never_comes_is_an_error_not_a_hang(whisper, monkeypatch):
    monkeypatch.setattr("auricle.api.transcribe.PATIENCE_S", 0.1)
    disk = whisper.service.disk
    with disk.reserve(disk.total_bytes), pytest.raises(Overloaded, match="spool"):
        whisper.transcribe(SPEECH)


def test_a_small_context_shortens_phi4s_pieces(phi4, monkeypatch):
    monkeypatch.setattr(phi4.service, "plan", replace(phi4.service.plan, context_tokens=190))
    phi4.transcribe(np.tile(SPEECH, 2), temperature=1, seed=0)
    assert max(job.clips[0].num_samples for job in phi4.jobs) < 6 * RATE


def test_phi4_takes_pieces_of_at_most_40_s_and_times_them_from_the_cuts(phi4):
    samples = np.concatenate([quiet(5), np.tile(SPEECH, 9)])
    transcript = phi4.transcribe(samples, keywords=["market"], temperature=1, seed=0)
    assert max(job.clips[0].num_samples for job in phi4.jobs) <= 40 * RATE
    assert all(len(job.windows) == 1 and job.windows[0].start_sample == 0 for job in phi4.jobs)
    segments = transcript.segments
    assert 4.7 < segments[0].start < segments[-1].end <= transcript.duration_s
    assert all(one.start < one.end <= other.start for one, other in pairwise(segments))


@pytest.mark.parametrize("options", [{"timestamps": "word"}, {"language": "ko"}])
def test_what_phi4_cannot_do_is_refused(phi4, options):
    with pytest.raises(InvalidRequest, match=r"word times|Korean"):
        phi4.transcribe(SPEECH, **options)
