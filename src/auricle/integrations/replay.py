"""CUDA graphs for short clips in a model whose weights may move between calls."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from auricle.models.phi4.encoder import Encoder
from auricle.models.phi4.graphs import StackGraphs
from auricle.ops.graphs import make_recorder


class Replay:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._addresses: list[object] = []
        self._recorded: Encoder | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model has other weights."""
        return Replay, ()

    @contextmanager
    def fastest(self, encoder: Encoder, weights: Iterable[Tensor]) -> Iterator[Encoder]:
        """Graphs hold addresses, so they are recorded once two calls find the weights in the same place."""
        like = encoder.subsampler.first.weight
        # The graphs' buffers serve one caller at a time.
        if not _can_record(like) or not self._lock.acquire(blocking=False):
            yield encoder
            return
        try:
            addresses = [like.dtype, *(weight.data_ptr() for weight in weights)]
            if addresses != self._addresses:
                self._addresses, self._recorded = addresses, None
            elif self._recorded is None:
                with torch.autocast(like.device.type, enabled=False):
                    self._recorded = replace(encoder, graphs=StackGraphs(encoder, make_recorder(like.device)))
            yield self._recorded or encoder
        finally:
            self._lock.release()


def _can_record(weight: Tensor) -> bool:
    """Not for traced weights, nor for a caller that has other devices, streams or graphs of its own."""
    is_real = weight.is_cuda and type(weight) is nn.Parameter
    return is_real and torch.cuda.current_stream() == torch.cuda.default_stream(weight.device)
