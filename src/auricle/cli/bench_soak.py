"""`auricle bench soak`: does the server keep its promise through thousands of requests?"""

from pathlib import Path
from typing import Annotated

import typer

from auricle.errors import SetupError
from auricle.sizes import format_bytes

SAMPLE = Path(__file__).parents[3] / "examples" / "sample.flac"


def soak(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")] = "openai/whisper-tiny",
    serve_flags: Annotated[
        list[str] | None, typer.Argument(help="After --, flags for `auricle serve`.")
    ] = None,
    audio: Annotated[
        Path | None, typer.Option(help="Some seconds of speech; by default, the sample.")
    ] = None,
    requests: Annotated[int, typer.Option(min=2)] = 2000,
    clients: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 8,
    kill_every: Annotated[int, typer.Option(min=0, help="Requests between kills; 0 for none.")] = 250,
) -> None:
    """Send long, short, bad and abandoned requests to a new server, killing its engine now and then."""
    from auricle.bench.soak import soak

    audio = audio or SAMPLE
    if not audio.is_file():
        raise SetupError(f"There is no file {audio}; name a few seconds of speech with --audio.")
    report = soak(
        [model, *(serve_flags or ())], audio, requests=requests, clients=clients, kill_every=kill_every
    )
    middle, end = map(format_bytes, report.resting_bytes)
    print(f"{report.outcomes.total()} requests in {report.seconds:.0f} s, with {report.kills} engine kills")
    for outcome, count in report.outcomes.most_common():
        print(f"{count:>7}  {outcome}")
    print(f"Peak memory: {format_bytes(report.peak_bytes)} of {format_bytes(report.planned_bytes)} planned")
    print(f"At rest: {middle} after the first half, {end} after the second ({report.growth:+.1%})")
    if faults := report.faults():
        print(f"FAILED: {'; '.join(faults)}.")
        raise typer.Exit(1)
    print("Passed.")
