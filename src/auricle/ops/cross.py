"""Attention to an encoder's rows, which are written to their pages once and read at every step.

On a CPU such a step waits for memory, so a float16 pool is read as it is, by `embedding_bag`: the one fast
kernel for weighted sums of such rows. For scores to be sums of rows too, each page of keys lies transposed
there. Other pools are laid out and read as in `paged`.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.ops.attention import key_bias
from auricle.ops.layout import PAGE_TOKENS, pages_for, slots_of
from auricle.ops.paged import PageLists, Span, paged_attention, write_kv
from auricle.ops.thinning import Thinning

# Up to this many queries, reading the pool for each costs less than widening it once.
_FEW_QUERIES = 6


class Bags(NamedTuple):
    """One span's rows in a layer's keys, seen as [-1, PAGE_TOKENS], and in its values, as [-1, head_dim]."""

    key_rows: Tensor
    key_starts: Tensor
    """A bag for each head and page."""
    value_rows: Tensor
    value_starts: Tensor
    """A bag for each head."""
    bias: Tensor


def write_cross(cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """As `write_kv`, for whole spans."""
    write_kv(cache, slots, keys, values)
    if _is_transposed(cache):
        pages = slots[slots % PAGE_TOKENS == 0] // PAGE_TOKENS
        written = cache[0].unflatten(1, (-1, PAGE_TOKENS)).index_select(1, pages)
        _key_pages(cache).index_copy_(1, pages, written.mT)


def cross_keys(cache: Tensor, span: Span, heads: slice) -> Tensor:
    """[heads, keys, head_dim], in float32."""
    pages = list(span.pages[: pages_for(span.num_keys)])
    if _is_transposed(cache):
        keys = _key_pages(cache)[heads, pages].mT
    else:
        keys = cache[0].unflatten(1, (-1, PAGE_TOKENS))[heads, pages]
    return keys.to(torch.float32, memory_format=torch.contiguous_format).flatten(1, 2)[:, : span.num_keys]


def cross_attention(queries: Tensor, cache: Tensor, lists: PageLists, thinning: Thinning) -> Tensor:
    """As `paged_attention` without `causal`, where each head has keys of its own."""
    if not _is_transposed(cache):
        return paged_attention(queries, cache, lists, causal=False, thinning=thinning)
    keys, values = cache[0].view(-1, PAGE_TOKENS), cache[1].flatten(0, 1)
    scaled = (queries * queries.shape[-1] ** -0.5).half().unsqueeze(2)
    results: list[Tensor] = []
    start = 0
    for index, span in enumerate(lists.spans):
        stop = start + span.num_queries
        if span.num_queries > _FEW_QUERIES:
            results += _attend_widened(queries[start:stop], cache, lists, index, thinning)
        else:
            bags = lists.memo[index] = lists.memo.get(index) or _bags(cache, span, thinning)
            results += [_attend_narrow(scaled[row], keys, values, bags) for row in range(start, stop)]
        start = stop
    return torch.stack(results).to(queries.dtype)


def _is_transposed(cache: Tensor) -> bool:
    return cache.is_cpu and cache.dtype == torch.float16


def _key_pages(cache: Tensor) -> Tensor:
    _, heads, _, head_dim = cache.shape
    return cache[0].view(heads, -1, head_dim, PAGE_TOKENS)


def _bags(cache: Tensor, span: Span, thinning: Thinning) -> Bags:
    _, heads, num_slots, head_dim = cache.shape
    head = np.arange(heads)[:, None]
    pages = head * (num_slots // PAGE_TOKENS) + span.pages[: pages_for(span.num_keys)]
    columns = (
        pages[..., None] * head_dim + np.arange(head_dim),
        np.arange(pages.size) * head_dim,
        head * num_slots + slots_of(span.pages, 0, span.num_keys),
        head * span.num_keys,
    )
    key_rows, key_starts, value_rows, value_starts = (torch.from_numpy(each.ravel()) for each in columns)
    bias = key_bias(span.num_keys, thinning, torch.float32, cache.device)
    return Bags(
        key_rows,
        key_starts,
        value_rows,
        value_starts,
        torch.zeros(1, span.num_keys) if bias is None else bias,
    )


def _attend_narrow(query: Tensor, keys: Tensor, values: Tensor, bags: Bags) -> Tensor:
    """query: [heads, 1, head_dim]. The last page's unwritten keys get scores too, which are cut off."""
    heads = query.shape[0]
    factors = query.expand(-1, bags.key_starts.shape[0] // heads, -1).flatten()
    scores = torch.embedding_bag(keys, bags.key_rows, bags.key_starts, per_sample_weights=factors)[0]
    weights = (bags.bias + scores.view(heads, -1)[:, : bags.bias.shape[1]]).softmax(-1).half().view(-1)
    return torch.embedding_bag(values, bags.value_rows, bags.value_starts, per_sample_weights=weights)[0]


def _attend_widened(
    queries: Tensor, cache: Tensor, lists: PageLists, index: int, thinning: Thinning
) -> Tensor:
    span = lists.spans[index]
    keys, values = cross_keys(cache, span, slice(None)), cache[1, :, lists.key_slots[index]].float()
    bias = key_bias(span.num_keys, thinning, torch.float32, cache.device)
    heard = F.scaled_dot_product_attention(
        queries.float().transpose(0, 1)[None], keys[None], values[None], bias
    )
    return heard[0].transpose(0, 1).half()
