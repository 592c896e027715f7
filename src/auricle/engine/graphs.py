"""CUDA graphs for small batches, whose hundreds of launches would take longer than their work."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from auricle.engine.plan import Plan
from auricle.models.network import Batch, Network
from auricle.models.phi4.graphs import StackGraphs
from auricle.models.phi4.network import Phi4
from auricle.models.spec import Geometry
from auricle.ops.graphs import Recorder, Step
from auricle.ops.layout import PAGE_TOKENS, pages_for
from auricle.ops.paged import PageLists, Span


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


def record_encoder(network: Network, record: Recorder) -> None:
    """Only Phi-4's: Whisper's attention has a shape for each mix of windows."""
    if isinstance(network, Phi4):
        network.encoder = replace(network.encoder, graphs=StackGraphs(network.encoder, record))
