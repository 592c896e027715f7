"""Decode steps as CUDA graphs: one launch in place of hundreds, which would take longer than their work."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from auricle.engine.plan import Plan
from auricle.models.network import Batch, Network
from auricle.models.spec import Geometry
from auricle.ops.layout import PAGE_TOKENS, pages_for
from auricle.ops.paged import PageLists, Span

Step = Callable[[], Tensor]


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


def _recorder(device: torch.device) -> Callable[[Step], Step]:
    """Off a GPU a graph is a plain call, which lets the kernels' interpreter test all but the recording."""
    if device.type != "cuda":
        return lambda step: step
    return partial(Graph, pool=torch.cuda.graph_pool_handle(), stream=torch.cuda.Stream())


class Input:
    """A tensor that a graph reads. It starts out as all padding."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor)
        self._array = self._staged.numpy()
        self._padding = self._array.flat[0]

    def refill(self, values: Tensor) -> None:
        """values: on the host. They may have fewer rows, and fewer columns."""
        self._array[tuple(map(slice, values.shape))] = values.numpy()
        self._array[len(values) :] = self._padding
        self._tensor.copy_(self._staged)  # Done when it returns, so the next refill cannot overtake it.


class DecodeGraphs:
    """A graph for each of the plan's sizes. A batch is padded to the next."""

    @torch.inference_mode()
    def __init__(self, network: Network, geometry: Geometry, plan: Plan, cache: Tensor) -> None:
        self._sizes = plan.graph_sizes
        self._inputs: dict[int, dict[str, Input]] = {}
        self._steps: dict[tuple[int, bool], Step] = {}
        record = _recorder(cache.device)
        for size in reversed(self._sizes):
            batch = _padding(size, geometry, plan, cache.device)
            self._inputs[size] = {name: Input(tensor) for name, tensor in _tensors(batch).items()}
            # Text-only rows cost the speech adapter's products, which other batches should not pay for.
            for variant in (batch, replace(batch, text_only=None))[geometry.cross_attends :]:
                step = partial(network.forward, variant, cache)
                self._steps[size, variant.text_only is not None] = record(step)

    def forward(self, batch: Batch) -> Tensor:
        """`Network.forward` for a batch on the host that has one token a sequence, and no audio rows."""
        sequences = len(batch.tokens)
        size = self._sizes[bisect_left(self._sizes, sequences)]
        for name, values in _tensors(batch).items():
            self._inputs[size][name].refill(values)
        return self._steps[size, batch.text_only is not None]()[:sequences]


def _padding(size: int, geometry: Geometry, plan: Plan, device: torch.device) -> Batch:
    """Sequences that write to the pool's spare page, and read nothing else."""
    spare_page = plan.num_pages

    def column(value: int) -> Tensor:
        return torch.full((size,), value, device=device)

    def lists(most_keys: int) -> PageLists:
        return PageLists([Span(1, 1, [spare_page] * pages_for(most_keys))] * size, device)

    return Batch(
        tokens=column(0),
        positions=column(0),
        slots=column(spare_page * PAGE_TOKENS),
        own=lists(plan.context_tokens),
        cross=lists(geometry.window_rows) if geometry.cross_attends else None,
        long_rope=column(False) if geometry.rope_switch_tokens else None,
        text_only=None if geometry.cross_attends else column(False),
    )


def _tensors(batch: Batch) -> dict[str, Tensor]:
    """All that differs between two decode steps of one size."""
    found = {name: value for name, value in vars(batch).items() if isinstance(value, Tensor)}
    for name, lists in vars(batch).items():
        if isinstance(lists, PageLists):
            found |= {f"{name} pages": lists.tables.pages, f"{name} keys": lists.tables.num_keys}
    return found
