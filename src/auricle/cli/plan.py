"""`auricle plan`: the memory plan, from the config alone."""

import json
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from auricle.cli.options import with_model_options
from auricle.errors import SetupError
from auricle.hardware import Hardware
from auricle.options import EngineOptions, Limits
from auricle.sizes import format_bytes

if TYPE_CHECKING:
    from auricle.engine.capacity import Capacity
    from auricle.engine.plan import Plan


@with_model_options
def plan(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in bytes.")] = False,
    *,
    engine: EngineOptions,
    limits: Limits,
) -> None:
    """Show where each byte goes under `auricle serve` with these flags. No weights are needed."""
    from auricle.engine.capacity import capacity_of
    from auricle.engine.planner import DEFAULT_SHARE, make_plan
    from auricle.models.checkpoint import Checkpoint
    from auricle.models.registry import default_model, read_spec

    engine = replace(engine, gpu_memory_utilization=engine.gpu_memory_utilization or DEFAULT_SHARE)
    hardware = _hardware(engine)
    model = model or default_model(hardware)
    spec = read_spec(Checkpoint.open(model), engine)
    made = make_plan(spec, hardware, engine, limits)
    capacity = capacity_of(made, spec.geometry, limits)
    if as_json:
        print(json.dumps({"model": model, **asdict(made), **asdict(capacity)}, indent=2))
    else:
        print(_describe(model, made, capacity))


def _hardware(options: EngineOptions) -> Hardware:
    from auricle.engine.device import detect_hardware, imagine_card

    try:
        hardware = detect_hardware(options.device)
    except SetupError:
        if options.max_memory_bytes is None:
            raise SetupError(
                "There is no GPU here; give --max-memory to plan for one of that size."
            ) from None
        return imagine_card(options.max_memory_bytes)
    if hardware.is_cuda and (options.max_memory_bytes or 0) > hardware.total_bytes:
        return imagine_card(options.max_memory_bytes or 0)
    return hardware


def _describe(model: str, plan: "Plan", capacity: "Capacity") -> str:
    def section(title: str, rows: dict[str, str]) -> str:
        return "\n".join([title, *(f"  {name:<28}{value:>18}" for name, value in rows.items())])

    def sizes(parts: dict[str, int]) -> dict[str, str]:
        return {name: format_bytes(size) for name, size in {**parts, "total": sum(parts.values())}.items()}

    minutes, seconds = divmod(int(capacity.longest_audio_s), 60)
    follows = {
        "longest audio": f"{minutes // 60} h {minutes % 60} min {seconds} s",
        "context": f"{plan.context_tokens} tokens",
        "concurrent requests": str(capacity.concurrent_requests),
        "  of the longest": str(capacity.concurrent_longest),
        "spool, on disk": format_bytes(plan.spool_bytes),
    }
    return "\n\n".join(
        [
            f"{model} on {plan.hardware.name}, in {plan.precision}\n"
            f"Plans {format_bytes(plan.limited_bytes)} of the {format_bytes(plan.limit_bytes)} allowed.",
            section(
                "Device" if plan.precision.is_cuda else "Device (the engine's process)",
                sizes(plan.device_parts),
            ),
            section("Host", sizes(plan.host_parts)),
            section("What follows", follows),
        ]
    )
