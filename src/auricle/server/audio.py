"""/v1/audio/transcriptions and /v1/audio/translations"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, Response

from auricle.api.formats import MEDIA_TYPES, render, skipped_json, timestamps_for
from auricle.api.transcribe import Transcription, open_transcription
from auricle.api.transcript import Segment, TranscribeOptions, Transcript
from auricle.audio.decoders import Skipped
from auricle.errors import InvalidRequest
from auricle.server.body import reserve_when_free
from auricle.server.deltas import SubtitleDeltas, text_deltas, times_json, usage_json
from auricle.server.form_body import read_form
from auricle.server.models import resolve_model
from auricle.server.openapi import AUDIO_BODY
from auricle.server.responses import Event, event_stream
from auricle.server.schemas import AudioRequest
from auricle.server.state import service_of

router = APIRouter()

Task = Literal["transcribe", "translate"]

SKIPPED_HEADER = "x-auricle-skipped"
MAX_SKIPPED_IN_HEADER = 32
# A token's share of the objects, the text and the bytes of an answer: with its own entry in it, and without.
DETAILED_TOKEN_BYTES, TOKEN_BYTES = 1024, 128
# About ten minutes of speech. Rendering more takes long enough to be worth a thread.
INLINE_TOKENS = 2000


@router.post("/v1/audio/transcriptions", openapi_extra=AUDIO_BODY)
async def create_transcription(request: Request) -> Response:
    return await _transcribe(request, "transcribe")


@router.post("/v1/audio/translations", openapi_extra=AUDIO_BODY)
async def create_translation(request: Request) -> Response:
    return await _transcribe(request, "translate")


async def _transcribe(request: Request, task: Task) -> Response:
    form = await read_form(request)
    body = AudioRequest.parse(form.fields)
    resolve_model(request, body.model, transcribing=True)
    _check_combination(body)
    transcription = await request.state.held.enter_async_context(
        open_transcription(service_of(request), form.file, _options(body, task), hint=form.hint)
    )
    if body.stream:
        return event_stream(_events(request, transcription, body))
    transcript = await transcription.result()
    headers = {SKIPPED_HEADER: _spans(transcript.skipped)} if transcript.skipped else None
    text = await _render(request, transcript, body)
    return Response(text, headers=headers, media_type=MEDIA_TYPES[body.response_format])


def _check_combination(body: AudioRequest) -> None:
    if body.timestamp_granularities and body.response_format != "verbose_json":
        raise InvalidRequest(
            "timestamp_granularities needs the response_format verbose_json.", "timestamp_granularities"
        )
    if body.include and body.response_format != "json":
        raise InvalidRequest("include[]=logprobs needs the response_format json.", "include")
    if body.stream and body.response_format in ("srt", "vtt"):
        raise InvalidRequest("Subtitles are not streamed; stream verbose_json for times.", "stream")
    if body.stream_subtitles and not (body.stream and body.response_format == "verbose_json"):
        raise InvalidRequest("stream_subtitles needs a stream of verbose_json.", "stream_subtitles")


def _options(body: AudioRequest, task: Task) -> TranscribeOptions:
    return TranscribeOptions(
        task=task,
        language=body.language,
        languages=body.languages,
        prompt=body.prompt,
        keywords=body.keywords + body.hotwords,
        temperature=body.temperature,
        seed=body.seed,
        timestamps=timestamps_for(body.response_format, body.timestamp_granularities),
        vad_threshold=body.chunking_strategy.threshold,
        vad_padding_ms=body.chunking_strategy.prefix_padding_ms,
        vad_silence_ms=body.chunking_strategy.silence_duration_ms,
    )


def _num_tokens(transcript: Transcript) -> int:
    return sum(len(segment.tokens) for segment in transcript.segments)


async def _reserve_answer(request: Request, transcript: Transcript, *, detailed: bool) -> None:
    num_bytes = _num_tokens(transcript) * (DETAILED_TOKEN_BYTES if detailed else TOKEN_BYTES)
    request.state.held.enter_context(await reserve_when_free(service_of(request).memory, num_bytes))


async def _render(request: Request, transcript: Transcript, body: AudioRequest) -> str:
    await _reserve_answer(
        request, transcript, detailed=bool(body.include) or "word" in body.timestamp_granularities
    )
    rendering = partial(
        render,
        transcript,
        body.response_format,
        granularities=body.timestamp_granularities,
        logprobs=bool(body.include),
    )
    return rendering() if _num_tokens(transcript) <= INLINE_TOKENS else await asyncio.to_thread(rendering)


def _spans(skipped: Sequence[Skipped]) -> str:
    """`1.50-2.25, 60.00-`, in seconds. A header is short, so the last span covers any that do not fit."""
    spans = [(gap.start_s, gap.end_s) for gap in skipped[:MAX_SKIPPED_IN_HEADER]]
    spans[-1] = (spans[-1][0], skipped[-1].end_s)
    return ", ".join(f"{start:.2f}-" + ("" if end is None else f"{end:.2f}") for start, end in spans)


async def _events(
    request: Request, transcription: Transcription, body: AudioRequest
) -> AsyncGenerator[Event, None]:
    subtitles = SubtitleDeltas() if body.stream_subtitles else None
    async for delta, segment in text_deltas(transcription):
        cues = subtitles.feed(segment) if subtitles else {}
        yield {"type": "transcript.text.delta", "delta": delta} | _details(segment, body) | cues
    transcript = await transcription.result()
    await _reserve_answer(request, transcript, detailed=bool(body.include))
    done: Event = {
        "type": "transcript.text.done",
        "text": transcript.text,
        "languages": [{"code": code} for code in transcript.languages] or None,
        "usage": usage_json(transcription.usage),
        "duration": round(transcript.duration_s, 3),
    }
    if body.include:
        done["logprobs"] = [entry for segment in transcript.segments for entry in segment.logprobs]
    if subtitles:
        done |= subtitles.flush()
    yield done | ({"skipped": skipped_json(transcript.skipped)} if transcript.skipped else {})


def _details(segment: Segment, body: AudioRequest) -> Event:
    if body.response_format != "verbose_json":
        return {"logprobs": segment.logprobs} if body.include else {}
    return times_json(segment, words="word" in body.timestamp_granularities)
