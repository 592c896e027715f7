"""A session's committed turns: a few are transcribed at once, and their events go out in order."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from starlette.websockets import WebSocketDisconnect

from auricle.api.service import Service
from auricle.api.transcribe import OPEN_BYTES, Transcription, open_transcription
from auricle.api.transcribe_checks import checked
from auricle.api.transcript import Segment, TranscribeOptions, Word
from auricle.api.turns import Turn
from auricle.audio import SAMPLE_RATE
from auricle.server.body import reserve_when_free
from auricle.server.deltas import SubtitleDeltas, text_deltas, times_json, usage_json
from auricle.server.errors import describe
from auricle.server.realtime.config import LOGPROBS, SUBTITLES, TIMESTAMPS, Config
from auricle.server.responses import Event
from auricle.sizes import KiB

EVENT = "conversation.item.input_audio_transcription"
MAX_RUNNING = 4
MAX_PENDING = 64
TURN_BYTES = 16 * KiB
# A shorter turn tells its language too poorly, so it takes that of the last longer one.
TELLING_SAMPLES = 3 * SAMPLE_RATE

Send = Callable[[str, Event], Awaitable[None]]
Task = asyncio.Task[None]


class Transcriber:
    def __init__(self, service: Service, tasks: asyncio.TaskGroup, send: Send, max_pending_s: float) -> None:
        self._service, self._tasks, self._send = service, tasks, send
        self._max_pending_samples = max_pending_s * SAMPLE_RATE
        self._pending: dict[Task, Turn] = {}
        self._subtitles = SubtitleDeltas()
        self._language: str | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def submit(self, item_id: str, turn: Turn, config: Config) -> None:
        task = self._tasks.create_task(
            self._settle(item_id, turn, config, list(self._pending)[-MAX_RUNNING:])
        )
        self._pending[task] = turn
        task.add_done_callback(lambda _: self._pending.pop(task).release())

    async def wait_for_room(self) -> None:
        """Until then the session reads nothing, and TCP makes the client wait too."""
        disk = self._service.disk
        while self._pending and (
            len(self._pending) >= MAX_PENDING
            or sum(turn.clip.num_samples for turn in self._pending.values()) >= self._max_pending_samples
            or disk.used_bytes > disk.total_bytes / 2
        ):
            await _after(next(iter(self._pending)))

    async def finish(self) -> None:
        await _after(next(reversed(self._pending), None))

    async def _settle(self, item_id: str, turn: Turn, config: Config, ahead: list[Task]) -> None:
        item = {"item_id": item_id, "content_index": 0}
        before = ahead[-1] if ahead else None
        try:
            with await reserve_when_free(self._service.memory, TURN_BYTES + config.num_bytes):
                await _after(ahead[0] if len(ahead) == MAX_RUNNING else None)
                await self._transcribe(item, turn, config, before)
        except WebSocketDisconnect:
            raise
        except Exception as error:
            failure = describe(error).body()
            await _after(before)
            await self._send(f"{EVENT}.failed", item | failure)

    async def _transcribe(self, item: Event, turn: Turn, config: Config, before: Task | None) -> None:
        options = await self._options(turn, config, before)
        # Opening fails at once where there is no room, and a turn cannot be sent again.
        (await reserve_when_free(self._service.memory, OPEN_BYTES)).release()
        async with open_transcription(self._service, turn.clip, options) as transcription:
            await _after(before)
            await self._report(item, turn, config, transcription)

    async def _options(self, turn: Turn, config: Config, before: Task | None) -> TranscribeOptions:
        options = checked(config.options)
        if options.language or turn.clip.num_samples >= TELLING_SAMPLES:
            return options
        await _after(before)
        if self._language and self._language in (options.languages or [self._language]):
            return replace(options, language=self._language, languages=())
        return options

    async def _report(self, item: Event, turn: Turn, config: Config, transcription: Transcription) -> None:
        async for delta, segment in text_deltas(transcription):
            details = self._details(_shifted(segment, turn.first_sample / SAMPLE_RATE), config)
            await self._send(f"{EVENT}.delta", item | {"delta": delta} | details)
        transcript = await transcription.result()
        if transcript.segments and turn.clip.num_samples >= TELLING_SAMPLES:
            self._language = transcript.language
        completed: Event = {
            "transcript": transcript.text,
            "languages": [{"code": code} for code in transcript.languages],
            "usage": usage_json(transcription.usage),
        }
        if LOGPROBS in config.include:
            completed["logprobs"] = [entry for segment in transcript.segments for entry in segment.logprobs]
        if SUBTITLES in config.include:
            completed |= self._subtitles.flush()
        await self._send(f"{EVENT}.completed", item | completed)

    def _details(self, segment: Segment, config: Config) -> Event:
        details: Event = {"logprobs": segment.logprobs} if LOGPROBS in config.include else {}
        if TIMESTAMPS in config.include:
            details |= times_json(segment, words=bool(segment.words))
        if SUBTITLES in config.include:
            details |= self._subtitles.feed(segment)
        return details


async def _after(task: Task | None) -> None:
    if task:
        await asyncio.wait([task])


def _shifted(segment: Segment, offset_s: float) -> Segment:
    """From a turn's timeline to the session's."""

    def later(seconds: float) -> float:
        return round(seconds + offset_s, 3)

    words = [Word(word.word, later(word.start), later(word.end)) for word in segment.words]
    return replace(segment, start=later(segment.start), end=later(segment.end), words=words)
