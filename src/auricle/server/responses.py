"""Answers that are sent while they are being made."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from auricle.api.formats import logprob_json
from auricle.api.reply import ChosenToken
from auricle.api.transcript import TokenLogprob
from auricle.sizes import KiB

EVENT_STREAM = "text/event-stream"
WRITE_BYTES = 32 * KiB

Event = dict[str, Any]


def _logprob_json(entry: TokenLogprob) -> dict[str, Any]:
    fields = logprob_json(entry)
    return fields | {"top_logprobs": entry.top_logprobs} if isinstance(entry, ChosenToken) else fields


_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False, default=_logprob_json)
# Events are ASCII, because some clients end a line at U+2028 and its like.
_event_encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_logprob_json)


def event_json(event: Event) -> str:
    return _event_encoder.encode(event)


def encode_event(event: Event) -> bytes:
    return f"data: {event_json(event)}\n\n".encode()


class _Piecewise(Response):
    """The status goes out with the first piece, so a failure before that is an ordinary error response."""

    def __init__(self, pieces: AsyncGenerator[bytes, None], headers: dict[str, str]) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers(headers)
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False
        async with aclosing(self._pieces) as pieces:
            async for piece in pieces:
                if not started:
                    await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                    started = True
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                # With a backlog and a client that has left, nothing else here would ever yield.
                await asyncio.sleep(0)
        await send({"type": "http.response.body"})


def event_stream(events: AsyncGenerator[Event, None], *, ending: bytes = b"") -> Response:
    async def pieces() -> AsyncGenerator[bytes, None]:
        async with aclosing(events):
            async for event in events:
                yield encode_event(event)
        yield ending

    headers = {"content-type": EVENT_STREAM, "cache-control": "no-cache", "x-accel-buffering": "no"}
    return _Piecewise(pieces(), headers)


def json_response(value: dict[str, Any]) -> Response:
    """A long answer, such as one with log-probabilities, never exists as a whole and holds nobody up."""
    texts = _encoder.iterencode(value)
    first = _next_piece(texts)
    if len(first) < WRITE_BYTES:
        return Response(first, media_type="application/json")

    async def pieces() -> AsyncGenerator[bytes, None]:
        piece = first
        while piece:
            yield piece
            piece = _next_piece(texts)

    return _Piecewise(pieces(), {"content-type": "application/json"})


def _next_piece(texts: Iterator[str]) -> bytes:
    piece = bytearray()
    for text in texts:
        piece += text.encode()
        if len(piece) >= WRITE_BYTES:
            break
    return bytes(piece)
