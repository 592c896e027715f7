"""The bodies of requests. These settle types; `auricle.api` checks ranges, for every interface alike."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, SkipValidation, ValidationError, WithJsonSchema
from typing_extensions import TypedDict

from auricle.api.formats import Format
from auricle.errors import InvalidRequest

T = TypeVar("T")

# Validation stops at the first bad item, so a long list of them costs no list of errors.
OneOrMany = Annotated[
    list[T],
    Field(fail_fast=True),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]

# What a field asks for, and the values with which it asks for nothing.
Unsupported = Mapping[str, tuple[str, tuple[object, ...]]]


class Body(BaseModel):
    """Unknown fields are ignored. Known ones that cannot be honoured are refused, and null means unset."""

    unsupported: ClassVar[Unsupported]

    model: str | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        given = {
            name: fields[name]
            for name in (*cls.model_fields, *cls.unsupported)
            if fields.get(name) is not None
        }
        for name, (subject, harmless) in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise InvalidRequest(f"{subject} not supported; leave out {name!r}.", name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors(include_url=False, include_input=False)[0]
        param = ".".join(str(step)[:40] for step in fault["loc"])
        raise InvalidRequest(f"{param}: {fault['msg'].removeprefix('Value error, ')}.", param)


class InputAudio(TypedDict):
    data: Annotated[str, Field(description="A file in any container, in base64.")]
    format: NotRequired[str]


class AudioUrl(TypedDict):
    url: str


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class InputAudioPart(TypedDict):
    type: Literal["input_audio"]
    input_audio: InputAudio


class AudioUrlPart(TypedDict):
    type: Literal["audio_url"]
    audio_url: AudioUrl


class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart | InputAudioPart | AudioUrlPart]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChatRequest(Body):
    unsupported: ClassVar[Unsupported] = {
        "tools": ("Tools are", ([],)),
        "functions": ("Tools are", ([],)),
        "tool_choice": ("Tools are", ("none", "auto")),
        "function_call": ("Tools are", ("none", "auto")),
        "web_search_options": ("Web search is", ()),
        "moderation": ("Moderation is", ()),
        "audio": ("Spoken output is", ()),
        "modalities": ("Spoken output is", ([], ["text"])),
        "response_format": ("A response_format other than text is", ({"type": "text"},)),
        "chat_template": ("Prompts are built in code, so chat_template is", ()),
        "chat_template_kwargs": ("Prompts are built in code, so chat_template_kwargs is", ()),
        "add_generation_prompt": ("Leaving out the generation prompt is", (True,)),
        "continue_final_message": ("Continuing the last message is", (False,)),
        "echo": ("Echoing the prompt is", (False,)),
        "use_beam_search": ("Beam search is", (False,)),
        "best_of": ("Choosing the best of several answers is", (1,)),
        "prompt_logprobs": ("Log-probabilities of the prompt are", ()),
        "truncate_prompt_tokens": ("Truncating the prompt is", ()),
        "min_tokens": ("A least number of tokens is", (0,)),
        "include_stop_str_in_output": ("Keeping the stop string is", (False,)),
        "skip_special_tokens": ("Showing special tokens is", (True,)),
        "return_token_ids": ("Returning token ids is", (False,)),
        **dict.fromkeys(
            ("stop_token_ids", "allowed_token_ids", "bad_words", "logits_processors"),
            ("Steering tokens other than by logit_bias and stop is", ([],)),
        ),
        **dict.fromkeys(
            ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
            ("Structured output is", ()),
        ),
        **dict.fromkeys(
            ("mm_processor_kwargs", "media_io_kwargs", "documents"),
            ("Passing data to a processor is", ({}, [])),
        ),
    }

    # Described here for the OpenAPI document, and checked by the library's own reader.
    messages: list[SkipValidation[Message]]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] = {}
    stop: Annotated[
        OneOrMany[str], WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}})
    ] = []
    n: int = 1
    logprobs: bool = False
    top_logprobs: int = 0
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Chunking(BaseModel):
    type: Literal["auto", "server_vad"]
    threshold: float | None = None
    prefix_padding_ms: int | None = None
    silence_duration_ms: int | None = None


def _no_speakers(response_format: object) -> object:
    if response_format == "diarized_json":
        raise ValueError("Speaker labels are not supported")
    return response_format


def _as_chunking(strategy: object) -> object:
    """The Python SDK sends `auto` or bracketed fields; curl users write JSON."""
    if not isinstance(strategy, str):
        return strategy
    return (
        Chunking.model_validate_json(strategy) if strategy.startswith("{") else {"type": strategy.strip('"')}
    )


class AudioRequest(Body):
    unsupported: ClassVar[Unsupported] = {
        "known_speaker_names": ("Speaker labels are", ()),
        "known_speaker_references": ("Speaker labels are", ()),
        "use_beam_search": ("Beam search is", ("false", "False", "0")),
        "n": ("More than one transcript is", ("1",)),
        "to_language": ("Translating into a language other than English is", ("en",)),
    }

    response_format: Annotated[Format, BeforeValidator(_no_speakers)] = "json"
    language: str | None = None
    languages: OneOrMany[str] = []
    prompt: str = ""
    keywords: OneOrMany[str] = []
    hotwords: OneOrMany[str] = Field([], description="vLLM's name for keywords.")
    temperature: float = 0.0
    seed: int | None = None
    timestamp_granularities: OneOrMany[Literal["segment", "word"]] = []
    include: OneOrMany[Literal["logprobs"]] = []
    chunking_strategy: Annotated[
        Chunking, BeforeValidator(_as_chunking, json_schema_input_type=Literal["auto"] | Chunking)
    ] = Chunking(type="auto")
    stream: bool = False
    stream_subtitles: bool = Field(False, description="Each event also carries the next SRT and VTT cues.")
