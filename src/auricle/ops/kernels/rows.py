"""What the kernels that work row by row share."""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

BLOCK_ELEMENTS = 2048
# Triton's own takes microseconds a call, which would add up over a step's launches.
power_of_two = cache(triton.next_power_of_2)


def dense_rows(x: Tensor) -> Tensor:
    """Kernels take a stride for the first dimension only."""
    return x if x[:1].is_contiguous() else x.contiguous()


def row_block(width: int, widest: int | None = None) -> tuple[int, int]:
    """The rows and columns that one program takes: whole rows, unless they are wider than `widest`."""
    columns = power_of_two(min(width, widest or width))
    return max(1, BLOCK_ELEMENTS // columns), columns


def row_grid(num_rows: int, width: int, block: tuple[int, int]) -> tuple[int, int]:
    return -(-num_rows // block[0]), -(-width // block[1])


@triton.jit
def own_block(num_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows as int64 [ROWS, 1], its columns as [1, COLUMNS], and which of them exist."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < num_rows) & (columns < WIDTH)


@triton.jit
def load_wide(pointers, mask):
    """As float32, and zero where `mask` is not set."""
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def silu(x):
    return x / (1 + tl.exp(-x))


@triton.jit(do_not_specialize=["num_rows"])
def _add_norm(
    totals, normed, x, delta, weight, bias, num_rows, scale, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = own_block(num_rows, WIDTH, ROWS, COLUMNS)
    places = rows * WIDTH + columns
    rounded = (load_wide(x + places, inside) + scale * load_wide(delta + places, inside)).to(
        x.dtype.element_ty
    )
    tl.store(totals + places, rounded, inside)
    total = rounded.to(tl.float32)
    if bias is not None:
        total = tl.where(inside, total - tl.sum(total, 1)[:, None] / WIDTH, 0.0)
    result = total * tl.rsqrt(tl.sum(total * total, 1)[:, None] / WIDTH + eps)
    result *= load_wide(weight + columns, columns < WIDTH)
    if bias is not None:
        result += load_wide(bias + columns, columns < WIDTH)
    tl.store(normed + places, result, inside)


def add_norm(
    x: Tensor, delta: Tensor, scale: float, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`x + scale * delta`, and its layer norm or, without a bias, its RMS norm."""
    num_rows, width = x.shape
    total, normed, block = x.new_empty(x.shape), x.new_empty(x.shape), row_block(width)
    _add_norm[row_grid(num_rows, width, block)](
        total, normed, x.contiguous(), delta.contiguous(), weight, bias, num_rows, float(scale), float(eps),
        width, *block,
    )  # fmt: skip
    return total, normed
