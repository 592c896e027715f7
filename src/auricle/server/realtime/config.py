"""A session's settings in OpenAI's shape, and how an update changes them."""

import sys
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from auricle.api.transcribe_checks import MAX_VAD_MS
from auricle.api.transcript import TranscribeOptions
from auricle.audio.cutter import CutRules
from auricle.audio.turns import TurnRules
from auricle.errors import InvalidRequest

LOGPROBS = "item.input_audio_transcription.logprobs"
TIMESTAMPS = "item.input_audio_transcription.timestamps"
SUBTITLES = "item.input_audio_transcription.subtitles"

# OpenAI turns voice detection off for these, so clients that name them commit for themselves.
MANUAL_MODELS = ("gpt-live-transcribe", "gpt-realtime-whisper")

# The beta API had the fields of `audio.input` at the top, by these names.
BETA_FIELDS = {
    "input_audio_format": "format",
    "input_audio_transcription": "transcription",
    "input_audio_noise_reduction": "noise_reduction",
    "turn_detection": "turn_detection",
}
BETA_FORMATS = {"audio/pcm": "pcm16", "audio/pcmu": "g711_ulaw", "audio/pcma": "g711_alaw"}


def _only(harmless: object, refusal: str) -> AfterValidator:
    def check(value: object) -> object:
        if value != harmless:
            raise ValueError(refusal)
        return harmless

    return AfterValidator(check)


def _not_echoed() -> Any:
    return Field(default=None, exclude=True)


class _Part(BaseModel):
    """An unknown field is refused, since it would not be honoured. Null restores a field's default."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        return {
            name: value for name, value in fields.items() if value is not None or name == "turn_detection"
        }


class Format(_Part):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _with_its_rate(self) -> Self:
        rate = 24_000 if self.type == "audio/pcm" else 8_000
        if self.rate not in (None, rate):
            raise ValueError(f"The rate of {self.type} is always {rate}")
        self.rate = rate
        return self


class Transcription(_Part):
    model: str | None = None
    language: str | None = None
    languages: list[str] | None = Field(default=None, fail_fast=True)
    prompt: str = ""
    keywords: list[str] = Field(default=[], fail_fast=True)
    delay: Annotated[Any, _only(None, "A turn is transcribed once it ends, so there is no delay to set")] = (
        _not_echoed()
    )


class ServerVad(_Part):
    type: Annotated[Any, _only("server_vad", "Only server_vad is supported")] = "server_vad"
    threshold: float = Field(default=CutRules.threshold, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=MAX_VAD_MS)
    silence_duration_ms: int = Field(default=500, ge=0, le=MAX_VAD_MS)
    create_response: Annotated[Any, _only(False, "A transcription session makes no responses")] = (
        _not_echoed()
    )
    idle_timeout_ms: Annotated[Any, _only(None, "A transcription session makes no responses")] = _not_echoed()
    interrupt_response: bool | None = _not_echoed()


class Input(_Part):
    format: Format = Format()
    transcription: Transcription = Transcription()
    turn_detection: ServerVad | None = ServerVad()
    noise_reduction: Annotated[Any, _only(None, "Noise reduction is not supported")] = None


class Audio(_Part):
    input: Input = Input()


class Config(_Part):
    type: Annotated[Any, _only("transcription", "Only transcription sessions are supported")] = (
        "transcription"
    )
    audio: Audio = Audio()
    include: list[Literal[LOGPROBS, TIMESTAMPS, SUBTITLES]] = Field(default=[], max_length=3)  # type: ignore[valid-type]
    modalities: Annotated[Any, _only(["text"], "Spoken output is not supported")] = _not_echoed()

    @property
    def turn_rules(self) -> TurnRules | None:
        vad = self.audio.input.turn_detection
        if vad is None:
            return None
        return TurnRules(vad.threshold, vad.prefix_padding_ms / 1000, vad.silence_duration_ms / 1000)

    @property
    def options(self) -> TranscribeOptions:
        asked, vad = self.audio.input.transcription, self.audio.input.turn_detection
        return TranscribeOptions(
            language=asked.language,
            languages=asked.languages or (),
            prompt=asked.prompt,
            keywords=asked.keywords,
            timestamps="segment" if TIMESTAMPS in self.include or SUBTITLES in self.include else "none",
            # What was faint enough to begin a turn must not then be left out of it as silence.
            vad_threshold=vad.threshold if vad and vad.threshold < CutRules.threshold else None,
        )

    @property
    def num_bytes(self) -> int:
        """Of the texts that the client chose."""
        asked = self.audio.input.transcription
        return sum(map(sys.getsizeof, [asked.prompt, *asked.keywords, *(asked.languages or ())]))

    def as_beta(self) -> dict[str, Any]:
        inputs = self.audio.input.model_dump() | {"format": BETA_FORMATS[self.audio.input.format.type]}
        return {old: inputs[new] for old, new in BETA_FIELDS.items()} | {"include": self.include}

    def updated(self, update: object) -> "Config":
        """Fields that the update leaves out keep their values. It may be in the beta API's shape."""
        if not isinstance(update, dict):
            raise InvalidRequest("session must be an object.", "session")
        update = _from_beta({name: value for name, value in update.items() if name not in ("id", "object")})
        try:
            given = Config.model_validate(update).audio.input
            return Config.model_validate(_merged(self._making_way_for(given), update))
        except ValidationError as error:
            fault = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(["session", *(str(step)[:40] for step in fault["loc"])])
        is_unknown = fault["type"] == "extra_forbidden"
        reason = "A transcription session has no such field" if is_unknown else fault["msg"]
        raise InvalidRequest(f"{param}: {reason.removeprefix('Value error, ')}.", param)

    def _making_way_for(self, given: Input) -> dict[str, Any]:
        """The present fields, without those that the given ones put an end to."""
        fields = self.model_dump()
        inputs, asked = fields["audio"]["input"], given.transcription
        del inputs["format"]["rate"]
        if asked.language or asked.languages:
            inputs["transcription"] |= {"language": None, "languages": None}
        if asked.model in MANUAL_MODELS and asked.model != inputs["transcription"]["model"]:
            inputs["turn_detection"] = None
        return fields


def _from_beta(update: dict[str, Any]) -> dict[str, Any]:
    inputs = {new: update.pop(old) for old, new in BETA_FIELDS.items() if old in update}
    if isinstance(name := inputs.get("format"), str):
        inputs["format"] = {"type": next((new for new, old in BETA_FORMATS.items() if old == name), name)}
    return _merged({"audio": {"input": inputs}}, update)


def _merged(present: Any, update: Any) -> Any:
    if not (isinstance(present, dict) and isinstance(update, dict)):
        return update
    return present | {name: _merged(present.get(name), value) for name, value in update.items()}
