"""What the planner and the scheduler need to know of a model, from its config alone."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from auricle.hardware import Precision
from auricle.ops.layout import pages_for

if TYPE_CHECKING:
    from auricle.models.network import Network
    from auricle.models.weights import Weights


@dataclass(frozen=True)
class Window:
    """One run of the encoder over part of a clip."""

    start_sample: int
    stop_sample: int
    rows: int
    """Rows that it yields."""
    computed_rows: int
    """Rows that it computes, padding included: what it costs of a step's budget."""
    position: int
    """The prompt position at which it is due. Unless the model cross-attends, its rows stand there."""
    clip_index: int = 0


@dataclass(frozen=True)
class Geometry:
    vocab_size: int
    context_tokens: int
    layers: int
    kv_heads: int
    head_dim: int
    window_rows: int
    """The most that one window computes."""
    window_samples: int
    """The audio that fills one window."""
    cross_attends: bool
    """True: a job has one window, whose rows fill pages of their own. False: rows replace prompt tokens."""
    rope_switch_tokens: int | None = None
    """A sequence that grows beyond this many tokens is recomputed with the long rotary factors."""

    @property
    def cross_pages(self) -> int:
        """The most that one job holds beside its own tokens' pages."""
        return pages_for(self.window_rows) if self.cross_attends else 0


class Spec(Protocol):
    """A frozen, picklable reading of a checkpoint's config."""

    @property
    def geometry(self) -> Geometry: ...

    @property
    def int8_by_default(self) -> bool:
        """Whether `--dtype auto` means int8 on a CPU: only where its accuracy has been measured."""

    def weight_bytes(self, precision: Precision) -> int:
        """All that the network holds once loaded, constant tables included."""

    def loading_bytes(self, precision: Precision) -> int:
        """The most that loading holds at once on the device beyond `weight_bytes`."""

    def encoder_bytes(self, precision: Precision, computed_rows: int) -> int:
        """An upper bound on what `encode` and `store_cross` allocate for that many rows, result included."""

    def decoder_bytes(self, precision: Precision, tokens: int) -> int:
        """The same for `forward` and `align`, however long the context, beyond the pool and the logits."""

    def build(self, weights: "Weights", precision: Precision) -> "Network": ...
