"""`auricle bench accuracy`: the word error rate on recordings with known text."""

from pathlib import Path
from typing import Annotated

import typer

from auricle.cli.options import with_model_options
from auricle.options import EngineOptions, Limits


@with_model_options
def accuracy(
    manifest: Annotated[Path, typer.Argument(help="JSON lines with audio, text and perhaps language.")],
    model: Annotated[str | None, typer.Option(help="A hub name or a folder.")] = None,
    detect_language: Annotated[
        bool, typer.Option("--detect-language", help="Do not tell the model the manifest's languages.")
    ] = False,
    *,
    engine: EngineOptions,
    limits: Limits,
) -> None:
    """Print the word error rate on a manifest, for each language and over all."""
    import asyncio

    from auricle.api.service import Service
    from auricle.bench.accuracy import normaliser, report, transcribe_entries
    from auricle.bench.manifest import read_manifest

    entries = read_manifest(manifest)
    normaliser("en")  # A missing extra shows now, not after the work.

    async def run() -> str:
        service = await Service.start(model, engine, limits, serving=False)
        try:
            return report(entries, await transcribe_entries(service, entries, detect=detect_language))
        finally:
            await service.close()

    print(asyncio.run(run()))
