"""Flow control between a proxy and a replica.

Ray carries a request's ASGI messages through queues that have no bound, in both directions. So each end
stops sending at a window's worth, until a receipt among those messages says that they have been taken.
"""

import asyncio

from starlette.types import Message, Send

from auricle.sizes import KiB

WINDOW_BYTES = 256 * KiB
# Python's objects around a message, so that tiny ones fill a window too.
MESSAGE_BYTES = 1 * KiB
# The most that one end holds for a request: a window each way, and the messages that overshoot them.
LINK_BYTES = 3 * WINDOW_BYTES

RECEIPT = "auricle.receipt"
# Headers travel under this key, out of Ray's sight: a client's could steer Ray, or end up in its logs.
# The key also tells each end that a message is from the other, and not from Ray.
HEADERS = "auricle.headers"
# On `websocket.receive`: the message continues in the next.
MORE = "auricle.more"


class Link:
    """One end. `send` leads to the other."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._in_flight_bytes = 0
        self._taken_bytes = 0
        self._acknowledged = asyncio.Event()
        self._closed = False

    async def send(self, message: Message) -> None:
        while self._in_flight_bytes >= WINDOW_BYTES:
            if self._closed:
                return
            self._acknowledged.clear()
            await self._acknowledged.wait()
        self._in_flight_bytes += _size_bytes(message)
        await self._send(message)

    def accept(self, receipt: Message) -> None:
        self._in_flight_bytes -= receipt["num_bytes"]
        self._acknowledged.set()

    def close(self) -> None:
        """No receipt will come any more, so what does not fit is dropped."""
        self._closed = True
        self._acknowledged.set()

    async def acknowledge(self, message: Message) -> None:
        """Call once the message has left this end's hands. Most requests end before a receipt is due."""
        self._taken_bytes += _size_bytes(message)
        if self._taken_bytes >= WINDOW_BYTES // 2:
            num_bytes, self._taken_bytes = self._taken_bytes, 0
            await self._send({"type": RECEIPT, "num_bytes": num_bytes})


def hide_headers(message: Message) -> Message:
    return {**message, "headers": [], HEADERS: message.get("headers", [])}


def reveal_headers(message: Message) -> Message:
    return {**message, "headers": message[HEADERS]}


def _size_bytes(message: Message) -> int:
    return MESSAGE_BYTES + len(message.get("body") or message.get("bytes") or message.get("text") or "")
