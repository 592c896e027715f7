import io
import struct

import av
import numpy as np
import pytest

from auricle.errors import BadAudio, InvalidRequest
from tests.audio.listening import level
from tests.recordings import add_track, encode, long_silence, read, remux, tone, write_track
from tests.shared import SHARED, needs_shared

FORMS = [
    *[("wav", f"pcm_{kind}", 22_050) for kind in ("u8", "s16le", "s24le", "s32le", "f32le", "f64le", "alaw")],
    ("wav", "adpcm_ima_wav", 8_000),
    ("wav", "adpcm_ms", 11_025),
    ("wav", "libmp3lame", 44_100),
    ("wav", "pcm_s16le", 384_000),
    ("wav", "pcm_s16le", 16_001),
    ("w64", "pcm_s24le", 96_000),
    ("aiff", "pcm_s16be", 44_100),
    ("au", "pcm_mulaw", 8_000),
    ("caf", "alac", 44_100),
    ("flac", "flac", 48_000),
    ("mp3", "libmp3lame", 44_100),
    ("mp3", "libmp3lame", 8_000),
    ("adts", "aac", 44_100),
    ("latm", "aac", 48_000),
    ("ipod", "aac", 44_100),
    ("ipod", "alac", 44_100),
    ("mp4", "libopus", 48_000),
    ("mov", "pcm_s16le", 48_000),
    ("3gp", "aac", 16_000),
    ("ogg", "libopus", 48_000),
    ("ogg", "vorbis", 44_100),
    ("ogg", "flac", 44_100),
    ("webm", "libopus", 48_000),
    ("matroska", "ac3", 48_000),
    ("asf", "wmav2", 44_100),
    ("avi", "libmp3lame", 44_100),
    ("mpegts", "aac", 48_000),
    ("mpeg", "mp2", 48_000),
    ("flv", "aac", 44_100),
    ("ac3", "ac3", 48_000),
    ("eac3", "eac3", 48_000),
    ("wv", "wavpack", 44_100),
    ("tta", "tta", 44_100),
]
PCM = np.random.default_rng(0).integers(-(2**15), 2**15, 40_000).astype(np.float32) / 2**15


def with_data_size(wav, size):
    at = wav.index(b"data") + 4
    return wav[:at] + struct.pack("<I", size) + wav[at + 4 :]


def with_channels(wav, num_channels):
    return wav[:22] + struct.pack("<H", num_channels) + wav[24:]


def film(*tracks, start_s=0.0, container="matroska"):
    """Three seconds of video, and a track of 1 s for each (hz, is_default)."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        video = output.add_stream("mpeg4", rate=2, width=32, height=32)
        streams = [add_track(output, "aac", 16_000, "mono") for _ in tracks]
        for stream, (_, is_default) in zip(streams, tracks, strict=True):
            stream.disposition = int(is_default)
        for frame in [*(av.VideoFrame(32, 32, "yuv420p") for _ in range(6)), None]:
            output.mux(video.encode(frame))
        for stream, (hz, _) in zip(streams, tracks, strict=True):
            write_track(output, stream, tone(1, hz=hz), start_s)
    return file.getvalue()


@pytest.mark.parametrize(("container", "codec", "rate"), FORMS)
def test_every_form_gives_the_same_sound_and_skips_nothing(hear, container, codec, rate):
    heard = hear(encode([tone(1.5, rate)] * 2, container, codec, rate))
    assert heard.seconds == pytest.approx(1.5, abs=0.2)
    assert heard.expected_s == pytest.approx(1.5, abs=0.25)
    assert level(heard.samples, 0.3, 1.3) == pytest.approx(0.3, abs=0.04)
    assert heard.skipped == []


@pytest.mark.parametrize(
    "data",
    [
        lambda: encode(PCM),
        lambda: encode(PCM, "flac", "flac"),
        lambda: encode(PCM, "flac", "flac", piped=True),
        lambda: encode(PCM, codec="pcm_f32le"),
        lambda: encode(PCM, rf64="always"),
        lambda: encode(PCM, piped=True),
        lambda: encode(PCM) + b"LIST\4\0\0\0INFO",
        lambda: encode(PCM) + b"TAG" + b"x" * 125,
        *[
            lambda size=size: with_data_size(encode(PCM), size)
            for size in (0, 1000, 0x7FFF_F000, 0xFFFF_FFFF)
        ],
    ],
)
def test_mono_at_16_khz_is_exact_whatever_the_header_says_of_its_size(hear, data):
    heard = hear(data(), max_s=3)
    np.testing.assert_array_equal(heard.samples, PCM)
    assert heard.skipped == []


def test_resampling_in_batches_equals_resampling_frame_by_frame(hear):
    data = encode(tone(5, 44_100), rate=44_100, codec="pcm_f32le")
    np.testing.assert_allclose(hear(data).samples, read(io.BytesIO(data)), atol=1e-6)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac"), ("ogg", "libopus")])
def test_rate_and_layout_may_change_where_files_are_joined(hear, container, codec):
    first = encode(tone(2, 48_000), container, codec, 48_000)
    heard = hear(first + encode([tone(2, 24_000, hz=880)] * 2, container, codec, 24_000) + first)
    assert heard.seconds == pytest.approx(6, abs=0.25)
    for start_s, hz in ((0.5, 440), (2.5, 880), (4.5, 440)):
        assert level(heard.samples, start_s, start_s + 1, hz) == pytest.approx(0.3, abs=0.04)
    assert heard.skipped == []


def test_an_ogg_chain_may_change_codec(hear):
    heard = hear(encode(tone(1), "ogg", "flac") + encode(tone(1, hz=880), "ogg", "libopus"))
    assert (heard.seconds, heard.skipped) == (2, [])
    assert level(heard.samples, 1.2, 1.8, 880) > 0.25


def test_cover_art_tags_and_padding_are_not_audio_or_damage(hear):
    picture = b"\0image/png\0\3\0\xff\xd8\xff\xe0" + bytes(60)
    frames = b"APIC" + struct.pack(">IH", len(picture), 0) + picture + b"TIT2\0\0\0\4\0\0\3\xe9\xe8\xff"
    tag = b"ID3\3\0\0" + struct.pack(">I", len(frames)) + frames
    mp3 = encode(tone(2), "mp3", "libmp3lame", id3v2_version="0")
    for ending in (b"", b"TAG" + b"x" * 125, b"APETAGEX" + b"x" * 9000, bytes(9000)):
        heard = hear(tag + mp3 + ending)
        assert (heard.seconds, heard.skipped) == (pytest.approx(2, abs=0.1), [])


@pytest.mark.parametrize(
    ("container", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("matroska", "flac"), ("mp4", "aac")]
)
def test_a_title_that_is_not_utf8_changes_nothing(hear, container, codec):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        output.metadata["title"] = "Cafe talk"
        write_track(output, add_track(output, codec, 16_000, "mono"), tone(1))
    clean = file.getvalue()
    saved = clean.replace(b"Cafe talk", "Café talk".encode("cp1252"))
    assert saved != clean
    assert np.array_equal(hear(saved).samples, hear(clean).samples)


def test_the_default_track_is_chosen(hear):
    samples = hear(film((440, False), (880, True), (1320, False))).samples
    assert level(samples, 0.2, 0.8, 880) > 0.25


@pytest.mark.parametrize("container", ["matroska", "mp4"])
def test_sound_that_starts_after_the_picture_keeps_its_time(hear, container):
    heard = hear(film((440, True), start_s=1.5, container=container))
    assert level(heard.samples, 0, 1.4) < 0.01 < 0.25 < level(heard.samples, 1.6, 2.4)
    assert heard.skipped == []


@pytest.mark.parametrize(
    ("demuxer", "hint"),
    [
        ("mulaw", "call.ul"),
        ("mulaw", "audio/basic"),
        ("alaw", "CALL.ALAW audio/x-raw"),
        ("alaw", "a audio/PCMA"),
    ],
)
def test_headerless_g711_needs_a_hint_and_content_beats_the_hint(hear, demuxer, hint):
    data = encode(tone(1, 8_000), demuxer, f"pcm_{demuxer}", 8_000)
    assert level(hear(data, hint=hint).samples, 0, 1) == pytest.approx(0.3, abs=0.01)
    np.testing.assert_array_equal(hear(encode(PCM), hint=hint).samples, PCM)
    with pytest.raises(BadAudio):
        hear(data, hint="dr.al on a-law.wav")


@pytest.mark.parametrize("num_samples", [0, 1])
@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *[(container, "pcm_s16le") for container in ("wav", "w64", "caf")],
        *[(container, "pcm_s16be") for container in ("aiff", "au")],
        *[(container, "libopus") for container in ("ogg", "webm")],
        ("flac", "flac"),
        ("mp3", "libmp3lame"),
    ],
)
def test_a_valid_file_with_next_to_no_samples_is_not_an_error(hear, container, codec, num_samples):
    heard = hear(encode(np.zeros(num_samples), container, codec))
    assert heard.seconds < 0.05
    assert heard.skipped == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"Dear reader, this is text.\n" * 50, "not audio"),
        (lambda: encode(tone(2), "webm", "libopus")[1024:], "not audio"),
        (lambda: film(container="mp4"), "no audio track"),
        (lambda: encode(tone(1), "ipod", "aac")[:2000], "index is missing"),
        (lambda: encode(tone(1), "wav", "dfpwm"), "codec is not supported"),
        (lambda: encode(tone(1), "wav")[:78], "cut off"),
        (lambda: encode(tone(1, 500, 50), rate=500), "500 Hz"),
        (lambda: with_channels(encode(tone(1)), 65), "65 channels"),
    ],
)
def test_a_refusal_names_the_cause(hear, data, cause):
    with pytest.raises(BadAudio, match=cause) as refusal:
        hear(data())
    assert refusal.value.param == "file"


@pytest.mark.parametrize("codec", ["aac", "libopus"])
def test_encrypted_audio_is_refused(hear, codec):
    keys = {"encryption_scheme": "cenc-aes-ctr", "encryption_key": "1f" * 16, "encryption_kid": "2e" * 16}
    with pytest.raises(BadAudio, match="encrypted"):
        hear(encode(tone(20), "mp4", codec, **keys))


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile {name}\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n",
        "[playlist]\nFile1={path}\n",
    ],
)
def test_a_playlist_is_not_followed(hear, tmp_path, playlist):
    private = tmp_path / "private.aac"
    private.write_bytes(encode(tone(1), "adts", "aac"))
    with pytest.raises(BadAudio, match="not audio"):
        hear(playlist.format(name=private.name, path=private).encode(), hint="list.m3u8")


def test_a_movie_that_refers_to_another_file_does_not_read_it(hear, tmp_path):
    private = tmp_path / "private.mov"
    movie = encode(tone(1), "mov", "pcm_s16le")
    private.write_bytes(movie)
    path = bytes(private).ljust(512, b"\0")
    alias = b"alis" + bytes(154) + struct.pack(">HH", 2, len(path)) + path + b"\xff\xff\0\0"
    at = movie.index(b"dref") + 12
    referring = bytearray(movie[:at] + struct.pack(">I", 4 + len(alias)) + alias + movie[at + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        at = movie.index(box, movie.rindex(b"moov")) - 4
        struct.pack_into(
            ">I", referring, at, int.from_bytes(movie[at : at + 4]) + len(referring) - len(movie)
        )
    with pytest.raises(BadAudio, match="None of the audio"):
        hear(referring)


def test_the_limit_is_exact(hear):
    assert hear(encode(np.zeros(32_000)), max_s=2).seconds == 2
    with pytest.raises(InvalidRequest, match="limit of 2 seconds"):
        hear(encode(np.zeros(32_001)), max_s=2)


def test_pauses_count_towards_the_limit(hear):
    opus = encode(tone(1), "webm", "libopus")
    spread = remux(opus, "webm", lambda packets: ((packet, 2 * at) for at, packet in enumerate(packets)))
    with pytest.raises(InvalidRequest, match="limit of 30 seconds"):
        hear(spread, max_s=30)


def test_a_header_that_claims_days_does_not_refuse_a_short_file(hear):
    m4a = bytearray(encode(tone(2), "ipod", "aac"))
    for box in (b"mvhd", b"mdhd"):
        struct.pack_into(">I", m4a, m4a.index(box) + 20, 0x7FFF_0000)
    flac = bytearray(encode(tone(2), "flac", "flac"))
    flac[22:26] = b"\xff" * 4
    webm = bytearray(encode(tone(2), "webm", "libopus"))
    struct.pack_into(">d", webm, webm.index(b"\x44\x89\x88") + 3, 1e9)
    for data in (m4a, flac, webm, with_data_size(encode(tone(2)), 10**9)):
        assert hear(data, max_s=5).seconds == pytest.approx(2, abs=0.1)


def test_a_header_that_claims_a_second_does_not_admit_hours(hear):
    bomb = bytearray(long_silence(13 * 3600))
    struct.pack_into(">d", bomb, bomb.index(b"\x44\x89\x88") + 3, 1000)
    with pytest.raises(InvalidRequest, match="limit of 43200 seconds"):
        hear(bomb)


@needs_shared
def test_the_forms_of_one_real_clip(hear):
    forms = {path.name: path.read_bytes() for path in (SHARED / "audio-forms").iterdir()}
    clip = hear(forms["same-24bit-48k.wav"]).samples
    for name, data in forms.items():
        outcome = name.split("-")[0]
        if outcome == "refused":
            with pytest.raises(BadAudio):
                hear(data)
        elif outcome != "words.txt":
            heard = hear(data)
            assert bool(heard.skipped) == (outcome == "most"), name
            if outcome != "empty":
                copies = 2 if outcome == "twice" else 1
                assert heard.seconds == pytest.approx(copies * len(clip) / 16_000, abs=0.1), name
                assert heard.samples.std() == pytest.approx(clip.std(), rel=0.1), name
