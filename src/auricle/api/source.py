"""The forms in which a caller may hand over audio, brought to the one that a decoder takes."""

import asyncio
import io
import os
import stat
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import IO, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from auricle.api.background import in_background
from auricle.audio import SAMPLE_RATE
from auricle.audio.decoders import Skipped
from auricle.audio.spool import BLOCK_SAMPLES, Clip, Samples
from auricle.budget import Budget
from auricle.errors import BadAudio, InvalidRequest, TooLarge
from auricle.sizes import MiB, format_bytes

FileSource = str | os.PathLike[str] | bytes | IO[bytes]
AudioSource = FileSource | NDArray[np.floating]
"""A path, a file's bytes, an open binary file or pipe, or mono float samples at 16 kHz."""


class ArrayAudio:
    """Samples that the caller already holds, read like a decoded file."""

    def __init__(self, samples: NDArray[np.floating], max_s: float) -> None:
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise BadAudio("An array must be one channel of float samples at 16 kHz, within [-1, 1].", "file")
        self.skipped: list[Skipped] = []
        self.num_samples = 0
        self.expected_s: float | None = len(samples) / SAMPLE_RATE
        if len(samples) > max_s * SAMPLE_RATE:
            raise InvalidRequest(f"The audio is longer than the limit of {max_s:g} s.", "file")
        self._samples = samples

    async def __aiter__(self) -> AsyncIterator[Samples]:
        for start in range(0, len(self._samples), BLOCK_SAMPLES):
            block = self._samples[start : start + BLOCK_SAMPLES].astype(np.float32)
            if not np.isfinite(block).all():
                raise BadAudio("The samples hold NaN or infinity.", "file")
            self.num_samples += len(block)
            yield block
            await asyncio.sleep(0)


class SpooledAudio:
    """A live session's turn, which is in the spool already and within the limits."""

    def __init__(self, clip: Clip, spool_fd: int) -> None:
        self.skipped: list[Skipped] = []
        self.num_samples = 0
        self.expected_s: float | None = clip.num_samples / SAMPLE_RATE
        self._blocks = clip.read_blocks(spool_fd)

    async def __aiter__(self) -> AsyncIterator[Samples]:
        for block in self._blocks:
            self.num_samples += len(block)
            yield block


@asynccontextmanager
async def seekable_file(source: FileSource, disk: Budget, max_bytes: int) -> AsyncIterator[BinaryIO]:
    """A file on disk is read in place, from its start, whatever its size. All else is spooled."""
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            try:
                # Opening a named pipe waits for its writer.
                source = stack.enter_context(await in_background(_open, Path(source)))
            except OSError as error:
                raise BadAudio(f"The file cannot be opened: {error.strerror}.", "file") from error
        elif isinstance(source, bytes | bytearray | memoryview):
            source = io.BytesIO(source)
        elif not hasattr(source, "read") or isinstance(source, io.TextIOBase):
            raise BadAudio(
                "Audio must be a path, bytes, a file opened in binary mode or a numpy array.", "file"
            )
        if _is_on_disk(source):
            source.flush()
            yield cast(BinaryIO, source)
            return
        copy = stack.enter_context(tempfile.TemporaryFile(prefix="auricle-"))
        reservation = stack.enter_context(disk.reserve())
        in_memory = isinstance(source, io.BytesIO)
        while chunk := source.read(MiB) if in_memory else await in_background(source.read, MiB):
            if reservation.num_bytes + len(chunk) > max_bytes:
                raise TooLarge(f"The file is larger than the limit of {format_bytes(max_bytes)}.", "file")
            reservation.resize(reservation.num_bytes + len(chunk))
            copy.write(chunk)
            await asyncio.sleep(0)
        copy.flush()
        yield copy


def _open(path: Path) -> IO[bytes]:
    # Unbuffered: closing a buffer would wait for a thread that is still reading a pipe through it.
    return path.open("rb", buffering=0)


def _is_on_disk(file: IO[bytes]) -> bool:
    # Having a descriptor is not enough: a gzip file's holds other bytes than it reads.
    return isinstance(getattr(file, "raw", file), io.FileIO) and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
