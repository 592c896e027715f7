"""Tensors that have a shape, a type and a device, but no memory and no values.

PyTorch means them for tracing a model that already exists. Building one from them, as users' code does
here, takes the few substitutions below.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.nn.parameter import (  # type: ignore[attr-defined]
    UninitializedBuffer,
    UninitializedParameter,
    UninitializedTensorMixin,
)


def _split_heads(qkv: Tensor, bias: Tensor, heads: int) -> tuple[Tensor, ...]:
    batch, rows, width = qkv.shape
    return qkv.new_empty(3, batch, heads, rows, width // 3 // heads).unbind()


# The steps of `nn.MultiheadAttention`'s fast path for which PyTorch has no shape rule.
_SHAPE_RULES: dict[object, Callable[..., object]] = {
    torch.ops.aten._transform_bias_rescale_qkv.default: _split_heads,
    torch.ops.aten._masked_softmax.default: lambda scores, *_: torch.empty_like(scores),
}


def _dispatch(mode: FakeTensorMode, func: Any, types: Any, args: Any, kwargs: Any) -> object:
    if func not in _SHAPE_RULES:
        return FakeTensorMode.dispatch(mode, func, types, args, kwargs)
    with mode:
        return _SHAPE_RULES[func](*args)


@cache
def _mode() -> FakeTensorMode:
    """One for the process: tensors that users' code has cached cannot be mixed with another mode's."""
    # Imported here: it takes a second, and the engine's warm-up measures real tensors only.
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # The ShapeEnv lets `.item()` and `nonzero` return symbols, so only a branch on a value fails.
    # A fallback kernel would learn a shape by running at full size on real zeros.
    mode = FakeTensorMode(
        shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True, allow_fallback_kernels=False
    )
    # Not a subclass, because operators such as flex_attention look their rules up by the mode's exact type.
    vars(mode)["dispatch"] = partial(_dispatch, mode)
    return mode


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Every tensor made inside is fake. Real ones from outside may be mixed in."""
    with (
        _mode(),
        # It logs a traceback for each error that it also raises.
        patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True),
        patch.object(torch.utils, "swap_tensors", _become),
        patch.object(Tensor, "__deepcopy__", _copy),
        # This initialiser samples until it likes the values.
        patch.object(nn.init, "_no_grad_trunc_normal_", lambda tensor, *_, **__: tensor),
        # `nn.TransformerEncoder` reads its mask to skip padding. The worst case is to skip none.
        patch.object(torch, "_nested_tensor_from_mask_left_aligned", lambda *_: False),
        # A lazy module's placeholder cannot be fake, so it is real and empty until it gets its shape.
        _on_real_tensors(UninitializedParameter, "__new__"),
        _on_real_tensors(UninitializedBuffer, "__new__"),
        _on_real_tensors(UninitializedTensorMixin, "__torch_function__"),
        patch.object(UninitializedTensorMixin, "materialize", _materialize),
    ):
        yield


def _become(old: Tensor, new: Tensor) -> None:
    """`Module.to` swaps fake weights, which PyTorch refuses because the mode refers to them weakly."""
    old.__class__, old.__dict__ = type(new), vars(old) | vars(new)
    torch._C._swap_tensor_impl(old, new)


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
    _become(lazy, weight)
