"""What Ray adds to a request, and what floods of bytes do to its proxy and replica, on servers of our own."""

import statistics
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from auricle.bench.launch import Server, process_tree
from auricle.sizes import KiB

PROXY, REPLICA = "ray::ProxyActor", "ray::ServeReplica"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
CHUNK_BYTES = 256 * KiB
SAMPLE_EVERY_S = 0.01
WARM_UP_ROUNDS = 3
SILENCE = bytes(3200)
CLIENTS = 8
AUDIO_METRIC = "audio_seconds_total"


@dataclass(frozen=True)
class Flood:
    statuses: Counter[int]
    seconds: float
    proxy_growth_bytes: int
    replica_growth_bytes: int
    """Of the replica's own process, which takes the bytes in: not of its engine."""


def actors(pid: int, title: str) -> list[psutil.Process]:
    found = []
    for process in process_tree(pid):
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith(title):
                found.append(process)
    return found


def median_latencies_s(servers: list[Server], key: str, audio: Path, rounds: int) -> dict[str, list[float]]:
    """By kind of request, then by server. The servers take turns, so that drift affects them alike."""
    clients = [server.http(key) for server in servers]
    files = {"file": (audio.name, audio.read_bytes())}
    kinds = {"GET /health": ("GET", "/health", None), "transcription": ("POST", TRANSCRIPTIONS, files)}
    medians = {}
    for kind, (method, path, body) in kinds.items():
        times: list[list[float]] = [[] for _ in clients]
        for _ in range(WARM_UP_ROUNDS + rounds):
            for client, taken in zip(clients, times, strict=True):
                response = client.request(method, path, files=body).raise_for_status()
                taken.append(response.elapsed.total_seconds())
        medians[kind] = [statistics.median(taken[WARM_UP_ROUNDS:]) for taken in times]
    return medians


def audio_s_per_s(server: Server, key: str, audio: Path, rounds: int) -> float:
    """With enough clients at once to keep the engine busy."""
    files = {"file": (audio.name, audio.read_bytes())}
    with server.http(key) as http, ThreadPoolExecutor(CLIENTS) as pool:
        before_s, began = server.metrics(key)[AUDIO_METRIC], time.perf_counter()
        list(pool.map(lambda _: http.post(TRANSCRIPTIONS, files=files).raise_for_status(), range(rounds)))
        elapsed_s = time.perf_counter() - began
    return (server.metrics(key)[AUDIO_METRIC] - before_s) / elapsed_s


def floods(server: Server, key: str, limit_bytes: int) -> dict[str, Flood]:
    """`server` runs on a local Ray, with `limit_bytes` as its --max-upload-size."""
    cases = {
        "without a key, 4 times the limit": (None, 4 * limit_bytes, 1),
        "4 times the limit, length undeclared": (key, 4 * limit_bytes, 1),
        "just within the limit": (key, limit_bytes - CHUNK_BYTES, 1),
        "32 at once, an eighth of the limit each": (key, limit_bytes // 8, 32),
    }
    return {
        name: flood(server, uploader(server, key, size), count) for name, (key, size, count) in cases.items()
    }


def flood(server: Server, send: Callable[[], int], count: int) -> Flood:
    groups = [actors(server.process.pid, title) for title in (PROXY, REPLICA)]

    def resident_bytes() -> list[int]:
        return [sum(process.memory_info().rss for process in group) for group in groups]

    before = peaks = resident_bytes()
    began = time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        sending = [pool.submit(send) for _ in range(count)]
        while wait(sending, SAMPLE_EVERY_S).not_done:
            peaks = list(map(max, peaks, resident_bytes()))
    statuses = Counter(each.result() for each in sending)
    return Flood(statuses, time.perf_counter() - began, peaks[0] - before[0], peaks[1] - before[1])


def uploader(server: Server, key: str | None, num_bytes: int) -> Callable[[], int]:
    """Sends a moment of silence with `num_bytes` of padding, all of it, whatever the server answers."""

    def body() -> Iterator[bytes]:
        yield b'--b\r\ncontent-disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
        yield _padded_wav_head(num_bytes // CHUNK_BYTES * CHUNK_BYTES)
        yield from [bytes(CHUNK_BYTES)] * (num_bytes // CHUNK_BYTES)
        yield struct.pack("<4sI", b"data", len(SILENCE)) + SILENCE + b"\r\n--b--\r\n"

    def upload() -> int:
        with server.http(key) as http:
            form = {"content-type": "multipart/form-data; boundary=b"}
            return http.post(TRANSCRIPTIONS, content=body(), headers=form).status_code

    return upload


def _padded_wav_head(padding_bytes: int) -> bytes:
    """16 kHz PCM, with the padding in a chunk that decoders skip."""
    return b"".join(
        [
            struct.pack("<4sI4s", b"RIFF", 44 + padding_bytes + len(SILENCE), b"WAVE"),
            struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, 16_000, 32_000, 2, 16),
            struct.pack("<4sI", b"JUNK", padding_bytes),
        ]
    )
