"""A client's messages. Like a request's body, a large one lands on disk and has memory only while parsed."""

import binascii
import io
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from pydantic_core import from_json
from starlette.types import Message

from auricle.api.service import Service
from auricle.budget import Budget
from auricle.errors import AuricleError, InvalidRequest, TooLarge
from auricle.server.body import READ_BYTES, Scratch, reserve_when_free
from auricle.server.json_body import MAX_VALUES, ParsingCost
from auricle.sizes import KiB, MiB, format_bytes

APPEND = "input_audio_buffer.append"
MAX_AUDIO_BYTES = 15 * MiB
MAX_MESSAGE_BYTES = MAX_AUDIO_BYTES * 4 // 3 + 4 * KiB
MAX_OTHER_EVENT_BYTES = 256 * KiB
MAX_EVENT_ID_CHARS = 512
# A session's own reservation covers a parcel of this size, and this much of the cost of parsing one.
SMALL_BYTES, PREPAID_BYTES = 64 * KiB, 256 * KiB

# The keys by which our own transport extends ASGI's `websocket.receive`.
PARCEL, SHUTDOWN = "auricle.parcel", "auricle.shutdown"


class Parcel:
    """Bytes that move to disk as they grow. Writing never fails: one that was refused says so when read."""

    def __init__(self, disk: Budget) -> None:
        self._disk = disk
        self._held = ExitStack()
        self._small = io.BytesIO()
        self._scratch: Scratch | None = None
        self._refusal: AuricleError | None = None
        self.num_bytes = 0

    def write(self, data: bytes | str) -> None:
        if self._refusal is None:
            try:
                self._write(data.encode() if isinstance(data, str) else data)
            except AuricleError as error:
                self._refusal = error.with_traceback(None)
                self.close()

    def rewound(self) -> BinaryIO:
        if self._refusal:
            raise self._refusal
        self._small.seek(0)
        return self._scratch.rewound() if self._scratch else self._small

    def chunks(self, num_bytes: int) -> Iterator[bytes]:
        return iter(partial(self.rewound().read, num_bytes), b"")

    def close(self) -> None:
        self._held.close()

    def _write(self, data: bytes) -> None:
        self.num_bytes += len(data)
        if self.num_bytes > MAX_MESSAGE_BYTES:
            raise TooLarge(f"An event may hold {format_bytes(MAX_AUDIO_BYTES)} of audio; send it in parts.")
        if self._scratch is None and self.num_bytes > SMALL_BYTES:
            self._scratch = self._held.enter_context(Scratch(self._disk))
            self._scratch.write(self._small.getvalue())
            self._small = io.BytesIO()
        (self._scratch or self._small).write(data)


@dataclass
class ClientEvent:
    """Filled in as far as its message could be read, so that an error can name it."""

    audio: Parcel
    id: str | None = None
    type: str = ""
    session: Any = None


async def read_event(service: Service, message: Message, event: ClientEvent, held: ExitStack) -> None:
    """What the event still takes of the plan afterwards is left in `held`."""
    parcel: Parcel = message.get(PARCEL) or Parcel(service.disk)
    with ExitStack() as parsing:
        parsing.callback(parcel.close)
        if PARCEL not in message:
            parcel.write(message.pop("text", None) or message.pop("bytes", None) or b"")
        cost = ParsingCost()
        for chunk in parcel.chunks(READ_BYTES):
            cost.add(chunk)
        if cost.values > MAX_VALUES:
            raise TooLarge(f"The event has more than {MAX_VALUES:,} commas and brackets.")
        room = await reserve_when_free(service.memory, max(0, cost.num_bytes - PREPAID_BYTES))
        held.enter_context(room)
        fields = _parse(parcel)
    _identify(event, fields)
    if event.type == APPEND:
        event.audio.write(_decode_audio(fields.get("audio")))
        room.release()
    elif parcel.num_bytes > MAX_OTHER_EVENT_BYTES:
        raise TooLarge(f"An event without audio may have {format_bytes(MAX_OTHER_EVENT_BYTES)}.")
    else:
        event.session = fields.get("session")


def _parse(parcel: Parcel) -> dict[str, Any]:
    try:
        fields = from_json(parcel.rewound().read(), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise InvalidRequest(f"The message is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("An event must be a JSON object.")
    return fields


def _identify(event: ClientEvent, fields: dict[str, Any]) -> None:
    event_id, kind = fields.get("event_id"), fields.get("type")
    if event_id is not None and not (isinstance(event_id, str) and len(event_id) <= MAX_EVENT_ID_CHARS):
        raise InvalidRequest(f"event_id must be text of at most {MAX_EVENT_ID_CHARS} characters.", "event_id")
    event.id = event_id
    if not isinstance(kind, str):
        raise InvalidRequest("An event needs a type.", "type")
    event.type = kind[:100]


def _decode_audio(encoded: Any) -> bytes:
    try:
        return binascii.a2b_base64(encoded, strict_mode=True)
    except (TypeError, ValueError):
        raise InvalidRequest("audio must be the audio's bytes in base64.", "audio") from None
