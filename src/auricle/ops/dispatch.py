"""Sends an operation to its Triton twin where there is one to run."""

import os
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, TypeVar, cast

from torch import Tensor

Operation = TypeVar("Operation", bound=Callable[..., Any])


def has_kernel(reference: Operation) -> Operation:
    """Marks `ops.X.f` as having the twin `ops.kernels.X.f`, chosen when the first argument is on a GPU.

    Under TRITON_INTERPRET=1 the twin runs on a CPU too, which tests whole models through the kernels.
    The reference stays reachable as `f.__wrapped__`.
    """

    @cache
    def kernel() -> Callable[..., Any]:
        module = reference.__module__.replace(".ops.", ".ops.kernels.")
        return getattr(import_module(module), reference.__name__)

    interpreted = os.environ.get("TRITON_INTERPRET") == "1"

    @wraps(reference)
    def operation(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (kernel() if interpreted or first.is_cuda else reference)(first, *args, **kwargs)

    return cast(Operation, operation)
