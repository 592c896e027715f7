"""Paged attention for a model with short contexts, in which each head has keys of its own.

On a CPU its steps wait for memory and for calls. So a float16 pool is read as it is, for many queries at
once, by `embedding_bag`: the one fast kernel for weighted sums of such rows. For scores to be sums of rows
too, each page of keys lies transposed there. Other pools are laid out and read as in `paged`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.ops import paged
from auricle.ops.attention import key_bias
from auricle.ops.layout import PAGE_TOKENS, pages_for
from auricle.ops.paged import PageLists, Span
from auricle.ops.thinning import Thinning

# Up to this many queries in a span, reading the pool for each costs less than widening it once.
_FEW_QUERIES = 4
# As many take no more memory than one span that is widened.
_QUERIES_AT_ONCE = 32


class Bags(NamedTuple):
    """The pages that some queries read, head by head. Scores are padded to [queries, heads, most pages]."""

    places: Tensor
    """For each page that is read, its place among the scores."""
    readers: Tensor
    """And which query's head reads it."""
    key_rows: Tensor
    """In a layer's keys, seen as [-1, PAGE_TOKENS]. There is a bag for each place, which may be empty."""
    key_starts: Tensor
    value_rows: Tensor
    """In its values, seen as [-1, head_dim]. There is a bag for each query's head."""
    value_starts: Tensor
    bias: Tensor
    """[queries, 1, most keys], as is the next."""
    is_unseen: Tensor


def write_kv(cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    if not _is_transposed(cache):
        return paged.write_kv(cache, slots, keys, values)
    _key_pages(cache)[:, slots // PAGE_TOKENS, :, slots % PAGE_TOKENS] = keys.half()
    cache[1].index_copy_(1, slots, values.half().transpose(0, 1))


def read_keys(cache: Tensor, span: Span, heads: slice) -> Tensor:
    """[heads, keys, head_dim], in float32."""
    pages = _key_pages(cache).mT if _is_transposed(cache) else cache[0].unflatten(1, (-1, PAGE_TOKENS))
    keys = pages[heads, list(span.pages[: pages_for(span.num_keys)])]
    return keys.to(torch.float32, memory_format=torch.contiguous_format).flatten(1, 2)[:, : span.num_keys]


def attention(
    queries: Tensor, cache: Tensor, lists: PageLists, *, causal: bool, thinning: Thinning | None = None
) -> Tensor:
    """As `paged_attention`. A query's result does not depend on the other spans, to the last bit."""
    if not _is_transposed(cache):
        return paged.paged_attention(queries, cache, lists, causal=causal, thinning=thinning)
    if lists.memo:  # An earlier layer found that one set of bags serves all the queries.
        return _attend_by_bags(queries, cache, lists.memo[0])
    result = torch.empty(queries.shape)
    rows: list[int] = []
    singles: list[Span] = []
    start = 0
    for index, span in enumerate(lists.spans):
        stop = start + span.num_queries
        if span.num_queries > _FEW_QUERIES:
            slots = lists.key_slots[index]
            result[start:stop] = _attend_widened(queries[start:stop], cache, span, slots, causal, thinning)
        else:
            rows += range(start, stop)
            singles += [
                Span(1, span.num_keys - causal * (stop - 1 - row), span.pages) for row in range(start, stop)
            ]
        start = stop
    for first in range(0, len(rows), _QUERIES_AT_ONCE):
        some = rows[first : first + _QUERIES_AT_ONCE]
        bags = _bags(cache, singles[first : first + _QUERIES_AT_ONCE], thinning)
        result[some] = _attend_by_bags(queries[some], cache, bags).float()
        if len(some) == len(queries):
            lists.memo.append(bags)
    return result.to(queries.dtype)


def _is_transposed(cache: Tensor) -> bool:
    return cache.is_cpu and cache.dtype == torch.float16


def _key_pages(cache: Tensor) -> Tensor:
    _, heads, _, head_dim = cache.shape
    return cache[0].view(heads, -1, head_dim, PAGE_TOKENS)


def _bags(cache: Tensor, singles: Sequence[Span], thinning: Thinning | None) -> Bags:
    _, heads, num_slots, head_dim = cache.shape
    num_keys = np.array([span.num_keys for span in singles], np.int32)[:, None, None]
    most_pages = pages_for(int(num_keys.max()))
    pages = np.zeros((len(singles), 1, most_pages), np.int32)
    bias = np.zeros((len(singles), 1, most_pages * PAGE_TOKENS), np.float32)
    for span, own_pages, own_bias in zip(singles, pages[:, 0], bias[:, 0], strict=True):
        own_pages[: len(span.pages)] = span.pages[:most_pages]
        if (weights := key_bias(span.num_keys, thinning, torch.float32, cache.device)) is not None:
            own_bias[: span.num_keys] = weights.numpy()
    pages = pages + np.arange(heads, dtype=np.int32)[:, None] * (num_slots // PAGE_TOKENS)
    keys_left = (num_keys - np.arange(most_pages, dtype=np.int32) * PAGE_TOKENS).repeat(heads, 1).ravel()
    is_read = keys_left > 0
    places, pages_before = np.flatnonzero(is_read), (is_read.cumsum() - is_read).astype(np.int32)
    read = pages.ravel()[places, None]
    # An unwritten slot may hold NaN, which no weight would cancel, so the last written one stands in.
    offsets = np.minimum(np.arange(PAGE_TOKENS, dtype=np.int32), keys_left[places, None] - 1)
    arrays = (
        places,
        places // most_pages,
        (read * head_dim + np.arange(head_dim, dtype=np.int32)).ravel(),
        pages_before * head_dim,
        (read * PAGE_TOKENS + offsets).ravel(),
        pages_before[::most_pages] * PAGE_TOKENS,
        bias,
        np.arange(bias.shape[2]) >= num_keys,
    )
    return Bags(*map(torch.from_numpy, arrays))


def _attend_by_bags(queries: Tensor, cache: Tensor, bags: Bags) -> Tensor:
    """Padding adds only zeros to a softmax's sum, in whole vectors, and so changes no bit of it."""
    count, heads, head_dim = queries.shape
    keys, values = cache[0].view(-1, PAGE_TOKENS), cache[1].view(-1, head_dim)
    factors = (queries * head_dim**-0.5).half().reshape(-1, head_dim).index_select(0, bags.readers)
    scores = torch.embedding_bag(keys, bags.key_rows, bags.key_starts, per_sample_weights=factors.view(-1))[0]
    weights = (bags.bias + scores.view(count, heads, -1)).masked_fill_(bags.is_unseen, -torch.inf).softmax(-1)
    weights = weights.half().view(-1, PAGE_TOKENS).index_select(0, bags.places).view(-1)
    sums = torch.embedding_bag(values, bags.value_rows, bags.value_starts, per_sample_weights=weights)[0]
    return sums.view(queries.shape).to(queries.dtype)


def _attend_widened(
    queries: Tensor, cache: Tensor, span: Span, slots: slice | Tensor, causal: bool, thinning: Thinning | None
) -> Tensor:
    keys, values = read_keys(cache, span, slice(None)), cache[1, :, slots].float()
    mask = key_bias(span.num_keys, thinning, torch.float32, cache.device)
    if causal:
        mask = torch.ones(span.num_queries, span.num_keys, dtype=torch.bool).tril(
            span.num_keys - span.num_queries
        )
    heard = F.scaled_dot_product_attention(
        queries.float().transpose(0, 1)[None], keys[None], values[None], mask
    )
    return heard[0].transpose(0, 1)
