"""`auricle bench realtime`: the wait between the end of a turn and its transcript."""

from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer

from auricle.cli.bench_soak import SAMPLE
from auricle.errors import SetupError
from auricle.sizes import MiB

if TYPE_CHECKING:
    from auricle.bench.realtime import Stage, TimedTurn


def realtime(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")] = "openai/whisper-base",
    serve_flags: Annotated[
        list[str] | None, typer.Argument(help="After --, flags for `auricle serve`.")
    ] = None,
    audio: Annotated[Path | None, typer.Option(help="Unbroken speech; by default, the sample.")] = None,
    seconds: Annotated[float, typer.Option(min=0.5, max=60, help="How much of it makes a turn.")] = 5,
    turns: Annotated[int, typer.Option(min=1, help="How often it is spoken.")] = 10,
    hours: Annotated[
        float, typer.Option(min=0, help="Instead, follow memory over this much audio, sent at full speed.")
    ] = 0,
) -> None:
    """Speak to a new server in real time, and print how long each turn's transcript took."""
    import asyncio

    from auricle.bench.launch import launch
    from auricle.bench.realtime import RATE, follow_memory, time_turns
    from auricle.bench.speech import read_pcm

    speech = read_pcm(audio or SAMPLE, RATE, seconds).tobytes()
    with launch(model, *(serve_flags or ())) as server:
        if hours:
            _print_stages(asyncio.run(follow_memory(server, speech, hours)))
        else:
            _print_turns(asyncio.run(time_turns(server, speech, turns)))


def _print_turns(turns: list["TimedTurn"]) -> None:
    if not turns:
        raise SetupError("The server heard no speech in this audio.")
    for turn in turns:
        print(f"{turn.length_s:5.2f} s turn, {turn.latency_s * 1000:5.0f} ms: {turn.transcript}")
    waits_ms = [turn.latency_s * 1000 for turn in turns]
    print(f"End of turn to transcript: median {median(waits_ms):.0f} ms, worst {max(waits_ms):.0f} ms")


def _print_stages(stages: list["Stage"]) -> None:
    for number, stage in enumerate(stages, 1):
        print(
            f"After {number * stage.audio_s / 3600:.2f} h and {stage.num_turns} more turns: "
            f"front process {stage.front_bytes / MiB:.1f} MiB, all processes {stage.all_bytes / MiB:.1f} MiB"
        )
