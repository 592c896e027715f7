"""One transcription: a task decodes and cuts the audio, the pieces run as a batch, segments come in order."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Self, TypeVar

from auricle.api.excerpt import Excerpt
from auricle.api.recognisers import recogniser_for
from auricle.api.runs import Runs
from auricle.api.segments import segments_of
from auricle.api.transcribe_checks import checked
from auricle.api.transcript import Segment, TokenUsage, TranscribeOptions, Transcript
from auricle.audio import SAMPLE_RATE
from auricle.audio.cutter import Cutter, Piece
from auricle.audio.decoders import BUFFER_BYTES, Skipped
from auricle.audio.spool import BLOCK_BYTES, SAMPLE_BYTES, Clip
from auricle.audio.vad import off_loop
from auricle.budget import Reservation
from auricle.errors import Overloaded
from auricle.sizes import KiB

if TYPE_CHECKING:
    from auricle.api.service import Service
    from auricle.api.source import AudioSource

T = TypeVar("T")

OPEN_BYTES = 64 * KiB
READING_SHARE = 0.75
# What the transcript holds for each token: its id, log-probability, text and share of a word.
TOKEN_BYTES = 320
# Those who wait for room may be what others wait for, so nobody waits for ever.
PATIENCE_S = 120.0
POLL_S = 0.05
# Each holds two descriptors, and macOS allows a process 256.
MAX_FILES = 64


@asynccontextmanager
async def open_transcription(
    service: "Service", source: "AudioSource | Clip", options: TranscribeOptions, hint: str = ""
) -> AsyncIterator["Transcription"]:
    """Bad options, and a file that is not audio, raise on entering. Leaving cancels what is unfinished."""
    with service.memory.reserve(OPEN_BYTES) as memory:
        transcription = Transcription(service, checked(options), memory)
        try:
            await transcription._start(source, hint)
            yield transcription
        finally:
            await transcription._stop()


async def run_each(service: "Service", items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """Begins the items in order, as many at once as fill the engine's steps. An error cancels the rest."""
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    workers = [asyncio.create_task(worker()) for _ in range(min(service.plan.step.sequences, MAX_FILES))]
    try:
        await asyncio.gather(*workers)
    finally:
        await _cancel(workers)


async def _cancel(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Transcription:
    """Iterate it for the segments as they are ready."""

    def __init__(self, service: "Service", options: TranscribeOptions, memory: Reservation) -> None:
        self.usage = TokenUsage()
        self.skipped: Sequence[Skipped] = ()
        self.duration_s = 0.0
        """Of the audio decoded so far: final once the segments are exhausted."""
        self.expected_s: float | None = None
        """What the file's headers claim, for showing progress."""
        self._service, self._memory = service, memory
        self._recogniser = recogniser_for(service, options)
        self._rules = self._recogniser.cut_rules
        self._runs = Runs(self._recogniser)
        # Half of a step is left to other requests.
        self._max_running = max(1, service.plan.step.sequences // 2)
        self._pieces: deque[tuple[Excerpt, asyncio.Task[list[Segment]]]] = deque()
        self._num_finished = 0
        self._changed = asyncio.Event()
        self._ready: deque[Segment] = deque()
        self._kept: list[Segment] = []
        self._num_segments = 0
        self._end_s = 0.0
        self._tokens_by_language: Counter[str | None] = Counter()

    @property
    def position_s(self) -> float:
        """All before it has been transcribed."""
        if self._pieces:
            return self._pieces[0][0].start_s
        if self._reader.done():
            return self.duration_s
        held_s = self._rules.held_samples / SAMPLE_RATE
        return max(self._end_s, self.duration_s - held_s)

    @property
    def language(self) -> str | None:
        """The one spoken most so far."""
        most = self._tokens_by_language.most_common(1)
        return most[0][0] if most else self._recogniser.options.language

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Segment:
        if not await self._has_more():
            raise StopAsyncIteration
        await self._patiently(lambda: self._pay_for(self._ready[0]))
        self._kept.append(self._ready.popleft())
        return self._kept[-1]

    async def passing(self) -> AsyncIterator[Segment]:
        """The segments, for a reader that will want no `result`: none is kept, so memory stays flat."""
        while await self._has_more():
            yield self._ready.popleft()

    async def result(self) -> Transcript:
        """The whole transcript, including the segments that were iterated before."""
        async for _ in self:
            pass
        return Transcript(self._kept, self.language, self.duration_s, self.skipped)

    async def _start(self, source: "AudioSource | Clip", hint: str) -> None:
        self._reader = asyncio.create_task(self._read(source, hint))
        self._reader.add_done_callback(lambda _: self._changed.set())
        await self._until(lambda: self.duration_s > 0 or self._reader.done())
        if self._reader.done():
            self._reader.result()

    async def _stop(self) -> None:
        await _cancel([self._reader, *(task for _, task in self._pieces)])

    async def _until(self, is_met: Callable[[], bool]) -> None:
        while not is_met():
            self._changed.clear()
            await self._changed.wait()

    async def _read(self, source: "AudioSource | Clip", hint: str) -> None:
        cutter = Cutter(self._rules)
        with self._service.memory.reserve() as buffer:
            async with self._service.open_audio(source, hint) as audio:
                await self._patiently(lambda: self._reserve_buffer(buffer))
                async for samples in audio:
                    self.duration_s = audio.num_samples / SAMPLE_RATE
                    self.expected_s, self.skipped = audio.expected_s, audio.skipped
                    self._changed.set()
                    await self._launch_all(await off_loop(cutter.feed, samples))
                self.skipped = audio.skipped
            await self._launch_all(await off_loop(cutter.finish))

    def _reserve_buffer(self, buffer: Reservation) -> None:
        """Reading can wait its turn, so it leaves a part of any but a tiny budget to what cannot."""
        memory = self._service.memory
        num_bytes = BUFFER_BYTES + self._rules.held_samples * SAMPLE_BYTES + 2 * BLOCK_BYTES
        share_bytes = READING_SHARE * memory.total_bytes
        if 2 * num_bytes <= share_bytes < memory.used_bytes + num_bytes:
            raise Overloaded(f"Other requests are using the planned {memory.name}; try again shortly.")
        buffer.resize(num_bytes)

    async def _launch_all(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            await self._launch(piece)

    def _has_turn(self) -> bool:
        """The first piece runs alone, so that its text comes early. Finished ones wait for a slow reader."""
        unfinished = sum(not task.done() for _, task in self._pieces)
        allowed = min(self._max_running, 1 + 3 * self._num_finished)
        # Of each run's pieces, one is in the engine and the others wait for it.
        has_room = unfinished <= (allowed - 1) * self._recogniser.run_pieces
        return has_room and len(self._pieces) < 2 * self._max_running

    async def _launch(self, piece: Piece) -> None:
        await self._until(self._has_turn)
        clip, held = await self._patiently(lambda: self._spool(piece))
        spool_fd = self._service.spool.fileno()
        excerpt = Excerpt(self._rules, spool_fd, clip, piece.start_sample, piece.voice, piece.voice is None)

        def finished(_: object) -> None:
            held.close()
            self._num_finished += 1
            self._changed.set()

        task = asyncio.create_task(self._transcribe(excerpt))
        task.add_done_callback(finished)
        self._pieces.append((excerpt, task))

    def _spool(self, piece: Piece) -> tuple[Clip, ExitStack]:
        with ExitStack() as held:
            clip = held.enter_context(self._service.spool.clip())
            self._service.spool.append(clip, piece.samples)
            return clip, held.pop_all()

    async def _patiently(self, reserve: Callable[[], T]) -> T:
        """Waits for room. Time in which the engine works doesn't count, because that will make some."""
        waited_s = 0.0
        while True:
            try:
                return reserve()
            except Overloaded:
                waited_s = 0.0 if self._service.engine.stats.running else waited_s + POLL_S
                if waited_s > PATIENCE_S:
                    raise
            await asyncio.sleep(POLL_S)

    async def _transcribe(self, excerpt: Excerpt) -> list[Segment]:
        recogniser, segments = self._recogniser, []
        for attempt in await self._runs.transcribe(excerpt):
            segments += await segments_of(attempt, timed=recogniser.options.timestamps != "none")
            self.usage.input_tokens += attempt.input_tokens
            self.usage.audio_tokens += attempt.audio_tokens
            self.usage.output_tokens += len(attempt.tokens)
        return segments

    async def _has_more(self) -> bool:
        while not self._ready:
            await self._until(lambda: self._pieces[0][1].done() if self._pieces else self._reader.done())
            if not self._pieces:
                self._reader.result()
                return False
            for segment in self._pieces[0][1].result():
                self._ready.append(replace(segment, id=self._num_segments))
                self._num_segments += 1
                self._end_s = segment.end
                self._tokens_by_language[segment.language] += len(segment.tokens)
            self._pieces.popleft()
            self._changed.set()
        return True

    def _pay_for(self, segment: Segment) -> None:
        self._memory.resize(self._memory.num_bytes + TOKEN_BYTES * len(segment.tokens))
