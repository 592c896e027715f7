"""Decodes one file to blocks of samples on its true timeline. This runs only in a decoder process."""

from collections.abc import Generator, Iterator
from contextlib import closing

import av
import numpy as np

from auricle.audio import SAMPLE_RATE
from auricle.audio.container import Track, Window
from auricle.audio.mono import MAX_BLOCK_SAMPLES, Converter
from auricle.audio.spool import Samples
from auricle.audio.wire import Skipped, Status

NO_SAMPLES = np.empty(0, np.float32)
MAX_PACKET_S = 10.0
JITTER_S = 0.25
MAX_GAP_S = 600.0
MAX_SKIPPED = 100


def decode(fd: int, max_s: float, headerless: str, status: Status) -> Generator[Samples, None, None]:
    """Keeps `status` up to date. An empty block is a chance for the caller to do something else."""
    file = Window(fd)
    with closing(Track(file, headerless)) as track:
        status.expected_s = yield from measure(track, max_s + 1)
    status.too_long = status.expected_s > max_s + 1
    if status.too_long:
        return
    num_samples = 0
    with closing(Track(file, headerless)) as track:
        for samples in Timeline(track, status.skipped).blocks():
            num_samples += len(samples)
            status.too_long = num_samples > max_s * SAMPLE_RATE
            if status.too_long:
                return
            yield samples


def measure(track: Track, max_s: float) -> Generator[Samples, None, float]:
    tick_s = float(track.stream.time_base or 0)
    total_s = 0.0
    for index, packet in enumerate(track.packets(), 1):
        total_s += min((packet.duration or 0) * tick_s, MAX_PACKET_S)
        if total_s > max_s:
            break
        if index % 1024 == 0:
            yield NO_SAMPLES
    return total_s


class Timeline:
    def __init__(self, track: Track, skipped: list[Skipped]) -> None:
        self._track = track
        self._skipped = skipped
        self._converter: Converter | None = None
        self._clock_s = 0.0

    def blocks(self) -> Iterator[Samples]:
        codec = self._track.stream.codec_context
        tick_s = float(self._track.stream.time_base or 0)
        for packet in self._track.packets():
            try:
                frames = codec.decode(packet)
            except av.FFmpegError:
                gap_s = min((packet.duration or 0) * tick_s, MAX_PACKET_S)
                self._skipped.append(Skipped(self._clock_s, self._clock_s + gap_s, "damaged"))
                del self._skipped[MAX_SKIPPED:]
                self._clock_s += gap_s
                yield from self._flush()
                yield np.zeros(min(MAX_BLOCK_SAMPLES, round(gap_s * SAMPLE_RATE)), np.float32)
                continue
            for frame in frames:
                self._clock_s += frame.samples / frame.rate
                if self._converter is None or not self._converter.write(frame):
                    yield from self._flush()
                    self._converter = Converter(frame)
                if self._converter.has_batch:
                    yield from self._converter.read()
        yield from self._flush()

    def _flush(self) -> Iterator[Samples]:
        if self._converter is not None:
            yield from self._converter.read(last=True)
            self._converter = None
