"""The language model: Phi-4-mini with the speech adapter merged in."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.models.network import Batch
from auricle.models.phi4.config import DecoderConfig, RotaryConfig
from auricle.ops.decoder import add_rms_norm, gated_silu, rotate_and_store
from auricle.ops.linear import Linear
from auricle.ops.paged import paged_attention


@dataclass(frozen=True)
class Adapted:
    """A projection whose weight includes the adapter, which is taken out again for prompts without audio."""

    merged: Linear
    adapter: tuple[Linear, Linear] | None
    """A, and B times the adapter's scale."""

    def __call__(self, x: Tensor, text_only: Tensor | None) -> Tensor:
        y = self.merged(x)
        if text_only is None or self.adapter is None:
            return y
        down, up = self.adapter
        return y.sub_(up(torch.where(text_only[:, None], down(x), 0)))


class Rotary:
    def __init__(self, config: RotaryConfig, device: str) -> None:
        factors = torch.tensor([config.short_factors, config.long_factors], dtype=torch.float32)
        pairs = factors.shape[1]
        periods = config.theta ** (torch.arange(pairs, dtype=torch.float32) / pairs)
        self.frequencies = (1 / (factors * periods)).to(device)
        self.magnitude = config.magnitude

    def __call__(self, positions: Tensor, long_rope: Tensor | None) -> tuple[Tensor, Tensor]:
        """cos and sin, float32 [tokens, pairs]."""
        short, long = self.frequencies
        angles = positions[:, None] * (short if long_rope is None else long.where(long_rope[:, None], short))
        return angles.cos().mul_(self.magnitude), angles.sin().mul_(self.magnitude)


@dataclass(frozen=True)
class Layer:
    qkv: Adapted
    out: Adapted
    gate_up: Adapted
    down: Adapted
    mlp_norm: Tensor
    next_norm: Tensor
    """Of the next layer's input, or the final norm: it is fused with this layer's last addition."""

    def attend(self, normed: Tensor, turn: tuple[Tensor, Tensor], batch: Batch, cache: Tensor) -> Tensor:
        qkv = self.qkv(normed, batch.text_only).unflatten(1, (-1, cache.shape[-1]))
        queries = rotate_and_store(qkv, *turn, cache, batch.slots)
        return self.out(paged_attention(queries, cache, batch.own, causal=True).flatten(1), batch.text_only)

    def mlp(self, normed: Tensor, batch: Batch) -> Tensor:
        return self.down(gated_silu(*self.gate_up(normed, batch.text_only).chunk(2, -1)), batch.text_only)


@dataclass(frozen=True)
class Decoder:
    config: DecoderConfig
    embedding: Linear
    head: Linear
    rotary: Rotary
    first_norm: Tensor
    layers: tuple[Layer, ...]

    def __call__(self, batch: Batch, cache: Tensor) -> Tensor:
        eps = self.config.norm_eps
        x = self.embedding.rows(batch.tokens)
        if batch.audio_rows is not None:
            x[batch.audio_index] = batch.audio_rows
        turn = self.rotary(batch.positions, batch.long_rope)
        normed = F.rms_norm(x, x.shape[1:], self.first_norm, eps)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, normed = add_rms_norm(x, layer.attend(normed, turn, batch, layer_cache), layer.mlp_norm, eps)
            x, normed = add_rms_norm(x, layer.mlp(normed, batch), layer.next_norm, eps)
        return normed
