"""Kernels for Phi-4's audio encoder."""

import triton
import triton.language as tl
from torch import Tensor

from auricle.ops.conformer import Packing
from auricle.ops.kernels.rows import add_norm, dense_rows, load_wide, own_block, row_block, row_grid, silu
from auricle.ops.kernels.softmax import absorb, attention_block, dot_size, start_softmax

STEM_BLOCK = (128, 64)


@triton.jit
def _window_tap(places, tap, BINS: tl.constexpr):
    """The step and bin that a 3 x 3 convolution with stride 2 reads for a flat place in its output."""
    places = places.to(tl.int32)
    out_bins: tl.constexpr = (BINS + 1) // 2
    steps = 2 * (places // out_bins) + tap // 3 - 1
    bins = 2 * (places % out_bins) + tap % 3 - 1
    return steps, bins, (steps >= 0) & (bins >= 0) & (bins < BINS)


@triton.jit(do_not_specialize=["live", "live_stride", "num_places"])
def _stem(
    out, features, live, weight, bias, depth_weight, depth_bias, live_stride, num_places,
    MELS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The first convolution is a matrix product for each depthwise tap, and its output is never stored."""
    places, channels, inside = own_block(num_places, CHANNELS, ROWS, COLUMNS)
    exists = channels < CHANNELS
    taps = tl.arange(0, 16)
    filters = tl.load(weight + channels * 9 + taps[:, None], exists & (taps[:, None] < 9), 0.0)
    first_bias = load_wide(bias + channels, exists)
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in range(9):
        steps, bins, real = _window_tap(places, tap, (MELS + 1) // 2)
        real &= places < num_places
        real &= tl.load(live + 2 * steps * live_stride, real, 0) != 0
        frames = 2 * steps + taps[None, :] // 3 - 1
        mels = 2 * bins + taps[None, :] % 3 - 1
        heard = real & (taps[None, :] < 9) & (frames >= 0) & (mels >= 0) & (mels < MELS)
        first = tl.dot(tl.load(features + frames * MELS + mels, heard, 0.0), filters, input_precision="ieee")
        first = tl.where(real, _relu(first + first_bias), 0.0)
        result += first * load_wide(depth_weight + channels * 9 + tap, exists)
    tl.store(out + places * CHANNELS + channels, result + load_wide(depth_bias + channels, exists), inside)


@triton.jit
def _relu(x):
    """Keeps NaN, as PyTorch's does: the engine must see that a result is not finite."""
    return tl.where(x < 0, 0.0, x)


def stem(
    features: Tensor, live: Tensor, weight: Tensor, bias: Tensor, depth_weight: Tensor, depth_bias: Tensor
) -> Tensor:
    (frames, mels), channels = features.shape, len(bias)
    out = features.new_empty(frames // 4, -(-mels // 4), channels)
    num_places = out.shape[0] * out.shape[1]
    _stem[row_grid(num_places, channels, STEM_BLOCK)](
        out, features.contiguous(), live, weight.contiguous(), bias, depth_weight.contiguous(), depth_bias,
        live.stride(0), num_places, mels, channels, *STEM_BLOCK, num_warps=8, num_stages=1,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["live", "live_stride", "num_places"])
def _relu_depthwise(
    out, x, live, weight, bias, live_stride, num_places,
    BINS: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    places, channels, inside = own_block(num_places, CHANNELS, ROWS, COLUMNS)
    exists = channels < CHANNELS
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(9):
        steps, bins, real = _window_tap(places, tap, BINS)
        real &= places < num_places
        real &= tl.load(live + steps * live_stride, real, 0) != 0
        value = load_wide(x + (steps * BINS + bins).to(tl.int64) * CHANNELS + channels, real & exists)
        result += _relu(value) * load_wide(weight + channels * 9 + tap, exists)
    tl.store(out + places * CHANNELS + channels, result + load_wide(bias + channels, exists), inside)


def relu_depthwise(x: Tensor, live: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    steps, bins, channels = x.shape
    out = x.new_empty(steps // 2, -(-bins // 2), channels)
    num_places, block = out.shape[0] * out.shape[1], row_block(channels, widest=64)
    _relu_depthwise[row_grid(num_places, channels, block)](
        out,
        x.contiguous(),
        live,
        weight.contiguous(),
        bias,
        live.stride(0),
        num_places,
        bins,
        channels,
        *block,
    )
    return out


def add_layer_norm(
    x: Tensor, delta: Tensor, scale: float, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return add_norm(x, delta, scale, weight, bias, eps)


@triton.jit(do_not_specialize=["starts"])
def _window_attention(
    out, queries, keys, values, bias, starts, query_stride, key_stride, value_stride,
    REACH: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one block of a window's queries."""
    window, head = tl.program_id(1), tl.program_id(2)
    first_row = tl.load(starts + window)
    length = tl.load(starts + window + 1) - first_row
    if tl.program_id(0) * BLOCK >= length:
        return

    first_row = first_row.to(tl.int64)
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    columns = head * DIM + dims
    inside = (own < length) & (dims < DIM)
    query = tl.load(queries + (first_row + own) * query_stride + columns, inside, 0.0)
    own_bias = bias + head * (2 * REACH + 1) + REACH - own

    weighted, peak, total = start_softmax(query)
    for start in range(0, length, BLOCK):
        others = start + tl.arange(0, BLOCK)
        present = (others[:, None] < length) & (dims < DIM)
        key = tl.load(keys + (first_row + others[:, None]) * key_stride + columns, present, 0.0)
        value = tl.load(values + (first_row + others[:, None]) * value_stride + columns, present, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * DIM**-0.5
        scores += load_wide(own_bias + others[None, :], (own < length) & (others[None, :] < length))
        scores = tl.where(others[None, :] < length, scores, float("-inf"))
        weighted, peak, total = absorb(scores, value, weighted, peak, total)
    tl.store(out + (first_row + own) * tl.num_programs(2) * DIM + columns, weighted / total[:, None], inside)


def window_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, packing: Packing) -> Tensor:
    queries, keys, values = dense_rows(queries), dense_rows(keys), dense_rows(values)
    rows, heads, dim = queries.shape
    reach, block = bias.shape[1] // 2, attention_block(keys)
    out = queries.new_empty(queries.shape)
    longest = min(rows, reach + 1)  # The bias has no column for a window longer than that.
    _window_attention[(-(-longest // block), len(packing.starts) - 1, heads)](
        out, queries, keys, values, bias.contiguous(), packing.starts,
        queries.stride(0), keys.stride(0), values.stride(0), reach, dim, block, dot_size(dim), num_stages=2,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["offsets", "num_rows"])
def _glu_causal_conv(
    out, x, value_bias, gate_bias, weight, bias, offsets, num_rows,
    TAPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = own_block(num_rows, WIDTH, ROWS, COLUMNS)
    exists = columns < WIDTH
    rows_before = tl.load(offsets + rows, rows < num_rows, 0)
    value_shift, gate_shift = load_wide(value_bias + columns, exists), load_wide(gate_bias + columns, exists)
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for back in tl.static_range(TAPS):
        same_window = inside & (rows_before >= back)
        earlier = x + (rows - back) * (2 * WIDTH) + columns
        gated = load_wide(earlier, same_window) + value_shift
        gated *= silu(load_wide(earlier + WIDTH, same_window) + gate_shift)
        tap = load_wide(weight + columns * TAPS + (TAPS - 1 - back), exists)
        result += tl.where(same_window, gated * tap, 0.0)
    tl.store(out + rows * WIDTH + columns, result + load_wide(bias + columns, exists), inside)


def glu_causal_conv(
    x: Tensor, value_bias: Tensor, gate_bias: Tensor, weight: Tensor, bias: Tensor, packing: Packing
) -> Tensor:
    num_rows, (width, taps) = len(x), weight.shape
    out, block = x.new_empty(num_rows, width), row_block(width, widest=64)
    _glu_causal_conv[row_grid(num_rows, width, block)](
        out, x.contiguous(), value_bias, gate_bias, weight.contiguous(), bias, packing.offsets, num_rows,
        taps, width, *block,
    )  # fmt: skip
    return out
