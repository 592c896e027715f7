"""`auricle transcribe`: recordings in, transcripts out."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from auricle.cli.options import with_model_options
from auricle.options import EngineOptions, Limits


@with_model_options
def transcribe(
    files: Annotated[
        list[Path],
        typer.Argument(help="Recordings, folders of them, or - for standard input.", readable=False),
    ],
    model: Annotated[
        str | None,
        typer.Option(help="A hub name or a folder.", show_default="whisper-small, or turbo on a GPU"),
    ] = None,
    language: Annotated[
        str | None,
        typer.Option(help="A code or a name, or candidates such as de,fr.", show_default="detected"),
    ] = None,
    format: Annotated[
        Literal["text", "json", "verbose_json", "srt", "vtt"], typer.Option(help="What to write.")
    ] = "text",
    output_dir: Annotated[
        Path | None,
        typer.Option(help="Write a file for each recording. Run again to resume.", file_okay=False),
    ] = None,
    task: Annotated[
        Literal["transcribe", "translate"], typer.Option(help="translate gives English.")
    ] = "transcribe",
    prompt: Annotated[str, typer.Option(help="Text that sets the style and the spellings.")] = "",
    keywords: Annotated[list[str] | None, typer.Option(help="Terms to favour, parted by commas.")] = None,
    word_timestamps: Annotated[
        bool, typer.Option("--word-timestamps", help="Add each word's times to verbose_json.")
    ] = False,
    temperature: Annotated[float, typer.Option(help="From 0 to 1.")] = 0.0,
    vad_threshold: Annotated[
        float | None,
        typer.Option(help="Lower it for song or faint speech; 0 skips nothing.", show_default="0.5"),
    ] = None,
    *,
    engine: EngineOptions,
    limits: Limits,
) -> None:
    """Transcribe recordings of any length and format."""
    import asyncio

    from auricle.api.formats import timestamps_for
    from auricle.api.service import Service
    from auricle.api.transcribe_checks import checked
    from auricle.api.transcript import TranscribeOptions
    from auricle.audio import vad
    from auricle.cli.batch import Batch
    from auricle.cli.inputs import find_recordings

    if word_timestamps and format != "verbose_json":
        raise typer.BadParameter("It needs --format verbose_json.", param_hint="--word-timestamps")
    languages = language.split(",") if language and "," in language else ()
    options = TranscribeOptions(
        task=task,
        language=None if languages else language,
        languages=languages,
        prompt=prompt,
        keywords=keywords or (),
        temperature=temperature,
        vad_threshold=vad_threshold,
        timestamps=timestamps_for(format, ["word"] if word_timestamps else []),
    )
    options, recordings = checked(options), find_recordings(files)

    async def run() -> bool:
        vad.preload()
        service = await Service.start(model, engine, limits, serving=False)
        try:
            return await Batch(service, recordings, options, format, output_dir).run()
        finally:
            await service.close()

    raise typer.Exit(0 if asyncio.run(run()) else 1)
