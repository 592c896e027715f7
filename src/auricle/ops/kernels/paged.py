"""Kernels for the page pool. Grids and scratch follow from shapes alone, so a CUDA graph can replay them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from auricle.ops.kernels.rows import dense_rows, own_block, row_block, row_grid
from auricle.ops.kernels.softmax import LOG2_E, NO_SCORE, absorb, attention_block, dot_size, start_softmax
from auricle.ops.layout import PAGE_TOKENS
from auricle.ops.paged import PageLists
from auricle.ops.thinning import Thinning

# A decode step splits each context until there are about this many programs, which fill the largest card.
DECODE_PROGRAMS = 2048
MAX_SPLITS = 32


@triton.jit(do_not_specialize=["slots", "num_slots", "num_rows"])
def _write_kv(
    cache, slots, keys, values, key_stride, value_stride, num_slots, num_rows,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token."""
    rows, dims, inside = own_block(num_rows, DIM, ROWS, COLUMNS)
    tokens, heads = rows // KV_HEADS, rows % KV_HEADS
    key = tl.load(keys + tokens * key_stride + heads * DIM + dims, inside)
    value = tl.load(values + tokens * value_stride + heads * DIM + dims, inside)
    slot = tl.load(slots + tokens, rows < num_rows, 0)
    tl.store(cache + (heads * num_slots + slot) * DIM + dims, key, inside)
    tl.store(cache + ((KV_HEADS + heads) * num_slots + slot) * DIM + dims, value, inside)


def write_kv(cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    keys, values = dense_rows(keys), dense_rows(values)
    _, kv_heads, num_slots, dim = cache.shape
    num_rows, block = len(slots) * kv_heads, row_block(dim)
    _write_kv[row_grid(num_rows, dim, block)](
        cache, slots.contiguous(), keys, values, keys.stride(0), values.stride(0), num_slots, num_rows,
        kv_heads, dim, *block,
    )  # fmt: skip


@triton.jit
def _attend(
    query, visible, first_key, stop_key, num_keys, cache, pages, num_slots,
    DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    FULL_KEYS: tl.constexpr, THINNED_KEYS: tl.constexpr,
):  # fmt: skip
    """The running softmax of `query` over one sequence's keys, of which each row sees the first `visible`."""
    kv_head = tl.program_id(1).to(tl.int64)
    keys = cache + kv_head * num_slots * DIM
    values = cache + (tl.num_programs(1) + kv_head) * num_slots * DIM
    dims = tl.arange(0, query.shape[1])
    block = tl.arange(0, BLOCK_KEYS)
    offsets = block[:, None] * DIM + dims[None, :]
    query = query.to(cache.dtype.element_ty)

    weighted, peak, total = start_softmax(query)
    for start in range(first_key, stop_key, BLOCK_KEYS):
        base = (tl.load(pages + start // PAGE).to(tl.int64) * PAGE + start % PAGE) * DIM
        positions = start + block
        # Unwritten slots may hold NaN, which a weight of zero would not remove.
        written = (positions[:, None] < stop_key) & (dims[None, :] < DIM)
        key = tl.load(keys + base + offsets, written, 0.0)
        value = tl.load(values + base + offsets, written, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * DIM**-0.5
        if THINNED_KEYS > 0:
            log_weight = tl.log(1 + (FULL_KEYS - num_keys).to(tl.float32) / THINNED_KEYS)
            scores += tl.where(positions >= num_keys - THINNED_KEYS, log_weight, 0.0)[None, :]
        scores = tl.where(positions[None, :] < visible[:, None], scores, float("-inf"))
        weighted, peak, total = absorb(scores, value, weighted, peak, total)
    return weighted, peak, total


@triton.jit(
    do_not_specialize=[
        "pages",
        "key_counts",
        "query_starts",
        "pages_stride",
        "num_slots",
        "sequences",
        "causal",
    ]
)
def _prefill(
    out, queries, cache, pages, key_counts, query_starts, query_stride, pages_stride, num_slots,
    sequences, causal,
    GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr,
    FULL_KEYS: tl.constexpr, THINNED_KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes a block of one sequence's (token, head) pairs that share a key head.

    Sequence s owns the programs from `query_starts[s] * GROUP // BLOCK + s` on, so at most one each is idle.
    """
    program = tl.program_id(0)
    sequence = 0
    beyond = sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        begun = tl.load(query_starts + middle) * GROUP // BLOCK + middle <= program
        sequence = tl.where(begun, middle, sequence)
        beyond = tl.where(begun, beyond, middle)
    first_query = tl.load(query_starts + sequence)
    num_queries = tl.load(query_starts + sequence + 1) - first_query
    first_pair = (program - sequence - first_query * GROUP // BLOCK) * BLOCK
    if first_pair >= num_queries * GROUP:
        return

    pairs = first_pair + tl.arange(0, BLOCK)
    tokens = (first_query + pairs // GROUP).to(tl.int64)[:, None]
    heads = (tl.program_id(1) * GROUP + pairs % GROUP)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (pairs[:, None] < num_queries * GROUP) & (dims < DIM)
    query = tl.load(queries + tokens * query_stride + heads * DIM + dims, inside, 0.0)

    num_keys = tl.load(key_counts + sequence)
    seen_by_first = tl.where(causal != 0, num_keys - num_queries + 1, num_keys)
    visible = tl.minimum(seen_by_first + pairs // GROUP, num_keys)
    stop_key = tl.minimum(seen_by_first + (first_pair + BLOCK - 1) // GROUP, num_keys)
    own_pages = pages + sequence * pages_stride
    weighted, _, total = _attend(
        query, visible, 0, stop_key, num_keys, cache, own_pages, num_slots,
        DIM, PAGE, BLOCK, FULL_KEYS, THINNED_KEYS,
    )  # fmt: skip
    places = (tokens * tl.num_programs(1) * GROUP + heads) * DIM + dims
    tl.store(out + places, weighted / total[:, None], inside)


@triton.jit(do_not_specialize=["pages", "key_counts", "pages_stride", "num_slots"])
def _decode(
    parts, sums, queries, cache, pages, key_counts, query_stride, pages_stride, num_slots,
    GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_DIM: tl.constexpr, FULL_KEYS: tl.constexpr, THINNED_KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes the heads that share a key head, over an equal share of one sequence's keys."""
    sequence, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    members = tl.arange(0, BLOCK_GROUP)
    heads = tl.program_id(1) * GROUP + members
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (members[:, None] < GROUP) & (dims < DIM)
    query = tl.load(queries + sequence * query_stride + heads[:, None] * DIM + dims, inside, 0.0)

    num_keys = tl.load(key_counts + sequence)
    share = (num_keys + splits * BLOCK_KEYS - 1) // (splits * BLOCK_KEYS) * BLOCK_KEYS
    stop_key = tl.minimum((split + 1) * share, num_keys)
    visible = tl.zeros([BLOCK_GROUP], tl.int32) + stop_key
    own_pages = pages + sequence * pages_stride
    weighted, peak, total = _attend(
        query, visible, split * share, stop_key, num_keys, cache, own_pages, num_slots,
        DIM, PAGE, BLOCK_KEYS, FULL_KEYS, THINNED_KEYS,
    )  # fmt: skip
    places = (sequence * tl.num_programs(1) * GROUP + heads) * splits + split
    tl.store(parts + places[:, None] * DIM + dims, weighted, inside)
    tl.store(sums + 2 * places, peak, members < GROUP)
    tl.store(sums + 2 * places + 1, total, members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(out, parts, sums, splits, DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """Joins the running softmaxes of one head's splits."""
    head = tl.program_id(0)
    places = head * splits + tl.arange(0, BLOCK_SPLITS)
    used = tl.arange(0, BLOCK_SPLITS) < splits
    dims = tl.arange(0, BLOCK_DIM)
    peak = tl.load(sums + 2 * places, used, NO_SCORE)
    total = tl.load(sums + 2 * places + 1, used, 0.0)
    weighted = tl.load(
        parts + places[:, None] * DIM + dims[None, :], used[:, None] & (dims[None, :] < DIM), 0.0
    )
    fade = tl.exp2((peak - tl.max(peak, 0)) * LOG2_E)
    result = tl.sum(weighted * fade[:, None], 0) / tl.sum(total * fade, 0)
    tl.store(out + head * DIM + dims, result, dims < DIM)


def paged_attention(
    queries: Tensor, cache: Tensor, lists: PageLists, *, causal: bool, thinning: Thinning | None = None
) -> Tensor:
    queries, tables = dense_rows(queries), lists.tables
    tokens, heads, dim = queries.shape
    _, kv_heads, num_slots, _ = cache.shape
    sequences, group, block = len(tables.num_keys), heads // kv_heads, attention_block(cache)
    strides = (queries.stride(0), tables.pages.stride(0), num_slots)
    thinned = (thinning.full_keys, thinning.thinned_keys) if thinning else (0, 0)
    out = queries.new_empty(queries.shape)
    if tables.max_queries > 1:
        _prefill[(tokens * group // block + sequences, kv_heads)](
            out, queries, cache, tables.pages, tables.num_keys, tables.query_starts, *strides, sequences,
            int(causal), group, dim, PAGE_TOKENS, block, dot_size(dim), *thinned, num_stages=2,
        )  # fmt: skip
        return out

    most_blocks = tables.pages.shape[1] * PAGE_TOKENS // block
    splits = max(1, min(DECODE_PROGRAMS // (sequences * kv_heads), MAX_SPLITS, most_blocks))
    parts = queries.new_empty((tokens, heads, splits, dim), dtype=torch.float32)
    sums = parts.new_empty((tokens, heads, splits, 2))
    _decode[(sequences, kv_heads, splits)](
        parts, sums, queries, cache, tables.pages, tables.num_keys, *strides,
        group, dim, PAGE_TOKENS, block, dot_size(group), dot_size(dim), *thinned, num_stages=2,
    )  # fmt: skip
    _merge[(tokens * heads,)](out, parts, sums, splits, dim, MAX_SPLITS, dot_size(dim))
    return out
