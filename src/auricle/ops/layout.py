"""Where a sequence's tokens lie in the page pool."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 64


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


def slots_of(pages: Sequence[int], start: int, stop: int) -> NDArray[np.int64]:
    """The slots of positions `start` to `stop` of a sequence that owns `pages`."""
    first = start // PAGE_TOKENS
    if stop == start + 1:  # Every decoding sequence asks for this at every step.
        return np.array([pages[first] * PAGE_TOKENS + start % PAGE_TOKENS], np.int64)
    starts = np.asarray(pages[first : pages_for(stop)], np.int64) * PAGE_TOKENS
    slots = (starts[:, None] + np.arange(PAGE_TOKENS)).ravel()
    return slots[start % PAGE_TOKENS :][: stop - start]
