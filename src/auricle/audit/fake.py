"""Tensors that have a shape, a type and a device, but no memory and no values.

PyTorch means them for tracing a model that already exists. Building one from them, as users' code does
here, takes the few substitutions below.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, UninitializedTensorMixin


class _Mode(FakeTensorMode):
    def __deepcopy__(self, memo: object) -> Self:
        """A copied layer's tensors must stay in this mode to be mixed with the others."""
        return self


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Every tensor made inside is fake. Real ones from outside may be mixed in."""
    # Imported here: it takes a second, and the engine's warm-up measures real tensors only.
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with (
        # The ShapeEnv lets `.item()` and `nonzero` return symbols, so only a branch on a value fails.
        _Mode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True),
        patch.object(torch.utils, "swap_tensors", _replace_weight),
        # This initialiser samples until it likes the values.
        patch.object(nn.init, "_no_grad_trunc_normal_", lambda tensor, *_, **__: tensor),
        # A lazy module's placeholder cannot be fake, so it is real and empty until it gets its shape.
        patch.object(UninitializedParameter, "__new__", _on_real_tensors(UninitializedParameter.__new__)),
        patch.object(UninitializedBuffer, "__new__", _on_real_tensors(UninitializedBuffer.__new__)),
        patch.object(UninitializedTensorMixin, "materialize", _materialize),
        warnings.catch_warnings(),
    ):
        # `deepcopy` asks for it, and users can do nothing about that.
        warnings.filterwarnings("ignore", "Accessing the data pointer", module="torch")
        yield


def _replace_weight(old: FakeTensor, new: FakeTensor) -> None:
    """`Module.to` swaps fake weights, which PyTorch refuses because the mode refers to them weakly."""
    old.data = new
    old.fake_device = new.fake_device


def _on_real_tensors(function: Any) -> Any:
    return staticmethod(unset_fake_temporarily()(function))


def _materialize(lazy: Tensor, shape: Any, device: Any = None, dtype: Any = None) -> None:
    weight = torch.empty(shape, device=device or lazy.device, dtype=dtype or lazy.dtype)
    if isinstance(lazy, UninitializedParameter):
        weight = nn.Parameter(weight, lazy.requires_grad)
    lazy.__class__, lazy.__dict__ = FakeTensor, dict(vars(weight))
    torch._C._swap_tensor_impl(lazy, weight)
