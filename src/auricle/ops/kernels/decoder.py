"""Kernels for what lies between the matrix products of Phi-4's decoder."""

import triton
import triton.language as tl
from torch import Tensor

from auricle.ops.kernels.rows import add_norm, dense_rows, load_wide, own_block, row_block, row_grid, silu


def add_rms_norm(x: Tensor, delta: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return add_norm(x, delta, 1, weight, None, eps)


@triton.jit(do_not_specialize=["num_rows"])
def _gated_silu(
    out, gates, values, gate_stride, value_stride, num_rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = own_block(num_rows, WIDTH, ROWS, COLUMNS)
    gate = load_wide(gates + rows * gate_stride + columns, inside)
    value = load_wide(values + rows * value_stride + columns, inside)
    tl.store(out + rows * WIDTH + columns, silu(gate) * value, inside)


def gated_silu(gate: Tensor, value: Tensor) -> Tensor:
    gate, value = dense_rows(gate), dense_rows(value)
    num_rows, width = gate.shape
    out, block = gate.new_empty(gate.shape), row_block(width, widest=512)
    _gated_silu[row_grid(num_rows, width, block)](
        out, gate, value, gate.stride(0), value.stride(0), num_rows, width, *block
    )
    return out


@triton.jit(do_not_specialize=["slots", "num_slots", "num_rows"])
def _rotate_and_store(
    queries, cache, qkv, cosines, sines, slots, num_slots, num_rows,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAIRS: tl.constexpr,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token."""
    rows, dims, inside = own_block(num_rows, DIM, ROWS, COLUMNS)
    tokens, heads = rows // (HEADS + 2 * KV_HEADS), rows % (HEADS + 2 * KV_HEADS)
    turns = inside & (heads < HEADS + KV_HEADS) & (dims < 2 * PAIRS)
    own = load_wide(qkv + rows * DIM + dims, inside)
    partner = load_wide(qkv + rows * DIM + (dims + PAIRS) % (2 * PAIRS), turns)
    cos = load_wide(cosines + tokens * PAIRS + dims % PAIRS, turns)
    sin = load_wide(sines + tokens * PAIRS + dims % PAIRS, turns)
    result = tl.where(turns, own * cos + partner * tl.where(dims < PAIRS, -sin, sin), own)

    tl.store(queries + (tokens * HEADS + heads) * DIM + dims, result, inside & (heads < HEADS))
    # Keys come before values both in `qkv` and in the cache.
    slot = tl.load(slots + tokens, rows < num_rows, 0)
    tl.store(cache + ((heads - HEADS) * num_slots + slot) * DIM + dims, result, inside & (heads >= HEADS))


def rotate_and_store(qkv: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    tokens, all_heads, dim = qkv.shape
    _, kv_heads, num_slots, _ = cache.shape
    heads, num_rows, block = all_heads - 2 * kv_heads, tokens * all_heads, row_block(dim)
    queries = qkv.new_empty(tokens, heads, dim)
    _rotate_and_store[row_grid(num_rows, dim, block)](
        queries, cache, qkv.contiguous(), cos.contiguous(), sin.contiguous(), slots.contiguous(), num_slots,
        num_rows, heads, kv_heads, cos.shape[1], dim, *block,
    )  # fmt: skip
    return queries
