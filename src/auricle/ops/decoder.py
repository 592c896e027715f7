"""The operations between the matrix products of Phi-4's decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.ops.dispatch import has_kernel
from auricle.ops.paged import write_kv


@has_kernel
def add_rms_norm(x: Tensor, delta: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x, delta: [tokens, width]. Gives `x + delta` and its RMS norm, which is computed in float32."""
    total = x + delta
    return total, F.rms_norm(total, weight.shape, weight, eps)


@has_kernel
def gated_silu(gate: Tensor, value: Tensor) -> Tensor:
    """`silu(gate) * value`, for two [rows, width] halves of one matrix. The conformer uses it too."""
    return F.silu(gate).mul_(value)


@has_kernel
def rotate_and_store(qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    """Rotates queries and keys, writes keys and values to one layer's cache, and gives the queries.

    qkv: [tokens, heads + 2 * kv_heads, head_dim], perhaps overwritten. cos, sin: float32 [tokens, pairs].
    Dimension i turns with i + pairs, and those from 2 * pairs on stay. The result's tokens may be strided.
    """
    kv_heads, pairs = cache.shape[1], cos.shape[1]
    first, second = qkv[:, :-kv_heads, :pairs], qkv[:, :-kv_heads, pairs : 2 * pairs]
    cos, sin = cos[:, None], sin[:, None]
    turned = torch.addcmul(first * cos, second, sin, value=-1)
    second.copy_(torch.addcmul(second * cos, first, sin))
    first.copy_(turned)
    queries, keys, values = qkv.tensor_split([-2 * kv_heads, -kv_heads], 1)
    write_kv(cache, slots, keys, values)
    return queries
