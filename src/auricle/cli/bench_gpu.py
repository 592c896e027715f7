"""`auricle bench gpu`: speed on a GPU, beside the peers and the card's limits."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from auricle.errors import SetupError
from auricle.sizes import MiB, format_bytes

if TYPE_CHECKING:
    from auricle.bench.gpu import Report
    from auricle.bench.gpu_setup import Result

_ROWS_HELP = (
    "Any of encoder-600s, encoder-5s, encoder-batch, sweep, token, first-token, throughput, gap, "
    "first-token-http, throughput-http and whisper; by default, all."
)


def gpu(
    rows: Annotated[list[str] | None, typer.Argument(help=_ROWS_HELP)] = None,
    vllm: Annotated[Path | None, typer.Option(help="vLLM's wheel, if vLLM is not installed.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot the sweep over audio length to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="Run toy models on the CPU, as a check.")] = False,
) -> None:
    """Time Phi-4 and Whisper at full size on random weights, beside transformers and vLLM's audio tower."""
    from auricle.bench.gpu import run
    from auricle.cli.audit_plot import check_plot_path

    if plot:
        check_plot_path(plot)
        rows = rows and [*rows, "sweep"]
    report = run(rows or (), tiny=tiny, vllm_source=vllm, on_result=_show_progress)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _print_table(report)
    if plot:
        _save_plot(report, plot)


def _figure(result: "Result") -> str:
    return "not measured" if result.value is None else f"{result.value:,.2f} {result.unit}"


def _show_progress(result: "Result") -> None:
    print(f"{result.row}, {result.runner}: {_figure(result)}", file=sys.stderr)


def _print_table(report: "Report") -> None:
    from auricle.bench.gpu_setup import OURS

    ceilings, versions = report.ceilings, ", ".join(map(" ".join, report.versions.items()))
    print(f"{report.device}, {report.dtype}; {versions}")
    tflops, terabytes = ceilings.flops / 1e12, ceilings.bytes_a_second / 1e12
    print(f"Measured ceilings: {tflops:.3g} TFLOP/s and {terabytes:.3g} TB/s\n")
    print("| Row | Audio | Runner | Result | Share of limit | Auricle's speed over it | Workspace | Note |")
    print("|---" * 8 + "|")
    ours = {(result.row, result.audio_s): result for result in report.results if result.runner == OURS}
    for result in report.results:
        share = result.speed_over(result.limit)
        lead = (
            result.runner != OURS
            and result.value
            and ours[result.row, result.audio_s].speed_over(result.value)
        )
        cells = (
            result.row,
            result.audio_s and f"{result.audio_s:,.4g} s",
            result.runner,
            _figure(result),
            share and f"{share:.0%}",
            lead and f"{lead:.1f}x",
            result.workspace_bytes and format_bytes(result.workspace_bytes),
            result.note,
        )
        print("|", " | ".join(str(cell or "") for cell in cells), "|")


def _save_plot(report: "Report", path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Phi-4's audio encoder on {report.device}, {report.dtype}")
    time, memory = figure.subplots(1, 2)
    sweep = [result for result in report.results if result.row == "sweep" and result.value]
    for runner in dict.fromkeys(result.runner for result in sweep):
        own = [result for result in sweep if result.runner == runner]
        seconds = [result.audio_s for result in own]
        time.loglog(seconds, [result.value for result in own], marker="o", label=runner)
        memory.loglog(seconds, [(result.workspace_bytes or 0) / MiB for result in own], marker="o")
    time.set(xlabel="Audio (s)", ylabel="Time (ms)")
    memory.set(xlabel="Audio (s)", ylabel="Peak memory beyond weights and output (MiB)")
    time.legend(frameon=False)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise SetupError(f"The plot cannot be written to {path}: {error.strerror}.") from error
