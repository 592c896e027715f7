"""`auricle bench cpu`: speed, accuracy, start-up and memory beside faster-whisper."""

from pathlib import Path
from typing import Annotated

import typer

from auricle.extras import require_extra


def cpu(
    manifest: Annotated[Path, typer.Argument(help="JSON lines with audio, text and perhaps language.")],
    flags: Annotated[list[str] | None, typer.Argument(help="After --, model flags such as --dtype.")] = None,
    model: Annotated[
        str, typer.Option(help="A Whisper model: a hub name or a folder.")
    ] = "openai/whisper-base",
    clips: Annotated[
        int | None, typer.Option(min=1, help="Use this many clips, evenly spread.", show_default="all")
    ] = None,
    long_seconds: Annotated[
        float, typer.Option(min=1, help="The first clips are joined into a long file of this length.")
    ] = 600,
) -> None:
    """Run a new server and faster-whisper int8 in turns on the same audio."""
    require_extra("bench", "faster_whisper", "jiwer", "transformers")
    from auricle.bench.cpu import HEADING, compare
    from auricle.bench.manifest import read_manifest

    entries = read_manifest(manifest)
    if clips and clips < len(entries):
        entries = [entries[index * len(entries) // clips] for index in range(clips)]
    print(HEADING)
    for row in compare(model, flags or (), entries, long_seconds):
        print(row, flush=True)
