"""Each kernel equals its reference."""

import inspect
import pkgutil
from importlib import import_module

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import auricle.ops
from auricle.ops.dispatch import has_kernel
from tests.kernels.cases import CASES, Maker

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# The interpreter keeps bfloat16 as integers and cannot multiply it.
DTYPES = [dtype for dtype in TOLERANCES if torch.cuda.is_available() or dtype != torch.bfloat16]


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
