"""Auricle's server beside faster-whisper int8, in turns on the same audio, so both meet the same load."""

import hashlib
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, cast

import httpx
from huggingface_hub import cached_assets_path

from auricle.audio import SAMPLE_RATE
from auricle.bench.accuracy import Errors, count_errors
from auricle.bench.launch import launch, watch_memory
from auricle.bench.manifest import Entry
from auricle.bench.speech import read_pcm
from auricle.engine.host import usable_cores
from auricle.errors import SetupError
from auricle.models.checkpoint import Checkpoint
from auricle.sizes import MiB

CLIENTS = 8
TURN_CLIPS = 32
LONG_TURNS = 3
STARTS = 3

Transcriber = Callable[[Entry], str]


class Child(NamedTuple):
    requests: IO[str]
    answers: IO[str]
    pid: int


@dataclass
class Tally:
    """One side's time and errors on one kind of work."""

    seconds: float = 0.0
    errors: Errors = field(default_factory=Errors)

    def take_turn(self, transcribe: Transcriber, entries: Sequence[Entry], clients: int = 1) -> None:
        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            texts = list(pool.map(transcribe, entries))
        self.seconds += time.perf_counter() - began
        for entry, text in zip(entries, texts, strict=True):
            self.errors += count_errors(entry.text, text, entry.language)


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    peer: float

    def __str__(self) -> str:
        ratio = f"{self.ours / self.peer:.2f}" if self.peer else ""
        return f"{self.name:48}{self.ours:9.2f}{self.peer:16.2f}{ratio:>8}"


HEADING = f"{'':48}{'auricle':>9}{'faster-whisper':>16}{'ratio':>8}"


def compare(model: str, flags: Sequence[str], entries: Sequence[Entry], long_s: float) -> Iterator[Row]:
    """Rows as they are measured. `flags` go to our server and our command line."""
    peer_command = [sys.executable, "-m", "auricle.bench.peer", str(_converted(model)), str(usable_cores())]
    flags = ["--device", "cpu", *flags]
    with tempfile.TemporaryDirectory() as folder:
        long, long_s = _join(entries, Path(folder) / "long.wav", long_s)
        with launch(model, *flags) as server, server.http() as http, _start(peer_command) as peer:
            yield from _clip_rows(partial(_ask_server, http), partial(_ask_peer, peer, False), entries)
            yield from _long_rows(partial(_ask_server, http), peer, long, long_s)
        command = [sys.executable, "-m", "auricle", "transcribe", "--model", model, *flags]
        yield from _process_rows(command, peer_command, entries[0], long)


def _clip_rows(ours: Transcriber, peer: Transcriber, entries: Sequence[Entry]) -> Iterator[Row]:
    audio_s = sum(len(read_pcm(entry.audio, SAMPLE_RATE)) for entry in entries) / SAMPLE_RATE
    for transcribe in (ours, peer):
        transcribe(entries[0])
    single, many, theirs = Tally(), Tally(), Tally()
    for start in range(0, len(entries), TURN_CLIPS):
        turn = entries[start : start + TURN_CLIPS]
        single.take_turn(ours, turn)
        theirs.take_turn(peer, turn)
        many.take_turn(ours, turn, CLIENTS)
    peer_speed = audio_s / theirs.seconds
    yield Row("Clips, one at a time (x real time)", audio_s / single.seconds, peer_speed)
    yield Row(f"Clips, {CLIENTS} clients, peer as above (x real time)", audio_s / many.seconds, peer_speed)
    yield Row("Clips, word error rate (%)", single.errors.percent, theirs.errors.percent)
    yield Row(f"Clips, {CLIENTS} clients, word error rate (%)", many.errors.percent, theirs.errors.percent)


def _long_rows(transcribe: Transcriber, peer: Child, long: Entry, long_s: float) -> Iterator[Row]:
    ours, batched, sequential = Tally(), Tally(), Tally()
    for _ in range(LONG_TURNS):
        ours.take_turn(transcribe, [long])
        batched.take_turn(partial(_ask_peer, peer, True), [long])
    sequential.take_turn(partial(_ask_peer, peer, False), [long])
    speed = LONG_TURNS * long_s / ours.seconds
    for mode, theirs, turns in (("batched", batched, LONG_TURNS), ("sequential", sequential, 1)):
        yield Row(f"Long file, peer {mode} (x real time)", speed, turns * long_s / theirs.seconds)
        yield Row(f"Long file, peer {mode}, word error rate (%)", ours.errors.percent, theirs.errors.percent)


def _process_rows(command: list[str], peer_command: list[str], clip: Entry, long: Entry) -> Iterator[Row]:
    def both(entry: Entry) -> list[tuple[float, int]]:
        language = ["--language", entry.language] if entry.language else []
        ours = _run([*command, *language, str(entry.audio)], "")
        return [ours, _run(peer_command, _request(entry, batched=entry is long))]

    starts = [[seconds for seconds, _ in both(clip)] for _ in range(STARTS)]
    yield Row("Process start to first text (s)", *map(statistics.median, zip(*starts, strict=True)))
    yield Row("Long file, peak of all processes (MiB)", *(peak_bytes / MiB for _, peak_bytes in both(long)))


def _run(command: list[str], request: str) -> tuple[float, int]:
    """The seconds to its first output, and its peak resident bytes."""
    began = time.perf_counter()
    with _start(command) as (requests, answers, pid), watch_memory(pid) as peak:
        requests.write(request)
        requests.close()
        answers.read(1)
        first_s = time.perf_counter() - began
        answers.read()
    return first_s, peak.resident_bytes


@contextmanager
def _start(command: list[str]) -> Iterator[Child]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Child(cast(IO[str], process.stdin), cast(IO[str], process.stdout), process.pid)
    if process.returncode:
        raise SetupError(f"`{shlex.join(command)}` ended with status {process.returncode}.")


def _request(entry: Entry, *, batched: bool) -> str:
    return json.dumps([str(entry.audio), entry.language, batched]) + "\n"


def _ask_peer(peer: Child, batched: bool, entry: Entry) -> str:
    print(_request(entry, batched=batched), end="", file=peer.requests, flush=True)
    texts: list[str] = []
    for line in peer.answers:
        if (text := json.loads(line)) is None:
            return "".join(texts)
        texts.append(text)
    raise SetupError(f"faster-whisper failed on {entry.audio}.")


def _ask_server(http: httpx.Client, entry: Entry) -> str:
    fields = {"model": "whisper-1"} | ({"language": entry.language} if entry.language else {})
    with entry.audio.open("rb") as file:
        response = http.post("/v1/audio/transcriptions", data=fields, files={"file": file}, timeout=None)
    if not response.is_success:
        raise SetupError(f"The server refused {entry.audio}: {response.json()['error']['message']}")
    return response.json()["text"]


def _join(entries: Sequence[Entry], path: Path, least_s: float) -> tuple[Entry, float]:
    """One recording of the first clips in the first clip's language, and its duration."""
    language, texts = entries[0].language, []
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for entry in entries:
            if entry.language == language and file.tell() < least_s * SAMPLE_RATE:
                file.writeframes(read_pcm(entry.audio, SAMPLE_RATE).tobytes())
                texts.append(entry.text)
        return Entry(path, " ".join(texts), language), file.tell() / SAMPLE_RATE


def _converted(model: str) -> Path:
    """The same checkpoint in the peer's format, at float16 as its makers publish it. Converted once."""
    from ctranslate2.converters import TransformersConverter

    checkpoint = Checkpoint.open(model)
    if checkpoint.read_json("config.json").get("model_type") != "whisper":
        raise SetupError(f"faster-whisper runs only Whisper, which {model!r} is not.")
    identity = str([(path, path.stat().st_mtime_ns) for path in checkpoint.weight_files()])
    cache = cached_assets_path("auricle", "faster-whisper")
    folder = cache / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not folder.is_dir():
        extras = [name for name in ("tokenizer.json", "preprocessor_config.json") if checkpoint.find(name)]
        with tempfile.TemporaryDirectory(dir=cache) as unfinished:
            converter = TransformersConverter(model, copy_files=extras, revision=checkpoint.revision)
            Path(converter.convert(f"{unfinished}/model", quantization="float16")).rename(folder)
    return folder
