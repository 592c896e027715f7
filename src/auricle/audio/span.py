"""What FFmpeg does not tell of a file's bytes: whether a WAV's size is true, and where Ogg streams end."""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

SEARCH_BYTES = 2**18
# Writers that cannot seek back leave the size of a WAV's data at 0, or near 2 or 4 GiB.
PLACEHOLDER_BYTES = 0x7FF0_0000
MAX_WAV_CHUNKS = 64
OGG_PAGE, OGG_FIRST_PAGE = b"OggS\0", b"OggS\0\2"
MAX_OGG_PAGE_BYTES = 65_307
MAX_HEADER_BYTES = 2**14
NO_SAMPLES = re.compile(
    rb"""(?xs)
      \xff[\xe0-\xff]..\0{9,32}(Xing|Info)\0\0\0.\0\0\0\0    # MP3: a Xing header that counts no frames
    | ^\x1aE\xdf\xa3(?!.*\x1fC\xb6u).*\x86.A_                # Matroska: an audio codec and no cluster
    | ^\.snd.{4}\0\0\0\0                                     # AU, CAF and Wave64: data of size 0
    | ^caff.*data\0{7}\x04
    | ^riff.*data.{12}\x18\0{7}
    """
)
TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICS")


class Span:
    """A range of a file, read by position because another process shares the descriptor's offset."""

    def __init__(self, fd: int, start: int, stop: int) -> None:
        self._fd = fd
        self._start = start
        self._offset = 0
        self.num_bytes = stop - start

    def part(self, start: int, stop: int) -> "Span":
        return Span(self._fd, self._start + start, self._start + stop)

    def peek(self, offset: int, num_bytes: int) -> bytes:
        num_bytes = min(num_bytes, self.num_bytes - offset)
        return os.pread(self._fd, num_bytes, self._start + offset) if num_bytes > 0 else b""

    def find(self, pattern: bytes, start: int) -> int | None:
        for offset in range(start, self.num_bytes, SEARCH_BYTES):
            if (index := self.peek(offset, SEARCH_BYTES + len(pattern)).find(pattern)) >= 0:
                return offset + index
        return None

    def has_tag_at(self, offset: int) -> bool:
        return self.peek(offset, 8).startswith(TAGS)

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
class WavSize:
    """The size in a WAV's header, held against the file."""

    is_understated: bool = False
    promised_s: float | None = None
    """Set when the file ends before its samples do."""


def check_wav_size(file: Span) -> WavSize:
    if file.peek(0, 4) not in (b"RIFF", b"RF64") or file.peek(8, 4) != b"WAVE":
        return WavSize()
    offset, bytes_per_s, long_size = 12, 0, 0
    for _ in range(MAX_WAV_CHUNKS):
        header = file.peek(offset, 24).ljust(24, b"\0")
        name, size = struct.unpack_from("<4sI", header)
        if name == b"fmt ":
            (bytes_per_s,) = struct.unpack_from("<I", header, 16)
        elif name == b"ds64":
            (long_size,) = struct.unpack_from("<Q", header, 16)
        elif name == b"data":
            is_known = bytes_per_s and (long_size or size < PLACEHOLDER_BYTES)
            size = long_size or size
            end = offset + 8 + size
            if end > file.num_bytes:
                return WavSize(promised_s=size / bytes_per_s if is_known else None)
            # Some writers leave out the byte that pads an odd size.
            return WavSize(is_understated=not any(_ends_samples(file, end + pad) for pad in {0, size % 2}))
        offset += 8 + size + size % 2
    return WavSize()


def _ends_samples(file: Span, offset: int) -> bool:
    """Whether the file goes on with nothing, a tag or a chunk."""
    header = file.peek(offset, 8)
    if len(header) < 8 or file.has_tag_at(offset):
        return True
    name, size = struct.unpack("<4sI", header)
    return all(32 <= letter < 127 for letter in name) and offset + 8 + size <= file.num_bytes + 1


def links(file: Span) -> Iterator[Span]:
    """The file, or each link of an Ogg chain: FFmpeg stops at a link with another codec, rate or layout."""
    start = offset = 0
    while file.peek(start, len(OGG_FIRST_PAGE)) == OGG_FIRST_PAGE:
        # A link begins with the first page of each of its streams.
        while file.peek(offset, len(OGG_FIRST_PAGE)) == OGG_FIRST_PAGE:
            offset = _ogg_page_end(file, offset)
        if (stop := file.find(OGG_FIRST_PAGE, offset)) is None:
            break
        yield file.part(start, stop)
        start = offset = stop
    yield file.part(start, file.num_bytes)


def holds_only_headers(file: Span) -> bool:
    """Whether it is a valid file without samples, which in some formats FFmpeg refuses to open."""
    if file.num_bytes > MAX_HEADER_BYTES:
        return False
    data = file.peek(0, file.num_bytes)
    if data.startswith(OGG_FIRST_PAGE):
        last_page = data.rfind(OGG_PAGE)
        has_position = any(data[last_page + 6 : last_page + 14])
        return last_page > 0 and not has_position and not ends_within_ogg_page(file)
    return NO_SAMPLES.search(data) is not None


def ends_within_ogg_page(file: Span) -> bool:
    tail = max(0, file.num_bytes - MAX_OGG_PAGE_BYTES)
    index = file.peek(tail, MAX_OGG_PAGE_BYTES).rfind(OGG_PAGE)
    return index < 0 or _ogg_page_end(file, tail + index) > file.num_bytes


def _ogg_page_end(file: Span, offset: int) -> int:
    num_segments = sum(file.peek(offset + 26, 1))
    return offset + 27 + num_segments + sum(file.peek(offset + 27, num_segments))
