"""A list of recordings with their reference text: one JSON object a line."""

import json
from dataclasses import dataclass
from pathlib import Path

from auricle.errors import InvalidRequest
from auricle.models.whisper.languages import language_code


@dataclass(frozen=True)
class Entry:
    audio: Path
    text: str
    language: str | None


def read_manifest(path: Path) -> list[Entry]:
    """Each line has `audio`, a path from the manifest's folder, `text`, and perhaps `language`."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InvalidRequest(f"The manifest {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"The manifest {path} is not UTF-8; save it in that encoding.") from error
    entries = [_entry(path, number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not entries:
        raise InvalidRequest(f"The manifest {path} is empty.")
    return entries


def _entry(path: Path, number: int, line: str) -> Entry:
    where = f"Line {number} of {path}"
    try:
        fields = {key.strip().lower(): value for key, value in json.loads(line).items()}
    except (ValueError, AttributeError) as error:
        raise InvalidRequest(f"{where} is not a JSON object; a manifest has one on each line.") from error
    for name in ("audio", "text"):
        if not isinstance(fields.get(name), str):
            raise InvalidRequest(f'{where} needs "{name}", as a string.')
    named = str(fields.get("language") or "").strip()
    language = language_code(named)
    if named and not language:
        raise InvalidRequest(f"{where} has the unknown language {named!r}; give a code such as en or de.")
    audio = path.parent / fields["audio"].strip()
    if not audio.is_file():
        raise InvalidRequest(f"{where} names {str(audio)!r}, which is not a file.")
    return Entry(audio, fields["text"], language)
