"""What a chat is asked for, and what it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from auricle.api.transcript import TokenLogprob
from auricle.audio.decoders import Skipped
from auricle.engine.job import FinishReason


@dataclass(frozen=True)
class ChatOptions:
    max_tokens: int | None = None
    """None lets the answer run to the end of the context."""
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()
    n: int = 1
    logprobs: bool = False
    top_logprobs: int = 0
    ignore_eos: bool = False

    @property
    def stop_strings(self) -> Sequence[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


@dataclass(frozen=True)
class ChosenToken(TokenLogprob):
    top_logprobs: Sequence[TokenLogprob] = ()


@dataclass(frozen=True)
class Choice:
    """One of the `n` answers or, in a stream, its next part. The last part has a `finish_reason`."""

    index: int
    text: str
    logprobs: Sequence[ChosenToken]
    finish_reason: FinishReason | None


@dataclass
class Usage:
    prompt_tokens: int
    audio_tokens: int
    """Those of `prompt_tokens` that stand for audio."""
    completion_tokens: int = 0


@dataclass(frozen=True)
class Reply:
    choices: Sequence[Choice]
    usage: Usage
    skipped: Sequence[Skipped] = ()
    """Damaged stretches of the clips, which the model heard as silence."""

    @property
    def text(self) -> str:
        return self.choices[0].text

    def __str__(self) -> str:
        return self.text
