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
    starts = np.asarray(pages[first : pages_for(stop)], np.int64) * PAGE_TOKENS
    slots = (starts[:, None] + np.arange(PAGE_TOKENS)).ravel()
    return slots[start % PAGE_TOKENS :][: stop - start]
