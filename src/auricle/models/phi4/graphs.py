"""The conformer's blocks as CUDA graphs, for batches whose launches would take longer than their work."""

from bisect import bisect_left
from functools import partial

import torch
from torch import Tensor

from auricle.models.phi4.encoder import Encoder
from auricle.ops.conformer import Packing
from auricle.ops.graphs import Recorder

# Larger batches of Phi-4's conformer keep a GPU busy without a graph.
ENCODER_GRAPH_ROWS = (64, 128, 256, 512, 1024)
ENCODER_GRAPH_WINDOWS = 16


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

    @torch.inference_mode()
    def __call__(self, x: Tensor, packing: Packing) -> Tensor:
        rows, windows = len(x), len(packing.lengths)
        if rows > ENCODER_GRAPH_ROWS[-1] or windows > ENCODER_GRAPH_WINDOWS:
            return self._stack(x, packing)
        self._x[:rows] = x
        self._offsets[:rows] = packing.offsets
        self._starts.fill_(rows)[: windows + 1] = packing.starts
        return self._steps[ENCODER_GRAPH_ROWS[bisect_left(ENCODER_GRAPH_ROWS, rows)]]()[:rows]
