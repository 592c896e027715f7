"""A piece of a recording while it waits in the spool, and one decoding of it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from auricle.audio import SAMPLE_RATE
from auricle.audio.cutter import CutRules, best_pause, frames_in, speech_spans
from auricle.audio.spool import Clip, Samples
from auricle.audio.vad import FRAME_S, FRAME_SAMPLES, Probabilities, detect_voice, off_loop
from auricle.engine.job import Opened, Token

# Within speech, a frame counts from this share of the threshold.
VOICED_SHARE = 0.7
# No token takes this much speech, not even one that is a whole number.
MAX_TOKEN_S = 1.5
MIN_WORD_FRAMES = 10


@dataclass
class Excerpt:
    rules: CutRules
    spool_fd: int
    clip: Clip
    start_sample: int
    """Where the clip lies in the recording."""
    known_voice: Probabilities | None
    is_whole: bool = False
    """The recording was not cut."""

    @property
    def duration_s(self) -> float:
        return self.clip.num_samples / SAMPLE_RATE

    @property
    def start_s(self) -> float:
        return self.start_sample / SAMPLE_RATE

    async def voice(self) -> Probabilities:
        if self.known_voice is None:
            self.known_voice = await off_loop(lambda: detect_voice(self._read()))
        return self.known_voice

    async def voiced_s(self) -> float:
        return np.count_nonzero(await self._is_voiced()) * FRAME_S

    async def unheard_s(self, times_s: Sequence[float]) -> tuple[float, float] | None:
        """The stretch, between tokens' times or beyond them, with more speech than one token can take."""
        voiced_s = np.concatenate([[0], np.cumsum(await self._is_voiced())]) * FRAME_S
        edges_s = [0, *times_s, self.duration_s]
        amounts_s = np.diff(np.interp(edges_s, np.arange(len(voiced_s)) * FRAME_S, voiced_s))
        most = int(amounts_s.argmax())
        return (edges_s[most], edges_s[most + 1]) if amounts_s[most] > MAX_TOKEN_S else None

    async def speech_spans_s(self) -> NDArray[np.floating]:
        """[spans, 2]: the stretches between pauses, from the excerpt's start."""
        is_voiced = await self._is_voiced()
        return await off_loop(lambda: speech_spans(self._read(), is_voiced))

    async def halves(self, within_s: tuple[float, float] | None = None) -> list["Excerpt"]:
        """Cut at the best pause in a stretch, or else near the middle; less the silence around each half."""
        voice = await self.voice()
        voiced = np.flatnonzero(self.rules.may_be_speech(voice))
        if not self.rules.is_speech(voice):
            return []
        first, last = int(voiced[len(voiced) // 5]), int(voiced[len(voiced) * 4 // 5])
        if within_s:
            first, last = np.clip(
                [frames_in(s) for s in within_s], *voiced[[MIN_WORD_FRAMES, -MIN_WORD_FRAMES]]
            )
        cut = await off_loop(lambda: best_pause(self._read(), voice, first, last))
        sides = [(0, cut), (cut, len(voice))]
        return [self._part(voice, *side) for side in sides if self.rules.is_speech(voice[slice(*side)])]

    def _part(self, voice: Probabilities, first: int, stop: int) -> "Excerpt":
        voiced = first + np.flatnonzero(self.rules.may_be_speech(voice[first:stop]))
        padding = frames_in(self.rules.padding_s)
        first, stop = max(first, int(voiced[0]) - padding), min(stop, int(voiced[-1]) + 1 + padding)
        return replace(
            self,
            start_sample=self.start_sample + first * FRAME_SAMPLES,
            clip=self.clip.part(first * FRAME_SAMPLES, stop * FRAME_SAMPLES),
            known_voice=voice[first:stop],
            is_whole=False,
        )

    async def _is_voiced(self) -> NDArray[np.bool_]:
        return await self.voice() >= VOICED_SHARE * self.rules.threshold

    def _read(self) -> Samples:
        return self.clip.read(self.spool_fd, 0, self.clip.num_samples)


@dataclass(frozen=True)
class Attempt:
    excerpt: Excerpt
    language: str | None
    temperature: float
    tokens: Sequence[Token]
    """Without the stop token."""
    token_bytes: Sequence[bytes]
    token_times_s: Sequence[float]
    """From the excerpt's start: when each token begins, then when the last ends. Empty unless aligned."""
    is_always_aligned: bool
    """It has times whatever format was asked for, so they may decide on a retry."""
    is_cut_off: bool
    """It ended at a limit on tokens, not by the model's choice."""
    filled_context: bool
    opened: Opened | None
    input_tokens: int
    audio_tokens: int

    @property
    def data(self) -> bytes:
        return b"".join(self.token_bytes)

    @property
    def compression_ratio(self) -> float:
        return len(self.data) / len(zlib.compress(self.data))

    @property
    def avg_logprob(self) -> float:
        return sum(token.logprob for token in self.tokens) / max(1, len(self.tokens))

    @property
    def no_speech_prob(self) -> float:
        return self.opened.probe_probability if self.opened else 0.0

    async def unheard_s(self) -> tuple[float, float] | None:
        return await self.excerpt.unheard_s(self.token_times_s) if self.is_always_aligned else None

    def first(self, num_tokens: int) -> "Attempt":
        times_s = self.token_times_s[: num_tokens + 1]
        return replace(
            self,
            tokens=self.tokens[:num_tokens],
            token_bytes=self.token_bytes[:num_tokens],
            token_times_s=times_s,
        )
