"""Decodes files in disposable processes, so that a crash or a hang in native code costs one request.

A process is held for one short turn at a time. Between turns a long recording stays open in it, beside any
others, so neither hours of audio nor a slow reader keeps anyone waiting. Decoding is deterministic: a
recording whose process was lost to another's fault starts again elsewhere and passes over what it has given.
"""

import asyncio
import itertools
import re
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Self, TypeVar

import numpy as np

from auricle.audio.process import DecoderProcess, Reply
from auricle.audio.spool import BLOCK_SAMPLES, SAMPLE_BYTES, Samples
from auricle.audio.wire import DECODER_BYTES, REPLY_SAMPLES, REQUEST, Skipped, Status, Verb
from auricle.errors import BadAudio, EngineError, InvalidRequest

__all__ = ["BUFFER_BYTES", "DECODER_BYTES", "DecodedAudio", "DecoderPool", "Skipped"]

BUFFER_BYTES = REPLY_SAMPLES * SAMPLE_BYTES
"""The most that one open `DecodedAudio` holds. It holds nothing while it waits for a process."""

SHORT_S = 60.0
# Long recordings may load all processes but one past this. The rest of that one is for short clips.
CROWDED_LOAD = 0.85
MAX_LOST_PROCESSES = 3
SHUT_DOWN = "The audio decoders have been shut down."
G711_NAMES = {"mulaw": "ul|(g711[_-]?)?m?u-?law|pcmu|g711u|basic", "alaw": "al|(g711[_-]?)?a-?law|pcma|g711a"}

T = TypeVar("T")


def headerless_format(hint: str) -> str:
    """The G.711 demuxer that a file name's extension or a media type names, if any."""
    for demuxer, names in G711_NAMES.items():
        if re.search(rf"(^|\.|audio/(x-)?)({names})(\s*$|;|\s+\w+/)", hint.lower()):
            return demuxer
    return ""


@dataclass
class Ticket:
    """A recording, and where it is open."""

    file: BinaryIO
    max_s: float
    headerless: str
    process: DecoderProcess | None = None
    number: int = -1
    num_decoded: int = 0
    """Samples since it was last opened."""


class DecoderPool:
    """At most `size` processes, started on demand and reused. It belongs to one event loop."""

    def __init__(self, size: int, decoder_bytes: int = DECODER_BYTES) -> None:
        self._size, self._decoder_bytes = size, decoder_bytes
        self._processes: list[DecoderProcess] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._numbers = itertools.count()
        self._long_recordings: set[int] = set()
        self._changed = asyncio.Event()
        self._queue_for_room = asyncio.Lock()
        self._is_closed = False

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def prestart(self) -> None:
        """Begins starting one process without waiting for it."""
        if not self._processes:
            self._processes.append(DecoderProcess(self._decoder_bytes))

    def open(self, file: BinaryIO, *, max_s: float, hint: str = "") -> "DecodedAudio":
        """`file` is a real file, read from its start. `hint`, a name or media type, is for raw G.711."""
        return DecodedAudio(self, Ticket(file, max_s, headerless_format(hint)))

    async def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for process in list(self._processes):
            self._discard(process)

    async def advance(self, ticket: Ticket) -> Reply:
        """The recording's next samples, or its first again if its process is gone."""
        reply = await self._resume(ticket.process, ticket.number, Verb.NEXT) or await self._admit(ticket)
        if reply is None:
            async with self._queue_for_room:
                while (reply := await self._admit(ticket)) is None:
                    await self._wait_for_a_long_recording_to_end()
        ticket.num_decoded += len(reply.samples)
        return reply

    def release(self, ticket: Ticket) -> None:
        """Closes the recording in the background, so that leaving never waits."""
        if ticket.process and ticket.number in ticket.process.recordings:
            self._spawn(self._drop(ticket.process, ticket.number))
        ticket.process = None

    async def _admit(self, ticket: Ticket) -> Reply | None:
        """Opens the recording. None: it is long and has been closed again, to leave room for short clips."""
        reply = await self._start(ticket)
        if reply.status.done or (reply.status.expected_s or SHORT_S) < SHORT_S:
            return reply
        num_crowded = sum(process.load > CROWDED_LOAD for process in self._processes)
        if self._long_recordings and num_crowded == self._size:
            self.release(ticket)
            return None
        self._long_recordings.add(ticket.number)
        return reply

    async def _start(self, ticket: Ticket) -> Reply:
        for _ in range(MAX_LOST_PROCESSES):
            ticket.process = await self._wait_for(self._find_process)
            ticket.number, ticket.num_decoded = next(self._numbers), 0
            request = REQUEST.pack(Verb.OPEN, ticket.number, ticket.max_s, ticket.headerless.encode())
            if reply := await self._ask(ticket.process, ticket.number, request, [ticket.file.fileno()]):
                return reply
        raise EngineError("The audio decoder's process does not start.")

    async def _resume(self, process: DecoderProcess | None, number: int, verb: Verb) -> Reply | None:
        if process is None:
            return None
        await self._wait_for(lambda: number not in process.recordings or not process.is_busy)
        if number not in process.recordings:
            return None
        return await self._ask(process, number, REQUEST.pack(verb, number, 0, b""))

    async def _drop(self, process: DecoderProcess, number: int) -> None:
        with suppress(EngineError):
            await self._resume(process, number, Verb.DROP)

    async def _ask(
        self, process: DecoderProcess, number: int, request: bytes, fds: Sequence[int] = ()
    ) -> Reply | None:
        """One turn of an idle process. None: it was already dead, through no fault of this recording."""
        try:
            process.send(request, fds)
        except ConnectionError:
            self._discard(process)
            return None
        process.is_busy = True
        process.recordings.add(number)
        # A cancelled caller leaves the turn to finish, because other recordings are open in the process.
        turn = self._spawn(self._finish_turn(process, number))
        await asyncio.wait([turn])
        if turn.cancelled():
            raise EngineError(SHUT_DOWN)
        return turn.result()

    async def _finish_turn(self, process: DecoderProcess, number: int) -> Reply | None:
        try:
            reply = await process.receive()
        except ConnectionError:
            self._discard(process)
            return None
        except BadAudio as error:
            self._discard(process)
            return Reply(Status(done=True, error=str(error)), np.empty(0, np.float32))
        process.is_busy = False
        if reply.status.done:
            # Memory that one recording has left behind must not count against the next.
            is_bloated = process.recordings == {number} and process.load > CROWDED_LOAD
            process.recordings.remove(number)
            self._long_recordings.discard(number)
            if is_bloated:
                self._discard(process)
        self._announce()
        return reply

    def _find_process(self) -> DecoderProcess | None:
        for process in [each for each in self._processes if not each.is_busy and not each.is_alive]:
            self._discard(process)
        free = [process for process in self._processes if not process.is_busy and process.load < 1]
        if not free and len(self._processes) < self._size:
            self._processes.append(DecoderProcess(self._decoder_bytes))
            return self._processes[-1]
        return min(free, key=lambda process: len(process.recordings), default=None)

    def _discard(self, process: DecoderProcess) -> None:
        self._long_recordings -= process.recordings
        self._processes.remove(process)
        process.kill()
        self._announce()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _wait_for(self, attempt: Callable[[], T | None]) -> T:
        while not self._is_closed:
            if result := attempt():
                return result
            await self._changed.wait()
        raise EngineError(SHUT_DOWN)

    async def _wait_for_a_long_recording_to_end(self) -> None:
        before = set(self._long_recordings)
        await self._wait_for(lambda: not before <= self._long_recordings)


class DecodedAudio:
    """Blocks of samples: `async with pool.open(...) as audio: async for samples in audio: ...`"""

    def __init__(self, pool: DecoderPool, ticket: Ticket) -> None:
        self.skipped: list[Skipped] = []
        self.num_samples = 0
        self.expected_s: float | None = None
        """The likely length, for showing progress. It is known from the first block on."""
        self._pool = pool
        self._ticket = ticket
        self._buffer: Samples = np.empty(0, np.float32)
        self._is_done = False

    async def __aenter__(self) -> Self:
        self._ticket.file.flush()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_done, self._buffer = True, np.empty(0, np.float32)
        self._pool.release(self._ticket)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Samples:
        while not len(self._buffer):
            # An empty view still holds the whole reply.
            self._buffer = np.empty(0, np.float32)
            if self._is_done:
                raise StopAsyncIteration
            self._accept(*await self._pool.advance(self._ticket))
        # A copy, for the same reason.
        samples, self._buffer = self._buffer[:BLOCK_SAMPLES].copy(), self._buffer[BLOCK_SAMPLES:]
        self.num_samples += len(samples)
        return samples

    def _accept(self, status: Status, samples: Samples) -> None:
        self._is_done = status.done
        if status.error:
            raise BadAudio(status.error, "file")
        if status.too_long:
            raise InvalidRequest(
                f"The audio is longer than the limit of {self._ticket.max_s:g} seconds.", "file"
            )
        num_new = self._ticket.num_decoded - self.num_samples
        if num_new >= 0:
            self._buffer = samples[len(samples) - num_new :]
            self.skipped[:] = status.skipped
            self.expected_s = status.expected_s
