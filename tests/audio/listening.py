"""Runs bytes through a real pool of decoder processes."""

import asyncio
import tempfile
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from auricle.audio.decoders import DecoderPool, Skipped


class Heard(NamedTuple):
    samples: np.ndarray
    skipped: list[Skipped]
    expected_s: float | None

    @property
    def seconds(self):
        return len(self.samples) / 16_000


@contextmanager
def on_disk(data):
    with tempfile.TemporaryFile() as file:
        file.write(data)
        yield file


async def join(blocks):
    return np.concatenate([np.empty(0, np.float32), *[block async for block in blocks]])


async def listen(pool, data, max_s=43_200, hint=""):
    with on_disk(data) as file:
        async with pool.open(file, max_s=max_s, hint=hint) as audio:
            return Heard(await join(audio), audio.skipped, audio.expected_s)


@contextmanager
def listener():
    """A plain function from bytes to what is heard in them."""
    pool = DecoderPool(1)
    with asyncio.Runner() as runner:
        try:
            yield lambda data, **options: runner.run(listen(pool, data, **options))
        finally:
            runner.run(pool.close())


def level(samples, start_s, end_s, hz=440.0):
    """The amplitude of one frequency over a stretch."""
    part = samples[round(start_s * 16_000) : round(end_s * 16_000)]
    return 2 * abs(np.mean(part * np.exp(2j * np.pi * hz * np.arange(len(part)) / 16_000)))
