"""Times whole requests: in the engine's own process, and through a server of our own on loopback."""

import asyncio
import base64
import io
import json
import time
import wave
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from auricle.audio import SAMPLE_RATE
from auricle.audio.spool import Samples, Spool
from auricle.bench.gpu_limits import median_s
from auricle.bench.gpu_setup import Workload
from auricle.budget import Budget
from auricle.engine.job import Job
from auricle.engine.messages import Load
from auricle.engine.planner import make_plan
from auricle.engine.supervisor import Supervisor
from auricle.errors import EngineError
from auricle.models.checkpoint import Checkpoint
from auricle.models.registry import read_spec
from auricle.options import EngineOptions, Limits

# The generated tokenizer spends a token on each byte, and the real prompt for transcribing has eight.
QUESTION = "Say what"
TEXT_TOKENS = len(QUESTION) + 3
WHISPER_PROMPT_TOKENS = 4
ROUNDS = 4

Request = Callable[[], Awaitable[object]]


def noise(seconds: float) -> Samples:
    return np.random.default_rng(0).uniform(-0.3, 0.3, round(seconds * SAMPLE_RATE)).astype(np.float32)


@dataclass
class Clients:
    work: Workload
    loop: asyncio.Runner
    request: Callable[[float, int], Request]
    """From the seconds of audio and the length of the answer."""

    def latency_s(self, seconds: float, tokens: int) -> float:
        request = self.request(seconds, tokens)
        return median_s(lambda: self.loop.run(_keep_busy(request, 1, 1)), self.work.repeats)

    def busy_s(self, seconds: float, tokens: int) -> tuple[float, str]:
        """The time a request under load, and what the load was."""
        request, clients = self.request(seconds, tokens), self.work.concurrent
        total_s = median_s(lambda: self.loop.run(_keep_busy(request, clients, ROUNDS)), 1)
        return total_s / (clients * ROUNDS), f"{clients} clients"


async def _keep_busy(request: Request, clients: int, rounds: int) -> None:
    """Each client sends its next request as soon as its last is answered."""

    async def client() -> None:
        for _ in range(rounds):
            await request()

    await asyncio.gather(*(client() for _ in range(clients)))


class EngineClients(Clients):
    """Of an engine that lives as long as `resources`."""

    def __init__(self, work: Workload, folder: Path, options: EngineOptions, resources: ExitStack) -> None:
        loop = resources.enter_context(asyncio.Runner())
        super().__init__(work, loop, lambda *size: partial(self._engine.complete, self._job(*size)))
        self._resources = resources
        self._spec: Any = read_spec(Checkpoint.open(str(folder)), options)
        self._spool = resources.enter_context(closing(Spool(Budget("spool space", Limits.max_spool_bytes))))
        self._engine = Supervisor(options.device, self._spool.fileno())
        loop.run(self._engine.spawn())
        resources.callback(lambda: loop.run(self._engine.close()))
        plan = make_plan(self._spec, loop.run(self._engine.hardware()), options, Limits())
        loop.run(self._engine.load(Load(self._spec, plan, None, warm_up=True)))

    def longest_gap_s(self, short_s: float, long_s: float) -> float:
        """Between the tokens of a short clip's answer, for as long as a long clip is being prefilled."""
        return self.loop.run(
            self._gap_s(replace(self._job(short_s, 4000), stream=True), self._job(long_s, 1))
        )

    async def _gap_s(self, stream: Job, long: Job) -> float:
        async with aclosing(self._engine.run(stream)) as updates:
            await anext(updates)
            arrivals, prefill = [time.perf_counter()], asyncio.create_task(self._engine.complete(long))
            async for _ in updates:
                arrivals.append(time.perf_counter())
                if prefill.done():
                    break
        await prefill
        return max(later - earlier for earlier, later in pairwise(arrivals))

    def _job(self, seconds: float, max_tokens: int) -> Job:
        """Without stop tokens, so that every answer has its full length."""
        spec, clip = self._spec, self._resources.enter_context(self._spool.clip())
        self._spool.append(clip, noise(seconds))
        if spec.geometry.cross_attends:
            prompt_tokens, windows = WHISPER_PROMPT_TOKENS, [spec.window(clip.num_samples)]
        else:
            prompt_tokens, windows = (
                TEXT_TOKENS + spec.rows_for(clip.num_samples),
                spec.windows(clip.num_samples, 1, 0),
            )
        return Job([0] * prompt_tokens, max_tokens, clips=[clip], windows=windows)


def http_clients(work: Workload, folder: Path, options: EngineOptions, resources: ExitStack) -> Clients:
    from auricle.bench.launch import launch  # Only these rows need the server's dependencies.

    flags = ("--load-format", options.load_format, "--device", options.device, "--dtype", options.dtype)
    server = resources.enter_context(launch(folder, *flags))
    return Clients(work, resources.enter_context(asyncio.Runner()), partial(_http_request, server.port))


def _http_request(port: int, seconds: float, max_tokens: int) -> Request:
    """On a bare connection: an HTTP library would be the bottleneck at hundreds of uploads a second."""
    wav = io.BytesIO()
    with wave.open(wav, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((noise(seconds) * 2**15).astype("<i2").tobytes())
    audio = {"data": base64.b64encode(wav.getvalue()).decode(), "format": "wav"}
    content = [{"type": "input_audio", "input_audio": audio}, {"type": "text", "text": QUESTION}]
    options = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
    body = json.dumps({"messages": [{"role": "user", "content": content}], **options})
    message = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()

    async def request() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            writer.write(message)
            response = await reader.read()
        if not response.startswith(b"HTTP/1.1 200"):
            status, _, rest = response.decode(errors="replace").partition("\r\n")
            raise EngineError(f"{status}: {rest.splitlines()[-1] if rest else 'no answer'}")

    return request
