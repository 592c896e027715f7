"""Opens a file by its content, with only the demuxers that recordings need, and finds its audio track."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import av
import av.logging
from av.stream import Discard

from auricle.errors import BadAudio

# None of these is a playlist. MOV can refer to other files, but only with an option that stays off.
DEMUXERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,dtshd,dv,eac3,flac,flv,ircam,live_flv,loas,matroska,mlp,"
    "mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,shn,sox,tak,truehd,tta,voc,w64,wav,wtv,wv"
)
OPTIONS = {
    "format_whitelist": DEMUXERS,
    "protocol_whitelist": "none",
    # Probing decodes a frame of every stream; this makes it give up on pictures before it allocates them.
    "max_pixels": "1",
    "indexmem": "65536",
    "threads": "1",
}
# Writers that cannot seek back leave the size of a WAV's data at 0, or near 2 or 4 GiB.
PLACEHOLDER_BYTES = 0x7FF0_0000
# These headers count the samples. Other durations are guessed from the bit rate, or cover the video too.
COUNTED_FORMATS = {"aiff", "ape", "caf", "flac", "mov", "tta", "wv"}


class Window:
    """A file read by position, since its descriptor's own offset is shared with another process."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._offset = 0
        self.num_bytes = os.fstat(fd).st_size

    def peek(self, offset: int, num_bytes: int) -> bytes:
        return os.pread(self._fd, num_bytes, offset) if offset < self.num_bytes else b""

    def read(self, num_bytes: int) -> bytes:
        data = self.peek(self._offset, num_bytes)
        self._offset += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self._offset, self.num_bytes)[whence]
        if offset < 0:
            return -1
        self._offset = offset
        return offset

    def tell(self) -> int:
        return self._offset


@dataclass(frozen=True)
class WavData:
    """What a WAV's header says of its samples, held against the file."""

    is_understated: bool = False
    promised_s: float | None = None


def inspect_wav(file: Window) -> WavData:
    if file.peek(0, 4) != b"RIFF" or file.peek(8, 4) != b"WAVE":
        return WavData()
    offset, bytes_per_s = 12, 0
    for _ in range(64):
        name, size, rate_field = struct.unpack("<4sI8xI", file.peek(offset, 20).ljust(20, b"\0"))
        offset += 8 + size + size % 2
        if name == b"fmt ":
            bytes_per_s = rate_field
        elif name == b"data" and offset > file.num_bytes + 1:
            return WavData(
                promised_s=size / bytes_per_s if bytes_per_s and size < PLACEHOLDER_BYTES else None
            )
        elif name == b"data":
            # Some writers leave out the byte that pads an odd size.
            return WavData(is_understated=not any(_ends_samples(file, offset - pad) for pad in {0, size % 2}))
    return WavData()


def _ends_samples(file: Window, offset: int) -> bool:
    """Whether the file goes on with nothing, a tag or a chunk."""
    header = file.peek(offset, 8)
    if len(header) < 8 or header.startswith((b"ID3", b"TAG")):
        return True
    name, size = struct.unpack("<4sI", header)
    return all(32 <= letter < 127 for letter in name) and offset + 8 + size <= file.num_bytes + 1


def _num_complaints() -> int:
    return av.logging.get_last_error()[0]


class Track:
    """The audio track that a player would choose."""

    def __init__(self, file: Window, headerless: str) -> None:
        if not file.num_bytes:
            raise BadAudio("The file is empty.")
        self.file = file
        self._wav = inspect_wav(file)
        complaints = _num_complaints()
        self._container = self._open(headerless)
        self.has_complained = _num_complaints() > complaints
        """Whether FFmpeg has logged an error: a demuxer gives no other sign of bytes that it steps over."""
        self.ended_badly = False
        self.format = self._container.format.name.split(",")[0]
        self.start_s = (self._container.start_time or 0) / av.time_base
        self.stream = self._choose_stream()

    def _open(self, headerless: str) -> av.container.InputContainer:
        try:
            return self._open_as(None, {"ignore_length": str(int(self._wav.is_understated))})
        except av.FFmpegError as error:
            if headerless:
                return self._open_as(headerless, {"format_whitelist": headerless, "sample_rate": "8000"})
            if self.file.peek(4, 4) == b"ftyp" and not isinstance(error, MemoryError):
                raise BadAudio("The MP4 file's index is missing or damaged; it may be unfinished.") from error
            raise BadAudio(
                "The file is not audio in a supported format, or its header is damaged."
            ) from error

    def _open_as(self, demuxer: str | None, options: dict[str, str]) -> av.container.InputContainer:
        self.file.seek(0)
        return av.open(self.file, "r", demuxer, options=OPTIONS | options, metadata_errors="ignore")

    def _choose_stream(self) -> av.AudioStream:
        streams = self._container.streams
        if not streams.audio:
            raise BadAudio("The file has no audio track.")
        decodable = [stream for stream in streams.audio if stream.codec_context is not None]
        if not decodable:
            raise BadAudio("The audio track's codec is not supported.")
        chosen = max(decodable, key=lambda stream: bool(stream.disposition & stream.disposition.default))
        for stream in streams:
            if stream is not chosen:
                stream.discard = Discard.all
        chosen.codec_context.thread_count = 1
        return chosen

    @property
    def promised_s(self) -> float | None:
        """The length in the header, where a shorter track means that some of it is lost."""
        # An MP3 starts after zero only when it has the header that counts its frames.
        is_counted = self.format in COUNTED_FORMATS or (self.format == "mp3" and self.stream.start_time)
        if is_counted and self.stream.duration and self.stream.time_base:
            return float(self.stream.duration * self.stream.time_base)
        return self._wav.promised_s

    def packets(self) -> Iterator[av.Packet]:
        packets = self._container.demux(self.stream)
        while True:
            complaints = _num_complaints()
            try:
                packet = next(packets, None)
            except av.FFmpegError:
                self.ended_badly = True
                return
            has_complained = _num_complaints() > complaints
            self.has_complained |= has_complained
            if packet is not None and packet.size:
                yield packet
            else:
                self.ended_badly |= has_complained
                if packet is None:
                    return

    def close(self) -> None:
        self._container.close()
