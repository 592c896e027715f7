"""Each kernel equals its reference."""

import inspect
import pkgutil
import sys
from importlib import import_module

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import auricle.ops
from auricle.errors import SetupError
from auricle.ops.decoder import rotate_and_store
from auricle.ops.dispatch import has_kernel, require_triton
from auricle.ops.layout import PAGE_TOKENS, slots_of
from auricle.ops.paged import PageLists, Span, paged_attention, write_kv
from tests.kernels.cases import CASES, Maker

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# The interpreter is slow, and float16 takes the blocks of float32 through the conversions of bfloat16.
DTYPES = [dtype for dtype in TOLERANCES if torch.cuda.is_available() or dtype != torch.float16]


def marked_operations():
    modules = [import_module(f"auricle.ops.{m.name}") for m in pkgutil.iter_modules(auricle.ops.__path__)]
    wrapper = has_kernel(marked_operations).__code__
    members = [member for module in modules for member in vars(module).values()]
    return {member for member in members if getattr(member, "__code__", None) is wrapper}


def test_every_marked_operation_has_a_twin_and_a_case():
    assert marked_operations() == set(CASES)
    for operation in CASES:
        twin = getattr(
            import_module(operation.__module__.replace(".ops.", ".ops.kernels.")), operation.__name__
        )
        assert list(inspect.signature(twin).parameters) == list(inspect.signature(operation).parameters)


def outputs(function, args, kwargs):
    """The tensors that a call gives, and then the cache that it wrote to."""
    cache = inspect.signature(function).bind(*args, **kwargs).arguments.get("cache")
    return [x.cpu() for x in tree_leaves((function(*args, **kwargs), cache)) if x is not None]


def compare(device, operation, name, dtype):
    """The twin has the reference's types, and the values that the reference finds in float32."""
    make, tolerance = CASES[operation][name], TOLERANCES[dtype]
    found = outputs(operation, *make(Maker(device, dtype)))
    narrow = outputs(operation.__wrapped__, *make(Maker("cpu", dtype)))
    wide = outputs(operation.__wrapped__, *tree_map_only(torch.Tensor, widened, make(Maker("cpu", dtype))))
    assert [x.dtype for x in found] == [x.dtype for x in narrow]
    torch.testing.assert_close([*map(widened, found)], wide, atol=tolerance, rtol=tolerance, equal_nan=True)


def widened(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("operation", "name"),
    [pytest.param(op, name, id=f"{op.__name__}-{name}") for op, cases in CASES.items() for name in cases],
)
def test_twin_equals_reference(with_kernels, operation, name, dtype):
    with_kernels(compare, operation, name, dtype)


def attend_on_the_last_page(device, num_pages):
    """Only that page is touched, so on a CPU the rest of the cache takes no memory."""
    make, pages = Maker(device, torch.float16), [num_pages - 1]
    cache = torch.empty(2, 4, num_pages * PAGE_TOKENS, 128, dtype=make.dtype, device=device)
    slots = make.index(slots_of(pages, 0, 3))
    write_kv(cache, slots[:1], *make.randn(2, 1, 4, 128))
    queries = rotate_and_store(make.randn(2, 12, 128), *make.randn(2, 2, 48).float(), cache, slots[1:])
    steps = [(queries[-count:], PageLists([Span(count, 3, pages)], cache.device)) for count in (1, 2)]
    return [paged_attention(some, cache, lists, causal=True).tolist() for some, lists in steps]


def test_offsets_beyond_32_bits(with_kernels):
    num_pages = 2**31 // (7 * PAGE_TOKENS * 128) + 1  # The last head's values start beyond 2**31.
    assert with_kernels(attend_on_the_last_page, num_pages) == with_kernels(attend_on_the_last_page, 1)


def test_a_gpu_without_a_working_triton_is_told_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(SetupError, match="C compiler"):
        require_triton()
