"""Awkward inputs for every operation that has a twin. A case gives the operation's arguments."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from auricle.ops import paged
from auricle.ops.layout import PAGE_TOKENS, pages_for, slots_of
from auricle.ops.paged import PageLists, Span

AWKWARD_ROWS = (1, 499, 500, 501)
CASES = defaultdict(dict)
"""By operation and then by name: a function from a `Maker` to (args, kwargs)."""


@dataclass
class Maker:
    device: str
    dtype: torch.dtype

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def index(self, values, dtype=torch.int64):
        return torch.as_tensor(values, dtype=dtype).to(self.device)


def case(operation, **choices):
    """Registers the function once for each combination of the choices."""

    def register(make):
        for values in product(*choices.values()):
            name = "-".join(str(value).replace(" ", "") for value in values)
            CASES[operation][name] = partial(make, **dict(zip(choices, values, strict=True)))
        return make

    return register


@case(paged.write_kv, tokens=(1, 65), heads_and_dim=((3, 12), (8, 128)))
def _write_kv(make, tokens, heads_and_dim):
    kv_heads, dim = heads_and_dim
    slots = make.index(torch.randperm(2 * PAGE_TOKENS, generator=make.generator)[:tokens])
    _, keys, values = make.randn(tokens, 3, kv_heads, dim).unbind(1)
    return (make.randn(2, kv_heads, 2 * PAGE_TOKENS, dim), slots, keys.float(), values), {}


SPANS = {
    "decode": [(1, keys) for keys in (*AWKWARD_ROWS, PAGE_TOKENS + 1)],
    "chunks": [(1, 1), (21, 499), (22, 500), (2, 501), (65, 65)],
    "mixed": [(1, 64), (1, 129), (43, 43), (1, 2), (1, 7), (64, 128), (1, 1)],
}
"""(queries, keys) of each sequence."""


def attention_arguments(make, spans, heads, kv_heads, dim):
    """Pages are shuffled, and every slot that holds no key is NaN."""
    num_pages = sum(pages_for(keys) for _, keys in spans) + 1
    free = torch.randperm(num_pages, generator=make.generator).tolist()
    cache = make.randn(2, kv_heads, num_pages * PAGE_TOKENS, dim).fill_(torch.nan)
    placed = [Span(queries, keys, [free.pop() for _ in range(pages_for(keys))]) for queries, keys in spans]
    for span in placed:
        cache[:, :, make.index(slots_of(span.pages, 0, span.num_keys))] = make.randn(
            2, kv_heads, span.num_keys, dim
        )
    queries = (2 * make.randn(sum(span.num_queries for span in placed), heads + 2, dim))[:, :heads]
    return queries, cache, PageLists(placed, torch.device(make.device))


@case(paged.paged_attention, spans=SPANS, model=("grouped", "cross"))
def _paged_attention(make, spans, model):
    sizes = (3, 1, 128) if model == "grouped" else (2, 2, 12)
    return attention_arguments(make, SPANS[spans], *sizes), {"causal": model == "grouped"}


@case(paged.paged_attention, spans=("more blocks than splits",))
def _long_context(make, spans):
    return attention_arguments(make, [(1, 33 * PAGE_TOKENS + 1), (1, 3)], 4, 2, 8), {"causal": True}
