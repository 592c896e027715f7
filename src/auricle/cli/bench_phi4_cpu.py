"""`auricle bench phi4-cpu`: Phi-4's encoder and decoder beside transformers'."""

from typing import Annotated, Literal

import typer

from auricle.extras import require_extra


def phi4_cpu(
    part: Annotated[Literal["encoder", "decoder"] | None, typer.Option(help="Time only this part.")] = None,
    dtype: Annotated[
        Literal["bfloat16", "float32", "int8"],
        typer.Option(help="The decoder needs 9 GiB in bfloat16, 17 in float32."),
    ] = "bfloat16",
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs, of which the median counts.")] = 3,
) -> None:
    """Time Phi-4 on the CPU beside transformers, at full size with random weights."""
    require_extra("bench", "transformers")
    from auricle.bench.full_size import PHI4_CONFIG
    from auricle.bench.phi4_cpu import compare

    for one in [part] if part else ("encoder", "decoder"):
        print(*compare(PHI4_CONFIG, one, dtype, repeats), "", sep="\n", flush=True)
