"""The parts that the encoder and the decoder share, and how they are named in a checkpoint."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.hardware import Precision
from auricle.models.weights import Weights
from auricle.ops.linear import Linear, RowCount, make_linear

gelu_ = torch.ops.aten.gelu_.default


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias)


@dataclass(frozen=True)
class Loader:
    """Takes the tensors under one prefix of a checkpoint."""

    weights: Weights
    precision: Precision
    width: int
    prefix: str
    row_count: RowCount

    def under(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def take(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(self.prefix + name, *shape)

    def table(self, name: str, *shape: int) -> Tensor:
        return self.take(name, *shape).to(self.precision.device, getattr(torch, self.precision.activations))

    def norm(self, name: str) -> Norm:
        return Norm(self.table(f"{name}.weight", self.width), self.table(f"{name}.bias", self.width))

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        weight = self.take(f"{name}.weight", outputs, inputs)
        return make_linear(weight, self.take(f"{name}.bias", outputs), self.precision, self.row_count)

    def projections(self, name: str, *parts: str) -> Linear:
        """Some of an attention's `q`, `k`, `v` and `out` as one layer. Keys have no bias."""
        width = self.width
        weights = [self.take(f"{name}.{part}_proj.weight", width, width) for part in parts]
        biases = [
            torch.zeros(width) if part == "k" else self.take(f"{name}.{part}_proj.bias", width)
            for part in parts
        ]
        return make_linear(torch.cat(weights), torch.cat(biases), self.precision, self.row_count)


class FeedForward:
    def __init__(self, load: Loader, hidden_width: int) -> None:
        self.norm = load.norm("final_layer_norm")
        self.up = load.linear("fc1", hidden_width, load.width)
        self.down = load.linear("fc2", load.width, hidden_width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(gelu_(self.up(self.norm(x)))).add_(x)
