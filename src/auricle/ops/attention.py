"""Attention of a window's rows to one another."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.hardware import Precision
from auricle.ops import onednn

Attention = Callable[[Tensor], Tensor]
"""From queries, keys and values as [windows, rows, 3, heads, head_dim] to [windows, rows, heads, head_dim]."""


def make_attention(precision: Precision) -> Attention:
    may_round = precision.int8 or precision.activations == "bfloat16"
    return _by_head if may_round and not precision.is_cuda and onednn.has_bfloat16_unit() else _fused


def _fused(qkv: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2)


def _by_head(qkv: Tensor) -> Tensor:
    """The fused CPU kernel leaves AVX-512's bfloat16 instructions idle; plain products are twice as fast."""
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    result = qkv.new_empty(qkv[:, :, 0].shape)
    for q, k, v, out in zip(queries, keys, values, result.transpose(1, 2), strict=True):
        q = (q * q.shape[-1] ** -0.5).to(torch.bfloat16, memory_format=torch.contiguous_format)
        # What all keys share cancels in the softmax, and would use up the scores' few digits.
        k = (k - k.mean(1, keepdim=True)).to(torch.bfloat16, memory_format=torch.contiguous_format)
        v = v.to(torch.bfloat16, memory_format=torch.contiguous_format)
        for head in range(0, len(q), 2):
            pair = slice(head, head + 2)
            out[pair] = (q[pair] @ k[pair].mT).softmax(-1) @ v[pair]
    return result
