"""The flags that every model command shares."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Annotated, Any

import typer

from auricle.options import EngineOptions, Limits
from auricle.sizes import parse_bytes

DTYPE_ALIASES = {"half": "float16", "float": "float32"}  # vLLM's spellings.


def _model_flag(description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=description, rich_help_panel="Model and memory", **settings)


def _limit_flag(description: str, **settings: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Limits", **settings)


def engine_flags(
    device: Annotated[str, _model_flag("auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, _model_flag("auto, float32, bfloat16, float16 or int8.")] = "auto",
    max_memory: Annotated[
        str | None, _model_flag("All that we may take of the GPU or, on a CPU, of the host.", metavar="8GiB")
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None, _model_flag("The share of the GPU, or of --max-memory, that we may take.")
    ] = None,
    max_model_len: Annotated[int | None, _model_flag("The longest sequence, in tokens.")] = None,
    max_num_seqs: Annotated[int | None, _model_flag("The most sequences that run at once.")] = None,
    load_format: Annotated[str, _model_flag("auto, or dummy for random weights.")] = "auto",
    enforce_eager: Annotated[bool, _model_flag("Use no CUDA graphs.", "--enforce-eager")] = False,
    full_window: Annotated[
        bool, _model_flag("Compute all of Whisper's 30 s, not a sample of its silence.", "--full-window")
    ] = False,
) -> EngineOptions:
    choices: dict[str, Any] = {"dtype": DTYPE_ALIASES.get(dtype, dtype), "load_format": load_format}
    return EngineOptions(
        device=device,
        max_memory_bytes=None if max_memory is None else parse_bytes(max_memory),
        gpu_memory_utilization=gpu_memory_utilization,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        enforce_eager=enforce_eager,
        full_window=full_window,
        **choices,
    )


def limit_flags(
    max_upload_size: Annotated[str | None, _limit_flag("One uploaded or piped file.", metavar="2GiB")] = None,
    max_audio_seconds: Annotated[float | None, _limit_flag("The audio in one file.", metavar="43200")] = None,
    max_json_size: Annotated[str | None, _limit_flag("One JSON body.", metavar="128MiB")] = None,
    max_spool_size: Annotated[str | None, _limit_flag("Disk for all waiting audio.", metavar="16GiB")] = None,
    max_clips: Annotated[int, _limit_flag("Clips in one chat.")] = Limits.max_clips,
    max_choices: Annotated[int, _limit_flag("A chat's n.")] = Limits.max_choices,
    max_stop_strings: Annotated[int, _limit_flag("A chat's stop strings.")] = Limits.max_stop_strings,
    max_logprobs: Annotated[int, _limit_flag("A chat's top_logprobs.")] = Limits.max_top_logprobs,
) -> Limits:
    sizes = {
        "max_upload_bytes": max_upload_size,
        "max_json_bytes": max_json_size,
        "max_spool_bytes": max_spool_size,
    }
    limits = Limits(
        max_clips=max_clips,
        max_choices=max_choices,
        max_stop_strings=max_stop_strings,
        max_top_logprobs=max_logprobs,
        **{name: parse_bytes(size) for name, size in sizes.items() if size is not None},
    )
    return limits if max_audio_seconds is None else replace(limits, max_audio_s=max_audio_seconds)


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `engine` and `limits` parameters with the flags that they are made from."""
    groups: dict[str, Callable[..., object]] = {"engine": engine_flags, "limits": limit_flags}
    own = inspect.signature(command, eval_str=True).parameters
    flags = {name: inspect.signature(group).parameters for name, group in groups.items() if name in own}

    @wraps(command)
    def run(**arguments: Any) -> None:
        made = {name: groups[name](**{flag: arguments.pop(flag) for flag in flags[name]}) for name in flags}
        command(**arguments, **made)

    parameters = [
        each for name, parameter in own.items() for each in flags.get(name, {name: parameter}).values()
    ]
    vars(run)["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
