"""A real engine process, killed and stopped."""

import asyncio
import os
import signal
from contextlib import aclosing

import psutil
import pytest

from auricle.api.service import Service
from auricle.engine import supervisor
from auricle.engine.job import Job
from auricle.errors import EngineError
from auricle.options import EngineOptions, Limits

SHORT, ENDLESS = Job([1, 2, 3], 5), Job([1, 2, 3], 100_000, stream=True)


class Deadly(list):
    """A prompt that ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (9,)


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def engine(run, phi4_folder):
    service = run(Service.start(str(phi4_folder), EngineOptions(max_num_seqs=1), Limits(), serving=False))
    yield service.engine
    pid = service.engine.pid
    run(service.close())
    assert not psutil.pid_exists(pid)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_streaming_job_gets_an_error_and_waiting_jobs_their_answers(run, engine, monkeypatch, fate):
    monkeypatch.setattr(supervisor, "SILENT_BEATS", 3)

    async def scenario():
        expected, restarts = await engine.complete(SHORT), engine.restarts
        async with aclosing(engine.run(ENDLESS)) as updates:
            await anext(updates)
            waiting = asyncio.create_task(engine.complete(SHORT))
            await asyncio.sleep(0)
            os.kill(engine.pid, fate)
            with pytest.raises(EngineError, match="middle of this answer"):
                async for _ in updates:
                    pass
        assert not engine.healthy
        assert await asyncio.gather(waiting, engine.complete(SHORT)) == [expected, expected]
        assert engine.healthy and engine.restarts == restarts + 1

    run(scenario())


def test_a_job_that_kills_the_engine_is_given_up(run, engine, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_DEATHS_WAITING", 2)

    async def scenario():
        restarts = engine.restarts
        with pytest.raises(EngineError, match="given up"):
            await engine.complete(Job(Deadly([1]), 1))
        assert len((await engine.complete(SHORT)).tokens) == 5
        assert engine.restarts == restarts + 2

    run(scenario())


def test_leaving_a_job_frees_its_pages(run, engine):
    async def scenario():
        async with aclosing(engine.run(ENDLESS)) as updates:
            await anext(updates)
            assert engine.stats.used_pages > 0
        await until(lambda: engine.stats.used_pages == engine.stats.running == 0)

    run(scenario())
