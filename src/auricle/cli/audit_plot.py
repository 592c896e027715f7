"""An audit's plot: live memory over the forward pass, a panel for each device and a line for each size."""

from pathlib import Path

from auricle.audit import AuditError, Report
from auricle.extras import require_extra
from auricle.sizes import MiB

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot_path(path: Path) -> None:
    """So that a mistake shows before the audit has run."""
    if path.suffix.lower() not in _SUFFIXES:
        raise AuditError(f"The plot's name must end in one of {', '.join(_SUFFIXES)}, and {path} does not.")
    if not path.parent.is_dir():
        raise AuditError(f"There is no folder {path.parent} for the plot.")
    require_extra("plot", "matplotlib")


def save_plot(report: Report, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 3.2 * len(report.devices)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for row, device in enumerate(report.devices, start=1):
        axes = figure.add_subplot(len(report.devices), 1, row)
        for size, timeline in zip(report.sizes, report.timelines[device.device], strict=True):
            progress = [100 * index / max(len(timeline) - 1, 1) for index in range(len(timeline))]
            live_mib = [num_bytes / MiB for num_bytes in timeline]
            axes.step(progress, live_mib, where="post", linewidth=1, label=f"size {size:,}")
        heading, peak = f"{device.device}: {device.growth} peak", device.peaks[-1]
        if peak.site:
            heading += f", reached by {peak.op} at {Path(peak.site.file).name}:{peak.site.line}"
        axes.set_title(heading, fontsize=10, parse_math=False)
        axes.set(xlabel="Forward pass (% of its allocations and frees)", ylabel="Live tensors (MiB)")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend(reverse=True, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise AuditError(f"The plot cannot be written to {path}: {error.strerror}.") from error
