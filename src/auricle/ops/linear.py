"""Linear layers, in the number format that the model runs in and by the kernel that is fastest for it.

No layer here shares anything between the rows of its input, so a row's result is its own.
"""

from collections.abc import Iterator
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.hardware import Precision
from auricle.ops import onednn
from auricle.ops.precision import BLOCK_VALUES, PROMPT_ROWS, WIDENED_ROWS

RowCount = Literal["few", "many", "any"]

# PyTorch's weight-only kernel reads this many inputs at a time, and has no loop for a remainder.
_INT8_LANES = 16
# Up to these numbers of rows, reading narrow weights as they are beats widening them for a matrix product.
_FEW_INT8_ROWS = 16
_FEW_HALF_ROWS = 3


class Linear:
    """`x @ weight.T + bias`."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight = weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def rows(self, index: Tensor) -> Tensor:
        """Rows of the weight, for layers from `make_embedding`: a tied head needs no copy of its own."""
        return F.embedding(index, self.weight)


class PackedLinear(Linear):
    """Weights in oneDNN's own layout, which a few rows get through three times as fast."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(onednn.pack(weight), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return onednn.linear(x, self.weight, self.bias)


class HalfLinear(Linear):
    """16-bit weights, not packed, on a CPU that multiplies them."""

    def __call__(self, x: Tensor) -> Tensor:
        if x.numel() > x.shape[-1]:
            return super().__call__(x)
        # oneDNN rearranges the weight on every call. For one row, PyTorch's own kernel is twice as fast.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return super().__call__(x)


class WidenedLinear(Linear):
    """16-bit weights on a CPU that cannot multiply them: PyTorch's fallback is ten times slower than this."""

    def __call__(self, x: Tensor) -> Tensor:
        if x.numel() <= _FEW_HALF_ROWS * x.shape[-1]:
            return super().__call__(x)
        if len(x) > WIDENED_ROWS:
            return torch.cat([self(part) for part in x.split(WIDENED_ROWS)])
        y = _widened_product(x.float(), self.weight)
        return (y if self.bias is None else y.add_(self.bias)).to(x.dtype)


class WeightOnlyLinear(Linear):
    """int8 weights with a scale for each output. The input is only rounded to bfloat16."""

    def __init__(self, weight: Tensor, bias: Tensor | None, row_count: RowCount) -> None:
        levels, self.scales = _quantise(weight, 127)
        super().__init__(levels, bias)
        self.row_count = row_count

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() != 2:
            return self(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        if self.row_count == "few" and len(x) >= PROMPT_ROWS and onednn.has_bfloat16_unit():
            x = x.bfloat16()
            y = torch.cat([onednn.linear(x, block.bfloat16()) for (block,) in _in_blocks(self.weight)], 1)
            y = y.float()
        elif self.row_count == "few" or (self.row_count == "any" and x.shape[0] <= _FEW_INT8_ROWS):
            y = torch._weight_int8pack_mm(x.bfloat16().contiguous(), self.weight, self.scales)
            return y.float() if self.bias is None else self.bias + y
        else:
            y = _widened_product(x, self.weight)
        y = y.mul_(self.scales.float())
        return y if self.bias is None else y.add_(self.bias)

    def rows(self, index: Tensor) -> Tensor:
        return F.embedding(index, self.weight).float().mul_(self.scales[index, None])


class IntegerLinear(Linear):
    """int8 weights times an input of which each row is spread over 0 to 255 by its own range."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        levels, scales = _quantise(weight, onednn.int8_weight_limit())
        super().__init__(onednn.pack_int8(levels), bias)
        self.scales = scales.float()
        self.zero_points = torch.zeros(len(levels), dtype=torch.int64)
        self.sums = levels.sum(1, dtype=torch.float32).mul_(self.scales)

    def __call__(self, x: Tensor) -> Tensor:
        low = x.amin(-1, keepdim=True)
        step = x.amax(-1, keepdim=True).sub_(low).div_(255).clamp_min_(1e-12)
        levels = torch.empty(x.shape, dtype=torch.uint8)
        # Conversion truncates, hence the half. Through int16 it is vectorised, and so twice as fast.
        for block, floor, block_step, out in _in_blocks(x, low - step / 2, step, levels):
            out.copy_((block - floor).div_(block_step).to(torch.int16))
        y = onednn.linear_int8(levels, self.weight, self.scales, self.zero_points)
        y = y.mul_(step) if self.bias is None else torch.addcmul(self.bias, y, step, out=y)
        return y.addcmul_(low, self.sums)


def make_linear(
    weight: Tensor, bias: Tensor | None, precision: Precision, row_count: RowCount = "any"
) -> Linear:
    """Converts a checkpoint's tensors, of any float type, to the layer that is fastest at `precision`.

    An int8 layer that is told its usual `row_count` keeps to one kernel, so that a row's result is the same
    in every batch to the last bit. For "few" that holds below `PROMPT_ROWS`; more must be one sequence's.
    """
    dtype = getattr(torch, precision.activations)
    bias = None if bias is None else bias.to(precision.device, dtype)
    # A traced tensor is of a subclass, and has no values to pack.
    can_pack = not precision.is_cuda and type(weight) is Tensor and onednn.multiplies(dtype)
    if precision.int8 and can_pack and row_count == "many":
        return IntegerLinear(weight, bias)
    if can_pack and not precision.int8 and weight.numel() >= BLOCK_VALUES // 8:
        return PackedLinear(weight.to(dtype), bias)
    return _unpacked(weight, bias, precision, row_count)


def make_embedding(weight: Tensor, precision: Precision, row_count: RowCount = "any") -> Linear:
    """A table that gives its `rows`, and that can also be called as the head which is tied to it."""
    return _unpacked(weight, None, precision, row_count)


def _unpacked(weight: Tensor, bias: Tensor | None, precision: Precision, row_count: RowCount) -> Linear:
    if precision.int8:
        return WeightOnlyLinear(weight, bias, "many" if weight.shape[1] % _INT8_LANES else row_count)
    dtype = getattr(torch, precision.activations)
    if precision.is_cuda or dtype == torch.float32:
        return Linear(weight.to(precision.device, dtype), bias)
    return (HalfLinear if onednn.multiplies(dtype) else WidenedLinear)(weight.to(dtype), bias)


def _in_blocks(lead: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same rows of each tensor, as many at a time as make a block of the first."""
    rows = max(1, BLOCK_VALUES // lead.shape[1:].numel())
    return zip(*(whole.split(rows) for whole in (lead, *others)), strict=True)


def _quantise(weight: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Whole numbers within ±limit, and for each row a bfloat16 scale, the only kind that all kernels take."""
    levels = torch.empty(weight.shape, dtype=torch.int8)
    scales = torch.empty(len(weight), 1, dtype=torch.bfloat16)
    for block, block_levels, scale in _in_blocks(weight, levels, scales):
        wide = block.float()
        # Rounding a scale to bfloat16 moves it by at most 1 in 256, so no level rounds past the limit.
        scale.copy_(wide.abs().amax(1, keepdim=True).div_(limit).clamp_min_(1e-30))
        block_levels.copy_((wide / scale.float()).round_())
    return levels, scales.flatten()


def _widened_product(x: Tensor, weight: Tensor) -> Tensor:
    """Widens the weight to float32 a block at a time, so that the wide copy stays in the CPU's cache."""
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    y = rows.new_empty(len(weight), len(rows))
    for block, part in _in_blocks(weight, y):
        # oneDNN rearranges its second operand, which is why the weight goes first.
        part.copy_(onednn.linear(block.float(), rows) if onednn.IS_USED else block.float() @ rows.T)
    return y.T.contiguous().view(*x.shape[:-1], -1)
