"""A dispatch mode that logs when each tensor storage is made and freed, on real or fake tensors."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from auricle.errors import AuricleError

# The fast paths of `nn.TransformerEncoderLayer` and `nn.MultiheadAttention`.
_WHOLE_LAYERS = (
    torch.ops.aten._transformer_encoder_layer_fwd.default,
    torch.ops.aten._native_multi_head_attention.default,
)


class UnboundedShape(AuricleError):
    """A fake tensor's size depends on values, and nothing limits it."""


@dataclass(frozen=True)
class Site:
    """Where a tensor was made."""

    file: str = ""
    line: int = 0
    module: str = ""
    """The path of the innermost module that was running, such as `layers.0.attn`."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "the caller"


@dataclass(eq=False, slots=True)
class Allocation:
    """One storage, however many views share it."""

    device: str
    num_bytes: int
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    site: Site


Event = tuple[Allocation, int]
"""An allocation with the change in live bytes: positive when it is made, negative when it is freed."""


class Tracer(TorchDispatchMode):
    """Sees the operations of the thread that enters it, and goes on noting frees after it is left.

    Tensors that existed before, and scratch memory inside one kernel, are not counted.
    """

    supports_higher_order_operators = True

    def __init__(self, locate: Callable[[], Site] = Site) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.live: dict[int, Allocation] = {}
        """By `storage_key`."""
        self._watchers: dict[int, weakref.ref[UntypedStorage]] = {}
        self._locate = locate

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # True would import the whole compiler at the first operation.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (kernel := _kernel_to_enter(func, args)) is not None:
            with self:
                return func._op_dk(kernel, *args, **kwargs)
        # `torch.tensor` and `from_numpy` allocate first, and then announce the tensor as a view of itself.
        announced = func is torch.ops.aten.lift_fresh.default
        if getattr(func, "is_view", False) and not announced:
            return func(*args, **kwargs)
        given = () if announced else tensors_in((args, kwargs))
        before = {storage_key(tensor): storage_bytes(tensor) for tensor in given}
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if before.get(storage_key(tensor)) != storage_bytes(tensor):
                self.track(tensor, func.__name__.partition(".")[0])
        return result

    def run(self, call: Callable[[], object]) -> set[Allocation]:
        """Traces the call and drops its result. Returns what only that result held."""
        with self:
            result = call()
        alive = self.live.copy()
        del result
        return set(alive.values()) - set(self.live.copy().values())

    def track(self, tensor: Tensor, op: str) -> None:
        """Counts the tensor's storage from now until it is freed. A resized storage replaces itself."""
        key, num_bytes = storage_key(tensor), storage_bytes(tensor)
        if not num_bytes or (key in self.live and self.live[key].num_bytes == num_bytes):
            return
        self._free(key)
        shape = tuple(map(_upper_bound, tensor.shape)) if not tensor.is_nested else ()
        made = Allocation(str(tensor.device), num_bytes, op, shape, tensor.dtype, self._locate())
        self.live[key] = made
        self._watchers[key] = weakref.ref(tensor.untyped_storage(), lambda _: self._free(key))
        self.events.append((made, num_bytes))

    def survivors(self) -> dict[int, Allocation]:
        """What is still alive, without the garbage that only a reference cycle holds."""
        if self.live:
            gc.collect()
        return self.live.copy()

    def _free(self, key: int) -> None:
        if freed := self.live.pop(key, None):
            del self._watchers[key]
            self.events.append((freed, -freed.num_bytes))


@dataclass(frozen=True)
class Usage:
    """Bytes of the tensors that one call made. Weights and inputs, made before it, are in none of these."""

    peak_bytes: int
    """The most that were alive at once."""
    workspace_bytes: int
    """The same, leaving out the tensors that the call returned."""
    retained_bytes: int
    """Still alive once the result is dropped."""


def measure(call: Callable[[], object], device: str | None = None) -> Usage:
    """Runs `call` once, in the caller's grad mode. `device` ("cpu", "cuda:0") counts that device alone."""
    tracer = Tracer()
    outputs = tracer.run(call)
    events = [event for event in tracer.events if device in (None, event[0].device)]
    return Usage(
        peak_bytes=peak_bytes(events),
        workspace_bytes=peak_bytes(event for event in events if event[0] not in outputs),
        retained_bytes=sum(a.num_bytes for a in tracer.survivors().values() if device in (None, a.device)),
    )


def live_bytes(events: Iterable[Event]) -> list[int]:
    """Item `i` is the total after `i` events."""
    return list(accumulate((change for _, change in events), initial=0))


def peak_bytes(events: Iterable[Event]) -> int:
    return max(live_bytes(events))


def tensors_in(value: object) -> Iterator[Tensor]:
    """Those in nested lists, tuples and dicts. Sparse and oneDNN tensors have no storage to count."""
    if isinstance(value, Tensor):
        if torch._C._has_storage(value):
            yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def storage_key(tensor: Tensor) -> int:
    """The same for all views of a storage, and unique while it lives. Fake tensors have no address."""
    return tensor.untyped_storage()._cdata


def storage_bytes(tensor: Tensor) -> int:
    return _upper_bound(tensor.untyped_storage().nbytes())


def _upper_bound(size: int | torch.SymInt) -> int:
    """A fake `x[mask]` has a symbolic size, and counts as if the mask chose everything."""
    if isinstance(size, int):
        return size
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    if not bound.is_Integer:
        raise UnboundedShape("The size of a tensor depends on the values of another.")
    return int(bound)


def _kernel_to_enter(func: object, args: Any) -> DispatchKey | None:
    """For an operation that is a sequence of others. Taken whole, it could hide an attention matrix."""
    if func in _WHOLE_LAYERS and args[0].device.type == "cpu" and not args[0].is_nested:
        return DispatchKey.CPU
    return DispatchKey.CompositeImplicitAutograd if _is_composite(func) else None


@cache
def _is_composite(func: object) -> bool:
    """Autograd takes these apart before a mode sees them, but inference mode does not."""
    if not isinstance(func, OpOverload) or not torch._C._dispatch_has_kernel(func.name()):
        return False
    kernels = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU", "CUDA")
    composite, *own = (torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), k) for k in kernels)
    return composite and not any(own)
