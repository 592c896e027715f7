"""Voice detection, and the cutting that rests on it."""

import numpy as np
import pytest

from auricle.audio.cutter import CutRules, Cutter, speech_spans
from auricle.audio.vad import FRAME_SAMPLES, VoiceDetector, detect_voice
from tests.recordings import read, tone
from tests.shared import SAMPLE

RATE = 16_000
RULES = CutRules(window_samples=30 * RATE, min_s=12, max_s=28)
SPEECH = read(SAMPLE)


def quiet(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def noise(seconds, level):
    return (level * np.random.default_rng(0).standard_normal(round(seconds * RATE))).astype(np.float32)


def hum(seconds, hz, level):
    return sum(tone(seconds, hz=hz * k, level=level / k) for k in range(1, 8))


def cut(samples, rules=RULES, block=65_536):
    cutter, pieces = Cutter(rules), []
    for start in range(0, len(samples), block):
        pieces += cutter.feed(samples[start : start + block])
        assert len(cutter._samples) <= rules.held_samples
    return pieces + cutter.finish()


def spans(pieces):
    return [(piece.start_sample, piece.start_sample + len(piece.samples)) for piece in pieces]


def test_voice_does_not_depend_on_how_the_stream_is_split():
    samples = SPEECH * np.float32(0.01)
    detector = VoiceDetector()
    edges = np.sort(np.random.default_rng(0).integers(0, len(samples), 40))
    parts = [detector.feed(part) for part in np.split(samples, [0, 1, *edges])]
    heard = np.concatenate([*parts, detector.flush()])
    assert len(heard) == -(-len(samples) // FRAME_SAMPLES)
    np.testing.assert_allclose(heard, detect_voice(samples), atol=1e-4)


@pytest.mark.parametrize("seconds", [0, 25])
def test_a_clip_that_fits_stays_whole_and_unaltered(seconds):
    samples = np.concatenate([quiet(seconds), SPEECH])[: 30 * RATE]
    (piece,) = cut(samples)
    assert piece.start_sample == 0
    np.testing.assert_array_equal(piece.samples, samples)


@pytest.mark.parametrize(("gain", "offset"), [(1e-3, 0), (1e-3, 0.2), (32_768, 0)])
def test_speech_at_any_level_is_found_and_levelled(gain, offset):
    samples = SPEECH * np.float32(gain) + np.float32(offset)
    original = samples.copy()
    (piece,) = cut(samples)
    assert 0.1 < np.abs(piece.samples).max() <= 1
    assert np.corrcoef(piece.samples, SPEECH)[0, 1] > 0.99
    np.testing.assert_array_equal(samples, original)


@pytest.mark.parametrize("seconds", [0, 1 / RATE, 399 / RATE, 0.3, 25, 45])
def test_silence_and_noise_give_no_piece(seconds):
    for samples in (quiet(seconds), noise(seconds, 1e-4), noise(seconds, 0.1)):
        assert cut(samples) == []


@pytest.mark.parametrize("hz", [50, 60, 120, 220])
@pytest.mark.parametrize("level", [0.001, 0.14])
@pytest.mark.parametrize("lead_s", [0, 29])
def test_hum_gives_no_piece(hz, level, lead_s):
    assert cut(np.concatenate([quiet(lead_s), hum(4, hz, level)])) == []


@pytest.mark.parametrize("around_s", [0, 20])
def test_a_single_word_is_kept(around_s):
    word = SPEECH[: round(0.5 * RATE)]
    ((start, stop),) = spans(cut(np.concatenate([quiet(around_s), word, quiet(around_s)])))
    assert start <= around_s * RATE
    assert stop >= around_s * RATE + len(word)


@pytest.mark.parametrize("seed", range(4))
def test_pieces_hold_all_speech_once_whatever_the_blocks(seed):
    random = np.random.default_rng(seed)
    pauses_s = random.choice([0.4, 0.8, 2, 5, 12], size=14, p=[0.5, 0.3, 0.1, 0.05, 0.05])
    samples = np.concatenate([part for pause_s in pauses_s for part in (SPEECH, quiet(pause_s))])
    pieces = cut(samples)
    assert spans(pieces) == spans(cut(samples, block=int(random.integers(3000, 20_000))))
    rebuilt = np.zeros_like(samples)
    for piece, (start, stop) in zip(pieces, spans(pieces), strict=True):
        assert stop - start <= RULES.max_s * RATE
        assert np.abs(piece.samples[-800:]).max() < 0.01, "the cut is not in a pause"
        rebuilt[start:stop] += piece.samples
    np.testing.assert_allclose(rebuilt, samples, atol=0.01)


def test_unbroken_speech_is_cut_without_a_gap():
    loud = np.flatnonzero(np.abs(SPEECH) > 0.02)
    samples = np.tile(SPEECH[loud[0] : loud[-1]], 16)
    np.testing.assert_array_equal(np.concatenate([piece.samples for piece in cut(samples)]), samples)


def test_speech_under_noise_as_loud_is_not_left_out():
    samples = np.tile(SPEECH, 7)
    pieces = cut(samples + noise(len(samples) / RATE, SPEECH.std()))
    assert sum(len(piece.samples) for piece in pieces) > len(samples) - RATE


def test_a_threshold_of_zero_leaves_nothing_out():
    pieces = cut(noise(70, 0.05), CutRules(30 * RATE, 12, 28, threshold=0))
    np.testing.assert_array_equal(np.concatenate([piece.samples for piece in pieces]), noise(70, 0.05))


def test_a_brief_pause_shows_although_the_voice_lingers():
    samples = np.concatenate([tone(1), quiet(0.06), tone(1), quiet(0.2), tone(1)])
    found = speech_spans(samples, np.ones(len(samples) // FRAME_SAMPLES, bool))
    np.testing.assert_allclose(found, [[0, 2.06], [2.26, 3.26]], atol=0.07)


def test_a_long_pause_is_left_out():
    first, second = spans(cut(np.concatenate([SPEECH, noise(60, 0.002), SPEECH])))
    assert first[1] < len(SPEECH) + RATE
    assert -RATE < second[0] - (len(SPEECH) + 60 * RATE) <= 0


def test_a_chosen_silence_cuts_even_a_short_clip():
    samples = np.concatenate([SPEECH, quiet(1), SPEECH])
    first, second = spans(cut(samples, CutRules(30 * RATE, 12, 28, padding_s=5, silence_s=0.8)))
    assert len(SPEECH) - RATE < first[1] == second[0] < len(SPEECH) + RATE
