"""The library: `auricle.load` and what it returns."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, TypeVar

from auricle.api.chat import open_chat
from auricle.api.conversation import Message
from auricle.api.relay import AsyncStream, Start, Stream
from auricle.api.reply import ChatOptions, Choice, Reply
from auricle.api.service import Service
from auricle.api.source import AudioSource
from auricle.api.transcribe import open_transcription
from auricle.api.transcript import Segment, TranscribeOptions, Transcript
from auricle.errors import EngineError
from auricle.options import EngineOptions, Limits
from auricle.sizes import parse_bytes

T = TypeVar("T")


def load(
    model: str | os.PathLike[str] | None = None,
    *,
    max_memory: int | str | None = None,
    limits: Limits | None = None,
    **options: Any,
) -> "Model":
    """Starts a model from a hub name or a folder. `options` are the fields of `EngineOptions`."""
    max_memory_bytes = None if max_memory is None else parse_bytes(max_memory)
    engine_options = EngineOptions(max_memory_bytes=max_memory_bytes, **options)
    return Model(None if model is None else os.fspath(model), engine_options, limits or Limits())


class Model:
    """Any number of threads and event loops may share one; their requests are batched together."""

    def __init__(self, name: str | None, options: EngineOptions, limits: Limits) -> None:
        self._loop = asyncio.new_event_loop()
        started: Future[Service] = Future()
        life = self._loop.create_task(_serve(name, options, limits, started))
        self._thread = threading.Thread(target=_run_until_done, args=(life,), name="auricle", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, _cancel_from_thread, life)
        try:
            self._service = started.result()
        except BaseException:
            self.close()
            raise
        self.name = self._service.name
        self.plan = self._service.plan

    def transcribe(self, audio: AudioSource, **options: Any) -> Stream[Segment, Transcript]:
        """Iterate for the segments, or call `result()`. `options` are the fields of `TranscribeOptions`."""
        return Stream(self._transcription(audio, TranscribeOptions(**options)))

    def atranscribe(self, audio: AudioSource, **options: Any) -> AsyncStream[Segment, Transcript]:
        return AsyncStream(self._transcription(audio, TranscribeOptions(**options)))

    def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        """`messages` are OpenAI's, and `options` the fields of `ChatOptions`."""
        return Stream(self._chat(messages, ChatOptions(**options), stream=False)).result()

    async def achat(self, messages: Sequence[Message], **options: Any) -> Reply:
        return await AsyncStream(self._chat(messages, ChatOptions(**options), stream=False))

    def chat_stream(self, messages: Sequence[Message], **options: Any) -> Stream[Choice, Reply]:
        return Stream(self._chat(messages, ChatOptions(**options), stream=True))

    def achat_stream(self, messages: Sequence[Message], **options: Any) -> AsyncStream[Choice, Reply]:
        return AsyncStream(self._chat(messages, ChatOptions(**options), stream=True))

    def close(self) -> None:
        """Returns when the child processes have ended."""
        self._stop()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _transcription(self, audio: AudioSource, options: TranscribeOptions) -> Start[Segment, Transcript]:
        async def work(put: Callable[[Segment], None]) -> Transcript:
            async with open_transcription(self._service, audio, options) as transcription:
                async for segment in transcription:
                    put(segment)
                return await transcription.result()

        return lambda put: self._submit(work(put))

    def _chat(
        self, messages: Sequence[Message], options: ChatOptions, *, stream: bool
    ) -> Start[Choice, Reply]:
        async def work(put: Callable[[Choice], None]) -> Reply:
            async with open_chat(self._service, messages, options, stream=stream) as chat:
                parts = []
                async for part in chat:
                    parts.append(part)
                    put(part)
                return await chat.reply(parts)

        return lambda put: self._submit(work(put))

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if not self._stop.alive:
            work.close()
            raise EngineError("The model is closed.")
        return asyncio.run_coroutine_threadsafe(work, self._loop)


async def _serve(name: str | None, options: EngineOptions, limits: Limits, started: Future[Service]) -> None:
    try:
        service = await Service.start(name, options, limits, serving=False)
    except Exception as error:
        started.set_exception(error)
        return
    try:
        started.set_result(service)
        await asyncio.Event().wait()
    finally:
        await service.close()


def _run_until_done(life: asyncio.Task[None]) -> None:
    with asyncio.Runner(loop_factory=life.get_loop) as runner:  # On leaving, it cancels unfinished requests.
        runner.run(asyncio.wait([life]))


def _cancel_from_thread(life: asyncio.Task[None]) -> None:
    with suppress(RuntimeError):  # The loop has closed already.
        life.get_loop().call_soon_threadsafe(life.cancel)
