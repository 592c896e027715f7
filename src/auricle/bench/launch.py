"""Starts a server of our own on a free loopback port, for tests and benchmarks."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from auricle.errors import SetupError

POLL_S = 0.05
STOP_TIMEOUT_S = 20


@dataclass
class Peak:
    resident_bytes: int


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log_path: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def http(self, api_key: str | None = None) -> httpx.Client:
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False, verify=False)

    def is_healthy(self) -> bool:
        with suppress(httpx.TransportError), self.http() as http:
            return http.get("/health").is_success
        return False

    def wait_until_healthy(self, timeout_s: float = 600) -> None:
        deadline = time.monotonic() + timeout_s
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise SetupError(f"The server did not become healthy. Its log ends:\n{self.log()[-2000:]}")
            time.sleep(POLL_S)

    def metrics(self, api_key: str | None = None) -> dict[str, float]:
        """By name without the prefix, and then label values: `used_bytes:queue`."""
        with self.http(api_key) as http:
            families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
        return {
            ":".join([sample.name.removeprefix("auricle:"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def processes(self) -> list[psutil.Process]:
        return process_tree(self.process.pid)

    def engine(self) -> psutil.Process | None:
        """None between one engine's end and the next one's start."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if "auricle.engine.worker" in process.cmdline():
                    return process
        return None

    def resident_bytes(self) -> int:
        return resident_bytes(self.process.pid)

    def watch_memory(self) -> AbstractContextManager[Peak]:
        return watch_memory(self.process.pid)

    def stop(self) -> None:
        processes = self.processes() if self.process.poll() is None else []
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_TIMEOUT_S)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def process_tree(pid: int) -> list[psutil.Process]:
    """The process itself first, then all its descendants."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def resident_bytes(pid: int) -> int:
    total = 0
    for process in process_tree(pid):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


@contextmanager
def watch_memory(pid: int) -> Iterator[Peak]:
    """Samples the summed resident memory of a process's tree for as long as the block runs."""
    peak, done = Peak(resident_bytes(pid)), threading.Event()

    def sample() -> None:
        while not done.wait(POLL_S):
            peak.resident_bytes = max(peak.resident_bytes, resident_bytes(pid))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def launch(*arguments: object, env: Mapping[str, str] | None = None, wait: bool = True) -> Iterator[Server]:
    """Runs `auricle serve ARGUMENTS`, with `env` added to the environment and no key inherited from it."""
    port = free_port()
    command = [sys.executable, "-m", "auricle", "serve", *map(str, arguments), "--port", str(port)]
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    with tempfile.NamedTemporaryFile(prefix="auricle-", suffix=".log") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={**inherited, **(env or {})}
        )
        server = Server(process, port, Path(log.name))
        try:
            if wait:
                server.wait_until_healthy()
            yield server
        finally:
            server.stop()
