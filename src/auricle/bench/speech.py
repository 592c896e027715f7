"""The benchmarks' own way to read a clean recording, so that no peer depends on Auricle's decoder."""

import math
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from auricle.errors import SetupError


def read_pcm(path: Path, rate: int, max_s: float = math.inf) -> NDArray[np.int16]:
    resampler = av.AudioResampler("s16", "mono", rate)
    pcm, max_bytes = bytearray(), 2 * max_s * rate
    try:
        with av.open(str(path)) as container:
            for frame in container.decode(audio=0):
                pcm += b"".join(part.to_ndarray().tobytes() for part in resampler.resample(frame))
                if len(pcm) >= max_bytes:
                    break
    except (av.FFmpegError, IndexError) as error:
        raise SetupError(f"{path} cannot be read as audio.") from error
    pcm += b"".join(part.to_ndarray().tobytes() for part in resampler.resample(None))
    return np.frombuffer(pcm, np.int16, round(min(len(pcm), max_bytes) / 2))
