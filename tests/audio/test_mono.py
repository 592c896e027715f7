from itertools import pairwise

import numpy as np
import pytest

from auricle.audio.raw import RawDecoder
from auricle.errors import InvalidRequest
from tests.audio.listening import level
from tests.recordings import encode, tone


def floats(samples, **options):
    return encode(samples, codec="pcm_f32le", **options)


def test_ordinary_stereo_is_the_mean(hear):
    left = tone(3)
    for right in (tone(3, hz=700, level=0.1), left, np.zeros_like(left)):
        np.testing.assert_allclose(hear(floats([left, right])).samples, (left + right) / 2, atol=1e-7)


def test_opposite_phase_does_not_cancel(hear):
    np.testing.assert_allclose(hear(floats([tone(3), -tone(3)])).samples, tone(3), atol=1e-7)


def test_a_change_of_phase_loses_an_instant_at_most_and_does_not_click(hear):
    left = tone(6, hz=101)
    polarity = np.interp(np.arange(len(left)) / 16_000, [1.93, 1.94, 4.06, 4.07], [1, -1, -1, 1])
    samples = hear(floats([left, left * polarity])).samples
    assert np.mean(abs(samples - left) > 0.01) * 6 < 0.15
    assert abs(np.diff(samples)).max() < 1.5 * abs(np.diff(left)).max()


@pytest.mark.parametrize(
    ("layout", "num_channels", "spoken"),
    [("5.1", 6, 2), ("5.1", 6, 3), ("7.1", 8, 7), ("11 channels", 11, 9)],
)
def test_sound_in_one_of_many_channels_keeps_its_level(hear, layout, num_channels, spoken):
    channels = np.zeros((num_channels, 16_000))
    channels[spoken] = tone(1)
    np.testing.assert_allclose(hear(floats(channels, layout=layout)).samples, tone(1), atol=1e-7)


def test_many_planar_channels(hear):
    samples = hear(encode([tone(1)] * 16, "wv", "wavpack", layout="hexadecagonal")).samples
    np.testing.assert_allclose(samples, tone(1), atol=2**-7)


@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_values_that_are_not_sound_do_not_spread(hear, rate):
    samples = tone(2, rate)
    samples[[100, 200, 300, 400]] = np.nan, np.inf, -np.inf, 1e38
    heard = hear(floats([samples, samples], rate=rate)).samples
    assert abs(heard).max() <= 2
    assert level(heard, 0.5, 1.5) == pytest.approx(0.3, abs=0.01)


def test_floats_on_the_scale_of_integers_are_not_clipped(hear):
    np.testing.assert_array_equal(hear(floats(tone(1) * 2**15)).samples, tone(1))


@pytest.mark.parametrize(
    ("media_type", "muxer", "rate"),
    [("audio/pcm", "s16le", 24_000), ("audio/pcmu", "mulaw", 8_000), ("audio/pcma", "alaw", 8_000)],
)
def test_raw_audio_in_pieces_equals_the_same_audio_in_a_file(hear, media_type, muxer, rate):
    data = encode(tone(1, rate), muxer, f"pcm_{muxer}", rate)
    whole = hear(encode(tone(1, rate), "wav", f"pcm_{muxer}", rate)).samples
    cuts = [0, 0, 1, 2, 5, *sorted(np.random.default_rng(0).integers(5, len(data), 20)), len(data)]
    decoder = RawDecoder(media_type)
    for _ in range(2):
        pieces = [decoder.feed(data[start:stop]) for start, stop in pairwise(cuts)]
        np.testing.assert_allclose(np.concatenate([*pieces, decoder.flush()]), whole, atol=1e-6)


def test_an_unknown_raw_format_is_refused():
    with pytest.raises(InvalidRequest, match="audio/pcmu"):
        RawDecoder("audio/mpeg")
