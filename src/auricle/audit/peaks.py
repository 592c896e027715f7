"""From the traces of one call at each size to each device's peak and its growth."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from auricle.audit.growth import GROWTHS, Growth, growth_of
from auricle.audit.report import DeviceReport, Peak, QuadraticLine, Source
from auricle.audit.tracer import Allocation, Event, Site, live_bytes, peak_bytes

_LARGEST_SOURCES = 3


@dataclass(frozen=True)
class Trace:
    """One call, without the events of its inputs and weights."""

    size: int
    events: list[Event]
    outputs: set[Allocation]
    input_bytes: int
    weight_bytes: int

    @property
    def devices(self) -> set[str]:
        return {allocation.device for allocation, _ in self.events}

    @property
    def peak_bytes(self) -> int:
        """On the fullest device."""
        return max((peak_bytes(self.on(device)) for device in self.devices), default=0)

    def on(self, device: str) -> list[Event]:
        return [event for event in self.events if event[0].device == device]


def report_device(device: str, traces: Sequence[Trace]) -> DeviceReport:
    sizes = [trace.size for trace in traces]
    peaks = [_peak(trace, device) for trace in traces]
    lines = _bytes_by_line(traces, device)
    growths = {line: growth_of(sizes, series) for line, series in lines.items()}
    # A peak that passes from a constant stage to a linear one bends like a parabola, though no line does.
    fastest: Growth = "quadratic" if "quadratic" in growths.values() else "linear"

    quadratic: dict[tuple[str, str], QuadraticLine] = {}
    for op, site in sorted(lines, key=lambda line: -lines[line][-1]):
        if growths[op, site] == "quadratic":
            quadratic.setdefault((op, str(site)), QuadraticLine(op, site, lines[op, site]))
    return DeviceReport(
        device=device,
        growth=min(growth_of(sizes, [p.peak_bytes for p in peaks]), fastest, key=GROWTHS.index),
        workspace_growth=min(
            growth_of(sizes, [p.workspace_bytes for p in peaks]), fastest, key=GROWTHS.index
        ),
        peaks=peaks,
        quadratic=list(quadratic.values()),
    )


def _peak(trace: Trace, device: str) -> Peak:
    events = trace.on(device)
    if not events:
        return Peak(trace.size, 0, 0, None, None, [])
    totals = live_bytes(events)
    until_peak = events[: totals.index(max(totals))]
    freed = {allocation for allocation, change in until_peak if change < 0}
    last, _ = until_peak[-1]
    return Peak(
        size=trace.size,
        peak_bytes=max(totals),
        workspace_bytes=peak_bytes(event for event in events if event[0] not in trace.outputs),
        op=last.op,
        site=last.site,
        largest=_sources(made for made, _ in until_peak if made not in freed)[:_LARGEST_SOURCES],
    )


def _sources(allocations: Iterable[Allocation]) -> list[Source]:
    """Largest first."""
    groups = defaultdict(list)
    for allocation in allocations:
        groups[allocation.op, str(allocation.site)].append(allocation)
    sources = []
    for group in groups.values():
        largest = max(group, key=lambda allocation: allocation.num_bytes)
        total_bytes = sum(allocation.num_bytes for allocation in group)
        dtype = str(largest.dtype).removeprefix("torch.")
        sources.append(Source(largest.op, largest.site, total_bytes, len(group), largest.shape, dtype))
    return sorted(sources, key=lambda source: -source.num_bytes)


def _bytes_by_line(traces: Sequence[Trace], device: str) -> dict[tuple[str, Site], list[int]]:
    """At each size, the most that one operation on one line of one submodule has alive at once."""
    events: dict[tuple[str, Site], list[list[Event]]] = defaultdict(lambda: [[] for _ in traces])
    for index, trace in enumerate(traces):
        for allocation, change in trace.on(device):
            events[allocation.op, allocation.site][index].append((allocation, change))
    return {line: list(map(peak_bytes, by_size)) for line, by_size in events.items()}
