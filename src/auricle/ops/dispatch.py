"""Sends an operation to its Triton twin where there is one to run."""

import os
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from auricle.errors import SetupError

Operation = TypeVar("Operation", bound=Callable[..., Any])


def has_kernel(reference: Operation) -> Operation:
    """Marks `ops.X.f` as having the twin `ops.kernels.X.f`, chosen when the first argument is on a GPU.

    Under TRITON_INTERPRET=1 the twin runs on a CPU too, which tests whole models through the kernels.
    The reference stays reachable as `f.__wrapped__`.
    """

    @cache
    def kernel() -> Callable[..., Any]:
        module = reference.__module__.replace(".ops.", ".ops.kernels.")
        if not interpreted:
            require_triton()
        return getattr(import_module(module), reference.__name__)

    interpreted = os.environ.get("TRITON_INTERPRET") == "1"

    @wraps(reference)
    def operation(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        # A traced tensor is of a subclass, and has no memory for a kernel to read.
        if not (interpreted or first.is_cuda) or type(first) is not Tensor:
            return reference(first, *args, **kwargs)
        with torch.cuda.device_of(first):  # Triton launches on the current device, wherever the tensors are.
            return kernel()(first, *args, **kwargs)

    return cast(Operation, operation)


def require_triton() -> None:
    """Triton builds its bindings to the driver on first use, which a slim image lacks the tools for."""
    try:
        import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        raise SetupError(
            "A GPU needs Triton, which comes with PyTorch on Linux, and Triton needs a C compiler and "
            "Python's headers (on Debian, gcc and python3-dev). Install them, or use the CPU. "
            f"Triton failed to start: {error}"
        ) from error
