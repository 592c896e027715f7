"""The operations of Phi-4's audio encoder, over windows that are packed end to end.

Weights come in the checkpoint's own layout, and constant scales and biases are arguments. That costs a
kernel nothing, and lets the encoder run on another library's parameters without copying them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.ops.dispatch import has_kernel
from auricle.ops.precision import STEM_STEPS


@dataclass(frozen=True)
class Packing:
    """Where the windows of a batch lie among its rows.

    Kernels need only the tensors, so a CUDA graph can refill them in place: it may end `starts` with empty
    windows, and rows beyond the last window then hold anything.
    """

    lengths: tuple[int, ...]
    starts: Tensor
    """int32 [windows + 1]"""
    offsets: Tensor
    """int32 [rows]: each row's place within its window."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Packing":
        starts = [0, *accumulate(lengths)]
        table = np.concatenate([*map(np.arange, lengths), starts], dtype=np.int32)
        offsets, on_device = torch.from_numpy(table).to(device, non_blocking=True).tensor_split([starts[-1]])
        return cls(tuple(lengths), on_device, offsets)


@has_kernel
def stem(
    features: Tensor, live: Tensor, weight: Tensor, bias: Tensor, depth_weight: Tensor, depth_bias: Tensor
) -> Tensor:
    """A convolution, a ReLU and a depthwise convolution, each 3 x 3 with stride 2 and padding 1.

    features: [frames, mels], with frames a multiple of 4, and zero where `live` (bool [frames]) is not set.
    Step i of the first convolution counts as padding unless frame 2i is live. Weights: [channels, 1, 3, 3].
    Gives [frames / 4, ceil(mels / 4), channels].
    """
    patches = F.pad(features, (1, 1, 1, 1)).unfold(0, 3, 2).unfold(1, 3, 2).flatten(2)
    # The bias is a tenth tap, so that zeroing a step's patches zeroes its output.
    patches = F.pad(patches, (0, 1), value=1).masked_fill_(~live[::2, None, None], 0)
    patches = F.pad(patches, (0, 0, 0, 0, 1, 0))
    taps = torch.cat((weight.flatten(1), bias[:, None]), 1).T
    result = features.new_empty(len(features) // 4, -(-patches.shape[1] // 2), len(bias))
    for index, part in enumerate(result.split(STEM_STEPS // 2)):
        first = (patches[index * STEM_STEPS : (index + 1) * STEM_STEPS + 1] @ taps).relu_()
        part.copy_(_halve(first, depth_weight, depth_bias, time_padding=0))
    return result


@has_kernel
def relu_depthwise(x: Tensor, live: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A ReLU and a 3 x 3 depthwise convolution with stride 2 and padding 1. May overwrite `x`.

    x: [steps, bins, channels], with steps even; those not `live` (bool [steps], strided) count as padding.
    Gives [steps / 2, ceil(bins / 2), channels].
    """
    return _halve(x.relu_().masked_fill_(~live[:, None, None], 0), weight, bias, time_padding=1)


def _halve(x: Tensor, weight: Tensor, bias: Tensor, time_padding: int) -> Tensor:
    image = x[None].permute(0, 3, 1, 2)
    return F.conv2d(image, weight, bias, 2, (time_padding, 1), groups=len(bias))[0].permute(1, 2, 0)


@has_kernel
def add_layer_norm(
    x: Tensor, delta: Tensor, scale: float, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """x, delta: [rows, width]. Gives `x + scale * delta` and its layer norm."""
    total = torch.add(x, delta, alpha=scale)
    return total, F.layer_norm(total, weight.shape, weight, bias, eps)


@has_kernel
def window_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, packing: Packing) -> Tensor:
    """Bidirectional attention within each window, scaled here by head_dim ** -0.5.

    queries, keys, values and result: [rows, heads, head_dim]; the inputs' rows may be strided.
    bias: [heads, 2 * reach + 1], where column `key - query + reach` is added to a scaled score.
    """
    result = torch.empty_like(queries, memory_format=torch.contiguous_format)
    heads, reach = len(bias), bias.shape[1] // 2
    start = 0
    for rows, run in groupby(packing.lengths):
        stop = start + rows * len(list(run))
        q, k, v, out = (
            t[start:stop].unflatten(0, (-1, rows)).transpose(1, 2) for t in (queries, keys, values, result)
        )
        # With the queries reversed the bias depends on query + key, which is a view of the table.
        mask = bias[None, :, reach - rows + 1 : reach + rows].unfold(2, rows, 1)
        out.copy_(F.scaled_dot_product_attention(q.flip(2), k, v, mask.expand(1, heads, -1, -1)).flip(2))
        start = stop
    return result


def attention_weights(queries: Tensor, keys: Tensor, bias: Tensor) -> Tensor:
    """What `window_attention` never builds, for one window: float32 [heads, query, key]."""
    place = torch.arange(len(queries), device=queries.device)
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys.float()) * queries.shape[-1] ** -0.5
    return (scores + bias[:, place - place[:, None] + bias.shape[1] // 2]).softmax(-1)


@has_kernel
def glu_causal_conv(
    x: Tensor, value_bias: Tensor, gate_bias: Tensor, weight: Tensor, bias: Tensor, packing: Packing
) -> Tensor:
    """`(value + value_bias) * silu(gate + gate_bias)`, then a causal depthwise convolution in each window.

    x: [rows, 2 * width], values first. weight: [width, taps], the current row's tap last. Biases: [width].
    """
    value, gate = x.chunk(2, -1)
    gated = F.silu(gate.float() + gate_bias, inplace=True).mul_(value + value_bias)
    taps = weight.T.flip(0).float().contiguous()
    result = torch.addcmul(bias.float(), gated, taps[0])
    for back in range(1, len(taps)):
        result[back:].addcmul_(gated[:-back].masked_fill(packing.offsets[back:, None] < back, 0), taps[back])
    return result.to(x.dtype)
