"""CUDA graphs for small batches, whose hundreds of launches would take longer than their work."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from auricle.engine.plan import Plan
from auricle.models.network import Batch, Network
from auricle.models.phi4.encoder import Encoder
from auricle.models.phi4.network import Phi4
from auricle.models.spec import Geometry
from auricle.ops.conformer import Packing
from auricle.ops.layout import PAGE_TOKENS, pages_for
from auricle.ops.paged import PageLists, Span

Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]

# Larger batches of Phi-4's conformer keep a GPU busy without a graph.
ENCODER_GRAPH_ROWS = (64, 128, 256, 512, 1024)
ENCODER_GRAPH_WINDOWS = 16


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


class Input:
    """A tensor that a graph reads. It starts out as all padding."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._staged = tensor.to("cpu", copy=True)
        if tensor.device.type == "cuda":
            self._staged = self._staged.pin_memory()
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
    def __init__(
        self, network: Network, geometry: Geometry, plan: Plan, cache: Tensor, record: Recorder
    ) -> None:
        self._sizes = plan.graph_sizes
        self._inputs: dict[int, dict[str, Input]] = {}
        self._steps: dict[tuple[int, bool], Step] = {}
        for size in reversed(self._sizes):
            batch = _padding(size, geometry, plan, cache.device)
            self._inputs[size] = {name: Input(tensor) for name, tensor in _tensors(batch).items()}
            # Text-only rows cost the speech adapter's products, which other batches should not pay for.
            for has_text in (False,) if batch.text_only is None else (True, False):
                variant = batch if has_text else replace(batch, text_only=None)
                self._steps[size, has_text] = record(partial(network.forward, variant, cache))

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


class StackGraphs:
    """Stands in for the conformer's blocks. Rows and windows beyond the batch's touch none of its own."""

    @torch.inference_mode()
    def __init__(self, encoder: Encoder, record: Recorder) -> None:
        self._stack = stack = encoder.stack
        like = encoder.subsampler.first.weight
        self._x = like.new_zeros(ENCODER_GRAPH_ROWS[-1], encoder.config.width)
        self._offsets = like.new_zeros(ENCODER_GRAPH_ROWS[-1], dtype=torch.int32)
        self._starts = like.new_zeros(ENCODER_GRAPH_WINDOWS + 1, dtype=torch.int32)
        self._steps = {
            rows: record(partial(stack, self._x[:rows], Packing((), self._starts, self._offsets[:rows])))
            for rows in reversed(ENCODER_GRAPH_ROWS)
        }

    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        rows, windows = len(x), len(packing.lengths)
        if rows > ENCODER_GRAPH_ROWS[-1] or windows > ENCODER_GRAPH_WINDOWS:
            return self._stack(x, packing)
        self._x[:rows] = x
        self._offsets[:rows] = packing.offsets
        self._starts.fill_(rows)[: windows + 1] = packing.starts
        return self._steps[ENCODER_GRAPH_ROWS[bisect_left(ENCODER_GRAPH_ROWS, rows)]]()[:rows]


def record_encoder(network: Network, record: Recorder) -> None:
    """Only Phi-4's: Whisper's attention has a shape for each mix of windows."""
    if isinstance(network, Phi4):
        network.encoder = replace(network.encoder, stack=StackGraphs(network.encoder, record))
