"""Where transcripts go: standard output, in order, or files that a later run can trust."""

import hashlib
import json
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from auricle.cli.inputs import Recording
from auricle.errors import SetupError

Write = Callable[[str], object]

RECORDS = ".auricle"
# File systems allow 255 bytes, and a name may still gain a digest and an extension.
MAX_NAME_BYTES = 200


class OrderedStdout:
    """The first unfinished recording prints as it goes. The text of those after it waits."""

    def __init__(self) -> None:
        self._head = 0
        self._waiting: dict[int, list[str]] = {}
        self._finished: set[int] = set()

    def write(self, index: int, text: str) -> None:
        self._waiting.setdefault(index, []).append(text)
        self._flush()

    def finish(self, index: int) -> None:
        self._finished.add(index)
        while self._head in self._finished:
            self._finished.remove(self._head)
            self._head += 1
            self._flush()

    def _flush(self) -> None:
        if text := "".join(self._waiting.pop(self._head, ())):
            sys.stdout.write(text)
            sys.stdout.flush()


@dataclass(frozen=True)
class Output:
    """A transcript's file, and the record of which input it belongs to and how it was made."""

    path: Path
    record_path: Path
    owner: str
    recipe: str | None
    """Stands for the input's state, the model and the options. None for a pipe, which never resumes."""

    @property
    def is_current(self) -> bool:
        record = _read_record(self.record_path)
        return self.recipe is not None and record.get("recipe") == self.recipe and self.path.is_file()

    @contextmanager
    def writing(self) -> Iterator[Write]:
        """The file appears whole or not at all, and is vouched for only once it is there."""
        with _replacing(self.path, self.record_path.with_suffix(".part")) as write:
            yield write
            self._record(None)
        self._record(self.recipe)

    def _record(self, recipe: str | None) -> None:
        with _replacing(self.record_path, self.record_path.with_suffix(".new")) as write:
            write(json.dumps({"input": self.owner, "recipe": recipe}))


class OutputFolder:
    def __init__(self, folder: Path, extension: str, settings: str, recordings: Sequence[Recording]) -> None:
        try:
            (folder / RECORDS).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"Cannot write to {folder}: {error.strerror}.") from error
        self._folder, self._extension, self._settings = folder.resolve(), extension, settings
        self._inputs = {os.path.realpath(each.path) for each in recordings if each.path}

    def claim(self, recording: Recording) -> Output:
        """The name that this input had before, or else the plainest that no input or other file has."""
        stamp = recording.stamp()
        # Relative, so that recordings and transcripts can move together.
        owner = os.path.relpath(recording.path.resolve(), self._folder) if recording.path and stamp else None
        owner = owner or f"pipe {secrets.token_hex(8)}"
        recipe = _digest(f"{stamp} {self._settings}") if stamp else None
        stem, name = (_shorten(text) for text in (recording.name.stem, recording.name.name))
        outputs = []
        for base in (stem, name, f"{name}.{_digest(owner)[:8]}"):
            relative = recording.name.parent / f"{base}.{self._extension}"
            # Some file systems ignore case, so names that differ only in case share a record.
            record_path = self._folder / RECORDS / f"{_digest(str(relative).casefold())}.json"
            if os.path.realpath(self._folder / relative) not in self._inputs:
                outputs.append(Output(self._folder / relative, record_path, owner, recipe))
        for output in outputs:
            if _read_record(output.record_path).get("input") == owner:
                return output
        for output in outputs:
            if _take(output):
                return output
        raise FileExistsError(0, "every name for its transcript is taken")


def _take(output: Output) -> bool:
    if os.path.lexists(output.path):
        return False
    if _read_record(output.record_path).get("recipe") and not _has_twin(output.path):
        output.record_path.unlink(missing_ok=True)  # Its transcript was deleted since.
    try:
        with output.record_path.open("x") as file:  # Of two runs at once, one gets the name.
            json.dump({"input": output.owner, "recipe": None}, file)
    except FileExistsError:
        return False
    return True


def _has_twin(path: Path) -> bool:
    return path.parent.is_dir() and any(
        path.name.casefold() == each.name.casefold() for each in path.parent.iterdir()
    )


@contextmanager
def _replacing(path: Path, draft: Path) -> Iterator[Write]:
    draft = draft.with_name(f"{draft.name}{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            yield file.write
            file.flush()
            os.fsync(file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read_record(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _shorten(name: str) -> str:
    while len(os.fsencode(name)) > MAX_NAME_BYTES:
        name = name[:-1]
    return name
