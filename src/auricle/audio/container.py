"""Opens a file by its content, with only the demuxers and codecs that recordings need."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import av
import av.logging
from av.container import InputContainer
from av.stream import Discard, Disposition

from auricle.audio.span import Span, check_wav_size, ends_within_ogg_page
from auricle.errors import BadAudio

# None of these is a playlist. MOV can refer to other files, but only with an option that stays off.
SIGNED_DEMUXERS = (
    "aiff,amr,ape,asf,au,avi,caf,dsf,dss,flac,flv,ircam,live_flv,matroska,mov,mpc,mpc8,mxf,nistsphere,nut,ogg,"
    "oma,qcp,rm,shn,sox,tak,tta,voc,w64,wav,wtv,wv"
)
# These have no signature, so headerless G.711 can be mistaken for them.
GUESSED_DEMUXERS = "aac,ac3,dts,dtshd,dv,eac3,loas,mlp,mp3,mpeg,mpegts,truehd"
CODEC_PREFIXES = (
    "aac", "ac3", "adpcm_", "alac", "amr", "ape", "atrac", "cook", "dca", "dsd_", "dss_sp", "eac3", "evrc",
    "flac", "g72", "gsm", "ilbc", "libopencore_amr", "mlp", "mp1", "mp2", "mp3", "mpc", "nellymoser", "opus",
    "pcm_", "qcelp", "qdm2", "real_", "s302m", "shorten", "sipr", "speex", "tak", "truehd", "truespeech",
    "tta", "vorbis", "wavpack", "wma",
)  # fmt: skip
CODECS = sorted(name for name in av.codecs_available if name.startswith(CODEC_PREFIXES))
OPTIONS = {
    "protocol_whitelist": "none",
    # Without it, probing would also decode video and cover art.
    "codec_whitelist": ",".join(CODECS),
    # Makes AVI read by its index, which keeps the timeline across damage.
    "fflags": "+sortdts",
    "indexmem": "65536",
    "threads": "1",
}
# Tags come in any encoding. PyAV 18 refuses a file for that unless told otherwise; 19 has no such option.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
# These headers count the samples. Other durations are guessed from the bit rate, or cover the video too.
COUNTED_FORMATS = {"aiff", "ape", "au", "caf", "flac", "tta", "wv"}
# In these a packet is short only where the file is cut off; in WAV, wherever the size is unknown.
PACKET_SIZED_FORMATS = {"avi", "flv", "mov", "mpeg", "mpegts"}
MAX_READ_ERRORS = 100


class Complaints(logging.Handler):
    """Counts the errors that FFmpeg logs: a demuxer gives no other sign of bytes that it steps over."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        logging.getLogger("libav").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.counts[record.name.removeprefix("libav.")] += 1


class Track:
    """The audio track that a player would choose. `headerless` is the demuxer to fall back on."""

    def __init__(self, file: Span, headerless: str, complaints: Complaints) -> None:
        if not file.num_bytes:
            raise BadAudio("The file is empty.")
        self.file = file
        self._wav = check_wav_size(file)
        self._complaints = complaints.counts
        self._complaints.clear()
        self._container = self._open(headerless)
        self._demuxer = self._container.format.name
        self.format = self._demuxer.split(",")[0]
        self.has_complained = self._demuxer in self._complaints
        self.is_cut_off = self.format == "ogg" and ends_within_ogg_page(file)
        self.stream = self._choose_stream()
        self.tick_s = float(self.stream.time_base or 0)
        self.start_s = (self._container.start_time or 0) / av.time_base
        self.stated_s = (self._container.duration or 0) / av.time_base or None
        """The whole file's duration, which may be a guess or a lie."""
        self._stated_bytes = (self.stated_s or 0) * (self.stream.codec_context.bit_rate or 0) / 8
        self._bytes_from_first_packet = 0

    def _open(self, headerless: str) -> InputContainer:
        options = {"format_whitelist": SIGNED_DEMUXERS, "ignore_length": f"{self._wav.is_understated:d}"}
        if not headerless or self.file.has_tag_at(0):
            options["format_whitelist"] += f",{GUESSED_DEMUXERS}"
        if self.file.peek(8, 4) == b"WAVE":
            # Looking for a surround stream hidden in the samples takes longer than decoding a short clip.
            options["max_probe_packets"] = "4"
        try:
            return self._open_as(None, **options)
        except MemoryError:
            raise
        except av.FFmpegError as error:
            if headerless:
                return self._open_as(headerless, sample_rate="8000")
            if self.file.peek(4, 4) == b"ftyp":
                raise BadAudio("The MP4 file's index is missing or damaged; it may be cut off.") from error
            raise BadAudio(
                "The file is not audio in a supported format, or its header is damaged."
            ) from error

    def _open_as(self, demuxer: str | None, **options: str) -> InputContainer:
        self.file.seek(0)
        return av.open(self.file, "r", demuxer, options=OPTIONS | options, **LENIENT_TAGS)

    def _choose_stream(self) -> av.AudioStream:
        streams = self._container.streams
        if not streams.audio:
            raise BadAudio("The file has no audio track.")
        decodable = [
            each for each in streams.audio if each.codec_context and each.codec_context.name in CODECS
        ]
        if not decodable:
            raise BadAudio("The audio track is encrypted, or its codec is not supported.")
        chosen = max(decodable, key=lambda stream: Disposition.default in stream.disposition)
        for stream in streams:
            if stream is not chosen:
                stream.discard = Discard.all
        chosen.codec_context.thread_count = 1
        return chosen

    @property
    def promised_s(self) -> float | None:
        """The length in the header, where a shorter track means that some of it is lost."""
        if self.format == "mp3":
            # A duration that is guessed from the file's size never needs more bytes than there are.
            return self.stated_s if self._stated_bytes > 1.02 * self._bytes_from_first_packet else None
        return self.stated_s if self.format in COUNTED_FORMATS else self._wav.promised_s

    def packets(self) -> Iterator[av.Packet]:
        packets = self._container.demux(self.stream)
        num_errors, is_short = 0, False
        while num_errors < MAX_READ_ERRORS:
            # Other files are read between two packets of this one.
            self._complaints.clear()
            try:
                packet = next(packets, None)
            except av.FFmpegError:
                packets = self._container.demux(self.stream)
                num_errors += 1
                self.has_complained = True
                continue
            has_complained = self._demuxer in self._complaints
            self.has_complained |= has_complained
            if packet is None:
                break
            # Now and then such a packet decodes, to noise.
            if packet.has_sidedata("encryption_info"):
                raise BadAudio("The audio track is encrypted.")
            if packet.size:
                num_errors, is_short = 0, packet.is_corrupt
                if not self._bytes_from_first_packet:
                    self._bytes_from_first_packet = self.file.num_bytes - (packet.pos or 0)
                yield packet
            elif has_complained:
                num_errors += 1
        is_hollow = self.stream.frames > 0 and not self._bytes_from_first_packet
        self.is_cut_off |= num_errors > 0 or is_hollow or (is_short and self.format in PACKET_SIZED_FORMATS)

    def close(self) -> None:
        self._container.close()
