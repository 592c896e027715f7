"""A JSON body, parsed only once the most that parsing it can take has been reserved."""

from dataclasses import dataclass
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


@dataclass
class ParsingCost:
    """An upper bound, worked out chunk by chunk without parsing."""

    body_bytes: int = 0
    values: int = 1
    wide: bool = False

    def add(self, chunk: bytes) -> None:
        self.body_bytes += len(chunk)
        # Every value but the first follows one of these. `in` is many times faster than `count` on base64.
        self.values += sum(chunk.count(mark) for mark in b",[{" if mark in chunk)
        escaped = b"\\" in chunk and (b"\\u" in chunk or chunk.endswith(b"\\"))
        self.wide = self.wide or escaped or not chunk.isascii()

    @property
    def num_bytes(self) -> int:
        return self.body_bytes * (WIDE_COPIES if self.wide else ASCII_COPIES) + self.values * VALUE_BYTES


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
