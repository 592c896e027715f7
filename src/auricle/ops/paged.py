"""Keys and values in pages, and attention over them.

One layer's cache is `[2, kv_heads, slots, head_dim]`, keys first, where a token's slot is
`page * PAGE_TOKENS + offset`. With heads outermost, consecutive pages are one matrix per head, which a
CPU attends to in place. Slots that nobody has written may hold anything, NaN included.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.ops.dispatch import has_kernel
from auricle.ops.layout import PAGE_TOKENS, slots_of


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
        found: list[slice | Tensor] = []
        for span in self.spans:
            first = span.pages[0]
            if list(span.pages) == list(range(first, first + len(span.pages))):
                found.append(slice(first * PAGE_TOKENS, first * PAGE_TOKENS + span.num_keys))
            else:
                found.append(torch.from_numpy(slots_of(span.pages, 0, span.num_keys)).to(self.device))
        return found


@has_kernel
def write_kv(cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """slots: [tokens], int64. keys, values: [tokens, kv_heads, head_dim], of any float type."""
    cache.index_copy_(2, slots, torch.stack((keys, values)).transpose(1, 2).to(cache.dtype))


@has_kernel
def paged_attention(queries: Tensor, cache: Tensor, lists: PageLists, *, causal: bool) -> Tensor:
    """queries and result: [tokens, heads, head_dim], scaled here by head_dim ** -0.5.

    With `causal`, a span's queries are its last keys.
    """
    results = []
    start = 0
    for span, slots in zip(lists.spans, lists.key_slots, strict=True):
        own = queries[start : start + span.num_queries].transpose(0, 1)[None].to(cache.dtype)
        keys, values = cache[:, None, :, slots]
        mask = None
        if causal and span.num_queries > 1:
            mask = torch.ones(span.num_queries, span.num_keys, dtype=torch.bool, device=cache.device)
            mask = mask.tril(span.num_keys - span.num_queries)
        results.append(F.scaled_dot_product_attention(own, keys, values, mask, enable_gqa=True)[0])
        start += span.num_queries
    return torch.cat(results, 1).transpose(0, 1).to(queries.dtype).contiguous()
