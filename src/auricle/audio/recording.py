"""Decodes one file to blocks of samples on its true timeline. This runs only in a decoder process.

Every loop here yields often, if only an empty block, so that the process can turn to another recording.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain, pairwise

import av
import numpy as np

from auricle.audio import SAMPLE_RATE
from auricle.audio.container import Complaints, Track
from auricle.audio.gaps import JITTER_S, MAX_PACKET_S, Gap, gap_finder, packet_s
from auricle.audio.mono import MAX_BLOCK_SAMPLES, Converter
from auricle.audio.span import Span, holds_only_headers, links
from auricle.audio.spool import Samples
from auricle.audio.wire import Skipped, Status
from auricle.errors import BadAudio

NO_SAMPLES = np.empty(0, np.float32)
PACKETS_PER_PAUSE = 1024
# Packets hold a little more than they decode to: the encoder's delay and padding.
PADDING_S = 1.0
MAX_SKIPPED = 100
DAMAGED, CUT_OFF = "the audio is damaged", "the file is cut off"


def decode(
    file: Span, max_s: float, headerless: str, complaints: Complaints, status: Status
) -> Generator[Samples, None, None]:
    """Keeps `status` up to date as it goes."""

    def open_track(link: Span) -> Track:
        return Track(link, headerless, complaints)

    # Reading packets without decoding them finds the length in seconds, whatever the header claims.
    expected_s = 0.0
    for track in _tracks(file, open_track):
        expected_s += (yield from _measure(track, max_s + PADDING_S - expected_s)) if track else 0
        status.too_long = expected_s > max_s + PADDING_S
        if status.too_long:
            return
        yield NO_SAMPLES
    status.expected_s = expected_s or None

    timeline = Timeline(status.skipped)
    for track in _tracks(file, open_track):
        for samples in timeline.play(track):
            status.too_long = timeline.num_samples > max_s * SAMPLE_RATE
            if status.too_long:
                return
            yield samples
    if status.skipped and not timeline.has_sound:
        raise BadAudio("None of the audio can be decoded: it is damaged, cut off or encrypted.")


def _tracks(file: Span, open_track: Callable[[Span], Track]) -> Iterator[Track | None]:
    """None stands for a later link of a chain that does not open."""
    for index, link in enumerate(links(file)):
        try:
            track = open_track(link)
        except BadAudio:
            if holds_only_headers(link):
                continue
            if not index:
                raise
            yield None
        else:
            with closing(track):
                yield track


def _measure(track: Track, max_s: float) -> Generator[Samples, None, float]:
    total_s, last_pts = 0.0, None
    for index, packet in enumerate(track.packets(), 1):
        if packet.duration:
            total_s += packet_s(packet, track)
        elif packet.pts is not None and last_pts is not None:
            step_s = (packet.pts - last_pts) * track.tick_s
            total_s += step_s if 0 < step_s <= MAX_PACKET_S else 0
        last_pts = packet.pts
        if total_s > max_s:
            break
        if index % PACKETS_PER_PAUSE == 0:
            yield NO_SAMPLES
    return total_s


def _steps_back(packet: av.Packet, following: av.Packet) -> bool:
    return packet.pts is not None and following.pts is not None and following.pts < packet.pts


class Timeline:
    """Lays sound end to end, with silence where some is missing."""

    def __init__(self, skipped: list[Skipped]) -> None:
        self.num_samples = 0
        self.has_sound = False
        self._skipped = skipped
        self._clock_s = 0.0
        self._converter: Converter | None = None

    def play(self, track: Track | None) -> Iterator[Samples]:
        if track is None:
            self._report(self._clock_s, DAMAGED)
        for samples in self._play(track) if track else [NO_SAMPLES]:
            self.num_samples += len(samples)
            yield samples

    def _play(self, track: Track) -> Iterator[Samples]:
        start_s, codec, gaps = self._clock_s, track.stream.codec_context, gap_finder(track)
        # The empty packet drains the codec.
        drain = av.Packet()
        for packet, following in pairwise(chain(track.packets(), [drain, drain])):
            try:
                frames = codec.decode(packet)
            except MemoryError:
                raise
            except av.FFmpegError:
                if packet is not drain:
                    gaps.lose(packet)
                frames = []
            if not frames:
                yield NO_SAMPLES
                continue
            pts = None if _steps_back(packet, following) else frames[0].pts
            length_s = sum(frame.samples / frame.rate for frame in frames)
            if packet is not drain and (gap := gaps.keep(packet, pts, length_s)):
                yield from self._fill(gap)
            self.has_sound = True
            self._clock_s += length_s
            for frame in frames:
                if self._converter is None or not self._converter.write(frame):
                    yield from self._flush()
                    self._converter = Converter(frame)
                if self._converter.has_batch:
                    yield from self._converter.read()
        yield from self._flush()
        self._finish(track, start_s, gaps.ends_in_damage)

    def _flush(self) -> Iterator[Samples]:
        if self._converter is not None:
            yield from self._converter.read(last=True)
            self._converter = None

    def _fill(self, gap: Gap) -> Iterator[Samples]:
        yield from self._flush()
        if gap.is_damage:
            self._report(self._clock_s + gap.length_s, DAMAGED)
        self._clock_s += gap.length_s
        while (num_missing := round(self._clock_s * SAMPLE_RATE) - self.num_samples) > 0:
            yield np.zeros(min(num_missing, MAX_BLOCK_SAMPLES), np.float32)

    def _finish(self, track: Track, start_s: float, ends_in_damage: bool) -> None:
        played_s = self._clock_s - start_s
        if track.promised_s and track.promised_s > played_s + JITTER_S:
            self._report(start_s + track.promised_s, CUT_OFF)
        elif track.is_cut_off or ends_in_damage:
            is_known = track.stated_s and track.stated_s > played_s + JITTER_S
            end_s = start_s + track.stated_s if track.stated_s and is_known else None
            self._report(end_s, CUT_OFF if track.is_cut_off else DAMAGED)

    def _report(self, end_s: float | None, reason: str) -> None:
        """From now to `end_s`. Stretches that nearly touch are joined, and so are all past the limit."""
        start_s = self._clock_s
        if self._skipped:
            last = self._skipped[-1]
            is_near = last.end_s is not None and start_s - last.end_s < JITTER_S
            if is_near or len(self._skipped) == MAX_SKIPPED:
                start_s = self._skipped.pop().start_s
        self._skipped.append(Skipped(round(start_s, 3), None if end_s is None else round(end_s, 3), reason))
