"""How a number of bytes depends on the size of the input."""

from collections.abc import Sequence
from math import log
from typing import Literal

Growth = Literal["flat", "linear", "quadratic"]
"""`quadratic` stands for anything faster than linear."""

GROWTHS: tuple[Growth, ...] = ("flat", "linear", "quadratic")

# Below this exponent, ten times the input adds under 5%.
_FLAT_EXPONENT = 0.02
_LINEAR_EXPONENT = 0.5
_QUADRATIC_EXPONENT = 1.5


def growth_of(sizes: Sequence[int], num_bytes: Sequence[int]) -> Growth:
    """Judges by the largest three of two or more ascending sizes."""
    (smaller, larger), (less, more) = sizes[-2:], num_bytes[-2:]
    if more <= less:
        return "flat"
    if not less:
        return "linear"
    exponent = log(more / less) / log(larger / smaller)
    if exponent < _FLAT_EXPONENT:
        return "flat"
    if len(sizes) > 2 and less > num_bytes[-3] > 0:
        # A constant term would drag the exponent down, but is gone from the slopes.
        slope = (more - less) / (larger - smaller)
        earlier_slope = (less - num_bytes[-3]) / (smaller - sizes[-3])
        bend = 1 + log(slope / earlier_slope) / log((larger + smaller) / (smaller + sizes[-3]))
        if max(exponent, bend) < _LINEAR_EXPONENT:
            return "flat"  # It is levelling off, as a tile of fixed size does once it is full.
        exponent = bend
    return "quadratic" if exponent >= _QUADRATIC_EXPONENT else "linear"
