"""Limits on a connection before there is a request, and after its answer: below what an app sees."""

import asyncio
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from auricle.server.body import READ_BYTES
from auricle.server.errors import Failure
from auricle.sizes import KiB, format_bytes

MAX_HEAD_BYTES = 16 * KiB
MAX_HEADERS = 128


class GuardedConnection(H11Protocol):
    """The keep-alive timeout also bounds the wait for a request's head, and for a reader to make room."""

    def __init__(self, *args: Any, max_connections: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._max_connections = max_connections
        self._heard_at = time.monotonic()
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # asyncio would read 256 KiB at a time. With nothing allowed to queue, any stall pauses writing.
        transport.max_size = READ_BYTES  # type: ignore[attr-defined]
        transport.set_write_buffer_limits(high=1, low=0)
        self._start_timer("head", self._close_if_idle)
        if len(self.connections) > self._max_connections:
            self._drop_quietest()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timers(*self._timers)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        super().data_received(data)

    def handle_events(self) -> None:
        earlier = self.cycle
        super().handle_events()
        if self.cycle is not earlier and self._head_is_too_large():
            self.send_400_response("")

    def handle_websocket_upgrade(self, event: Any) -> None:
        if self._head_is_too_large():
            return self.send_400_response("")
        self._stop_timers(*self._timers)
        super().handle_websocket_upgrade(event)

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self._start_timer("head", self._close_if_idle)
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._start_timer("write", self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._stop_timers("write")
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        limits = f"{format_bytes(MAX_HEAD_BYTES)} and {MAX_HEADERS} headers"
        body = bytes(
            Failure(400, f"The request is not valid HTTP, or its head exceeds {limits}.").response().body
        )
        if self._is_idle() or not self.cycle.response_started:
            self.transport.write(
                b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
                b"content-length: %d\r\n\r\n%b" % (len(body), body)
            )
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()

    def _head_is_too_large(self) -> bool:
        """h11 limits only a head that is still incomplete after a read."""
        head_bytes = sum(len(name) + len(value) for name, value in self.headers)
        head_bytes += len(self.scope["raw_path"]) + len(self.scope["query_string"])
        return len(self.headers) > MAX_HEADERS or head_bytes > MAX_HEAD_BYTES

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _close_if_idle(self) -> None:
        if self._is_idle():
            self.transport.close()

    def _drop_quietest(self) -> None:
        """Of the connections that wait for their client, which include this one. Work in hand is safe."""
        ours = (each for each in self.connections if isinstance(each, GuardedConnection))
        waiting = (each for each in ours if each._is_idle() or each.cycle.more_body)
        quietest = min(waiting, key=lambda each: each._heard_at)
        self.connections.discard(quietest)
        quietest.transport.abort()

    def _start_timer(self, name: str, action: Any) -> None:
        self._stop_timers(name)
        self._timers[name] = self.loop.call_later(self.timeout_keep_alive, action)

    def _stop_timers(self, *names: str) -> None:
        for name in names:
            if timer := self._timers.pop(name, None):
                timer.cancel()
