"""From samples to one row for every 20 ms."""

from collections.abc import Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.models.whisper.features import LogMel
from auricle.models.whisper.layers import FeedForward, Loader, gelu_
from auricle.models.whisper.spec import LAST_ROWS, THINNED_ROWS, WhisperSpec
from auricle.ops.attention import make_attention
from auricle.ops.linear import make_linear


class Convolution:
    """Three taps over time as a linear layer, which keeps rows first and compiles nothing per length."""

    def __init__(self, load: Loader, inputs: int, stride: int) -> None:
        weight = load.take("weight", load.width, inputs, 3).transpose(1, 2).flatten(1)
        self.linear = make_linear(weight, load.take("bias", load.width), load.precision, load.row_count)
        self.stride = stride

    def __call__(self, x: Tensor) -> Tensor:
        taps = F.pad(x, (0, 0, 1, 1)).unfold(0, 3, self.stride).transpose(1, 2).flatten(1)
        return gelu_(self.linear(taps.contiguous()))


class EncoderLayer:
    def __init__(self, load: Loader, spec: WhisperSpec) -> None:
        self.heads = spec.encoder.heads
        self.thinning = spec.thinning
        self.norm = load.norm("self_attn_layer_norm")
        self.qkv = load.projections("self_attn", "q", "k", "v")
        self.attention = make_attention(load.precision)
        self.out = load.projections("self_attn", "out")
        self.feed_forward = FeedForward(load, spec.encoder.hidden_width)

    def __call__(self, x: Tensor, runs: Sequence[tuple[int, int]]) -> Tensor:
        """x: [rows, width], in `runs` of (windows, rows in each)."""
        return self.feed_forward(self.out(self._attend(self.qkv(self.norm(x)), runs)).add_(x))

    def _attend(self, qkv: Tensor, runs: Sequence[tuple[int, int]]) -> Tensor:
        results = []
        for part, (windows, rows) in zip(qkv.split([w * r for w, r in runs]), runs, strict=True):
            heard = self.attention(part.view(windows, rows, 3, self.heads, -1), self.thinning)
            results.append(heard.reshape(len(part), -1))
        return torch.cat(results) if len(results) > 1 else results[0]


class Encoder:
    def __init__(self, load: Loader, spec: WhisperSpec) -> None:
        self.log_mel = LogMel(spec.mel_bins, load.precision.device)
        self.first = Convolution(load.under("conv1"), spec.mel_bins, stride=1)
        self.second = Convolution(load.under("conv2"), spec.width, stride=2)
        self.positions = load.table("embed_positions.weight", spec.window_rows, spec.width)
        self.layers = [EncoderLayer(load.under(f"layers.{i}"), spec) for i in range(spec.encoder.layers)]
        self.norm = load.norm("layer_norm")

    def __call__(self, samples: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
        """`lengths` are in rows, as `WhisperSpec.window` gives them. Gives [all rows, width]."""
        x = torch.cat([self._embed(clip, rows) for clip, rows in zip(samples, lengths, strict=True)])
        runs = [(len(list(run)), rows) for rows, run in groupby(lengths)]
        for layer in self.layers:
            x = layer(x, runs)
        return self.norm(x)

    def _embed(self, samples: Tensor, rows: int) -> Tensor:
        if rows == len(self.positions):
            return self._stem(samples, rows).add_(self.positions)
        x = self._stem(samples, rows - THINNED_ROWS)
        # The stem gives the same for every row of silence but the last, which sees the window's edge.
        x = torch.cat((x, x[-2].expand(THINNED_ROWS, -1)))
        return x.add_(self.positions[self._kept_positions(rows)])

    def _stem(self, samples: Tensor, rows: int) -> Tensor:
        return self.second(self.first(self.log_mel(samples, 2 * rows).to(self.positions.dtype)))

    def _kept_positions(self, rows: int) -> Tensor:
        """Where a short window's rows stand in the full one. The thinned rows come last, for `Thinning`."""
        start, stop = rows - THINNED_ROWS - LAST_ROWS, len(self.positions) - LAST_ROWS
        thinned = start + torch.arange(1, 2 * THINNED_ROWS, 2) * (stop - start) // (2 * THINNED_ROWS)
        kept = torch.cat((torch.arange(start), stop + torch.arange(LAST_ROWS), thinned))
        return kept.to(self.positions.device, non_blocking=True)
