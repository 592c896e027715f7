"""/v1/chat/completions"""

import time
from collections.abc import AsyncGenerator
from dataclasses import fields
from typing import Any

from fastapi import APIRouter, Request, Response

from auricle.api.chat import Chat, open_chat
from auricle.api.formats import skipped_json
from auricle.api.reply import ChatOptions, Choice, Usage
from auricle.server.json_body import read_json
from auricle.server.media import fetch_media
from auricle.server.models import resolve_model
from auricle.server.openapi import CHAT_BODY
from auricle.server.responses import WRITE_BYTES, Event, event_stream, json_response
from auricle.server.schemas import ChatRequest, StreamOptions
from auricle.server.state import service_of

router = APIRouter()


@router.post("/v1/chat/completions", openapi_extra=CHAT_BODY)
async def create_chat_completion(request: Request) -> Response:
    document, room = await read_json(request)
    body = ChatRequest.parse(document)
    document.clear()
    model = resolve_model(request, body.model)
    await fetch_media(request, body.messages)
    chat = await request.state.held.enter_async_context(
        open_chat(service_of(request), body.messages, _options(body), stream=body.stream)
    )
    # The audio is in the spool and the text is tokens: what is left of the body is the options.
    body.messages.clear()
    room.resize(min(room.num_bytes, WRITE_BYTES))

    head: Event = {"id": f"chatcmpl-{request.state.id}", "created": int(time.time()), "model": model}
    if chat.skipped:
        head["skipped"] = skipped_json(chat.skipped)
    if body.stream:
        chunks = _chunks(chat, head | {"object": "chat.completion.chunk"}, body.stream_options, body.logprobs)
        return event_stream(chunks, ending=b"data: [DONE]\n\n")
    reply = await chat.reply()
    choices = [
        _choice(choice, body.logprobs) | {"message": {"role": "assistant", "content": choice.text}}
        for choice in reply.choices
    ]
    return json_response(
        head | {"object": "chat.completion", "choices": choices, "usage": _usage(reply.usage)}
    )


def _options(body: ChatRequest) -> ChatOptions:
    values = {option.name: getattr(body, option.name) for option in fields(ChatOptions)}
    if body.max_completion_tokens is not None:
        values["max_tokens"] = body.max_completion_tokens
    return ChatOptions(**values)


async def _chunks(
    chat: Chat, head: Event, options: StreamOptions, logprobs: bool
) -> AsyncGenerator[Event, None]:
    begun = set()
    async for part in chat:
        delta = {"content": part.text} if part.index in begun else {"role": "assistant", "content": part.text}
        begun.add(part.index)
        usage = _usage(chat.usage) if options.continuous_usage_stats else None
        yield head | {"choices": [_choice(part, logprobs) | {"delta": delta}], "usage": usage}
    if options.include_usage:
        yield head | {"choices": [], "usage": _usage(chat.usage)}


def _choice(choice: Choice, logprobs: bool) -> dict[str, Any]:
    return {
        "index": choice.index,
        "logprobs": {"content": choice.logprobs} if logprobs else None,
        "finish_reason": choice.finish_reason,
    }


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"audio_tokens": usage.audio_tokens},
    }
