"""Realtime sessions: how long a speaker waits for a turn's text, and what hours of audio leave behind."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Any

from auricle.bench.launch import Server
from auricle.errors import SetupError

if TYPE_CHECKING:
    from openai.resources.realtime.realtime import AsyncRealtimeConnection

RATE = 24_000
BYTES_PER_S = 2 * RATE
CHUNK_BYTES = BYTES_PER_S // 50
PAUSE_S = 1.5
TURN_EVERY_S = 30
STAGES = 4


@dataclass(frozen=True)
class TimedTurn:
    length_s: float
    latency_s: float
    """From when the turn's last sample was spoken to its whole transcript, so detection is included."""
    transcript: str


@dataclass(frozen=True)
class Stage:
    audio_s: float
    num_turns: int
    front_bytes: int
    """Resident at its end, in the process that holds the session."""
    all_bytes: int


async def time_turns(server: Server, speech: bytes, repeats: int) -> list[TimedTurn]:
    pcm = (speech + bytes(2 * round(PAUSE_S * RATE))) * repeats
    chunks = [pcm[start : start + CHUNK_BYTES] for start in range(0, len(pcm), CHUNK_BYTES)]
    async with _session(server) as connection:
        return await _converse(connection, chunks, chunk_s=CHUNK_BYTES / BYTES_PER_S)


async def follow_memory(server: Server, speech: bytes, hours: float) -> list[Stage]:
    """One session, fed as fast as the server reads."""
    stages = []
    chunks = [speech.ljust(TURN_EVERY_S * BYTES_PER_S, b"\0")] * ceil(hours * 3600 / TURN_EVERY_S / STAGES)
    async with _session(server) as connection:
        for _ in range(STAGES):
            turns = await _converse(connection, chunks, chunk_s=0)
            front_bytes = server.processes()[0].memory_info().rss
            audio_s = sum(map(len, chunks)) / BYTES_PER_S
            stages.append(Stage(audio_s, len(turns), front_bytes, server.resident_bytes()))
    return stages


@asynccontextmanager
async def _session(server: Server) -> AsyncIterator["AsyncRealtimeConnection"]:
    try:
        from openai import AsyncOpenAI
    except ImportError as error:
        raise SetupError("This benchmark needs the openai package, from Auricle's bench extra.") from error
    options: Any = {"proxy": None, "ping_timeout": None}
    async with (
        AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
        client.realtime.connect(websocket_connection_options=options) as connection,
    ):
        yield connection


async def _converse(
    connection: "AsyncRealtimeConnection", chunks: list[bytes], chunk_s: float
) -> list[TimedTurn]:
    began = time.perf_counter()

    async def speak() -> None:
        for number, chunk in enumerate(chunks, 1):
            await asyncio.sleep(began + number * chunk_s - time.perf_counter())
            await connection.input_audio_buffer.append(audio=base64.b64encode(chunk).decode())
        await connection.input_audio_buffer.clear()

    return (await asyncio.gather(speak(), _listen(connection, began)))[1]


async def _listen(connection: "AsyncRealtimeConnection", began: float) -> list[TimedTurn]:
    turns: list[TimedTurn] = []
    starts_s: list[float] = []
    ends_s: list[float] = []
    is_over = False
    while not is_over or len(turns) < len(ends_s):
        event = await connection.recv()
        if event.type == "input_audio_buffer.speech_started":
            starts_s.append(event.audio_start_ms / 1000)
        elif event.type == "input_audio_buffer.speech_stopped":
            ends_s.append(event.audio_end_ms / 1000)
        elif event.type == "conversation.item.input_audio_transcription.completed":
            start_s, end_s = starts_s[len(turns)], ends_s[len(turns)]
            turns.append(TimedTurn(end_s - start_s, time.perf_counter() - began - end_s, event.transcript))
        elif event.type == "error" or event.type == "conversation.item.input_audio_transcription.failed":
            raise SetupError(f"The session failed: {event.error.message}")
        is_over |= event.type == "input_audio_buffer.cleared"
    return turns
