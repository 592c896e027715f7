"""Gathers the commands, and turns our errors into one line and a status."""

import logging
import sys
from typing import Annotated

import typer

from auricle import __version__
from auricle.cli.ask import ask
from auricle.cli.audit import audit
from auricle.cli.bench_accuracy import accuracy
from auricle.cli.bench_cluster import cluster
from auricle.cli.bench_cpu import cpu
from auricle.cli.bench_gpu import gpu
from auricle.cli.bench_phi4_cpu import phi4_cpu
from auricle.cli.bench_realtime import realtime
from auricle.cli.bench_soak import soak
from auricle.cli.plan import plan
from auricle.cli.serve import serve
from auricle.cli.transcribe import transcribe
from auricle.cli.vllm_flags import VllmCommand
from auricle.errors import AuricleError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
bench = typer.Typer(no_args_is_help=True, help="Measure the figures in the docs.")

app.command()(transcribe)
app.command()(ask)
app.command(cls=VllmCommand)(serve)
app.command()(plan)
app.command()(audit)
bench.command()(accuracy)
bench.command()(cluster)
bench.command()(cpu)
bench.command()(phi4_cpu)
bench.command()(gpu)
bench.command()(realtime)
bench.command()(soak)
app.add_typer(bench, name="bench")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"auricle {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Speech to text with Whisper and Phi-4-multimodal, in memory planned before the first request."""
    logging.basicConfig(format="%(levelname)s: %(message)s")


def main() -> None:
    try:
        app(prog_name="auricle")
    except AuricleError as error:
        sys.exit(f"Error: {error}")
