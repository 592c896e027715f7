"""Tensors that have a shape, a type and a device, but no memory and no values.

PyTorch means them for tracing a model that already exists. Building one from them, as users' code does
here, takes the few substitutions below.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, UninitializedTensorMixin


@cache
def _mode() -> FakeTensorMode:
    """One for the process: tensors that users' code has cached cannot be mixed with another mode's."""
    # Imported here: it takes a second, and the engine's warm-up measures real tensors only.
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # The ShapeEnv lets `.item()` and `nonzero` return symbols, so only a branch on a value fails.
    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Every tensor made inside is fake. Real ones from outside may be mixed in."""
    with (
        _mode(),
        # It logs a traceback for each error that it also raises.
        patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True),
        patch.object(torch.utils, "swap_tensors", _replace_weight),
        patch.object(Tensor, "__deepcopy__", _copy),
        # This initialiser samples until it likes the values.
        patch.object(nn.init, "_no_grad_trunc_normal_", lambda tensor, *_, **__: tensor),
        # A lazy module's placeholder cannot be fake, so it is real and empty until it gets its shape.
        _on_real_tensors(UninitializedParameter, "__new__"),
        _on_real_tensors(UninitializedBuffer, "__new__"),
        _on_real_tensors(UninitializedTensorMixin, "__torch_function__"),
        patch.object(UninitializedTensorMixin, "materialize", _materialize),
    ):
        yield


def _replace_weight(old: FakeTensor, new: FakeTensor) -> None:
    """`Module.to` swaps fake weights, which PyTorch refuses because the mode refers to them weakly."""
    old.data = new
    old.fake_device = new.fake_device


def _copy(tensor: Tensor, memo: object) -> Tensor:
    """PyTorch's own would copy the mode too, and the copy could then not be mixed with other tensors."""
    clone = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return nn.Parameter(clone, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else clone


def _on_real_tensors(cls: type, name: str) -> AbstractContextManager[object]:
    """Patches a static or class method so that it runs outside the mode."""
    method = vars(cls)[name]
    return patch.object(cls, name, type(method)(unset_fake_temporarily()(method.__func__)))


def _materialize(lazy: Tensor, shape: Any, device: Any = None, dtype: Any = None) -> None:
    weight = torch.empty(shape, device=device or lazy.device, dtype=dtype or lazy.dtype)
    if isinstance(lazy, UninitializedParameter):
        weight = nn.Parameter(weight, lazy.requires_grad)
    lazy.__class__, lazy.__dict__ = FakeTensor, dict(vars(weight))
    torch._C._swap_tensor_impl(lazy, weight)
