"""The chain of Python references that keeps a storage alive.

The search runs no code of the objects that it meets: no properties, no `__getattr__`, no `__iter__`.
"""

import gc
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import Node

from auricle.audit.tracer import Allocation, storage_key, tensors_in

_DEAD_ENDS = (str, bytes, int, float, type(None), ModuleType, FakeTensorMode)

Edge = tuple[str, Any]
"""What to append to a path, and the object that it then names."""


@dataclass(frozen=True)
class Holder:
    path: str
    """Such as `module.layers.0.cache['keys'][3]`."""
    bounded: bool = False
    """The path leads through a deque with a `maxlen`, so it cannot fill for ever."""


def find_holders(wanted: Mapping[int, Allocation], roots: Mapping[str, object]) -> dict[int, Holder]:
    """By storage key, the shortest path from the first root that has one, or else from a class or global."""
    search = _Search(wanted.keys())
    search.roots.extend(roots.items())
    files = {allocation.site.file for allocation in wanted.values()}
    namespaces = [_attributes(module) for module in list(sys.modules.values()) if _is(module, ModuleType)]
    # The files that made the tensors are the likeliest to keep them, which saves a walk of the whole heap.
    for candidates in ([names for names in namespaces if names.get("__file__") in files], namespaces):
        if not search.done:
            for namespace in candidates:
                search.add_globals(namespace)
        with torch._C.DisableTorchFunction():
            while search.roots and not search.done:
                search.walk(*search.roots.popleft())
    return search.found


class _Namespace:
    """A module's globals, whose entries are written as attributes."""

    def __init__(self, variables: dict[str, object]) -> None:
        self.__dict__ = variables


class _Search:
    """Classes and globals lead to everything, so they are not followed, but queued as roots of their own."""

    def __init__(self, keys: Collection[int]) -> None:
        self.roots: deque[Edge] = deque()
        self.found: dict[int, Holder] = {}
        self._keys = keys
        # Holding each object keeps its id unique: autograd nodes are made anew on each access.
        self._seen: dict[int, object] = {}

    @property
    def done(self) -> bool:
        return len(self.found) == len(self._keys)

    def add_globals(self, variables: dict[str, Any]) -> None:
        if self._is_new(variables):
            self.roots.append((str(variables.get("__name__")), _Namespace(variables)))

    def walk(self, name: str, root: object) -> None:
        queue: deque[tuple[Holder, Any]] = deque([(Holder(name), root)])
        while queue and not self.done:
            holder, value = queue.popleft()
            if (key := _key(value)) in self._keys:
                self.found.setdefault(key, holder)
            if type(value) is FunctionType:
                self.add_globals(value.__globals__)
            bounded = holder.bounded or (_is(value, deque) and value.maxlen is not None)
            for step, child in _edges(value):
                if _is(child, _DEAD_ENDS) or not self._is_new(child):
                    continue
                if _is(child, type):
                    self.roots.append((child.__name__, child))
                else:
                    queue.append((Holder(holder.path + step, bounded), child))

    def _is_new(self, value: object) -> bool:
        new = id(value) not in self._seen
        self._seen[id(value)] = value
        return new


def _is(value: object, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def _key(value: Any) -> int:
    """0 if the value is not a handle of a storage."""
    if _is(value, UntypedStorage):
        return value._cdata
    return next(map(storage_key, tensors_in(value)), 0) if _is(value, Tensor) else 0


def _edges(value: Any) -> Iterator[Edge]:
    """Those with the best names come first."""
    attributes = dict(_attributes(value))
    if _is(value, nn.Module):
        for registry in ("_modules", "_parameters", "_buffers"):
            attributes = attributes.pop(registry, {}) | attributes
    yield from ((f".{name}", child) for name, child in attributes.items())
    if type(value) is FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((f".<closure {name}>", cell) for name, cell in cells)
        yield from ((".__defaults__", value.__defaults__), (".__kwdefaults__", value.__kwdefaults__))
        return
    yield from _items(value)
    yield from _slots(value)
    yield from _native_edges(value)
    # All the rest: sets, cells, bound methods, `lru_cache`, generators, the class.
    yield from (("", child) for child in gc.get_referents(value))


def _attributes(value: object) -> dict[str, Any]:
    if type(value) is threading.local:
        return vars(value)
    with suppress(AttributeError, TypeError):
        return object.__getattribute__(value, "__dict__")
    return {}


def _items(value: Any) -> Iterator[Edge]:
    if _is(value, dict):
        yield from ((f"[{_key_text(key)}]", child) for key, child in list(dict.items(value)))
    for sequence in (list, tuple, deque):
        if _is(value, sequence):
            yield from ((f"[{index}]", child) for index, child in enumerate(list(sequence.__iter__(value))))


def _key_text(key: Any) -> str:
    if _is(key, tuple):
        return ", ".join(map(_key_text, key))
    plain = (str, int, float, bool, type(None), torch.dtype, torch.device)
    return repr(key) if type(key) in plain else f"<{type(key).__name__}>"


def _slots(value: object) -> Iterator[Edge]:
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError, TypeError):
                        yield f".{name}", slot.__get__(value)


def _native_edges(value: Any) -> Iterator[Edge]:
    """References that the garbage collector cannot see. A whole autograd graph is named by its last node."""
    if _is(value, Tensor):
        yield (".grad", value.grad) if value.is_leaf else (".grad_fn", value.grad_fn)
    elif _is(value, Node):
        yield from (("", node) for node, _ in value.next_functions)
        for name in dir(value):
            if name.startswith(("_saved_", "saved_tensors", "variable")):
                # Raised for a tensor that a backward pass has freed.
                with suppress(RuntimeError):
                    yield "", getattr(value, name)
    elif _is(value, getattr(sys.modules.get("numpy"), "ndarray", ())):
        yield "", value.base
