"""A multipart body: one file and a few small fields, all of which stream to disk.

Starlette's reader would buffer both outside any budget, so this drives its parser directly.
"""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, BinaryIO

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from auricle.errors import InvalidRequest, TooLarge
from auricle.server.body import Scratch, read_chunks, reserve_when_free
from auricle.server.state import service_of
from auricle.sizes import KiB, format_bytes

MAX_PARTS = 1024
# Everything that is not the file: fields, names and boundaries.
MAX_FIELD_BYTES = 1024 * KiB
# As bytes, and as text at up to 4 bytes a character.
FIELD_COPIES = 6


@dataclass(frozen=True)
class Form:
    fields: dict[str, Any]
    """`name[]` has become a list under `name`, and `name[key]` a dictionary."""
    file: BinaryIO
    hint: str
    """The file's name and media type."""


async def read_form(request: Request) -> Form:
    service, held = service_of(request), request.state.held
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    if media_type != b"multipart/form-data" or not parameters.get(b"boundary"):
        raise InvalidRequest("The body must be multipart/form-data, with the audio in 'file'.", "file")
    max_bytes = service.limits.max_upload_bytes
    too_large = TooLarge(f"The file is larger than the limit of {format_bytes(max_bytes)}.", "file")
    upload = held.enter_context(Scratch(service.disk))
    with Scratch(service.disk) as texts:
        parts, body_bytes = _Parts(upload, texts), 0
        try:
            parser = parts.parser(parameters[b"boundary"])
            async for chunk in read_chunks(request, max_bytes + MAX_FIELD_BYTES, too_large):
                parser.write(chunk)
                body_bytes += len(chunk)
                if upload.num_bytes > max_bytes:
                    raise too_large
                if body_bytes - upload.num_bytes > MAX_FIELD_BYTES:
                    raise TooLarge(f"The fields beside the file are over {format_bytes(MAX_FIELD_BYTES)}.")
        except FormParserError:
            raise InvalidRequest("The body is not valid multipart/form-data.") from None
        if not parts.complete:
            raise InvalidRequest("The multipart body ends before its closing boundary.")
        if parts.hint is None:
            raise InvalidRequest("The request has no 'file'.", "file")
        held.enter_context(
            await reserve_when_free(service.memory, (body_bytes - upload.num_bytes) * FIELD_COPIES)
        )
        return Form(_nest(parts.fields()), upload.rewound(), parts.hint)


class _Parts:
    """Gathers what the parser calls back with."""

    def __init__(self, upload: Scratch, texts: Scratch) -> None:
        self.hint: str | None = None
        self.complete = False
        self._upload, self._texts = upload, texts
        # Each field's name, and then its value, begins at one of these places in `texts`.
        self._offsets = array("L")
        self._headers: list[tuple[bytearray, bytearray]] = []
        self._in_file = False

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_begin": lambda: self._headers.append((bytearray(), bytearray())),
                "on_header_field": lambda data, start, end: self._headers[-1][0].extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._headers[-1][1].extend(data[start:end]),
                "on_headers_finished": self._begin,
                "on_part_data": self._add,
                "on_end": self._end,
            },
        )

    def fields(self) -> Iterator[tuple[bytes, bytes]]:
        file = self._texts.rewound()
        pieces = (
            file.read(stop - start) for start, stop in pairwise([*self._offsets, self._texts.num_bytes])
        )
        return zip(pieces, pieces, strict=True)

    def _begin(self) -> None:
        headers = {bytes(name).lower(): bytes(value) for name, value in self._headers}
        self._headers.clear()
        _, disposition = parse_options_header(headers.get(b"content-disposition"))
        name = disposition.get(b"name", b"")
        self._in_file = name == b"file"
        if self._in_file:
            if self.hint is not None:
                raise InvalidRequest("Send one 'file' in a request.", "file")
            labels = (disposition.get(b"filename", b""), headers.get(b"content-type", b""))
            self.hint = b" ".join(labels).decode(errors="replace").strip()
        elif len(self._offsets) == 2 * MAX_PARTS:
            raise TooLarge(f"The form has more than {MAX_PARTS} fields.")
        else:
            self._offsets.extend((self._texts.num_bytes, self._texts.num_bytes + len(name)))
            self._texts.write(name)

    def _add(self, data: bytes, start: int, end: int) -> None:
        (self._upload if self._in_file else self._texts).write(data[start:end])

    def _end(self) -> None:
        self.complete = True


def _nest(fields: Iterable[tuple[bytes, bytes]]) -> dict[str, Any]:
    """A name that is repeated makes a list too. An empty field is one that was not filled in."""
    values: dict[str, list[str]] = {}
    objects: dict[str, dict[str, str]] = {}
    for raw_name, raw_value in fields:
        name, _, key = raw_name.decode(errors="replace").removesuffix("]").partition("[")
        try:
            value = raw_value.decode()
        except UnicodeDecodeError:
            raise InvalidRequest(f"The field {name[:40]!r} is not UTF-8 text.", name) from None
        if value and key and not key.isdigit():
            objects.setdefault(name, {})[key] = value
        elif value:
            values.setdefault(name, []).append(value)
    return {name: found[0] if len(found) == 1 else found for name, found in values.items()} | objects
