"""Records a call as a CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]


class Graph:
    """A recorded call. Graphs that share a pool reuse the scratch of those recorded before them, so record
    the largest first, and use a replay's result before the next replay."""

    def __init__(self, step: Step, pool: Any, stream: torch.cuda.Stream) -> None:
        self._step = step  # Keeps alive the tensors whose addresses are recorded.
        # A plain run comes first: compiling a kernel and setting cuBLAS up are illegal while recording.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            self._result = step()

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result


def make_recorder(device: torch.device) -> Recorder:
    """Off a GPU a graph is a plain call, which lets the kernels' interpreter test all but the recording."""
    if device.type != "cuda":
        return lambda step: step
    return partial(Graph, pool=torch.cuda.graph_pool_handle(), stream=torch.cuda.Stream())
