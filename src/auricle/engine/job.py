"""What goes into the engine and what comes out: plain data that crosses between processes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from auricle.audio.spool import Clip
from auricle.models.spec import Window

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    banned: tuple[int, ...] = ()
    banned_first: tuple[int, ...] = ()
    """Banned as the first token of the output only."""
    top_logprobs: int = 0
    looks_ahead: bool = False
    """A token may be taken back for a rival. For greedy decoding without penalties or biases."""
    lookahead_exempt: frozenset[int] = frozenset()
    """A choice for or against one of these always stands."""


@dataclass(frozen=True)
class Opening:
    """The prompt's last choice is left to the model, so detecting a language costs no second encoding.

    The likeliest of `choices` and then the tokens `then` join the prompt, and the output starts after them.
    """

    choices: tuple[int, ...]
    then: tuple[int, ...]
    probe: int
    """A token whose probability at the point of choice is reported."""
    preface: tuple[int, ...] = ()
    """Put before the prompt once the choice is made, so that it has no say in it. Needs cross-attention."""

    @property
    def num_tokens(self) -> int:
        """That it adds to the prompt."""
        return len(self.preface) + 1 + len(self.then)


@dataclass(frozen=True)
class Job:
    prompt: Sequence[int]
    max_tokens: int
    """The engine lowers it to what the context has left. With 0 the job ends after its opening."""
    stop_tokens: frozenset[int] = frozenset()
    clips: Sequence[Clip] = ()
    windows: Sequence[Window] = ()
    """In order of position."""
    sampling: Sampling = field(default_factory=Sampling)
    opening: Opening | None = None
    stream: bool = False
    """Report tokens as they come. Otherwise they come with the last update, which wakes nobody meanwhile."""
    align: bool = False
    """Report when each token was spoken. Only for models that cross-attend."""
    align_below_tokens: int = 0
    """Align in any case if the output is shorter than this."""


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    """Under the model's own distribution, before temperature, penalties, biases and bans."""
    top: Sequence[tuple[int, float]] = ()
    rivals: Sequence["Token"] = ()
    """The next best that were allowed, for a job that looks ahead. They stay within the engine."""


@dataclass(frozen=True)
class Opened:
    choice: int
    probability: float
    """Among the choices alone."""
    probe_probability: float


@dataclass(frozen=True)
class Update:
    """News of one job. Its last update has a `finish`."""

    tokens: Sequence[Token] = ()
    """Those not reported before. When `finish` is `stop`, the last is the stop token."""
    finish: FinishReason | None = None
    opened: Opened | None = None
    """In the last update."""
    token_rows: Sequence[int] = ()
    """In the last update, if it was aligned: the encoder row at which each output token but the stop token
    begins, and then the row at which the last ends. Empty when there are no such tokens."""
