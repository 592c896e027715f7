"""`auricle audit`: finds memory that a PyTorch module keeps, or needs in proportion to its input."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from auricle.errors import AuricleError


def audit(
    target: Annotated[
        str, typer.Argument(metavar="FILE.py:FUNCTION", help="FUNCTION(size) returns (module, args).")
    ],
    sizes: Annotated[str, typer.Option(metavar="A,B,C", help="Three that lie far apart show growth best.")],
    budget: Annotated[
        str | None, typer.Option(metavar="BYTES", help="For each device's peak, weights apart, such as 8GiB.")
    ] = None,
    real: Annotated[
        bool, typer.Option("--real", help="Use real tensors, for code that reads values.")
    ] = False,
    grad: Annotated[bool, typer.Option("--grad", help="Leave autograd on during the call.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save memory over the call as .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Find the memory that a PyTorch module keeps after a call, and how its peak grows.

    Exit status: 0 clean; 1 kept memory grows with size or calls, or the budget is exceeded; 2 a wrong call.
    """
    from auricle.audit import check, subject
    from auricle.cli.audit_plot import check_plot_path, save_plot
    from auricle.cli.audit_tables import print_report

    try:
        numbers = [int(size) for size in sizes.split(",")]
    except ValueError:
        _refuse(f"Write --sizes as whole numbers, like 1000,10000,100000, not {sizes!r}.")
    try:
        if plot:
            check_plot_path(plot)
        # What the audited code prints must not end up in the report.
        with redirect_stdout(sys.stderr):
            report = check.audit(subject.load_build(target), numbers, budget=budget, real=real, grad=grad)
        if plot:
            save_plot(report, target, plot)
    except AuricleError as error:
        _refuse(str(error))
    if as_json:
        typer.echo(json.dumps(report.to_dict(), indent=2))
    else:
        print_report(report)
    raise typer.Exit(1 if report.faults else 0)


def _refuse(message: str) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(2)
