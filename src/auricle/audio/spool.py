"""Decoded samples wait on disk, in one unnamed file that the engine's process reads window by window.

So a recording costs no memory while it waits, crosses to the engine without being pickled, survives a
restart of the engine, and leaves nothing behind however the process ends.
"""

import heapq
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from auricle.budget import Budget, Reservation

Samples = NDArray[np.float32]
"""Mono, 16 kHz, finite, nominally within [-1, 1]."""

SAMPLE_BYTES = 4
BLOCK_SAMPLES = 2**16
BLOCK_BYTES = BLOCK_SAMPLES * SAMPLE_BYTES
# Rewriting blocks is cheaper than growing the file again, so an idle spool keeps this many.
KEPT_BLOCKS = 128


@dataclass(eq=False)
class Clip:
    """Where one recording lies in the spool."""

    blocks: list[int] = field(default_factory=list)
    num_samples: int = 0
    first_sample: int = 0
    """Where it begins within the blocks."""

    def part(self, start: int, stop: int) -> "Clip":
        """A clip of its own to read, for as long as this one is in the spool."""
        return Clip(self.blocks, min(stop, self.num_samples) - start, self.first_sample + start)

    def read(self, spool_fd: int, start: int, stop: int) -> Samples:
        samples = np.zeros(stop - start, np.float32)
        for offset_bytes, part in self._locate(samples, start):
            os.preadv(spool_fd, [part.data], offset_bytes)
        return samples

    def read_blocks(self, spool_fd: int) -> Iterator[Samples]:
        for start in range(0, self.num_samples, BLOCK_SAMPLES):
            yield self.read(spool_fd, start, min(start + BLOCK_SAMPLES, self.num_samples))

    def _locate(self, samples: Samples, start: int) -> Iterator[tuple[int, Samples]]:
        """Splits `samples`, which begin at sample `start` of the clip, at the edges of blocks."""
        done = 0
        while done < len(samples):
            index, within = divmod(self.first_sample + start + done, BLOCK_SAMPLES)
            part = samples[done : done + BLOCK_SAMPLES - within]
            yield self.blocks[index] * BLOCK_BYTES + within * SAMPLE_BYTES, part
            done += len(part)


class Spool:
    def __init__(self, disk: Budget) -> None:
        self._disk = disk
        self._reservations: dict[Clip, Reservation] = {}
        self._file = tempfile.TemporaryFile(prefix="auricle-", buffering=0)  # noqa: SIM115
        self._num_blocks = 0
        self._free_blocks: list[int] = []

    def fileno(self) -> int:
        return self._file.fileno()

    @contextmanager
    def clip(self) -> Iterator[Clip]:
        """An empty clip to `append` to, whose blocks return to the spool on leaving."""
        clip = Clip()
        self._reservations[clip] = self._disk.reserve()
        try:
            yield clip
        finally:
            self._reservations.pop(clip).release()
            self._release(clip.blocks)

    def append(self, clip: Clip, samples: Samples) -> None:
        while len(clip.blocks) * BLOCK_SAMPLES < clip.num_samples + len(samples):
            self._reservations[clip].resize((len(clip.blocks) + 1) * BLOCK_BYTES)
            clip.blocks.append(self._take_block())
        for offset_bytes, part in clip._locate(np.ascontiguousarray(samples, np.float32), clip.num_samples):
            if os.pwrite(self.fileno(), part.data, offset_bytes) < part.nbytes:
                raise OSError("The disk that holds the spool is full.")
        clip.num_samples += len(samples)

    def close(self) -> None:
        self._file.close()

    def _take_block(self) -> int:
        if self._free_blocks:
            return heapq.heappop(self._free_blocks)
        self._num_blocks += 1
        return self._num_blocks - 1

    def _release(self, blocks: list[int]) -> None:
        for block in blocks:
            heapq.heappush(self._free_blocks, block)
        if len(self._free_blocks) == self._num_blocks > KEPT_BLOCKS and not self._file.closed:
            self._file.truncate(0)
            self._num_blocks, self._free_blocks = 0, []
