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


def compare(device, operation, name, dtype):
    """Results and arguments, which some operations change, against the reference's in float32 on the CPU."""
    args, kwargs = CASES[operation][name](Maker(device, dtype))
    found = operation(*args, **kwargs), args

    args, kwargs = CASES[operation][name](Maker("cpu", dtype))
    native = operation.__wrapped__(*args, **kwargs)
    assert [x.dtype for x in tensors(found[0])] == [x.dtype for x in tensors(native)]

    args, kwargs = tree_map_only(torch.Tensor, widened, CASES[operation][name](Maker("cpu", dtype)))
    expected = operation.__wrapped__(*args, **kwargs), args
    for ours, theirs in zip(tensors(found), tensors(expected), strict=True):
        tolerance = TOLERANCES[dtype]
        torch.testing.assert_close(
            widened(ours.cpu()), theirs, atol=tolerance, rtol=tolerance, equal_nan=True
        )


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def widened(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("operation", "name"),
    [pytest.param(op, name, id=f"{op.__name__}-{name}") for op, cases in CASES.items() for name in cases],
)
def test_twin_equals_reference(with_kernels, operation, name, dtype):
    with_kernels(compare, operation, name, dtype)
