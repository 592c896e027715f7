"""The order of a session's turns, with a stand-in for the model: a real one cannot be told when to fail."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

from auricle.api.transcript import TokenUsage, Transcript
from auricle.api.turns import Turn
from auricle.audio.spool import Clip
from auricle.budget import Budget
from auricle.errors import EngineError
from auricle.server.realtime import transcriber
from auricle.server.realtime.config import Config
from auricle.sizes import MiB

NUM_TURNS, FAILING = 9, (1, 6)


class Silence:
    usage = TokenUsage()

    def __aiter__(self):
        return self

    async def __anext__(self):
        raise StopAsyncIteration

    async def result(self):
        return Transcript([], None, 0)


def test_turns_end_in_order_though_later_ones_are_faster_or_fail(monkeypatch):
    service = SimpleNamespace(memory=Budget("memory", MiB))
    sent, released, running, most_running = [], [], set(), []

    @asynccontextmanager
    async def open_transcription(_service, clip, _options):
        (number,) = clip.blocks
        if number in FAILING:
            raise EngineError("It broke.")
        running.add(number)
        most_running.append(len(running))
        await asyncio.sleep((NUM_TURNS - number) / 500)
        yield Silence()
        running.remove(number)

    async def send(kind, fields):
        sent.append((fields["item_id"], kind.rpartition(".")[2], fields.get("error", {}).get("message")))

    async def run():
        async with asyncio.TaskGroup() as tasks:
            turns = transcriber.Transcriber(service, tasks, send, max_pending_s=600)
            for number in range(NUM_TURNS):
                clip = Clip([number], transcriber.TELLING_SAMPLES)
                turns.submit(number, Turn(0, clip, lambda: released.append(None)), Config())

    monkeypatch.setattr(transcriber, "open_transcription", open_transcription)
    asyncio.run(run())
    assert sent == [
        (number, "failed", "It broke.") if number in FAILING else (number, "completed", None)
        for number in range(NUM_TURNS)
    ]
    assert max(most_running) == transcriber.MAX_RUNNING
    assert (len(released), service.memory.used_bytes) == (NUM_TURNS, 0)
