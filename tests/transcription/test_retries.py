"""What happens when the model misbehaves. The engine's answers are scripted, and all else is real."""

from dataclasses import replace

import numpy as np
import pytest

from auricle.api.retries import before_loop
from auricle.errors import EngineError, InvalidRequest
from tests.recordings import read
from tests.shared import SAMPLE

RATE = 16_000
SPEECH = read(SAMPLE)
PAUSE = np.zeros(RATE, np.float32)
TWO = np.concatenate([SPEECH, PAUSE, SPEECH])
SENTENCE = " The weather is lovely today, so we will walk to the market and buy some fresh bread."


def seconds(job):
    return job.clips[0].num_samples / RATE


def test_a_sound_decoding_takes_one_job(whisper, script):
    script(lambda job: SENTENCE)
    assert whisper.transcribe(SPEECH).text == SENTENCE.strip()
    assert len(whisper.jobs) == 1


def test_a_loop_is_retried_with_the_full_window(whisper, script):
    script(lambda job: SENTENCE if job.windows[0].rows == 1500 else " so we" * 200)
    assert whisper.transcribe(SPEECH).text == SENTENCE.strip()
    assert len(whisper.jobs) == 2


def test_a_loop_is_retried_warmer_with_a_seed(whisper, script):
    script(lambda job: SENTENCE if job.sampling.temperature else " so we" * 200)
    (segment,) = whisper.transcribe(SPEECH[: 3 * RATE]).segments
    assert (segment.text, segment.temperature, whisper.jobs[-1].sampling.seed) == (SENTENCE, 0.4, 0)


def test_a_loop_that_never_ends_is_bounded_and_cut_short(whisper, script):
    script(lambda job: " Well," + " so we" * 400)
    transcript = whisper.transcribe(np.tile(SPEECH, 5))
    assert {segment.text for segment in transcript.segments} == {" Well, so we"}
    assert len(whisper.jobs) <= 16


def test_words_that_the_times_show_missing_are_recovered_in_every_format(whisper, monkeypatch):
    """The first decoding loses its first 8 tokens: too few for the amount of text to tell."""
    recording = np.tile(np.concatenate([SPEECH, PAUSE[:4000]]), 7)
    complete = whisper.service.engine.complete

    async def forgetful(job):
        is_faulty = not whisper.jobs or job.clips[0] is whisper.jobs[0].clips[0]
        update = await complete(replace(job, align=True))
        lost = 8 * is_faulty
        update = replace(update, tokens=update.tokens[lost:], token_rows=update.token_rows[lost:])
        return (
            update
            if job.align or len(update.tokens) <= job.align_below_tokens
            else replace(update, token_rows=())
        )

    monkeypatch.setattr(whisper.service.engine, "complete", forgetful)
    for timestamps in ("none", "segment"):
        assert whisper.transcribe(recording, language="en", timestamps=timestamps).text.count("lovely") == 7


def test_a_skipped_sentence_is_recovered_by_splitting(whisper, script):
    script(lambda job: SENTENCE[:70])
    transcript = whisper.transcribe(TWO, timestamps="none")
    assert transcript.text.count("The weather") == 2
    first, second = transcript.segments
    assert len(SPEECH) / RATE - 0.5 < first.end <= second.start < len(SPEECH) / RATE + 1


def test_a_sentence_said_five_times_and_written_once_is_recovered(whisper, script):
    script(lambda job: SENTENCE)
    recording = np.tile(np.concatenate([SPEECH, PAUSE[:8000]]), 5)
    assert whisper.transcribe(recording, timestamps="none").text.count("lovely") == 5


def test_splits_that_recover_nothing_stop_early(whisper, script):
    script(lambda job: " la" * int(seconds(job) / 6))
    whisper.transcribe(np.tile(SPEECH, 5), timestamps="none")
    assert len(whisper.jobs) <= 8


def test_slow_speech_keeps_its_first_decoding(whisper, script):
    script(lambda job: " Very slowly." if seconds(job) > 10 else " Very" if seconds(job) > 4 else " V")
    assert whisper.transcribe(TWO).text == "Very slowly."


def test_dense_speech_is_split_rather_than_cut_off(whisper, script, monkeypatch):
    monkeypatch.setattr(whisper.service, "plan", replace(whisper.service.plan, context_tokens=36))
    script(
        lambda job: (
            SENTENCE + " Then all of us go home again, quite happy, to rest by a fire." * (seconds(job) > 8)
        )
    )
    assert whisper.transcribe(TWO).text == (SENTENCE * 2).strip()


def test_noise_that_the_model_doubts_gives_no_text(whisper, script):
    script(lambda job: " Thank you.", lambda job: ("en", 0.5, 0.9), logprob=-1.5)
    assert whisper.transcribe(SPEECH[:RATE]).text == ""


def test_a_doubtful_language_follows_the_pieces_before(whisper, script):
    script(lambda job: SENTENCE, lambda job: ("de", 0.99, 0.0) if seconds(job) > 4 else ("nl", 0.6, 0.0))
    transcript = whisper.transcribe(np.concatenate([SPEECH, *[PAUSE] * 30, SPEECH[:RATE]]))
    assert [segment.language for segment in transcript.segments] == ["de", "de"]
    assert whisper.jobs[-1].opening.choices == (whisper.service.prompts.languages["de"],)


def test_an_engine_error_ends_the_transcription_and_frees_everything(whisper, script):
    def answer(job):
        if len(whisper.jobs) == 2:
            raise EngineError("It failed.")
        return SENTENCE

    script(answer, lambda job: ("en", 0.5, 0.0))
    with pytest.raises(EngineError, match="It failed"):
        whisper.transcribe(np.tile(np.concatenate([SPEECH, *[PAUSE] * 4]), 8))
    assert (whisper.service.memory.used_bytes, whisper.service.disk.used_bytes) == (0, 0)


def test_models_that_cannot_translate_say_so(whisper, monkeypatch):
    service = whisper.service
    monkeypatch.setattr(
        service, "spec", replace(service.spec, encoder=replace(service.spec.encoder, layers=32))
    )
    with pytest.raises(InvalidRequest, match="not trained to translate"):
        whisper.transcribe(SPEECH, task="translate")
    monkeypatch.setattr(service.prompts, "languages", {})
    with pytest.raises(InvalidRequest, match="only English"):
        whisper.transcribe(SPEECH, task="translate")
    with pytest.raises(InvalidRequest, match="does not know German"):
        whisper.transcribe(SPEECH, language="de")


@pytest.mark.parametrize(
    ("tokens", "kept"),
    [([1, 2, 3, 2, 3, 2, 3, 2], 3), ([7] * 9, 1), ([1, 2, 1, 2], 4), ([1, 2, 3], 3), ([], 0)],
)
def test_only_a_repeating_end_is_cut(tokens, kept):
    assert before_loop(tokens) == kept


def test_a_speaker_who_repeats_is_not_cut_short(whisper, script):
    script(lambda job: " No," * 16)
    assert whisper.transcribe(SPEECH[: 3 * RATE]).text.count("No") == 16
