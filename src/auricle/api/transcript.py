"""What a transcription is asked for, and what it gives. Times count seconds from the file's start."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Timestamps = Literal["none", "segment", "word"]


@dataclass(frozen=True)
class TranscribeOptions:
    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None
    languages: Sequence[str] = ()
    """Candidates for detection."""
    prompt: str = ""
    keywords: Sequence[str] = ()
    temperature: float = 0.0
    """At 0, a piece that loops is retried at higher values."""
    seed: int | None = None
    timestamps: Timestamps = "segment"
    """With `none`, a segment is a whole piece, which is fastest. The words are the same in every case."""
    vad_threshold: float | None = None
    vad_padding_ms: int | None = None
    vad_silence_ms: int | None = None


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True)
class TokenLogprob:
    token: str
    bytes: bytes
    logprob: float


@dataclass(frozen=True)
class Segment:
    id: int
    start: float
    end: float
    text: str
    """Begins with the space, if any, that parts it from the one before: joined and stripped, the texts of
    all segments are the transcript."""
    language: str | None
    """An ISO 639-1 code, where the model tells."""
    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprob]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    words: Sequence[Word] = ()
