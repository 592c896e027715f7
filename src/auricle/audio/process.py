"""The pool's end of one decoder process."""

import asyncio
import json
import socket
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import psutil

from auricle.audio.spool import SAMPLE_BYTES, Samples
from auricle.audio.wire import REPLY_SAMPLES, REPLY_SIZES, TOO_MUCH_MEMORY, Skipped, Status
from auricle.child import PYTHON, start_child
from auricle.errors import BadAudio
from auricle.sizes import MiB

COMMAND = (*PYTHON, "-m", "auricle.audio.worker")
ENVIRONMENT = {
    # glibc then reuses the memory of replies, and gives that of a large index back to the system.
    "MALLOC_MMAP_THRESHOLD_": str(4 * MiB),
    "MALLOC_TRIM_THRESHOLD_": str(8 * MiB),
}
# A process past either of these opens no more recordings, so each one that is opened has room for its index.
FULL_BYTES = 112 * MiB
FULL_RECORDINGS = 128
STALL_S = 20.0
WATCH_S = 0.1
MAX_STATUS_BYTES = 2**16


class Reply(NamedTuple):
    status: Status
    samples: Samples


class DecoderProcess:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = start_child(COMMAND, [theirs.fileno()], [max_bytes], ENVIRONMENT)
        self._socket.setblocking(False)
        self.pid = self._child.pid
        self._usage = psutil.Process(self.pid)
        self.recordings: set[int] = set()
        self.is_busy = False

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    @property
    def load(self) -> float:
        """From 0, with no recording open, to 1 and beyond, when it is full."""
        if not self.recordings:
            return 0
        return max(self.resident_bytes / FULL_BYTES, len(self.recordings) / FULL_RECORDINGS)

    @property
    def resident_bytes(self) -> int:
        try:
            return self._usage.memory_info().rss
        except psutil.Error:
            return 0

    def send(self, request: bytes, fds: Sequence[int]) -> None:
        if fds:
            socket.send_fds(self._socket, [request], fds)
        else:
            self._socket.send(request)

    async def receive(self) -> Reply:
        """Raises ConnectionError if the process had died before it read the request, else BadAudio."""
        reading = asyncio.ensure_future(self._read_reply())
        try:
            # Counting rounds, not the clock, forgives the time in which this process did not run either.
            for _ in range(round(STALL_S / WATCH_S)):
                if (await asyncio.wait([reading], timeout=WATCH_S))[0]:
                    return reading.result()
                # macOS has no limit that the kernel enforces.
                if self.resident_bytes > self._max_bytes:
                    raise BadAudio(TOO_MUCH_MEMORY, "file")
            raise BadAudio("The audio decoder stopped making progress on the file.", "file")
        finally:
            if reading.cancel():
                await asyncio.wait([reading])

    async def _read_reply(self) -> Reply:
        try:
            status_bytes, num_samples = REPLY_SIZES.unpack(await self._read(REPLY_SIZES.size))
            if status_bytes > MAX_STATUS_BYTES or num_samples > REPLY_SAMPLES:
                raise ValueError("The reply is too large.")
            fields = json.loads(await self._read(status_bytes))
            status = Status(**fields | {"skipped": [Skipped(**stretch) for stretch in fields["skipped"]]})
            return Reply(status, np.frombuffer(await self._read(SAMPLE_BYTES * num_samples), np.float32))
        except (EOFError, ValueError) as error:
            raise BadAudio("The audio decoder crashed on the file.", "file") from error

    async def _read(self, num_bytes: int) -> bytearray:
        data = bytearray(num_bytes)
        unread = memoryview(data)
        while unread:
            num_read = await asyncio.get_running_loop().sock_recv_into(self._socket, unread)
            if not num_read:
                raise EOFError
            unread = unread[num_read:]
        return data

    def kill(self) -> None:
        self._socket.close()
        self.recordings.clear()
        # Leaving the block closes the lifeline and reaps the process.
        with self._child:
            self._child.kill()
