"""What the engine asks of a model. Every call takes all that it needs as arguments and keeps nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from auricle.models.spec import Window
from auricle.ops.paged import PageLists


@dataclass(frozen=True)
class Batch:
    """One step's tokens, all sequences packed end to end. Tensors are [tokens] unless said otherwise."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """Where each token's key and value go."""
    own: PageLists
    cross: PageLists | None = None
    long_rope: Tensor | None = None
    """bool: the token's sequence is past the rotary switch. None where the model has no switch."""
    text_only: Tensor | None = None
    """bool: the token's prompt has no audio. None where every prompt has some."""
    audio_rows: Tensor | None = None
    """[rows, width]: encoder output that replaces the embeddings of the tokens at `audio_index`."""
    audio_index: Tensor | None = None


class Network(Protocol):
    """`cache` is the whole pool: [layers, 2, kv_heads, slots, head_dim]."""

    def encode(self, windows: Sequence[Window], samples: Sequence[Tensor]) -> Tensor:
        """From each window's float32 samples, on the device, to [all their rows, width], in order."""

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        """Writes the batch's keys and values and gives [tokens, width]. Never waits for the device."""

    def logits(self, hidden: Tensor) -> Tensor:
        """From some rows of `forward`'s result to [rows, vocab_size], of any float type."""


class CrossAttending(Network, Protocol):
    def store_cross(self, rows: Tensor, slots: Tensor, cache: Tensor) -> None:
        """Writes every layer's keys and values for the encoder's `rows`."""

    def align(self, batch: Batch, cache: Tensor, audible_rows: int) -> list[int]:
        """For the end of one sequence, the encoder row at which each token but the first begins.

        One more row follows, at which the last token ends. Only the first `audible_rows` hold audio.
        """
