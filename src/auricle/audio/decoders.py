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
from typing import Any, BinaryIO, Self, TypeVar

import numpy as np

from auricle.audio.process import DecoderProcess
from auricle.audio.spool import BLOCK_SAMPLES, SAMPLE_BYTES, Samples
from auricle.audio.wire import DECODER_BYTES, REPLY_SAMPLES, REQUEST, Skipped, Status, Verb
from auricle.errors import BadAudio, EngineError, InvalidRequest
from auricle.sizes import MiB

__all__ = ["BUFFER_BYTES", "DECODER_BYTES", "DecodedAudio", "DecoderPool", "Skipped"]

BUFFER_BYTES = REPLY_SAMPLES * SAMPLE_BYTES
"""The most that one open `DecodedAudio` holds. It holds nothing while it waits for a process."""

# A process past either of these opens no more recordings, so each one that is opened has room for its index.
FULL_BYTES = 96 * MiB
FULL_RECORDINGS = 32
MAX_LOST_PROCESSES = 3

T = TypeVar("T")
Reply = tuple[Status, Samples]


def headerless_format(hint: str) -> str:
    """The G.711 demuxer that a file name's extension or a media type names, if any."""
    for demuxer, names in (
        ("mulaw", "ul|m?u-?law|pcmu|g711[_-]?u(law)?"),
        ("alaw", "al|a-?law|pcma|g711[_-]?a(law)?"),
    ):
        if re.search(rf"(^|\.|audio/(x-)?)({names})($|[\s;])", hint.lower()):
            return demuxer
    return "mulaw" if "audio/basic" in hint.lower() else ""


def _is_full(process: DecoderProcess) -> bool:
    num_open = len(process.recordings)
    return num_open >= FULL_RECORDINGS or (num_open > 0 and process.resident_bytes > FULL_BYTES)


class DecoderPool:
    """At most `size` processes, started on demand and reused. It belongs to one event loop."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._processes: list[DecoderProcess] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._numbers = itertools.count()
        self._changed = asyncio.Event()
        self._queue_for_room = asyncio.Lock()
        self._num_ended = 0
        self._is_closed = False

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def prestart(self) -> None:
        """Begins starting one process without waiting for it."""
        if not self._processes:
            self._processes.append(DecoderProcess())

    def open(self, file: BinaryIO, *, max_s: float, hint: str = "") -> "DecodedAudio":
        """`file` is a real file, read from its start. `hint`, a name or media type, tells headerless G.711."""
        return DecodedAudio(self, file, max_s, headerless_format(hint))

    async def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for process in list(self._processes):
            self._discard(process)

    def _discard(self, process: DecoderProcess) -> None:
        self._num_ended += len(process.recordings)
        process.kill()
        self._processes.remove(process)
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _wait_for(self, attempt: Callable[[], T | None]) -> T:
        while not self._is_closed:
            if result := attempt():
                return result
            await self._changed.wait()
        raise EngineError("The audio decoders have been shut down.")

    def _find_process(self) -> DecoderProcess | None:
        for process in [each for each in self._processes if not each.is_busy and not each.is_alive]:
            self._discard(process)
        free = [process for process in self._processes if not process.is_busy and not _is_full(process)]
        if not free and len(self._processes) < self._size:
            self._processes.append(DecoderProcess())
            return self._processes[-1]
        return min(free, key=lambda process: len(process.recordings), default=None)

    def _is_crowded(self) -> bool:
        """Whether several recordings are open and leave no process for a short clip."""
        num_open = sum(len(process.recordings) for process in self._processes)
        return num_open > 1 and sum(map(_is_full, self._processes)) == self._size

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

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
            raise EngineError("The audio decoders have been shut down.")
        return turn.result()

    async def _finish_turn(self, process: DecoderProcess, number: int) -> Reply | None:
        try:
            status, samples = await process.receive()
        except ConnectionError:
            self._discard(process)
            return None
        except BadAudio as error:
            self._discard(process)
            return Status(done=True, error=str(error)), np.empty(0, np.float32)
        process.is_busy = False
        if status.done:
            process.recordings.remove(number)
            self._num_ended += 1
            if not process.recordings and process.resident_bytes > FULL_BYTES:
                self._discard(process)
        self._announce()
        return status, samples

    async def _continue(self, process: DecoderProcess, number: int, verb: Verb) -> Reply | None:
        await self._wait_for(lambda: number not in process.recordings or not process.is_busy)
        if number not in process.recordings:
            return None
        return await self._ask(process, number, REQUEST.pack(verb, number, 0, b""))

    async def _drop(self, process: DecoderProcess, number: int) -> None:
        with suppress(EngineError):
            await self._continue(process, number, Verb.DROP)


class DecodedAudio:
    """`async with pool.open(...) as audio: async for samples in audio: ...`"""

    def __init__(self, pool: DecoderPool, file: BinaryIO, max_s: float, headerless: str) -> None:
        self.skipped: list[Skipped] = []
        self.num_samples = 0
        self.expected_s: float | None = None
        """The likely length, for showing progress."""
        self._pool = pool
        self._file = file
        self._max_s = max_s
        self._headerless = headerless
        self._process: DecoderProcess | None = None
        self._number = 0
        self._num_decoded = 0
        self._buffer: Samples = np.empty(0, np.float32)
        self._is_done = False

    async def __aenter__(self) -> Self:
        self._file.flush()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_done, self._buffer = True, np.empty(0, np.float32)
        self._leave_process()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Samples:
        while not len(self._buffer):
            self._buffer = np.empty(0, np.float32)
            if self._is_done:
                raise StopAsyncIteration
            self._accept(*await self._next_reply())
        # A copy, or whoever keeps a few samples would keep the whole reply.
        samples, self._buffer = self._buffer[:BLOCK_SAMPLES].copy(), self._buffer[BLOCK_SAMPLES:]
        self.num_samples += len(samples)
        return samples

    def _accept(self, status: Status, samples: Samples) -> None:
        self._is_done = status.done
        if status.error:
            raise BadAudio(status.error, "file")
        if status.too_long:
            raise InvalidRequest(f"The audio is longer than the limit of {self._max_s:g} seconds.", "file")
        self._buffer = samples[self.num_samples - self._num_decoded :]
        self._num_decoded += len(samples)
        if self._num_decoded >= self.num_samples:
            self.skipped[:] = status.skipped
            self.expected_s = status.expected_s

    async def _next_reply(self) -> Reply:
        if self._process and (reply := await self._pool._continue(self._process, self._number, Verb.NEXT)):
            return reply
        if reply := await self._start():
            return reply
        async with self._pool._queue_for_room:
            while not (reply := await self._start()):
                pass
        return reply

    async def _start(self) -> Reply | None:
        pool = self._pool
        for _ in range(MAX_LOST_PROCESSES):
            self._process = await pool._wait_for(pool._find_process)
            self._number, self._num_decoded = next(pool._numbers), 0
            request = REQUEST.pack(Verb.OPEN, self._number, self._max_s, self._headerless.encode())
            if reply := await pool._ask(self._process, self._number, request, [self._file.fileno()]):
                return reply
        raise EngineError("The audio decoder's process does not start.")

    def _leave_process(self) -> None:
        if self._process and self._number in self._process.recordings:
            self._pool._spawn(self._pool._drop(self._process, self._number))
        self._process = None
