import asyncio
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

from auricle.audio import process
from auricle.audio.decoders import BUFFER_BYTES, DECODER_BYTES, DecoderPool
from auricle.errors import BadAudio, EngineError, InvalidRequest
from tests.audio.listening import join, listen, on_disk
from tests.recordings import encode, long_silence, tone

CLIP = encode(tone(0.5))
LONG_SAMPLES = np.random.default_rng(0).integers(-999, 999, 100 * 16_000).astype(np.float32) / 2**15
LONG = encode(LONG_SAMPLES)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's kernel enforces this")


def run(scenario, size=1):
    """Runs `scenario(pool, begin)`, where `begin(data)` opens a recording until the scenario ends."""

    async def main():
        async with open_pool(size) as pool, AsyncExitStack() as stack:

            async def begin(data):
                file = stack.enter_context(on_disk(data))
                return await stack.enter_async_context(pool.open(file, max_s=43_200))

            await scenario(pool, begin)

    asyncio.run(main())


@asynccontextmanager
async def open_pool(size):
    pool = DecoderPool(size)
    try:
        yield pool
    finally:
        pids = pool.pids
        await pool.close()
    assert not any(map(psutil.pid_exists, pids))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def with_fault(monkeypatch, statement):
    """Decoder processes run `statement` when they meet a file that starts with FAULT."""
    script = f"""
import os, signal
from auricle.audio import recording, worker
links = recording.links
def faulty(file):
    if file.peek(0, 5) == b"FAULT":
        {statement}
    return links(file)
recording.links = faulty
worker.main()
"""
    monkeypatch.setattr(process, "COMMAND", (sys.executable, "-c", script))


def test_one_small_process_serves_many_clips_at_once():
    async def scenario(pool, begin):
        clips = [tone(0.1, hz=200 + 10 * index) for index in range(40)]
        heard = await asyncio.gather(*(listen(pool, encode(clip, codec="pcm_f32le")) for clip in clips))
        np.testing.assert_array_equal([each.samples for each in heard], clips)
        (pid,) = pool.pids
        assert psutil.Process(pid).memory_info().rss < DECODER_BYTES / 3
        assert os.getpgid(pid) == pid

    run(scenario)


def test_the_files_own_position_is_neither_used_nor_moved():
    async def scenario(pool, begin):
        with on_disk(CLIP) as file:
            file.seek(7)
            async with pool.open(file, max_s=1) as audio:
                assert len(await join(audio)) == audio.num_samples == 8_000
            assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == 7

    run(scenario)


def test_recordings_that_nobody_reads_hold_up_neither_clips_nor_each_other():
    async def scenario(pool, begin):
        for _ in range(4):
            stalled = await begin(long_silence(36_000))
            await anext(stalled)
            assert stalled.expected_s == 36_000
            assert stalled._buffer.base.nbytes <= BUFFER_BYTES
        assert (await listen(pool, CLIP)).seconds == 0.5
        np.testing.assert_array_equal((await listen(pool, LONG)).samples, LONG_SAMPLES)

    run(scenario)


def test_a_file_that_is_too_long_is_refused_before_its_first_block():
    async def scenario(pool, begin):
        with pytest.raises(InvalidRequest, match="longer than"):
            await anext(await begin(long_silence(13 * 3600)))

    run(scenario)


def test_when_long_recordings_crowd_the_pool_they_wait_and_clips_do_not(monkeypatch):
    monkeypatch.setattr(process, "FULL_RECORDINGS", 2)

    async def scenario(pool, begin):
        first = await begin(LONG)
        await anext(first)
        waiting = [asyncio.create_task(listen(pool, LONG)) for _ in range(3)]
        for _ in range(5):
            assert (await listen(pool, encode(np.zeros(40 * 16_000)))).seconds == 40
        assert not any(task.done() for task in waiting)
        waiting.pop(0).cancel()
        await join(first)
        for heard in await asyncio.gather(*waiting):
            np.testing.assert_array_equal(heard.samples, LONG_SAMPLES)

    run(scenario)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crashed"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "stopped making progress"),
        (f"hoard = b'x' * {DECODER_BYTES}; signal.pause()", "more memory"),
    ],
)
def test_a_fault_costs_only_the_file_that_causes_it(monkeypatch, fault, message):
    with_fault(monkeypatch, fault)

    async def scenario(pool, begin):
        bystander = await begin(LONG)
        start = [await anext(bystander) for _ in range(10)]
        with monkeypatch.context() as patch, pytest.raises(BadAudio, match=message):
            patch.setattr(process, "STALL_S", 1 if "STOP" in fault else process.STALL_S)
            await listen(pool, b"FAULT")
        np.testing.assert_array_equal(np.concatenate([*start, await join(bystander)]), LONG_SAMPLES)

    run(scenario)


def test_killing_an_idle_process_costs_nothing():
    async def scenario(pool, begin):
        await listen(pool, CLIP)
        (pid,) = pool.pids
        os.kill(pid, signal.SIGKILL)
        assert (await listen(pool, CLIP)).seconds == 0.5

    run(scenario)


@linux_only
def test_a_process_that_cannot_start_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr(process, "COMMAND", ("sh", "-c", "sleep 0.2"))

    async def scenario(pool, begin):
        with pytest.raises(EngineError, match="does not start"):
            await listen(pool, CLIP)

    run(scenario)


def test_cancelling_at_any_await_frees_everything_and_keeps_the_process():
    async def scenario(pool, begin):
        await listen(pool, CLIP)
        child = psutil.Process(*pool.pids)
        before = child.num_fds(), psutil.Process().num_fds()
        for num_steps in range(25):
            tasks = [asyncio.create_task(listen(pool, LONG)) for _ in range(2)]
            for _ in range(num_steps):
                await asyncio.sleep(0.001 * (num_steps % 2))
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        await until(lambda: len(asyncio.all_tasks()) == 1)
        assert (child.num_fds(), psutil.Process().num_fds()) == before
        assert pool.pids == [child.pid]

    run(scenario)


def test_closing_the_pool_ends_those_who_wait():
    async def scenario(pool, begin):
        tasks = [asyncio.create_task(listen(pool, CLIP)) for _ in range(3)]
        await asyncio.sleep(0)
        await pool.close()
        for task in tasks:
            with pytest.raises(EngineError, match="shut down"):
                await task

    run(scenario)


@linux_only
def test_a_stopped_process_dies_with_its_parent_and_ignores_the_working_directory(tmp_path):
    (tmp_path / "av.py").write_text("raise SystemExit")
    (tmp_path / "clip.wav").write_bytes(CLIP)
    script = """
import asyncio, sys
from auricle.audio.decoders import DecoderPool
async def main():
    pool = DecoderPool(1)
    async with pool.open(open("clip.wav", "rb"), max_s=1) as audio:
        await anext(audio)
    print(*pool.pids, flush=True)
    sys.stdin.read()
asyncio.run(main())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-P", "-c", script], cwd=tmp_path, **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        assert "torch" not in Path(f"/proc/{child.pid}/maps").read_text()
        child.suspend()
        parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    asyncio.run(until(has_ended))
