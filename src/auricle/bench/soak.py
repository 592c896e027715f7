"""Mixed requests at a server of our own, while its engine is killed now and then."""

import asyncio
import base64
import io
import json
import random
import time
import wave
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from auricle.audio import SAMPLE_RATE
from auricle.audio.decoders import DecoderPool
from auricle.audio.spool import Samples
from auricle.bench.launch import Server, launch
from auricle.errors import SetupError

MIX = {
    "short": 50,
    "streamed": 18,
    "long": 2,
    "bad audio": 8,
    "bad field": 7,
    "left early": 7,
    "left late": 8,
}
NUM_EXCERPTS = 4
LONG_S = 600
HANG_S = 300
# Both processes give freed memory back once they have been idle for a second.
REST_S = 2
MAX_GROWTH = 0.02
# Batch-mates change rounding, and so now and then a token.
MAX_CHANGED_SHARE = 0.1


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    kills: int = 0
    seconds: float = 0.0
    planned_bytes: int = 0
    peak_bytes: int = 0
    resting_bytes: list[int] = field(default_factory=list)
    """After each half."""
    held_bytes: int = 0
    """Of the budgets, once all is over."""

    @property
    def growth(self) -> float:
        return self.resting_bytes[1] / self.resting_bytes[0] - 1

    def faults(self) -> list[str]:
        outcomes = self.outcomes
        checks = {
            "a request hung": outcomes["hung"],
            "a request got another's answer": outcomes["another's answer"],
            "a request got an unexpected reply": any(name.startswith("unexpected") for name in outcomes),
            "answers changed": outcomes["changed answer"] > MAX_CHANGED_SHARE * outcomes["right answer"],
            "requests failed with no kill to explain it": outcomes["engine error"] and not self.kills,
            "memory passed the plan": self.peak_bytes > self.planned_bytes,
            "memory grew in the second half": self.growth >= MAX_GROWTH,
            "something was not given back": self.held_bytes,
        }
        return [fault for fault, found in checks.items() if found]


class _Client:
    """Chats where the model can, and otherwise transcribes."""

    def __init__(self, http: httpx.AsyncClient, chats: bool, recordings: Sequence[bytes]) -> None:
        self._http, self._chats, self._recordings = http, chats, recordings
        self._answers: list[str] = []

    async def learn_answers(self) -> None:
        self._answers = [await self._answer(self._request(audio)) for audio in self._recordings]
        if len(set(self._answers)) < len(self._answers):
            raise SetupError("Parts of this recording give the same answer, so a mix-up could go unseen.")

    async def send(self, kind: str, chance: float) -> str:
        """Returns the outcome."""
        index = -1 if kind == "long" else int(chance * NUM_EXCERPTS)
        try:
            async with asyncio.timeout(HANG_S):
                if kind.startswith("left"):
                    return await self._abandon(kind, self._recordings[index], chance)
                answer = await self._answer(self._request(self._recordings[index], kind))
        except TimeoutError:
            return "hung"
        except httpx.HTTPStatusError as error:
            status, code = error.response.status_code, error.response.json()["error"]["code"]
            if status == 400 and kind.startswith("bad"):
                return "refused as bad"
            return {"engine_error": "engine error", "overloaded": "429"}.get(code, f"unexpected {status}")
        except httpx.TransportError as error:
            return f"unexpected {type(error).__name__}"
        if kind.startswith("bad"):
            return "unexpected 200"
        if answer == self._answers[index]:
            return "right answer"
        return "another's answer" if answer in self._answers else "changed answer"

    def _request(self, audio: bytes, kind: str = "short") -> httpx.Request:
        if kind == "bad audio":
            audio = b"This is not audio. " * 100
        fields = {
            "stream": kind in ("streamed", "left late"),
            "temperature": -1 if kind == "bad field" else 0,
        }
        if not self._chats:
            return self._http.build_request(
                "POST", "/v1/audio/transcriptions", data=fields, files={"file": audio}
            )
        part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(audio).decode()}}
        body = fields | {
            "messages": [{"role": "user", "content": [part]}],
            "max_tokens": 12,
            "ignore_eos": True,
        }
        return self._http.build_request("POST", "/v1/chat/completions", json=body)

    async def _answer(self, request: httpx.Request) -> str:
        response = (await self._http.send(request)).raise_for_status()
        if not response.headers["content-type"].startswith("text/event-stream"):
            return _text_of(response.json())
        lines = response.text.split("\n")
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
        if "error" in events[-1]:
            httpx.Response(500, json=events[-1], request=request).raise_for_status()
        return "".join(map(_text_of, events if self._chats else events[-1:]))

    async def _abandon(self, kind: str, audio: bytes, chance: float) -> str:
        request = self._request(audio, kind)
        body = request.read()

        async def half() -> AsyncIterator[bytes]:
            yield body[: len(body) // 2]
            await asyncio.Event().wait()

        if kind == "left early":
            request = httpx.Request("POST", request.url, headers=request.headers, content=half())
        with suppress(TimeoutError):
            async with asyncio.timeout(0.02 + 0.2 * chance):
                await (await self._http.send(request, stream=True)).aclose()
        return "abandoned"


def _text_of(body: dict[str, Any]) -> str:
    if "text" in body:
        return body["text"]
    choice = body["choices"][0]
    return (choice.get("message") or choice["delta"])["content"]


def _wav(samples: Samples) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


async def _recordings(path: Path) -> list[bytes]:
    """Excerpts with different words, and last a long one: the speech, silence, and the speech again."""
    pool = DecoderPool(1)
    try:
        with path.open("rb") as file:
            async with pool.open(file, max_s=LONG_S / 2) as audio:
                speech = np.concatenate([block async for block in audio])
    finally:
        await pool.close()
    silence = np.zeros(LONG_S * SAMPLE_RATE - 2 * len(speech), np.float32)
    return list(map(_wav, [*np.array_split(speech, NUM_EXCERPTS), np.concatenate([speech, silence, speech])]))


async def _half(
    server: Server, client: _Client, report: Report, script: list[tuple[str, float]], clients: int
) -> None:
    pending = iter(script)

    async def work() -> None:
        for kind, chance in pending:
            if kind != "kill":
                outcome = await client.send(kind, chance)
                report.outcomes[outcome] += 1
            elif engine := server.engine():
                engine.kill()
                report.kills += 1

    await asyncio.gather(*(work() for _ in range(clients)))


def _script(num_requests: int, kill_every: int) -> list[tuple[str, float]]:
    dice = random.Random(0)
    script = []
    for index, kind in enumerate(dice.choices(list(MIX), list(MIX.values()), k=num_requests)):
        if kill_every and index % kill_every == kill_every // 2:
            script.append(("kill", 0.0))
        script.append((kind, dice.random()))
    return script


def _settle(server: Server) -> int:
    """Waits for the server to come to rest, and returns what its budgets still hold."""
    server.wait_until_healthy()
    for _ in range(100):
        metrics = server.metrics()
        if not (held_bytes := int(metrics["used_bytes:queue"] + metrics["used_bytes:spool"])):
            break
        time.sleep(0.1)
    time.sleep(REST_S)
    return held_bytes


async def _soak(server: Server, audio: Path, script: list[tuple[str, float]], clients: int) -> Report:
    report, metrics = Report(), server.metrics()
    # A card's memory is not resident, so there the host's part of the plan is what can be held to account.
    on_gpu = "planned_part_bytes:engine process:host" in metrics
    report.planned_bytes = int(
        metrics["planned_bytes:host"] + (0 if on_gpu else metrics["planned_bytes:device"])
    )
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=server.url, timeout=None, limits=limits, trust_env=False) as http:
        probe = await http.post("/v1/chat/completions", json={"messages": []})
        client = _Client(http, probe.json()["error"]["param"] != "model", await _recordings(audio))
        began = time.monotonic()
        with server.watch_memory() as peak:
            await client.learn_answers()
            # Both halves are the same script, so that the engine has the same past when memory is read.
            for _ in range(2):
                await _half(server, client, report, script, clients)
                report.held_bytes = _settle(server)
                report.resting_bytes.append(server.resident_bytes())
        report.seconds, report.peak_bytes = time.monotonic() - began, peak.resident_bytes
    return report


def soak(arguments: Sequence[object], audio: Path, *, requests: int, clients: int, kill_every: int) -> Report:
    """`arguments` are those of `auricle serve`."""
    with launch(*arguments) as server:
        return asyncio.run(_soak(server, audio, _script(requests // 2, kill_every), clients))
