"""A JSON body, parsed only once the most that parsing it can take has been reserved."""

from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from auricle.budget import Reservation
from auricle.errors import InvalidRequest, TooLarge
from auricle.server.body import Scratch, read_chunks, reserve_when_free
from auricle.server.state import service_of
from auricle.sizes import format_bytes

# The parser holds the interpreter's lock, so no thread would help: the number of values is bounded instead.
MAX_VALUES = 2**18
# The dearest is an object with one short key.
VALUE_BYTES = 320
# The body, the parser's unescaped copy of a string, and the string. Later: the string, its base64, the audio.
ASCII_COPIES = 3
# One emoji makes Python store its whole string at 4 bytes a character, after a first try at 2.
WIDE_COPIES = 8


class ParsingCost:
    """An upper bound, worked out chunk by chunk without parsing."""

    def __init__(self) -> None:
        self.values = 1
        self._body_bytes = self._wide_bytes = 0
        # A stretch runs between quotes that are surely not escaped, so no string lies in two stretches.
        self._stretch_bytes, self._stretch_is_wide = 0, False

    @property
    def num_bytes(self) -> int:
        text_bytes = self._body_bytes * ASCII_COPIES + self._wide_bytes * (WIDE_COPIES - ASCII_COPIES)
        return text_bytes + self.values * VALUE_BYTES

    def add(self, chunk: bytes) -> None:
        self._body_bytes += len(chunk)
        # Every value but the first follows one of these. On base64, `in` is many times faster than `count`.
        self.values += sum(chunk.count(mark) for mark in b",[{" if mark in chunk)
        start = 0
        for quote in (chunk.find(b'"'), chunk.rfind(b'"')):
            if quote > 0 and chunk[quote - 1 : quote] != b"\\":
                self._extend_stretch(chunk[start:quote])
                start, self._stretch_bytes, self._stretch_is_wide = quote, 0, False
        self._extend_stretch(chunk[start:])

    def _extend_stretch(self, piece: bytes) -> None:
        escaped = b"\\" in piece and (b"\\u" in piece or piece.endswith(b"\\"))
        self._stretch_is_wide |= escaped or not piece.isascii()
        self._stretch_bytes += len(piece)
        if self._stretch_is_wide:
            self._wide_bytes += self._stretch_bytes
            self._stretch_bytes = 0


async def read_json(request: Request) -> tuple[dict[str, Any], Reservation]:
    """The reservation lasts as long as the request. The caller shrinks it when it has dropped the bulk."""
    service = service_of(request)
    max_bytes = service.limits.max_json_bytes
    too_large = TooLarge(f"The body is larger than the limit of {format_bytes(max_bytes)}.")
    cost = ParsingCost()
    with Scratch(service.disk) as scratch:
        async for chunk in read_chunks(request, max_bytes, too_large):
            cost.add(chunk)
            if cost.values > MAX_VALUES:
                raise TooLarge(f"The body has more than {MAX_VALUES:,} commas and brackets.")
            scratch.write(chunk)
        # Answers that are under way grow without waiting, so newcomers leave them an eighth.
        room = await reserve_when_free(service.memory, cost.num_bytes, service.memory.total_bytes // 8)
        request.state.held.enter_context(room)
        try:
            value = from_json(scratch.rewound().read(), cache_strings=False)
        except ValueError as error:
            raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return value, room
