"""What a transcription is asked for, and what it gives. Times count seconds from the file's start."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from auricle.audio.decoders import Skipped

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
    """The probability from which a frame counts as speech."""
    vad_padding_ms: int | None = None
    """Audio kept on each side of a stretch without speech."""
    vad_silence_ms: int | None = None
    """A pause this long always ends a piece."""


@dataclass(frozen=True, slots=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True, slots=True)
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
    """Present whenever the model was asked for times and can align: `segment` gives them too."""


@dataclass
class TokenUsage:
    """Of the decodings that were kept."""

    input_tokens: int = 0
    audio_tokens: int = 0
    """Those of `input_tokens` that stand for audio."""
    output_tokens: int = 0


@dataclass(frozen=True)
class Transcript:
    segments: Sequence[Segment]
    language: str | None
    """The one spoken most."""
    duration_s: float
    skipped: Sequence[Skipped] = ()
    """The parts of a damaged file that could not be decoded."""

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def languages(self) -> list[str]:
        """All that are spoken, in order of appearance."""
        return list(dict.fromkeys(segment.language for segment in self.segments if segment.language))

    def __str__(self) -> str:
        return self.text
