"""An audit's report for a terminal."""

from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from auricle.audit.report import Budget, DeviceReport, Report, Retained
from auricle.audit.tracer import Site
from auricle.sizes import KiB, MiB, format_bytes

_MAX_ROWS = 12


def print_report(report: Report) -> None:
    # Paths such as cache[key] are not markup.
    console = Console(markup=False, emoji=False, highlight=False)
    for part in _parts(report):
        # Sentences are left whole, so that their paths can be copied and searched for.
        console.print(part, soft_wrap=not isinstance(part, Table))


def _parts(report: Report) -> Iterator[RenderableType]:
    tensors = "real" if report.real else "fake"
    yield f"Traced on {tensors} tensors. Peaks leave out inputs and {_bytes(report.weight_bytes)} of weights."
    for device in report.devices:
        yield from _device(device, report.sizes[-1])
    yield Text(f"\nKept after the call{'' if report.retained else ': nothing'}", "bold")
    for kept in report.retained[:_MAX_ROWS]:
        yield from _retained(kept, report.sizes)
    yield from _more(len(report.retained))
    if report.budget:
        yield Text(f"\nBudget of {_bytes(report.budget.num_bytes)}: {_fit(report.budget)}", "bold")
    count = len(report.faults)
    yield Text(f"\n{count} fault{'s' * (count > 1)}", "bold red") if count else Text("\nClean", "bold green")
    yield from (f"  {fault}" for fault in report.faults[:_MAX_ROWS])
    yield from _more(count)


def _device(device: DeviceReport, largest_size: int) -> Iterator[RenderableType]:
    hidden = ", with a quadratic term" if device.quadratic and device.growth != "quadratic" else ""
    title = f"Peak on {device.device}: {device.growth}{hidden} (workspace: {device.workspace_growth})"
    yield Text(f"\n{title}", "bold")
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("Size", "Peak", "Workspace")]
    table = Table(*numbers, Column("Reached by", overflow="fold"), box=box.SIMPLE_HEAD, show_edge=False)
    for peak in device.peaks:
        reached_by = _origin(peak.op, peak.site) if peak.op and peak.site else ""
        table.add_row(f"{peak.size:,}", _bytes(peak.peak_bytes), _bytes(peak.workspace_bytes), reached_by)
    yield table
    if device.peaks[-1].largest:
        yield f"  Largest at the peak of size {largest_size:,}:"
    for source in device.peaks[-1].largest:
        tensors = f"{source.dtype}{list(source.shape)}"
        if source.count > 1:
            tensors = f"{source.count} tensors up to {tensors}"
        yield f"  {_bytes(source.num_bytes):>11}  {tensors} from {_origin(source.op, source.site)}"
    if device.quadratic:
        yield Text(f"  Quadratic, at size {largest_size:,}:", "yellow")
    for line in device.quadratic[:_MAX_ROWS]:
        yield f"  {_bytes(line.bytes_by_size[-1]):>11}  {_origin(line.op, line.site)}"
    yield from _more(len(device.quadratic))


def _retained(kept: Retained, sizes: list[int]) -> Iterator[RenderableType]:
    trend = "grows with size" if kept.grows_with_size else "does not grow with size"
    calls = f"piles up by {_bytes(kept.bytes_per_call)} a call" if kept.piles_up else "does not pile up"
    places = f" ({len(kept.paths)} places)" if len(kept.paths) > 1 else ""
    style = "red" if kept.grows_with_size or kept.piles_up else ""
    yield Text(f"  {kept.holder}{places}: {trend}, {calls}", style)
    amounts = (f"{_bytes(held)} at {size:,}" for size, held in zip(sizes, kept.bytes_by_size, strict=True))
    yield f"    on {kept.device}: {'; '.join(amounts)}"
    yield f"    made by {_origin(kept.op, kept.site)}"


def _fit(budget: Budget) -> str:
    if budget.largest_size is None:
        return "no size fits"
    if budget.limited_by == "search":
        return f"size {budget.largest_size:,} fits, and the search stopped there"
    refused = " (the module refuses larger ones)" if budget.limited_by == "error" else ""
    return f"the largest size that fits is {budget.largest_size:,}{refused}"


def _more(count: int) -> Iterator[str]:
    if count > _MAX_ROWS:
        yield f"  ... and {count - _MAX_ROWS} more, which --json lists"


def _origin(op: str, site: Site) -> str:
    if not site.file:
        return op if op != "input" else "the caller (an input)"
    return f"{op} at {Path(site.file).name}:{site.line}" + (f" in {site.module}" if site.module else "")


def _bytes(num_bytes: int) -> str:
    """MiB however large, so that a column's figures compare at a glance."""
    if num_bytes >= 100 * MiB:
        return f"{num_bytes / MiB:,.0f} MiB"
    return f"{num_bytes / MiB:.1f} MiB" if num_bytes >= 1000 * KiB else format_bytes(num_bytes)
