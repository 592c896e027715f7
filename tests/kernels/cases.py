"""Awkward inputs for every operation that has a twin. A case gives the operation's arguments."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from auricle.ops import conformer, decoder, paged
from auricle.ops.conformer import Packing
from auricle.ops.layout import PAGE_TOKENS, pages_for, slots_of
from auricle.ops.paged import PageLists, Span
from auricle.ops.thinning import Thinning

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


@case(paged.paged_attention, thinned=("decode", "prefill"))
def _thinned(make, thinned):
    spans = [(1, 200), (3 if thinned == "prefill" else 1, 130), (1, 300)]
    return attention_arguments(make, spans, 2, 2, 12), {"causal": False, "thinning": Thinning(300, 96)}


@case(paged.paged_attention, spans=("more blocks than splits",))
def _long_context(make, spans):
    return attention_arguments(make, [(1, 33 * PAGE_TOKENS + 1), (1, 3)], 4, 2, 8), {"causal": True}


@case(decoder.add_rms_norm, shape=((1, 3072), *((rows, 40) for rows in AWKWARD_ROWS)))
def _add_rms_norm(make, shape):
    return (make.randn(*shape), make.randn(*shape), make.randn(shape[1]), 1e-2), {}


@case(decoder.gated_silu, shape=((1, 1536), *((rows, 20) for rows in AWKWARD_ROWS)))
def _gated_silu(make, shape):
    return (4 * make.randn(shape[0], 2 * shape[1])).chunk(2, -1), {}


@case(decoder.rotate_and_store, sizes=((1, 24, 8, 128, 48), (501, 2, 1, 12, 4), (499, 1, 1, 8, 4)))
def _rotate_and_store(make, sizes):
    tokens, heads, kv_heads, dim, pairs = sizes
    angles = make.randn(tokens, pairs).float()
    cache = make.randn(2, kv_heads, 8 * PAGE_TOKENS, dim)
    slots = make.index(torch.randperm(8 * PAGE_TOKENS, generator=make.generator)[:tokens])
    return (make.randn(tokens, heads + 2 * kv_heads, dim), angles.cos(), angles.sin(), cache, slots), {}


def convolution(make, channels):
    return make.randn(channels, 1, 3, 3) / 3, make.randn(channels)


def with_gaps(make, length):
    return make.index(torch.rand(length, generator=make.generator) > 0.2, torch.bool)


@case(conformer.stem, sizes=((1, 80, 72), (7, 10, 5), (499, 3, 5), (500, 4, 5), (501, 1, 5)))
def _stem(make, sizes):
    rows, mels, channels = sizes
    live = with_gaps(make, 8 * rows)
    features = make.randn(8 * rows, mels) * live[:, None]
    return (features, live, *convolution(make, channels), *convolution(make, channels)), {}


@case(conformer.relu_depthwise, sizes=((1, 20, 72), (499, 3, 5), (500, 2, 5), (501, 1, 5)))
def _relu_depthwise(make, sizes):
    rows, bins, channels = sizes
    live = with_gaps(make, 8 * rows)[::4]
    return (make.randn(2 * rows, bins, channels), live, *convolution(make, channels)), {}


@case(conformer.add_layer_norm, shape=((1, 1024), *((rows, 40) for rows in AWKWARD_ROWS)))
def _add_layer_norm(make, shape):
    x, delta, weight, bias = make.randn(*shape) + 1, make.randn(*shape), *make.randn(2, shape[1])
    return (x, delta, 0.5, weight, bias, 1e-2), {}


@case(conformer.window_attention, sizes=((AWKWARD_ROWS, 1, 12), ((3, 65, 64), 2, 64)))
def _window_attention(make, sizes):
    lengths, heads, dim = sizes
    queries, keys, values = make.randn(sum(lengths), 3, heads, dim).unbind(1)
    bias = 2 * make.randn(heads, 2 * max(lengths) - 1)
    return (queries, keys, values, bias, Packing.of(lengths, torch.device(make.device))), {}


@case(conformer.glu_causal_conv, sizes=((AWKWARD_ROWS, 12, 3), ((2, 1, 7), 72, 5)))
def _glu_causal_conv(make, sizes):
    lengths, width, taps = sizes
    value_bias, gate_bias, bias = make.randn(3, width)
    x, weight = make.randn(sum(lengths), 2 * width), make.randn(width, taps)
    return (x, value_bias, gate_bias, weight, bias, Packing.of(lengths, torch.device(make.device))), {}
