"""Live audio, gathered in the spool until a pause, a commit or its own length makes it a turn."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

from auricle.audio import SAMPLE_RATE
from auricle.audio.cutter import best_pause
from auricle.audio.spool import Clip, Samples, Spool
from auricle.audio.turns import TurnDetector, TurnRules
from auricle.audio.vad import FRAME_SAMPLES, detect_voice, off_loop

# Whoever leaves the turns to the detector expects text as they go, even if they never pause.
MAX_DETECTED_S = 60
# A turn that reaches its bound ends at the best pause among this many of its last samples.
SEARCH_SAMPLES = 6 * SAMPLE_RATE
# What stays of a buffer that has filled with silence: the longest padding, and the onset of a word.
KEPT_SAMPLES = 11 * SAMPLE_RATE


@dataclass(frozen=True)
class Turn:
    first_sample: int
    """Counted over all the audio that was appended."""
    clip: Clip
    release: Callable[[], None]


class Listener(Protocol):
    async def speech_started(self, sample: int) -> None: ...

    async def speech_stopped(self, sample: int) -> None: ...

    async def committed(self, turn: Turn) -> None:
        """The turn is the listener's to release."""


class TurnBuffer:
    """The turns do not depend on how the samples are split between calls."""

    def __init__(self, spool: Spool, max_s: float, listener: Listener) -> None:
        self.is_speaking = False
        self._spool, self._max_s, self._listener = spool, max_s, listener
        self._detector: TurnDetector | None = None
        self._open = self._empty_turn(0)

    @property
    def num_samples(self) -> int:
        return self._open.clip.num_samples

    @property
    def _end_sample(self) -> int:
        return self._open.first_sample + self.num_samples

    @property
    def _max_samples(self) -> int:
        return round(min(self._max_s, MAX_DETECTED_S if self._detector else self._max_s) * SAMPLE_RATE)

    async def follow(self, rules: TurnRules | None) -> None:
        """Without rules, only a commit or the bound ends a turn."""
        if rules is None:
            self._detector, self.is_speaking = None, False
        elif self._detector:
            self._detector.rules = rules
        else:
            # What is buffered may hold speech, so the new detector hears it first.
            unheard, self._open = self._open, self._empty_turn(self._open.first_sample)
            self._detector = TurnDetector(rules, unheard.first_sample)
            try:
                for samples in unheard.clip.read_blocks(self._spool.fileno()):
                    await self.append(samples)
            finally:
                unheard.release()

    async def append(self, samples: Samples) -> None:
        while len(samples):
            room = self._max_samples - self.num_samples
            part, samples = samples[:room], samples[room:]
            self._spool.append(self._open.clip, part)
            for edge in await off_loop(self._detector.feed, part) if self._detector else ():
                await (self._begin if edge.begins else self._end)(edge.sample)
            if self.num_samples == self._max_samples:
                await self._make_room()

    async def commit(self) -> None:
        await self._listener.committed(self._take_all())

    async def end_speech(self) -> None:
        """For when no more audio will come."""
        if self.is_speaking:
            await self._end(self._end_sample)

    def clear(self) -> None:
        self._take_all().release()

    def close(self) -> None:
        self._open.release()

    async def _begin(self, sample: int) -> None:
        if sample > self._open.first_sample:
            self._take_until(sample).release()
        self.is_speaking = True
        await self._listener.speech_started(self._open.first_sample)

    async def _end(self, sample: int) -> None:
        self.is_speaking = False
        await self._listener.speech_stopped(sample)
        await self._listener.committed(self._take_until(sample))

    async def _make_room(self) -> None:
        if self._detector and not self.is_speaking:
            self._take_until(self._end_sample - min(KEPT_SAMPLES, self.num_samples // 2)).release()
            return
        start = max(self.num_samples - SEARCH_SAMPLES, self.num_samples // 2)
        tail = self._open.clip.read(self._spool.fileno(), start, self.num_samples)
        cut = self._open.first_sample + start + await off_loop(_best_cut, tail)
        if self.is_speaking:
            await self._end(cut)
            await self._begin(cut)
        else:
            await self._listener.committed(self._take_until(cut))

    def _take_all(self) -> Turn:
        self.is_speaking = False
        if self._detector:
            self._detector = TurnDetector(self._detector.rules, self._end_sample)
        return self._take_until(self._end_sample)

    def _take_until(self, sample: int) -> Turn:
        """What follows `sample` is copied, and stays as the buffer."""
        taken, rest = self._open, self._empty_turn(sample)
        length = sample - taken.first_sample
        with ExitStack() as on_failure:
            on_failure.callback(rest.release)
            for samples in taken.clip.part(length, self.num_samples).read_blocks(self._spool.fileno()):
                self._spool.append(rest.clip, samples)
            on_failure.pop_all()
        self._open = rest
        return Turn(taken.first_sample, taken.clip.part(0, length), taken.release)

    def _empty_turn(self, first_sample: int) -> Turn:
        held = ExitStack()
        return Turn(first_sample, held.enter_context(self._spool.clip()), held.close)


def _best_cut(samples: Samples) -> int:
    num_frames = len(samples) // FRAME_SAMPLES
    return best_pause(samples, detect_voice(samples)[:num_frames], 0, num_frames) * FRAME_SAMPLES
