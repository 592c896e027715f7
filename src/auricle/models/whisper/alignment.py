"""When each token was spoken, from where the decoder listened as it wrote the token."""

from collections.abc import Iterable
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The first token also gets the silence before it, but a smaller share of that than of its own sound.
_ONSET_SHARE = 0.83
# Few tokens last longer. The last is often a full stop, which listens to all the silence that follows.
_EDGE_TOKEN_ROWS = 30


def align_tokens(heads: Iterable[Tensor]) -> list[int]:
    """From each head's attention scores, [tokens, rows], to the row at which each token begins.

    The last token is the one that ends the text, so there are at least two.
    """
    shares = reduce(torch.add, map(_shares, heads)).cpu().double().numpy()
    starts = warp(shares)
    if len(first := shares[0, max(0, starts[1] - _EDGE_TOKEN_ROWS) : starts[1]]):
        starts[0] = starts[1] - 1 - int((first - _ONSET_SHARE * first.max())[::-1].cumsum().argmax())
    starts[-1] = min(starts[-1], starts[-2] + _EDGE_TOKEN_ROWS)
    return starts


def _shares(scores: Tensor) -> Tensor:
    """Shares each row out among the tokens, which disarms the rows where all of them park their attention."""
    weights = scores.softmax(1)
    return weights.div_(weights.norm(dim=0).clamp_min(1e-9))


def warp(gains: NDArray[np.float64]) -> list[int]:
    """Dynamic time warping: shares all rows out in order, a run to a token, for the highest sum of gains.

    gains: [tokens, rows]. Returns where each run starts. A run may be empty.
    """
    sums = np.pad(gains.cumsum(1), ((0, 0), (1, 0)))
    # entries[t, r]: the best total of the tokens before t over the rows before r, less t's own gains there.
    entries = np.zeros_like(sums)
    best = sums[0]
    for token in range(1, len(gains)):
        entries[token] = best - sums[token]
        best = np.maximum.accumulate(entries[token]) + sums[token]
    starts = [gains.shape[1]]
    for entry in entries[::-1]:
        starts.append(int(entry[: starts[-1] + 1].argmax()))
    return starts[:0:-1]
