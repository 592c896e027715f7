"""Linear layers, in the number format that the model runs in."""

import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.hardware import Precision


class Linear:
    """`x @ weight.T + bias`. A row's result never depends on the other rows of `x`."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight = weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def rows(self, index: Tensor) -> Tensor:
        """Rows of the weight: an embedding that is tied to this layer needs no copy of its own."""
        return F.embedding(index, self.weight)


def make_linear(weight: Tensor, bias: Tensor | None, precision: Precision) -> Linear:
    """Converts a checkpoint's tensors, of any float type, to the layer that is fastest at `precision`."""
    dtype = getattr(torch, precision.activations)
    return Linear(
        weight.to(precision.device, dtype), None if bias is None else bias.to(precision.device, dtype)
    )
