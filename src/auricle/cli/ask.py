"""`auricle ask`: a question about a recording."""

from typing import Annotated

import typer

from auricle.cli.inputs import standard_input
from auricle.cli.options import with_model_options
from auricle.options import EngineOptions, Limits

DEFAULT_MODEL = "microsoft/Phi-4-multimodal-instruct"


@with_model_options
def ask(
    file: Annotated[str, typer.Argument(help="The recording, or - for standard input.")],
    question: Annotated[str, typer.Argument(help="Leave it out if the recording is the question.")] = "",
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = DEFAULT_MODEL,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    temperature: float = 0.0,
    *,
    engine: EngineOptions,
    limits: Limits,
) -> None:
    """Ask Phi-4-multimodal about a recording."""
    from pathlib import Path

    from auricle.api.model import Model

    if file != "-" and not Path(file).exists():  # Before 11 GB are fetched.
        raise typer.BadParameter(f"{file!r} does not exist.", param_hint="FILE")
    content = [{"type": "audio", "audio": standard_input() if file == "-" else file}, question]
    with Model(model, engine, limits) as loaded:
        if max_tokens is None and engine.load_format == "dummy":
            max_tokens = 16  # Random weights never choose to stop.
        parts = loaded.chat_stream(
            [{"role": "user", "content": content}], max_tokens=max_tokens, temperature=temperature
        )
        for part in parts:
            print(part.text, end="", flush=True)
        print()
        reply = parts.result()
    for skipped in reply.skipped:
        typer.echo(
            f"Part of the recording was skipped, from {skipped.start_s:.1f} s: {skipped.reason}", err=True
        )
    if reply.choices[0].finish_reason == "length":
        typer.echo(f"The answer was cut off after {reply.usage.completion_tokens} tokens.", err=True)
