"""What calls leave behind, and whether it grows with the size or with their number."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from auricle.audit.holders import Holder
from auricle.audit.report import Retained
from auricle.audit.subject import Subject
from auricle.audit.tracer import Allocation

# A cache that is still filling at one of these limits is taken to have no bound.
_MAX_CALLS = 256
_MAX_EVENTS = 20_000
_MAX_REAL_BYTES = 2**28

Kept = Mapping[Allocation, Holder]


class _Place(NamedTuple):
    """What tensors have in common when they are reported as one."""

    pattern: str
    device: str
    op: str
    line: str


@dataclass(frozen=True)
class Pile:
    """What was kept after many calls, and how much each place was still gaining by the call."""

    kept: Kept = field(default_factory=dict)
    bytes_per_call: Mapping[_Place, int] = field(default_factory=dict)


def find_pile(subject: Subject, real: bool) -> Pile:
    """Doubles the number of calls until the kept bytes stop growing, as a bounded cache's do."""
    calls, before = 2, _kept_after(subject, 2)
    while True:
        after = _kept_after(subject, calls)
        if _total_bytes(after) <= _total_bytes(before):
            return Pile()
        costly = len(subject.tracer.events) > _MAX_EVENTS or (real and _total_bytes(after) > _MAX_REAL_BYTES)
        if calls * 2 >= _MAX_CALLS or (costly and calls >= 4):
            break
        calls, before = calls * 2, after
    earlier = _bytes_by_place({made: holder for made, holder in before.items() if not holder.bounded})
    later = _bytes_by_place({made: holder for made, holder in after.items() if not holder.bounded})
    gains = {place: ceil((num_bytes - earlier[place]) / calls) for place, num_bytes in later.items()}
    return Pile(after, {place: gain for place, gain in gains.items() if gain > 0})


def report_retained(kept_by_size: Sequence[Kept], pile: Pile) -> list[Retained]:
    """Largest first."""
    bytes_by_size = [_bytes_by_place(kept) for kept in kept_by_size]
    # A cache of fixed size that moves to another line at larger sizes is no growth.
    total_grows = _grows([_total_bytes(kept) for kept in kept_by_size])
    piling = {
        made: holder for made, holder in pile.kept.items() if _place(made, holder) in pile.bytes_per_call
    }
    members: dict[_Place, Kept] = {}
    for kept in (piling, *kept_by_size):
        members |= _by_place(kept)
    retained = []
    for place, group in members.items():
        series = [by_place[place] for by_place in bytes_by_size]
        paths = list(dict.fromkeys(holder.path for holder in group.values()))
        piles_up = place in pile.bytes_per_call
        retained.append(
            Retained(
                holder=place.pattern if len(paths) > 1 or piles_up else paths[0],
                paths=paths,
                device=place.device,
                op=place.op,
                site=next(iter(group)).site,
                bytes_by_size=series,
                grows_with_size=total_grows and _grows(series),
                piles_up=piles_up,
                bytes_per_call=pile.bytes_per_call.get(place, 0),
            )
        )
    return sorted(retained, key=lambda kept: -kept.bytes_by_size[-1])


def _kept_after(subject: Subject, calls: int) -> Kept:
    for _ in range(calls):
        subject.call()
    return subject.holders(subject.tracer.survivors())


def _grows(series: Sequence[int]) -> bool:
    """A window that has reached its bound, or a remainder that comes and goes, does not."""
    return series[-1] > max(series[:-1])


def _total_bytes(kept: Kept) -> int:
    return sum(allocation.num_bytes for allocation in kept)


def _place(allocation: Allocation, holder: Holder) -> _Place:
    pattern = re.sub(r"\[[^\[\]]*\d[^\[\]]*\]", "[*]", re.sub(r"\.\d+\b", ".*", holder.path))
    return _Place(pattern, allocation.device, allocation.op, str(allocation.site))


def _by_place(kept: Kept) -> dict[_Place, dict[Allocation, Holder]]:
    groups: dict[_Place, dict[Allocation, Holder]] = defaultdict(dict)
    for allocation, holder in kept.items():
        groups[_place(allocation, holder)][allocation] = holder
    return groups


def _bytes_by_place(kept: Kept) -> dict[_Place, int]:
    return defaultdict(int, {place: _total_bytes(group) for place, group in _by_place(kept).items()})
