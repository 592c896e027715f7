"""From the command line's files, folders and `-` to a list of recordings."""

import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from auricle.errors import InvalidRequest

# Audio is known by its content, whatever its name, so a folder gives every file but those that lie beside
# recordings: notes, pictures and earlier transcripts.
NOT_AUDIO = re.compile(
    r"\.(txt|md|rtf|pdf|docx?|odt|html|xml|jsonl?|ya?ml|toml|csv|tsv|xlsx|srt|vtt|ass|lrc|cue|m3u8?|nfo|log"
    r"|ini|db|jpe?g|png|gif|webp|heic|bmp|svg|zip|py|sh)",
    re.IGNORECASE,
)


def standard_input() -> IO[bytes]:
    """Unbuffered: Python aborts at exit if a thread is still waiting inside a buffer's lock."""
    return io.FileIO(sys.stdin.fileno(), closefd=False)


@dataclass(frozen=True)
class Recording:
    path: Path | None
    """None for standard input."""
    name: Path
    """Its place under the folder that was named, which its output mirrors."""

    @property
    def label(self) -> str:
        """Safe to print: a name can hold escape sequences, newlines and bytes that are not UTF-8."""
        text = str(self.path or "standard input")
        return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)

    @property
    def source(self) -> Path | IO[bytes]:
        return self.path or standard_input()

    def stamp(self) -> tuple[int, int] | None:
        """Size and time of change. None unless it is a plain file, whose content they stand for."""
        try:
            status = self.path.stat() if self.path and self.path.is_file() else None
        except OSError:
            return None
        return (status.st_size, status.st_mtime_ns) if status else None


def find_recordings(paths: Sequence[Path]) -> list[Recording]:
    """In order, each once. A missing file stays in the list, to fail in its turn."""
    found: dict[str, Recording] = {}
    for path in paths:
        if str(path) == "-":
            found.setdefault("-", Recording(None, Path("stdin")))
        elif os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` raises for a path that cannot be read.)
            for file in _walk(path):
                found.setdefault(os.path.realpath(file), Recording(file, file.relative_to(path)))
        else:
            found.setdefault(os.path.realpath(path), Recording(path, Path(path.name)))
    if not found:
        raise InvalidRequest(f"There are no recordings in {', '.join(map(str, paths))}.")
    if all(
        each.path and not os.path.lexists(each.path) for each in found.values()
    ):  # Before a model is fetched.
        raise InvalidRequest(f"No such file: {', '.join(each.label for each in found.values())}.")
    return list(found.values())


def _walk(folder: Path) -> Iterator[Path]:
    unreadable: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=unreadable.append):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            # Opening a pipe or a device that merely lies in the folder could wait for ever.
            if not NOT_AUDIO.fullmatch(file.suffix) and os.path.isfile(file):  # noqa: PTH113
                yield file
    # These fail like any file that cannot be opened, rather than pass unnoticed.
    yield from (Path(error.filename) for error in unreadable)
