"""The largest size whose peak fits a budget. Every size that it names was traced."""

from collections.abc import Callable, Sequence
from itertools import count
from math import gcd

from auricle.audit.peaks import Trace
from auricle.audit.report import Budget
from auricle.audit.subject import AuditError

# A flat peak never reaches the budget, so the search upwards ends at the first of these limits.
_MAX_SIZE = 2**31
_MAX_EVENTS = 20_000
_MAX_REAL_BYTES = 2**28
"""A budget for some other machine must not fill this one."""


def search_budget(
    trace_at: Callable[[int], Trace], traces: Sequence[Trace], budget_bytes: int, real: bool
) -> Budget:
    """Takes the peak to rise with the size. `traces` are those already made, smallest first."""
    exceeded_at = [trace.size for trace in traces if trace.peak_bytes > budget_bytes]
    search = _Bracket(trace_at, budget_bytes)
    for trace in traces:
        if not search.high:
            search.record(trace)
    while not search.high:
        if not search.low or _is_costly(search.low, real):
            return Budget(budget_bytes, exceeded_at, search.low_size, "search")
        search.probe(search.low_size * 2)
    # A module may take only multiples of something, as the given sizes are, so those are tried first.
    search.narrow(gcd(*(trace.size for trace in traces)))
    refused = search.high_bytes is None
    search.narrow(1)
    refused = refused and search.high_bytes is None and search.low is not None
    return Budget(budget_bytes, exceeded_at, search.low_size or None, "error" if refused else "budget")


def _is_costly(trace: Trace, real: bool) -> bool:
    too_large = real and trace.peak_bytes + trace.input_bytes + trace.weight_bytes > _MAX_REAL_BYTES
    return too_large or trace.size > _MAX_SIZE or len(trace.events) > _MAX_EVENTS


class _Bracket:
    """A size that fits, and a larger one that is over the budget or that the module refuses."""

    def __init__(self, trace_at: Callable[[int], Trace], budget_bytes: int) -> None:
        self._trace_at, self._budget_bytes = trace_at, budget_bytes
        self.low: Trace | None = None
        self.high = 0
        self.high_bytes: int | None = None

    @property
    def low_size(self) -> int:
        return self.low.size if self.low else 0

    def record(self, trace: Trace) -> None:
        if trace.peak_bytes <= self._budget_bytes:
            self.low = trace
        else:
            self.high, self.high_bytes = trace.size, trace.peak_bytes

    def probe(self, size: int) -> None:
        try:
            self.record(self._trace_at(size))
        except AuditError:
            self.high, self.high_bytes = size, None

    def narrow(self, step: int) -> None:
        """Until no multiple of `step` lies between the two."""
        # Interpolation finds a linear peak's answer at once; halving in between bounds the worst case.
        for turn in count():
            first, last = self.low_size // step + 1, (self.high - 1) // step
            if first > last:
                return
            share = 0.5
            if turn % 2 == 0 and self.low and self.high_bytes:
                share = (self._budget_bytes - self.low.peak_bytes) / (self.high_bytes - self.low.peak_bytes)
            guess = int(self.low_size + share * (self.high - self.low_size)) // step
            self.probe(min(max(guess, first), last) * step)
