"""The ranges of a transcription's options, whatever the model and the interface."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import get_args

from auricle.api.transcript import Timestamps, TranscribeOptions
from auricle.errors import InvalidRequest
from auricle.models.whisper.languages import language_code

MAX_PROMPT_CHARACTERS = 32_768
MAX_ITEMS = 1000
MAX_ITEM_CHARACTERS = 4096
MAX_VAD_MS = 10_000


def checked(options: TranscribeOptions) -> TranscribeOptions:
    """The same options with languages as codes and lists as tuples. Raises `InvalidRequest`."""
    if options.task not in ("transcribe", "translate"):
        raise InvalidRequest("task must be transcribe or translate.", "task")
    if options.timestamps not in get_args(Timestamps):
        raise InvalidRequest("timestamps must be none, segment or word.", "timestamps")
    _check_text("prompt", options.prompt, MAX_PROMPT_CHARACTERS)
    _check_number("temperature", options.temperature, 0, 1, "temperature")
    if options.seed is not None and not (
        isinstance(options.seed, Integral) and abs(int(options.seed)) < 2**63
    ):
        raise InvalidRequest("seed must be a whole number that fits in 64 bits.", "seed")
    for name, value, most in (
        ("The voice threshold", options.vad_threshold, 1),
        ("The padding around speech, in ms,", options.vad_padding_ms, MAX_VAD_MS),
        ("The silence that ends a piece, in ms,", options.vad_silence_ms, MAX_VAD_MS),
    ):
        if value is not None:
            _check_number(name, value, 0, most, "chunking_strategy")
    language = None if options.language in (None, "", "auto") else _code("language", options.language)
    languages = tuple(
        dict.fromkeys(_code("languages", each) for each in _texts("languages", options.languages))
    )
    if language and languages:
        raise InvalidRequest(
            "Give either one language or a list of candidate languages, not both.", "languages"
        )
    return replace(
        options, language=language, languages=languages, keywords=_texts("keywords", options.keywords)
    )


def _check_number(name: str, value: object, least: float, most: float, param: str) -> None:
    if not isinstance(value, Real) or value < least or not value <= most:
        raise InvalidRequest(f"{name} must be a number from {least} to {most}.", param)


def _check_text(param: str, text: object, max_characters: int) -> None:
    if not isinstance(text, str) or len(text) > max_characters:
        raise InvalidRequest(f"{param} takes text of at most {max_characters} characters.", param)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{param} is not valid Unicode.", param) from None


def _texts(param: str, texts: Sequence[str]) -> tuple[str, ...]:
    """A lone string is one item, not a list of letters."""
    items = (texts,) if isinstance(texts, str) else tuple(texts or ())
    if len(items) > MAX_ITEMS:
        raise InvalidRequest(f"{param} takes at most {MAX_ITEMS} items.", param)
    for item in items:
        _check_text(param, item, MAX_ITEM_CHARACTERS)
    return items


def _code(param: str, name: object) -> str:
    _check_text(param, name, MAX_ITEM_CHARACTERS)
    code = language_code(str(name))
    if code is None:
        raise InvalidRequest(
            f"{str(name)[:40]!r} is not a known language; give a code such as en or de.", param
        )
    return code
