"""Keys and values in pages, and attention over them.

One layer's cache is `[2, kv_heads, slots, head_dim]`, keys first, where a token's slot is
`page * PAGE_TOKENS + offset`. With heads outermost, consecutive pages are one matrix per head, which a
CPU attends to in place. Slots that nobody has written may hold anything, NaN included.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from auricle.ops.attention import key_bias
from auricle.ops.dispatch import has_kernel
from auricle.ops.layout import PAGE_TOKENS, pages_for, slots_of
from auricle.ops.precision import TILE_KEYS
from auricle.ops.thinning import Thinning

# The kernel behind `scaled_dot_product_attention`, which also gives what merging tiles needs.
_flash = torch._scaled_dot_product_flash_attention_for_cpu


@dataclass(frozen=True)
class Span:
    """One sequence's part in an attention call."""

    num_queries: int
    num_keys: int
    """Counting the keys written in this step."""
    pages: Sequence[int]


@dataclass(frozen=True)
class KernelTables:
    """`Span`s as int32 tensors on the device. A CUDA graph refills them in place."""

    pages: Tensor
    """[sequences, most pages]"""
    num_keys: Tensor
    """[sequences]"""
    query_starts: Tensor
    """[sequences + 1]"""
    max_queries: int


@dataclass(frozen=True)
class PageLists:
    """The spans of a step, in the order of its packed queries. Each view is built once for all layers."""

    spans: Sequence[Span]
    device: torch.device

    @cached_property
    def tables(self) -> KernelTables:
        pages = np.zeros((len(self.spans), max(len(span.pages) for span in self.spans)), np.int32)
        for row, span in zip(pages, self.spans, strict=True):
            row[: len(span.pages)] = span.pages
        num_queries = [span.num_queries for span in self.spans]
        columns = (pages, [span.num_keys for span in self.spans], [0, *accumulate(num_queries)])
        tensors = [torch.as_tensor(c, dtype=torch.int32).to(self.device, non_blocking=True) for c in columns]
        return KernelTables(tensors[0], tensors[1], tensors[2], max(num_queries))

    @cached_property
    def key_slots(self) -> list[slice | Tensor]:
        """A slice where a span's pages are consecutive, so that indexing with it copies nothing."""
        return [_slots(span.pages, 0, span.num_keys, self.device) for span in self.spans]

    @cached_property
    def memo(self) -> list[Any]:
        """What attention has worked out for one layer and wants for the rest."""
        return []


def _slots(pages: Sequence[int], start: int, stop: int, device: torch.device) -> slice | Tensor:
    used = list(pages[start // PAGE_TOKENS : pages_for(stop)])
    if used != list(range(used[0], used[0] + len(used))):
        return torch.from_numpy(slots_of(pages, start, stop)).to(device)
    first = used[0] * PAGE_TOKENS + start % PAGE_TOKENS
    return slice(first, first + stop - start)


@has_kernel
def write_kv(cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """slots: [tokens], int64. keys, values: [tokens, kv_heads, head_dim], of any float type."""
    cache.index_copy_(2, slots, torch.stack((keys, values)).transpose(1, 2).to(cache.dtype))


@has_kernel
def paged_attention(
    queries: Tensor, cache: Tensor, lists: PageLists, *, causal: bool, thinning: Thinning | None = None
) -> Tensor:
    """queries and result: [tokens, heads, head_dim], scaled here by head_dim ** -0.5.

    With `causal`, a span's queries are its last keys. Each span is computed alone, so its result depends
    neither on the other spans nor on where its pages lie.
    """
    is_ungrouped = queries.shape[1] == cache.shape[1]
    owns = queries.split([span.num_queries for span in lists.spans]) if len(lists.spans) > 1 else [queries]
    results = []
    for index, (own, span) in enumerate(zip(owns, lists.spans, strict=True)):
        is_step = is_ungrouped and span.num_queries == 1
        if is_step and span.num_keys <= TILE_KEYS and thinning is None:
            keys, values = cache[:, None, :, lists.key_slots[index]].float().unbind()
            results.append(_flash(own.float().unsqueeze(2), keys, values)[0].squeeze(2))
        else:
            results.append(_attend_in_tiles(own, cache, span, causal, thinning))
    return (torch.cat(results) if len(results) > 1 else results[0]).to(queries.dtype).contiguous()


def _attend_in_tiles(
    queries: Tensor, cache: Tensor, span: Span, causal: bool, thinning: Thinning | None
) -> Tensor:
    """Fused attention over a tile of keys at a time, merged by each tile's share of the softmax."""
    # [kv_heads, heads of a group, queries, head_dim]: a group's heads share their keys without a copy.
    grouped = queries.float().unflatten(1, (cache.shape[1], -1)).permute(1, 2, 0, 3).contiguous()
    bias = key_bias(span.num_keys, thinning, grouped.dtype, grouped.device)
    seen_by_all = span.num_keys - span.num_queries if causal and span.num_queries > 1 else span.num_keys

    def attend(start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The result, and the log of each query's softmax sum."""
        tile = cache[:, :, None, _slots(span.pages, start, stop, cache.device)].float()
        mask = None if bias is None else bias[:, start:stop]
        if start == seen_by_all:
            keys, values = tile.expand(2, *grouped.shape)
            return _flash(grouped, keys, values, is_causal=True, attn_mask=mask)
        part, log_sum = _flash(grouped.flatten(1, 2)[:, None], *tile, attn_mask=mask)
        return part.reshape(grouped.shape), log_sum.reshape(grouped.shape[:-1])

    edges = sorted({*range(0, seen_by_all, TILE_KEYS), seen_by_all, span.num_keys})
    parts = starmap(attend, pairwise(edges))
    result, log_total = next(parts)
    for part, log_sum in parts:
        result.lerp_(part, (log_sum - log_total).sigmoid_()[..., None])
        log_total = torch.logaddexp(log_total, log_sum)
    return result.permute(2, 0, 1, 3).flatten(1, 2)
