"""Taking in a request's body. It lands on disk, and is given memory only once all of it is there.

A declared length can get a request refused but reserves nothing, so a sender that is slow, silent or lying
holds no more than it has really sent.
"""

import asyncio
import errno
import tempfile
import time
from collections.abc import AsyncIterator
from typing import BinaryIO, Self

from starlette.requests import Request

from auricle.budget import Budget, Reservation
from auricle.errors import Overloaded, TooLarge
from auricle.server.errors import Failure
from auricle.server.state import service_of, settings_of
from auricle.sizes import KiB, format_bytes

# One read from the socket; as much is reserved for each request before its first.
READ_BYTES = 64 * KiB
MIN_BYTES_PER_S = 1 * KiB
WAIT_FOR_ROOM_S = 30.0
POLL_S = 0.05


class Scratch:
    """An unnamed file that is paid for from the disk's budget as it grows."""

    def __init__(self, disk: Budget) -> None:
        self.file: BinaryIO = tempfile.TemporaryFile(prefix="auricle-")  # noqa: SIM115
        self._room = disk.reserve()

    @property
    def num_bytes(self) -> int:
        return self._room.num_bytes

    def write(self, data: bytes) -> None:
        self._room.resize(self.num_bytes + len(data))
        try:
            self.file.write(data)
            self.file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise Overloaded("The disk that holds uploads is full; try again shortly.") from None

    def rewound(self) -> BinaryIO:
        self.file.seek(0)
        return self.file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._room.release()
        self.file.close()


async def reserve_when_free(budget: Budget, num_bytes: int, spare_bytes: int = 0) -> Reservation:
    """Waits a while for room. Some of the budget is left spare, unless the request is too large for that."""
    spare_bytes = max(0, min(spare_bytes, (budget.total_bytes - num_bytes) // 2))
    deadline = time.monotonic() + WAIT_FOR_ROOM_S
    while True:
        try:
            reservation = budget.reserve(num_bytes + spare_bytes)
        except Overloaded:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(POLL_S)
        else:
            reservation.resize(num_bytes)
            return reservation


async def read_chunks(request: Request, max_bytes: int, too_large: TooLarge) -> AsyncIterator[bytes]:
    """The body as it arrives, within its limits of size and time."""
    service, timeout_s = service_of(request), settings_of(request).client_timeout_s
    declared_bytes = int(request.headers.get("content-length", 0))
    if declared_bytes > max_bytes:
        raise too_large
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Failure(415, "A compressed body is not supported; send it without Content-Encoding.")
    request.state.held.enter_context(service.memory.reserve(READ_BYTES))
    service.disk.reserve(declared_bytes).release()

    chunks, began, num_bytes = request.stream(), time.monotonic(), 0
    while True:
        behind_s = time.monotonic() - began - num_bytes / MIN_BYTES_PER_S
        try:
            async with asyncio.timeout(timeout_s - max(0, behind_s)):
                chunk = await anext(chunks)
        except TimeoutError:
            pace = format_bytes(MIN_BYTES_PER_S)
            message = f"The body stopped for {timeout_s:g} s, or came at under {pace} a second."
            raise Failure(408, message, "request_timeout") from None
        if not chunk:
            return
        num_bytes += len(chunk)
        if num_bytes > max_bytes:
            raise too_large
        yield chunk
