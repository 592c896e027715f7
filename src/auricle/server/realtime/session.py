"""One session: takes the client's events in order, and tells it what its audio became."""

import asyncio
import uuid
from contextlib import ExitStack, closing

from starlette import status
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from auricle.api.recognisers import recogniser_for
from auricle.api.transcribe_checks import checked
from auricle.api.turns import Turn, TurnBuffer
from auricle.audio import SAMPLE_RATE
from auricle.audio.raw import RawDecoder
from auricle.audio.spool import BLOCK_BYTES, SAMPLE_BYTES
from auricle.budget import Reservation
from auricle.errors import AuricleError, InvalidRequest
from auricle.server.body import reserve_when_free
from auricle.server.errors import Failure, describe
from auricle.server.models import resolve_model
from auricle.server.realtime.config import Config
from auricle.server.realtime.inbox import APPEND, SHUTDOWN, ClientEvent, Parcel, read_event
from auricle.server.realtime.transcriber import Transcriber
from auricle.server.responses import Event, event_json
from auricle.server.state import service_of, settings_of
from auricle.sizes import KiB, MiB

# The socket's buffers, two small parcels and the parsing of one, the detector, and the samples in hand.
SESSION_BYTES = 1 * MiB
SLICE_BYTES = 16 * KiB
MIN_COMMIT_MS = 100
MIN_BUFFER_S = 1.0


class Session:
    def __init__(self, socket: WebSocket, model: str, room: Reservation, tasks: asyncio.TaskGroup) -> None:
        self._socket, self._room = socket, room
        self._service, self._settings = service_of(socket), settings_of(socket)
        # The buffer, the turns before it and the pieces cut from those must fit in the spool together.
        spool_s = self._service.disk.total_bytes / 4 / SAMPLE_BYTES / SAMPLE_RATE
        max_s = max(MIN_BUFFER_S, min(self._settings.max_buffer_s, self._service.limits.max_audio_s, spool_s))
        self._buffer = TurnBuffer(self._service.spool, max_s, self)
        self._transcriber = Transcriber(self._service, tasks, self._send, max_s)
        self._config = Config().updated({"audio": {"input": {"transcription": {"model": model}}}})
        self._decoder = self._new_decoder()
        self._item_id = _new_id("item")
        self._previous_item_id: str | None = None

    async def run(self, *, beta: bool) -> None:
        """Raises `WebSocketDisconnect` if the client leaves first."""
        with closing(self._buffer):
            await self._buffer.follow(self._config.turn_rules)
            await self._send_config("created", beta=beta)
            while (message := await self._receive()) and SHUTDOWN not in message:
                await self._handle(message)
            if message:
                reason = Failure(503, "The server is shutting down.", "server_shutdown")
                return await self._end(reason, status.WS_1012_SERVICE_RESTART)
            idle = f"The session had no event for {self._settings.session_idle_s:g} s."
            await self._end(Failure(408, idle, "session_idle"), status.WS_1000_NORMAL_CLOSURE)

    async def speech_started(self, sample: int) -> None:
        started = {"item_id": self._item_id, "audio_start_ms": _ms(sample)}
        await self._send("input_audio_buffer.speech_started", started)

    async def speech_stopped(self, sample: int) -> None:
        stopped = {"item_id": self._item_id, "audio_end_ms": _ms(sample)}
        await self._send("input_audio_buffer.speech_stopped", stopped)

    async def committed(self, turn: Turn) -> None:
        item = {"item_id": self._item_id, "previous_item_id": self._previous_item_id}
        with ExitStack() as on_failure:
            on_failure.callback(turn.release)
            await self._send("input_audio_buffer.committed", item)
            self._transcriber.submit(self._item_id, turn, self._config)
            on_failure.pop_all()
        self._item_id, self._previous_item_id = _new_id("item"), self._item_id

    async def _receive(self) -> Message | None:
        """None once the session is idle. A client that waits for a transcript is not."""
        await asyncio.sleep(0)  # A message that is already there would let no one else run.
        while True:
            was_busy = self._transcriber.is_busy
            try:
                async with asyncio.timeout(self._settings.session_idle_s):
                    message = await self._socket.receive()
            except TimeoutError:
                if was_busy:
                    continue
                return None
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect(message["code"])
            return message

    async def _handle(self, message: Message) -> None:
        with ExitStack() as held:
            event = ClientEvent(held.enter_context(closing(Parcel(self._service.disk))))
            try:
                await read_event(self._service, message, event, held)
                return await self._apply(event)
            except AuricleError as error:
                # Only the words are kept: the traceback holds whatever was parsed.
                failure = describe(error).body()["error"]
        await self._send("error", {"error": failure | {"event_id": event.id}})

    async def _apply(self, event: ClientEvent) -> None:
        if event.type == APPEND:
            await self._append(event.audio)
        elif event.type == "input_audio_buffer.commit":
            await self._commit()
        elif event.type == "input_audio_buffer.clear":
            await self._clear()
        elif event.type in ("session.update", "transcription_session.update"):
            await self._update(event.session)
            await self._send_config("updated", beta=event.type != "session.update")
        else:
            raise InvalidRequest(
                f"A transcription session takes no {event.type!r} event; it takes session.update and "
                "input_audio_buffer.append, .commit and .clear.",
                "type",
            )

    async def _append(self, audio: Parcel) -> None:
        for data in audio.chunks(SLICE_BYTES):
            await self._transcriber.wait_for_room()
            # Others may have filled the spool for a moment, and the buffer does not wait.
            (await reserve_when_free(self._service.disk, 2 * BLOCK_BYTES)).release()
            await self._buffer.append(self._decoder.feed(data))
            await asyncio.sleep(0)

    async def _commit(self) -> None:
        await self._buffer.append(self._decoder.flush())
        if (held_ms := _ms(self._buffer.num_samples)) < MIN_COMMIT_MS:
            message = f"The buffer holds {held_ms} ms of audio, and a commit needs {MIN_COMMIT_MS} ms."
            raise Failure(400, message, "input_audio_buffer_commit_empty")
        await self._buffer.commit()

    async def _clear(self) -> None:
        # The resampler's last samples count as time that has passed.
        await self._buffer.append(self._decoder.flush())
        self._buffer.clear()
        self._decoder, self._item_id = self._new_decoder(), _new_id("item")
        await self._send("input_audio_buffer.cleared", {})

    async def _update(self, update: object) -> None:
        """All of it applies, or none."""
        config = self._config.updated(update)
        asked = config.audio.input.transcription
        try:
            asked.model = resolve_model(self._socket, asked.model, transcribing=True)
            recogniser_for(self._service, checked(config.options))
        except (InvalidRequest, Failure) as error:
            error.param = f"session.audio.input.transcription.{error.param}"
            raise
        self._room.resize(SESSION_BYTES + config.num_bytes)
        before, self._config = self._config, config
        if config.audio.input.format != before.audio.input.format:
            last_samples, self._decoder = self._decoder.flush(), self._new_decoder()
            await self._buffer.append(last_samples)
        await self._buffer.follow(config.turn_rules)

    async def _end(self, reason: Failure, code: int) -> None:
        await self._buffer.end_speech()
        await self._transcriber.finish()
        await self._send("error", reason.body())
        await self._socket.close(code, reason.message)

    async def _send_config(self, change: str, *, beta: bool) -> None:
        identity = {"id": f"sess_{self._socket.state.id}", "object": "realtime.transcription_session"}
        fields = self._config.as_beta() if beta else self._config.model_dump()
        await self._send(
            f"{'transcription_' if beta else ''}session.{change}", {"session": identity | fields}
        )

    async def _send(self, kind: str, fields: Event) -> None:
        if self._socket.application_state is not WebSocketState.CONNECTED:
            raise WebSocketDisconnect(status.WS_1006_ABNORMAL_CLOSURE)
        await self._socket.send_text(event_json({"type": kind, "event_id": _new_id("event"), **fields}))

    def _new_decoder(self) -> RawDecoder:
        return RawDecoder(self._config.audio.input.format.type)


def _new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


def _ms(samples: int) -> int:
    return round(samples * 1000 / SAMPLE_RATE)
