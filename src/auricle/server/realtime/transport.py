"""Limits on a WebSocket below what an app sees. wsproto is the parser that never holds a whole frame."""

import asyncio
import socket
from typing import Any

from uvicorn.protocols.websockets.wsproto_impl import WSProtocol
from wsproto import events

from auricle.budget import Budget
from auricle.server.realtime.inbox import PARCEL, SHUTDOWN, Parcel
from auricle.server.responses import WRITE_BYTES
from auricle.sizes import KiB

# A client's pings queue behind its audio, so the kernel should not take in minutes of that.
KERNEL_BUFFER_BYTES = 256 * KiB


class GuardedSocket(WSProtocol):
    """Holds one message for the app, and reads no further until the app has taken it."""

    def __init__(self, *args: Any, disk: Budget | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._disk: Budget = disk or self.config.app.state.service.disk  # type: ignore[union-attr]
        self._arriving = Parcel(self._disk)
        self._stalled: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVBUF, KERNEL_BUFFER_BYTES
        )

    def handle_events(self) -> None:
        for event in self.conn.events():
            match event:
                case events.CloseConnection():
                    return self.handle_close(event)
                case _ if self.close_sent:
                    pass
                case events.Request():
                    self.handle_connect(event)
                # Pongs would pile up for a client that reads nothing.
                case events.Ping() if self.transport.get_write_buffer_size() < WRITE_BYTES:
                    self.handle_ping(event)
                case events.Message() if self.take(event):
                    return

    async def receive(self) -> Any:
        message = await super().receive()
        if not (self.read_paused or self.transport.is_closing()):
            self.handle_events()
        return message

    async def run_asgi(self) -> None:
        try:
            await super().run_asgi()
        finally:
            self._arriving.close()
            while not self.queue.empty():
                message: Any = self.queue.get_nowait()
                if PARCEL in message:
                    message[PARCEL].close()

    def pause_writing(self) -> None:
        self._stalled = self.loop.call_later(self.config.timeout_keep_alive, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._stalled:
            self._stalled.cancel()
        super().resume_writing()

    def shutdown(self) -> None:
        """uvicorn would hang up at once. The app is told instead, so that it can finish its turns."""
        self._deliver({SHUTDOWN: True})

    def take(self, event: events.Message[Any]) -> bool:
        """One fragment of a message. Returns whether it handed something over."""
        self._arriving.write(event.data)
        if event.message_finished:
            self.hand_over({PARCEL: self._arriving})
            self._arriving = Parcel(self._disk)
        return event.message_finished

    def hand_over(self, fields: dict[str, object]) -> None:
        self._deliver(fields)
        self.read_paused = True
        self.transport.pause_reading()

    def _deliver(self, fields: dict[str, object]) -> None:
        message: Any = {"type": "websocket.receive", **fields}
        self.queue.put_nowait(message)
