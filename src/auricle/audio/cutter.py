"""Cuts a stream of samples, at pauses, into pieces that a model takes whole.

A piece is contiguous audio. All that is left out is long stretches in which nothing sounds like speech.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from auricle.audio.spool import Samples
from auricle.audio.vad import FRAME_S, FRAME_SAMPLES, Probabilities, VoiceDetector

# A frame below this share of the threshold is certainly not speech.
DOUBT = 0.4
# Frames at the threshold that make a piece worth transcribing: fewer than the shortest word has.
SURE_FRAMES = 3
# The onset of a hum passes for a few frames of speech, but unlike a word it then keeps its loudness.
PLAIN_FRAMES = 12
STEADY_FRAMES = 24
STEADY_VARIATION = 0.08
# A cut is judged by the voice within this many frames around it, so the middle of the longest pause wins.
PAUSE_FRAMES = 41
MIN_TAIL_FRAMES = 64
PEEK_SAMPLES = 24 * FRAME_SAMPLES

# The voice lingers through a brief pause, which shows as frames far quieter than those nearby.
NEARBY_FRAMES = 12
HUSH_SHARE = 0.04
# A shorter gap is a consonant.
MIN_PAUSE_FRAMES = 4
ONSET_LAG_FRAMES = 1

NORMAL_RMS = (0.01, 2.0)
LEVELLED_RMS = 0.1


def frames_in(seconds: float) -> int:
    return round(seconds / FRAME_S)


@dataclass(frozen=True)
class CutRules:
    window_samples: int
    """A recording no longer than this stays whole, unless `silence_s` is set."""
    min_s: float
    max_s: float
    """Unbroken speech is cut at the best pause between the two."""
    threshold: float = 0.5
    padding_s: float = 0.5
    """Kept on each side of a stretch that is left out."""
    silence_s: float | None = None
    """A pause this long always ends a piece."""

    @property
    def silence_frames(self) -> int:
        return frames_in(3.0 if self.silence_s is None else max(self.silence_s, 0.2))

    @property
    def horizon_frames(self) -> int:
        """How far a cut looks ahead."""
        return frames_in(self.max_s) + max(self.silence_frames, MIN_TAIL_FRAMES)

    @property
    def held_samples(self) -> int:
        """The most that a cutter holds between calls."""
        return max(self.window_samples, (self.horizon_frames + 1) * FRAME_SAMPLES)

    def is_speech(self, voice: Probabilities) -> bool:
        return bool(np.count_nonzero(voice >= self.threshold) >= SURE_FRAMES)

    def may_be_speech(self, voice: Probabilities) -> NDArray[np.bool_]:
        return voice >= DOUBT * self.threshold


@dataclass(frozen=True)
class Piece:
    start_sample: int
    samples: Samples
    voice: Probabilities | None
    """None for a whole recording, which is heard only as far as its first speech."""


class Cutter:
    """The pieces do not depend on how the samples are split between calls."""

    def __init__(self, rules: CutRules) -> None:
        self._rules = rules
        self._detector = VoiceDetector()
        self._may_stay_whole = rules.silence_s is None
        self._start_sample = 0
        self._samples = np.zeros(0, np.float32)
        self._voice = np.zeros(0, np.float32)

    def feed(self, samples: Samples) -> list[Piece]:
        self._samples = np.concatenate([self._samples, samples], dtype=np.float32)
        if self._may_stay_whole:
            if len(self._samples) <= self._rules.window_samples:
                return []
            self._may_stay_whole, samples = False, self._samples
        self._hear(self._detector.feed(samples))
        return self._cut(ended=False)

    def finish(self) -> list[Piece]:
        if not self._may_stay_whole:
            self._hear(self._detector.flush())
            return self._cut(ended=True)
        for start in range(0, len(self._samples), PEEK_SAMPLES):
            self._hear(self._detector.feed(self._samples[start : start + PEEK_SAMPLES]))
            if np.count_nonzero(self._voice >= self._rules.threshold) >= PLAIN_FRAMES:
                break
        return [Piece(0, level(self._samples), None)] if self._holds_speech(self._voice) else []

    def _holds_speech(self, voice: Probabilities) -> bool:
        sure = np.flatnonzero(voice >= self._rules.threshold)
        if len(sure) >= PLAIN_FRAMES or not self._rules.is_speech(voice):
            return len(sure) >= PLAIN_FRAMES
        rms = _frame_rms(
            self._samples[sure[SURE_FRAMES - 1] * FRAME_SAMPLES :][: STEADY_FRAMES * FRAME_SAMPLES]
        )
        return not len(rms) or _smooth(rms, 5).std() > STEADY_VARIATION * rms.mean()

    def _hear(self, voice: Probabilities) -> None:
        self._voice = np.concatenate([self._voice, voice])

    def _cut(self, ended: bool) -> list[Piece]:
        pieces = []
        while self._skip_to_voice() and (stop := self._next_stop(ended)):
            if self._holds_speech(self._voice[:stop]):
                samples = level(self._samples[: stop * FRAME_SAMPLES])
                pieces.append(Piece(self._start_sample, samples, self._voice[:stop]))
            self._drop(stop)
        return pieces

    def _skip_to_voice(self) -> bool:
        voiced = np.flatnonzero(self._rules.may_be_speech(self._voice))
        first = int(voiced[0]) if len(voiced) else len(self._voice)
        self._drop(max(0, first - frames_in(self._rules.padding_s)))
        return len(voiced) > 0

    def _next_stop(self, ended: bool) -> int | None:
        """The frame at which the next piece ends, or None until more has been heard."""
        rules = self._rules
        voice, max_frames = self._voice[: rules.horizon_frames], frames_in(rules.max_s)
        padding = frames_in(rules.padding_s)
        spans = runs(rules.may_be_speech(voice))
        for (_, stop), resumes in zip(spans, [*spans[1:, 0], len(voice)], strict=True):
            if stop <= max_frames and resumes - stop >= rules.silence_frames:
                return min(int(stop) + min(padding, rules.silence_frames // 2), max_frames)
        if len(voice) < rules.horizon_frames and not ended:
            return None
        if len(voice) < rules.horizon_frames and spans[-1, 1] <= max_frames:
            return min(int(spans[-1, 1]) + padding, len(voice), max_frames)
        last = min(max_frames, len(voice) - MIN_TAIL_FRAMES)
        return best_pause(self._samples, voice, min(frames_in(rules.min_s), last - 1), last)

    def _drop(self, frames: int) -> None:
        self._start_sample += frames * FRAME_SAMPLES
        self._samples, self._voice = self._samples[frames * FRAME_SAMPLES :], self._voice[frames:]


def runs(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """[runs, 2]: where each run of true values starts and stops."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def speech_spans(samples: Samples, is_voiced: NDArray[np.bool_]) -> NDArray[np.floating]:
    """[spans, 2]: the stretches between pauses, in seconds."""
    rms = _frame_rms(samples)
    nearby = sliding_window_view(np.pad(rms, NEARBY_FRAMES), 2 * NEARBY_FRAMES + 1).max(axis=1)
    spans = runs(is_voiced[: len(rms)] & (rms > HUSH_SHARE * nearby))
    if len(spans):
        pauses = np.flatnonzero(spans[1:, 0] - spans[:-1, 1] >= MIN_PAUSE_FRAMES)
        spans = np.stack([spans[[0, *pauses + 1], 0] - ONSET_LAG_FRAMES, spans[[*pauses, -1], 1]], axis=1)
    return spans.clip(0) * FRAME_S


def best_pause(samples: Samples, voice: Probabilities, first: int, last: int) -> int:
    """The frame in [first, last) before which a cut harms least. Where nobody pauses, loudness decides."""
    rms = _frame_rms(samples[: len(voice) * FRAME_SAMPLES])
    loudness = _smooth(rms, 5) / (rms.mean() + 1e-9)
    harm = _smooth(voice, PAUSE_FRAMES)[first:last] + 0.3 * loudness[first:last]
    return first + int(harm.argmin())


def level(samples: Samples) -> Samples:
    """Scales very quiet or very loud speech in place. Speech at a normal level is left as it is."""
    rms = np.sort(_frame_rms(samples))[-4:][0]  # The loudest few frames may be a click.
    if rms == 0 or NORMAL_RMS[0] <= rms <= NORMAL_RMS[1]:
        return samples
    return np.clip((samples - samples.mean()) * (LEVELLED_RMS / rms), -1, 1, out=samples)


def _frame_rms(samples: Samples) -> NDArray[np.float32]:
    return samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES).std(axis=1)


def _smooth(values: NDArray[np.float32], frames: int) -> NDArray[np.floating]:
    weights = np.bartlett(frames + 2)[1:-1]
    return np.convolve(np.pad(values, frames // 2, mode="edge"), weights / weights.sum(), mode="valid")
