"""Voice activity, frame by frame, from Silero's ONNX sequence model."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from auricle.audio import SAMPLE_RATE
from auricle.audio.spool import Samples
from auricle.errors import SetupError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

T = TypeVar("T")
Probabilities = NDArray[np.float32]
"""That a frame holds speech, one a frame."""

FRAME_SAMPLES = 512
FRAME_S = FRAME_SAMPLES / SAMPLE_RATE
CONTEXT_SAMPLES = 64
# Bounds the model's workspace, whatever is fed at once.
FRAMES_PER_RUN = 128

# The model misses quiet speech, so a frame is scaled until the loudest of the recent ones is in this range.
LEVEL_FRAMES = 48
LEVEL_RMS = (0.03, 1.0)
MAX_GAIN = 3000.0

_THREADS = ThreadPoolExecutor(min(4, os.cpu_count() or 1), thread_name_prefix="auricle-vad")


async def off_loop(function: Callable[..., T], *arguments: object) -> T:
    """Runs work on samples on the few threads that all requests share."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, function, *arguments)


def preload() -> None:
    """Begins loading the model without waiting. A failure shows at the first use."""
    _THREADS.submit(_session)


@cache
def _session() -> "InferenceSession":
    import onnxruntime

    package = find_spec("silero_vad")  # Importing it would import PyTorch.
    if package is None or package.origin is None:
        raise SetupError("Voice detection needs the silero-vad package, which is not installed.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    path = Path(package.origin).parent / "data" / "silero_vad_16k_sequence.onnx"
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


class VoiceDetector:
    """Follows one stream. Its answers do not depend on how the samples are split between calls."""

    def __init__(self) -> None:
        self._pending = np.zeros(CONTEXT_SAMPLES, np.float32)
        self._recent_rms = np.zeros(LEVEL_FRAMES - 1, np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)

    def feed(self, samples: Samples) -> Probabilities:
        """The frames that `samples` complete. It takes about 1 ms a second: on a loop, use `off_loop`."""
        step = FRAMES_PER_RUN * FRAME_SAMPLES
        runs = [self._run(samples[start : start + step]) for start in range(0, len(samples), step)]
        return np.concatenate([np.zeros(0, np.float32), *runs])

    def flush(self) -> Probabilities:
        """The unfinished last frame, if there is one, filled with silence."""
        return self.feed(np.zeros((CONTEXT_SAMPLES - len(self._pending)) % FRAME_SAMPLES, np.float32))

    def _run(self, samples: Samples) -> Probabilities:
        pending = np.concatenate([self._pending, samples], dtype=np.float32)
        num_frames = (len(pending) - CONTEXT_SAMPLES) // FRAME_SAMPLES
        self._pending = pending[num_frames * FRAME_SAMPLES :].copy()
        if not num_frames:
            return np.zeros(0, np.float32)
        frames = sliding_window_view(pending, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
        inputs = {"input": self._level(frames), "h": self._hidden, "c": self._cell}
        probabilities, self._hidden, self._cell = _session().run(["speech_probs", "hn", "cn"], inputs)
        return probabilities.reshape(-1)

    def _level(self, frames: Samples) -> Samples:
        """frames: [frames, context + frame]. A constant offset would be scaled too, so it is removed."""
        rms = np.concatenate([self._recent_rms, frames.std(axis=1)])
        self._recent_rms = rms[1 - LEVEL_FRAMES :]
        loudest = np.maximum(sliding_window_view(rms, LEVEL_FRAMES).max(axis=1), LEVEL_RMS[0] / MAX_GAIN)
        gain = np.clip(loudest, *LEVEL_RMS) / loudest
        return (frames - frames.mean(axis=1, keepdims=True)) * gain[:, None]


def detect_voice(samples: Samples) -> Probabilities:
    detector = VoiceDetector()
    return np.concatenate([detector.feed(samples), detector.flush()])
