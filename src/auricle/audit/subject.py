"""The code under audit: loading it, building it, calling it, and saying why it failed."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from auricle.audit.holders import Holder, find_holders
from auricle.audit.sites import Locator, is_callers_code
from auricle.audit.tracer import Allocation, Tracer, storage_bytes, storage_key, tensors_in
from auricle.errors import AuricleError

Build = Callable[[int], tuple[Callable[..., Any], Any]]
"""From a size to `(module, args)`. `args` is a tuple, a list, a dict of keywords, or one argument."""

INPUT = "input"
"""Stands for the operation of a tensor that the caller made."""

# By name, since PyTorch keeps them in private modules that are slow to import.
_NEEDS_VALUES = {
    "GuardOnDataDependentSymNode",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "UnboundedShape",
}


class AuditError(AuricleError):
    """The audit could not be done, so it says nothing about the module's memory."""


def load_build(target: str) -> Build:
    """`target` is `FILE.py:FUNCTION`. The file may import its neighbours, as a script can."""
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not name:
        raise AuditError(f"Name the target as FILE.py:FUNCTION, not {target!r}.")
    path = Path(file).resolve()
    module_name = f"{path.stem}_audited" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(module_name, path)
    if not (path.is_file() and spec and spec.loader):
        raise AuditError(f"There is no file {file}.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    with _explained(f"Importing {file}", real=True):
        spec.loader.exec_module(module)
    if not callable(build := getattr(module, name, None)):
        raise AuditError(f"{file} has no function {name!r}.")
    return build


class Subject:
    """One module with its arguments at one size, and a tracer that follows it over all its calls."""

    def __init__(self, build: Build, size: int, real: bool) -> None:
        self.size, self._real = size, real
        label = f"{getattr(build, '__name__', 'The function')}({size})"
        with _explained(label, real):
            built = build(size)
        if not (isinstance(built, tuple | list) and len(built) == 2 and callable(built[0])):
            raise AuditError(f"{label} must return (module, args), with a module that can be called.")
        self._call, given = built
        if isinstance(given, Mapping):
            self._arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), dict(given)
        else:
            self._arguments = tuple(given) if isinstance(given, tuple | list) else (given,), {}
        self._owner = getattr(self._call, "__self__", self._call)
        self._module = self._owner if isinstance(self._owner, nn.Module) else nn.Module().eval()
        self._locator = Locator(self._module)
        self.tracer = Tracer(self._locator)

    def call(self) -> set[Allocation]:
        """Calls the module and returns its outputs' allocations.

        Each call gets new inputs, as each request would, so that a module that keeps them is found out.
        """
        copy = cache(Tensor.clone)  # An argument given twice stays one tensor: attention layers look.
        args, kwargs = tree_map_only(Tensor, copy, self._arguments)
        copy.cache_clear()
        for tensor in tensors_in((args, kwargs)):
            self.tracer.track(tensor, INPUT)
        hint = " The module is in training mode: is .eval() missing?" if self._module.training else ""
        with _explained(f"The call at size {self.size}", self._real, hint), self._locator.watching():
            return self.tracer.run(lambda: self._call(*args, **kwargs))

    def weights(self) -> dict[int, int]:
        """Bytes by storage key. A lazy module has them only after its first call."""
        made = [weight for weight in self._module.parameters() if not nn.parameter.is_lazy(weight)]
        return {storage_key(weight): storage_bytes(weight) for weight in tensors_in(made)}

    def holders(self, alive: Mapping[int, Allocation]) -> dict[Allocation, Holder]:
        """Leaves out what the call put into an argument, such as a cache object: that is an output."""
        found = find_holders(alive, {"module": self._owner, "<args>": self._arguments})
        unknown = Holder("(not reachable from Python)")
        holders = {allocation: found.get(key, unknown) for key, allocation in alive.items()}
        return {made: holder for made, holder in holders.items() if not holder.path.startswith("<args>")}


@contextmanager
def _explained(action: str, real: bool, values_hint: str = "") -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_callers_code(f.filename)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        if type(error).__name__ in _NEEDS_VALUES:
            message = f"{action} depends on a tensor's values{where}, and fake tensors have none: use --real."
            raise AuditError(message + values_hint) from error
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        message = f"{action} raised {type(error).__name__}{where}: {reason}"
        if "not linked with support for" in reason and not real:
            message += "; use a CUDA build of PyTorch (it needs no GPU), or 'meta' as the second device"
        elif not real:
            message += "; if it runs on real tensors, use --real"
        raise AuditError(f"{message}.") from error
