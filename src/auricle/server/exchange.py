"""The life of one request: its id, its one way of ending, and its line in the log."""

import asyncio
import logging
import time
import uuid
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from auricle.server.errors import Failure, describe
from auricle.server.metrics import Metrics
from auricle.server.responses import EVENT_STREAM, WRITE_BYTES, encode_event

logger = logging.getLogger("auricle.requests")

CLIENT_LEFT = 499


class Exchanges:
    """Middleware. Routes find the request's `id` in its state, and `held`: a stack that is unwound once the
    answer has been sent, has failed, or has lost its client."""

    def __init__(self, app: ASGIApp, metrics: Metrics, client_timeout_s: float) -> None:
        self._app = app
        self._metrics = metrics
        self._client_timeout_s = client_timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        exchange = (_HttpExchange if scope["type"] == "http" else _SocketExchange)(scope, receive, send)
        began = time.perf_counter()
        try:
            with self._metrics.in_progress(scope):
                await exchange.run(self._app)
        finally:
            elapsed_s = time.perf_counter() - began
            self._metrics.count(scope, exchange.status, elapsed_s)
            logger.info(
                "%s %s %s %d %.0f ms",
                exchange.id,
                scope.get("method", "WEBSOCKET")[:16],
                quote(scope["path"][:100], errors="replace"),
                exchange.status,
                elapsed_s * 1000,
            )
        if isinstance(exchange, _HttpExchange):
            await exchange.finish(self._client_timeout_s)


class _Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.id = uuid.uuid4().hex
        self.status = CLIENT_LEFT
        self._held = AsyncExitStack()
        self._started = False
        self._scope, self._outer_receive, self._outer_send = scope, receive, send
        scope["state"] = {**scope.get("state", {}), "id": self.id, "held": self._held}

    def _stamp(self, message: Message, *more: tuple[bytes, bytes]) -> Message:
        self._started = True
        ours = [(b"x-request-id", self.id.encode()), (b"x-content-type-options", b"nosniff"), *more]
        return {**message, "headers": [*message.get("headers", ()), *ours]}


class _SocketExchange(_Exchange):
    async def run(self, app: ASGIApp) -> None:
        try:
            async with self._held:
                await app(self._scope, self._outer_receive, self._send)
        except Exception as error:
            failure = describe(error)
            # The socket may be closed already, by either side.
            with suppress(OSError, RuntimeError):
                if not self._started and "websocket.http.response" in self._scope.get("extensions", {}):
                    await failure.response()(self._scope, self._outer_receive, self._send)
                else:
                    await self._send({"type": "websocket.close", "code": 1011})
            self.status = failure.status

    async def _send(self, message: Message) -> None:
        if message["type"] in ("websocket.accept", "websocket.http.response.start"):
            self.status = message.get("status", 101)
            message = self._stamp(message)
        elif not self._started:
            self.status = 403
        await self._outer_send(message)


class _HttpExchange(_Exchange):
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope, receive, send)
        headers = Headers(scope=scope)
        self._unread = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        self._streaming = False
        self._answered = False
        # Not a deadline but a cancel scope: it is set off when the client leaves.
        self._abandoned = asyncio.timeout(None)
        self._watcher: asyncio.Task[None] | None = None

    async def run(self, app: ASGIApp) -> None:
        try:
            async with self._abandoned, self._held:
                try:
                    await app(self._scope, self._receive, self._send)
                finally:
                    if self._watcher:
                        self._watcher.cancel()
        except Exception as error:
            if self._abandoned.expired() or isinstance(error, ClientDisconnect):
                self.status = CLIENT_LEFT
                return
            # A copy, sent after this block: the error's frames hold the body, whose reservation has ended.
            failure = replace(describe(error))
        else:
            return
        await self._fail(failure)

    async def finish(self, timeout_s: float) -> None:
        """Closing a socket with unread bytes resets it, and the client would never see why it was refused."""
        if not (self._answered and self._unread):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while (await self._outer_receive()).get("more_body"):
                    pass
        await self._outer_send({"type": "http.response.body"})

    async def _fail(self, failure: Failure) -> None:
        if not self._started:
            await failure.response()(self._scope, self._receive, self._send)
        elif self._streaming and not self._answered:
            await self._send({"type": "http.response.body", "body": encode_event(failure.body())})
        self.status = failure.status

    async def _receive(self) -> Message:
        message = await self._outer_receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            self._unread = False
            self._watcher = asyncio.create_task(self._watch())
        return message

    async def _watch(self) -> None:
        while (await self._outer_receive())["type"] != "http.disconnect":
            pass
        if not self._answered:
            self._abandoned.reschedule(0)

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._streaming = Headers(raw=message["headers"]).get("content-type", "").startswith(EVENT_STREAM)
            closing = [(b"connection", b"close")] if self._unread else []
            return await self._outer_send(self._stamp(message, *closing))
        # In pieces, so that what a slow reader has not taken yet stays within the request's reservation.
        body = message.get("body", b"")
        *starts, last = range(0, len(body) or 1, WRITE_BYTES)
        for start in starts:
            await self._outer_send({**message, "body": body[start : start + WRITE_BYTES], "more_body": True})
        self._answered = not message.get("more_body")
        await self._outer_send(
            {**message, "body": body[last:], "more_body": self._unread or not self._answered}
        )
