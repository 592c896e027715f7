"""Attention of a window's rows to one another."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.hardware import Precision
from auricle.ops import onednn
from auricle.ops.precision import BLOCK_VALUES
from auricle.ops.thinning import Thinning

Attention = Callable[[Tensor, Thinning], Tensor]
"""From queries, keys and values, [windows, rows, 3, heads, head_dim], to [windows, rows, heads, head_dim]."""


def make_attention(precision: Precision) -> Attention:
    may_round = precision.int8 or precision.activations == "bfloat16"
    return _by_head if may_round and not precision.is_cuda and onednn.has_bfloat16_unit() else _fused


def key_bias(
    num_keys: int, thinning: Thinning | None, dtype: torch.dtype, device: torch.device
) -> Tensor | None:
    """[1, num_keys], to be added to scores. None where every key stands for itself alone."""
    if thinning is None or num_keys == thinning.full_keys:
        return None
    bias = torch.zeros(1, num_keys, dtype=dtype, device=device)
    bias[:, -thinning.thinned_keys :] = thinning.log_weight(num_keys)
    return bias


def _fused(qkv: Tensor, thinning: Thinning) -> Tensor:
    bias = key_bias(qkv.shape[1], thinning, qkv.dtype, qkv.device)
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2)


def _by_head(qkv: Tensor, thinning: Thinning) -> Tensor:
    """The fused CPU kernel leaves AVX-512's bfloat16 instructions idle; plain products are twice as fast."""
    result = qkv.new_empty(qkv[:, :, 0].shape)
    heads_at_once = max(1, 2 * BLOCK_VALUES // qkv.shape[1] ** 2)
    for (q, k, v), out in zip(qkv.permute(0, 2, 3, 1, 4), result.transpose(1, 2), strict=True):
        # What all keys share cancels in the softmax, and would use up the scores' few digits.
        parts = (q * q.shape[-1] ** -0.5, k - k.mean(1, keepdim=True), v)
        q, k, v = (part.to(torch.bfloat16, memory_format=torch.contiguous_format) for part in parts)
        for first in range(0, len(q), heads_at_once):
            heads = slice(first, first + heads_at_once)
            scores = q[heads] @ k[heads].mT
            scores[..., -thinning.thinned_keys :].add_(thinning.log_weight(scores.shape[-1]))
            out[heads] = torch.softmax(scores, -1, out=scores) @ v[heads]
            del scores  # Or it would live until the next is made.
    return result
