"""The CPU's attention, paged and whole, against the definition."""

import pytest
import torch

from auricle.audit import measure
from auricle.hardware import Precision
from auricle.ops import narrow
from auricle.ops.attention import make_attention
from auricle.ops.layout import PAGE_TOKENS, pages_for, slots_of
from auricle.ops.paged import PageLists, Span, paged_attention, write_kv
from auricle.ops.precision import TILE_KEYS
from auricle.ops.thinning import Thinning

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 3e-2}
SIZES = [(1, 1), (1, 70), (1, 700), (1, 2 * TILE_KEYS + 1), (9, 9), (30, TILE_KEYS + 30), (5, TILE_KEYS + 9)]
"""(queries, keys)"""


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def definition(queries, keys, values, causal=False):
    """All [tokens, heads, head_dim]."""
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * queries.shape[2] ** -0.5
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(len(keys) - len(queries) + 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def fill_pool(contents, sizes, dtype, *, scattered, write=write_kv):
    """Every slot that holds no key is NaN."""
    num_pages = sum(pages_for(keys) for _, keys in sizes)
    free = iter(torch.randperm(num_pages).tolist() if scattered else range(num_pages))
    spans = [Span(queries, keys, [next(free) for _ in range(pages_for(keys))]) for queries, keys in sizes]
    cache = torch.full((2, 2, num_pages * PAGE_TOKENS, 16), torch.nan, dtype=dtype)
    for span, content in zip(spans, contents, strict=True):
        write(cache, torch.from_numpy(slots_of(span.pages, 0, span.num_keys)), *content)
    return cache, PageLists(spans, CPU)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("heads", [2, 6])
@pytest.mark.parametrize("causal", [True, False])
def test_paged_attention_is_the_definition_wherever_the_pages_lie(dtype, heads, causal):
    contents = [torch.randn(2, keys, 2, 16) for _, keys in SIZES]
    queries = [2 * torch.randn(count, heads, 16) for count, _ in SIZES]
    pool = fill_pool(contents, SIZES, dtype, scattered=True)
    together = paged_attention(torch.cat(queries), *pool, causal=causal).split([len(q) for q in queries])
    for found, own, content, size in zip(together, queries, contents, SIZES, strict=True):
        torch.testing.assert_close(found, definition(own, *content, causal), atol=TOLERANCES[dtype], rtol=0)
        alone = paged_attention(own, *fill_pool([content], [size], dtype, scattered=False), causal=causal)
        assert torch.equal(found, alone)


def test_paged_attention_takes_no_more_memory_for_a_longer_context():
    def peak_bytes(keys):
        pool = fill_pool([torch.randn(2, keys, 2, 16)], [(64, keys)], torch.bfloat16, scattered=True)
        queries = torch.randn(64, 6, 16).bfloat16()
        return measure(lambda: paged_attention(queries, *pool, causal=True)).peak_bytes

    assert peak_bytes(12 * TILE_KEYS) <= peak_bytes(4 * TILE_KEYS)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "sizes",
    [[(1, 1), (3, 66), (1, 64), (1, 1500), (4, 4)], [(1, 65), (40, 70), (2, 700), (9, 9)], [(3, 130)] * 12],
    ids=["few queries", "mixed", "many spans"],
)
def test_narrow_attention_is_the_definition_wherever_the_pages_lie(dtype, causal, sizes):
    contents = [torch.randn(2, keys, 2, 16) for _, keys in sizes]
    queries = [2 * torch.randn(count, 2, 16) for count, _ in sizes]
    cache, lists = fill_pool(contents, sizes, dtype, scattered=True, write=narrow.write_kv)
    first_layer, later = (narrow.attention(torch.cat(queries), cache, lists, causal=causal) for _ in range(2))
    assert torch.equal(first_layer, later)
    together = later.split([len(q) for q in queries])
    for found, own, content, span in zip(together, queries, contents, lists.spans, strict=True):
        torch.testing.assert_close(found, definition(own, *content, causal), atol=TOLERANCES[dtype], rtol=0)
        pool = fill_pool(
            [content], [(len(own), span.num_keys)], dtype, scattered=False, write=narrow.write_kv
        )
        assert torch.equal(found, narrow.attention(own, *pool, causal=causal))
        assert torch.equal(narrow.read_keys(cache, span, slice(1, 2))[0], content[0, :, 1].to(dtype).float())


def repeated(rows):
    """What 20 rows stand for under THINNING."""
    return torch.cat((rows[:15], rows[15:].repeat_interleave(7, 0)))


THINNING = Thinning(full_keys=50, thinned_keys=5)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("count", [1, 3, 30])
def test_a_thinned_key_in_a_page_counts_as_its_copies(dtype, count):
    content, queries = torch.randn(2, 20, 2, 16), torch.randn(count, 2, 16)
    pool = fill_pool([content], [(count, 20)], dtype, scattered=False, write=narrow.write_kv)
    found = narrow.attention(queries, *pool, causal=False, thinning=THINNING)
    expected = definition(queries, *map(repeated, content))
    torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-5), (True, 3e-2)])
def test_a_thinned_row_of_a_window_counts_as_its_copies(int8, tolerance):
    qkv = torch.randn(2, 20, 3, 3, 16)
    found = make_attention(Precision("cpu", "float32", "float32", int8))(qkv, THINNING)
    for window, result in zip(qkv, found, strict=True):
        queries, *content = window.unbind(1)
        torch.testing.assert_close(
            result, definition(queries, *map(repeated, content)), atol=tolerance, rtol=0
        )
