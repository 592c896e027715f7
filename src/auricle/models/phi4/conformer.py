"""The layers of the audio encoder. They know nothing of clips or tiles.

They hold each tensor as it was given and keep no view of it, so they follow a borrowed parameter that moves.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.models.phi4.windows import WINDOW_ROWS
from auricle.ops.conformer import (
    Packing,
    add_layer_norm,
    glu_causal_conv,
    relu_depthwise,
    stem,
    window_attention,
)
from auricle.ops.decoder import gated_silu
from auricle.ops.linear import Linear

NORM_EPS = 1e-5


class Affine(NamedTuple):
    """The weight and bias of a norm or a convolution."""

    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Subsampler:
    mean: Tensor
    inverse_std: Tensor
    first: Affine
    depthwise: tuple[Affine, ...]
    pointwise: tuple[Linear, ...]
    out: Linear

    def __call__(self, features: Tensor, live: Tensor) -> Tensor:
        """From [frames, mels] to [rows, width]. Frames that are not `live` act as the ends of a clip do."""
        x = ((features.float() - self.mean) * self.inverse_std).to(self.first.weight.dtype)
        x = stem(x.masked_fill_(~live[:, None], 0), live, *self.first, *self.depthwise[0])
        for mix, depthwise in zip(self.pointwise, self.depthwise[1:], strict=False):
            x = mix(x.flatten(0, 1)).view(x.shape)
            x = relu_depthwise(x, live[:: len(live) // len(x)], *depthwise)
        x = self.pointwise[-1](x.flatten(0, 1)).view(x.shape).relu_()
        return self.out(x.transpose(1, 2).flatten(1))


@dataclass(frozen=True)
class FeedForward:
    norm: Affine
    up: Linear
    down: Linear

    def __call__(self, normed: Tensor) -> Tensor:
        value, gate = self.up(normed).chunk(2, -1)
        return self.down(gated_silu(gate, value))


@dataclass(frozen=True)
class Attention:
    norm: Affine
    qkv: tuple[Linear, ...]
    """One fused layer, or three where the weights are borrowed from another library's model."""
    out: Linear
    heads: int

    def project(self, normed: Tensor) -> list[Tensor]:
        """Queries, keys and values, each [rows, heads, head_dim]."""
        parts = (part for layer in self.qkv for part in layer(normed).chunk(3 // len(self.qkv), -1))
        return [part.unflatten(1, (self.heads, -1)) for part in parts]

    def __call__(self, normed: Tensor, bias: Tensor, packing: Packing) -> Tensor:
        queries, keys, values = self.project(normed)
        return self.out(window_attention(queries, keys, values, bias, packing).flatten(1))


@dataclass(frozen=True)
class Convolution:
    norm: Affine
    up: Linear
    value_bias: Tensor
    gate_bias: Tensor
    depthwise: Affine
    mix: Linear
    out: Linear

    def __call__(self, normed: Tensor, packing: Packing) -> Tensor:
        biases, (taps, bias) = (self.value_bias.flatten(), self.gate_bias.flatten()), self.depthwise
        x = glu_causal_conv(self.up(normed), *biases, taps.flatten(1), bias, packing)
        return self.out(F.silu(self.mix(x), inplace=True))


@dataclass(frozen=True)
class Block:
    before: FeedForward
    attention: Attention
    convolution: Convolution
    after: FeedForward
    norm: Affine

    def up_to_attention(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream at the attention, and its norm."""
        normed = F.layer_norm(x, x.shape[1:], *self.before.norm, NORM_EPS)
        return add_layer_norm(x, self.before(normed), 0.5, *self.attention.norm, NORM_EPS)

    def __call__(self, x: Tensor, bias: Tensor, packing: Packing) -> Tensor:
        x, normed = self.up_to_attention(x)
        x, normed = add_layer_norm(
            x, self.attention(normed, bias, packing), 1, *self.convolution.norm, NORM_EPS
        )
        x, normed = add_layer_norm(x, self.convolution(normed, packing), 1, *self.after.norm, NORM_EPS)
        return add_layer_norm(x, self.after(normed), 0.5, *self.norm, NORM_EPS)[1]


@dataclass(frozen=True)
class Stack:
    bias_table: Tensor
    """[2 * distance, heads], shared by all blocks."""
    blocks: tuple[Block, ...]

    def bias(self) -> Tensor:
        """[heads, 2 * WINDOW_ROWS - 1]: the table's value for each key - query that a window can hold."""
        distance = len(self.bias_table) // 2
        rows = torch.arange(distance - WINDOW_ROWS + 1, distance + WINDOW_ROWS, device=self.bias_table.device)
        return self.bias_table[rows.clamp_(0, 2 * distance - 1)].T.contiguous()

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        """x and result: [rows, width]. Never waits for the device, so a CUDA graph can hold it."""
        bias = self.bias()
        for block in self.blocks:
            x = block(x, bias, packing)
        return x


@dataclass(frozen=True)
class Projection:
    """From the encoder's width to the decoder's."""

    up: Linear
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))
