"""Attention over a window of which only a sample of the silent rows was computed."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Thinning:
    """A sequence's last `thinned_keys` also stand, in equal shares, for those it lacks of `full_keys`."""

    full_keys: int
    thinned_keys: int

    def log_weight(self, num_keys: int) -> float:
        """What is added to their scores, so that the softmax counts each as often as it stands."""
        return math.log1p((self.full_keys - num_keys) / self.thinned_keys)
