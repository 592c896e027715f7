"""When each token was spoken, from where the decoder listened as it wrote the token."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def align_tokens(heads: Iterable[Tensor]) -> list[int]:
    """From each head's attention scores, [tokens, rows], to the row at which each token begins."""
    total = sum(_salience(scores) for scores in heads)
    gains = np.asarray(total.cpu(), np.float64)
    return warp(gains - gains.mean())


def _salience(scores: Tensor) -> Tensor:
    weights = scores.softmax(1)
    return weights / weights.norm(dim=0).clamp_min(1e-9)


def warp(gains: NDArray[np.float64]) -> list[int]:
    """Dynamic time warping: gives each token a run of rows, in order, so that the gains add up to the most.

    gains: [tokens, rows]. Returns where each run starts.
    """
    num_tokens, num_rows = gains.shape
    # best[r]: the most that the tokens so far can gain from the rows before r.
    sums = np.pad(gains.cumsum(1), ((0, 0), (1, 0)))
    entries = np.empty_like(sums)
    best = np.zeros(num_rows + 1)
    for token in range(num_tokens):
        entries[token] = best - sums[token]
        best = np.maximum.accumulate(entries[token]) + sums[token]
    starts = [num_rows]
    for entry in entries[::-1]:
        starts.append(int(entry[: starts[-1] + 1].argmax()))
    return starts[:0:-1]
