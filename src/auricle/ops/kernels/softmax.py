"""What the attention kernels share: a softmax that is taken one block of keys at a time."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from auricle.ops.kernels.rows import power_of_two

LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a row which has seen no key yet is rescaled by exp(0) and not by exp(inf - inf).
NO_SCORE = tl.constexpr(-1e30)


def dot_size(size: int) -> int:
    """The smallest side of a block that holds `size` and that a matrix product accepts."""
    return max(16, power_of_two(size))


def attention_block(keys: Tensor) -> int:
    """Queries and keys a block. Without tensor cores, large blocks overflow the registers.

    That goes for float32, and for float16 on the cards before Ampere, which are those that default to it.
    """
    widest = 128 if keys.dtype == torch.bfloat16 else 32
    return 64 if keys.shape[-1] <= widest else 32


@triton.jit
def start_softmax(query):
    """`weighted`, `peak` and `total` for rows that have seen no key."""
    rows: tl.constexpr = query.shape[0]
    return (
        tl.zeros(query.shape, tl.float32),
        tl.full([rows], NO_SCORE, tl.float32),
        tl.zeros([rows], tl.float32),
    )


@triton.jit
def absorb(scores, values, weighted, peak, total):
    """Adds a block of keys to each row's running softmax. Its result is `weighted / total`.

    scores: [rows, keys], float32, -inf where masked. values: [keys, dims]. peak: each row's top score.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    fade = tl.exp2((peak - new_peak) * LOG2_E)
    weights = tl.exp2((scores - new_peak[:, None]) * LOG2_E)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
    return weighted, new_peak, total * fade + tl.sum(weights, 1)
