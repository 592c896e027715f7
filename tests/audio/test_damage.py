import numpy as np
import pytest

from tests.audio.listening import level
from tests.recordings import encode, remux, tone

# Faint noise keeps the bit rate even, as speech does.
SOUND = np.concatenate([tone(7), tone(1, hz=1000)]) + np.random.default_rng(0).normal(0, 0.02, 128_000)
DAMAGEABLE = [
    ("mp3", "libmp3lame"),
    ("adts", "aac"),
    ("flac", "flac"),
    ("ogg", "libopus"),
    ("webm", "libopus"),
    ("ipod", "aac"),
    ("asf", "wmav2"),
    ("mpegts", "aac"),
    ("mpeg", "mp2"),
    ("avi", "libmp3lame"),
    ("flv", "aac"),
]


def onset_s(samples):
    """When the last second's higher tone begins."""
    return next(at for at in np.arange(6, 9, 0.01) if level(samples, at, at + 0.02, 1000) > 0.2)


def retimed(container, shift):
    """Opus whose packet at each time is moved by `shift(time)`."""

    def times(packets):
        return ((packet, 0.02 * index + shift(0.02 * index)) for index, packet in enumerate(packets))

    return remux(encode(SOUND, "ogg", "libopus"), container, times)


@pytest.mark.parametrize(("container", "codec"), DAMAGEABLE)
def test_damage_is_reported_and_what_follows_keeps_its_time(hear, container, codec):
    data = encode(SOUND, container, codec)
    clean = hear(data)
    at, size = len(data) // 2, len(data) // 8
    for junk in (bytes(size), np.random.default_rng(1).bytes(size)):
        heard = hear(data[:at] + junk + data[at + size :])
        assert onset_s(heard.samples) == pytest.approx(onset_s(clean.samples), abs=0.1)
        assert 2.5 < heard.skipped[0].start_s < 4.3 < 4.7 < heard.skipped[-1].end_s < 6.2


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("wav", "pcm_s16le", {"rf64": "always"}),
        ("aiff", "pcm_s16be", {}),
        ("flac", "flac", {}),
        ("mp3", "libmp3lame", {}),
        ("adts", "aac", {}),
        ("ogg", "libopus", {}),
        ("webm", "libopus", {}),
        ("webm", "libopus", {"piped": True}),
        ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "500000"}),
        ("wv", "wavpack", {}),
    ],
)
def test_a_cut_off_file_gives_its_start_and_says_so(hear, container, codec, options):
    data = encode(SOUND, container, codec, **options)
    whole, heard = hear(data), hear(data[: len(data) * 6 // 10 + 1])
    assert whole.skipped == []
    assert 3.5 < heard.seconds < 5
    np.testing.assert_allclose(heard.samples[:48_000], whole.samples[:48_000], atol=1e-6)
    (stretch,) = heard.skipped
    assert stretch.start_s == pytest.approx(heard.seconds, abs=0.01)
    assert stretch.end_s is None or stretch.end_s > stretch.start_s


def test_a_pause_in_a_clean_recording_is_silence_and_not_damage(hear):
    heard = hear(retimed("webm", lambda at: 20 * (at >= 3)))
    assert (heard.seconds, heard.skipped) == (pytest.approx(28, abs=0.05), [])
    assert not heard.samples[4 * 16_000 : 22 * 16_000].any()


def test_jitter_adds_no_silence(hear):
    heard = hear(retimed("webm", lambda at: -(at % 0.1) * 0.9))
    assert (heard.seconds, heard.skipped) == (pytest.approx(8, abs=0.05), [])


@pytest.mark.parametrize("container", ["webm", "ogg", "mpegts"])
def test_a_wild_timestamp_adds_no_hours_of_silence(hear, container):
    assert hear(retimed(container, lambda at: 30_000 * (at >= 3))).seconds == pytest.approx(8, abs=0.05)


@pytest.mark.parametrize("shift_ms", [2000, -2000])
def test_one_wrong_timestamp_moves_nothing(hear, shift_ms):
    data = bytearray(encode(SOUND, "webm", "libopus"))
    # The block of track 1 that lies 3,001 ms into the first cluster.
    at = data.index(b"\x81" + (3001).to_bytes(2) + b"\x80") + 1
    data[at : at + 2] = (3001 + shift_ms).to_bytes(2)
    assert hear(data).seconds == pytest.approx(8, abs=0.05)


def test_the_list_of_skipped_stretches_is_bounded_and_covers_all(hear):
    data = bytearray(encode(np.tile(SOUND, 10), "flac", "flac"))
    for at in range(20_000, len(data), len(data) // 130):
        data[at : at + 8] = bytes(8)
    heard = hear(data)
    assert len(heard.skipped) == 100
    assert heard.skipped[-1].end_s > 78
    assert heard.seconds == pytest.approx(80, abs=0.2)
