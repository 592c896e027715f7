"""vLLM's way of writing a command line, so that `auricle serve` can take the place of `vllm serve`."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from typer.core import TyperCommand

from auricle.errors import SetupError

logger = logging.getLogger(__name__)

# Each takes all the words up to the next flag.
MANY_VALUES = {
    "--api-key",
    "--served-model-name",
    "--lora-modules",
    "--allowed-origins",
    "--allowed-media-domains",
}
# These tune what Auricle does not have or settles by itself. Leaving them out changes no answer.
IGNORED_SWITCHES = {
    "--trust-remote-code",
    "--enable-lora",
    "--skip-mm-profiling",
    "--enable-chunked-prefill",
    "--enable-prefix-caching",
    "--no-enable-prefix-caching",
    "--disable-log-requests",
    "--disable-log-stats",
}
IGNORED_WITH_VALUE = {
    "--max-lora-rank",
    "--max-loras",
    "--max-cpu-loras",
    "--lora-extra-vocab-size",
    "--max-num-batched-tokens",
    "--mm-processor-cache-gb",
    "--swap-space",
}
ONE_DEVICE = {"--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp"}


class VllmCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(translate(args)))


def translate(arguments: Sequence[str]) -> Iterator[str]:
    words, repeated, ignored = iter(arguments), None, []
    for word in words:
        if not word.startswith("-"):
            yield from (repeated, word) if repeated else (word,)
            continue
        flag, equals, value = word.partition("=")
        flag, repeated = flag.replace("_", "-"), None
        if flag in IGNORED_SWITCHES:
            ignored.append(flag)
        elif flag in IGNORED_WITH_VALUE | ONE_DEVICE:
            value = value if equals else next(words, "")
            if flag in ONE_DEVICE and value != "1":
                raise SetupError(f"{flag} must be 1: a model runs on one device, and more take --replicas.")
            ignored.append(flag)
        elif flag in MANY_VALUES:
            repeated = flag
            yield flag
            yield from [value] if equals else _first(words)
        else:
            yield flag + equals + value
    if ignored:
        logger.warning("These flags of vLLM's have no effect here: %s.", ", ".join(ignored))


def _first(words: Iterator[str]) -> list[str]:
    word = next(words, None)
    return [] if word is None else [word]


@contextmanager
def _reading(flag: str, example: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError):
        raise SetupError(f"{flag} is written like {example}.") from None


def audio_limit(text: str) -> int | None:
    with _reading("--limit-mm-per-prompt", """'{"audio": 3}' or audio=3"""):
        limits = (
            json.loads(text) if "{" in text else dict(item.strip().split("=") for item in text.split(","))
        )
        limit = limits.get("audio")
        limit = limit.get("count") if isinstance(limit, dict) else limit
        return None if limit is None else int(limit)


def _adapter_entry(module: str) -> tuple[str, str]:
    if module.startswith("{"):
        entry = json.loads(module)
        return entry["name"], entry["path"]
    name, folder = module.split("=", 1)
    return name, folder


def speech_adapter(modules: Sequence[str], defaults: str | None) -> str | None:
    """The folder named for speech. The vision adapter is for images alone, which are refused."""
    with _reading("--lora-modules", "speech=DIR"):
        folders = dict(map(_adapter_entry, modules))
    if others := folders.keys() - {"speech", "vision"}:
        raise SetupError(f"--lora-modules takes only the speech and vision adapters, not {others.pop()!r}.")
    with _reading("--default-mm-loras", """'{"audio": "DIR"}'"""):
        named = {folders.get("speech"), json.loads(defaults or "{}").get("audio")} - {None}
    if len(named) > 1:
        raise SetupError("--lora-modules and --default-mm-loras name different speech adapters.")
    return named.pop() if named else None


def origins(values: Sequence[str]) -> tuple[str, ...]:
    with _reading("--allowed-origins", """https://app.example.com or '["https://app.example.com"]'"""):
        listed = (json.loads(value) if value.startswith("[") else value.split(",") for value in values)
        return tuple(origin.lower().rstrip("/") for each in listed for origin in each)
