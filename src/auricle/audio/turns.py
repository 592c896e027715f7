"""Finds where a speaker's turns begin and end in live audio."""

from dataclasses import dataclass

from auricle.audio import SAMPLE_RATE
from auricle.audio.cutter import SURE_FRAMES
from auricle.audio.spool import Samples
from auricle.audio.vad import FRAME_SAMPLES, VoiceDetector

# Speech goes on until a frame falls below this share of the threshold.
RELEASE = 0.7


@dataclass(frozen=True)
class TurnRules:
    threshold: float
    padding_s: float
    """Kept before a turn's first speech."""
    silence_s: float
    """A pause this long ends a turn, and is a part of it."""


@dataclass(frozen=True)
class Edge:
    begins: bool
    sample: int


class TurnDetector:
    """Its edges alternate, and do not depend on how the samples are split between calls."""

    def __init__(self, rules: TurnRules, first_sample: int) -> None:
        self.rules = rules
        self._detector = VoiceDetector()
        self._heard_to = first_sample
        self._in_turn = False
        self._sure_frames = 0
        # Where the speech that may begin a turn set in, or the pause that may end one.
        self._changed_at: int | None = None

    def feed(self, samples: Samples) -> list[Edge]:
        edges = []
        for voice in self._detector.feed(samples).tolist():
            self._heard_to += FRAME_SAMPLES
            if edge := (self._await_end if self._in_turn else self._await_speech)(voice):
                self._in_turn, self._sure_frames, self._changed_at = edge.begins, 0, None
                edges.append(edge)
        return edges

    def _await_speech(self, voice: float) -> Edge | None:
        if voice < RELEASE * self.rules.threshold:
            self._sure_frames, self._changed_at = 0, None
        elif voice >= self.rules.threshold:
            self._sure_frames += 1
            onset = self._note_change()
            if self._sure_frames == SURE_FRAMES:
                return Edge(True, onset - round(self.rules.padding_s * SAMPLE_RATE))
        return None

    def _await_end(self, voice: float) -> Edge | None:
        if voice >= self.rules.threshold:
            self._changed_at = None
        elif voice < RELEASE * self.rules.threshold:
            pause_samples = self._heard_to - self._note_change()
            if pause_samples >= self.rules.silence_s * SAMPLE_RATE:
                return Edge(False, self._heard_to)
        return None

    def _note_change(self) -> int:
        if self._changed_at is None:
            self._changed_at = self._heard_to - FRAME_SAMPLES
        return self._changed_at
