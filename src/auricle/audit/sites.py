"""Which source line, and which submodule, is running now."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from auricle.audit.tracer import Site, Tracer

_TORCH = f"{Path(torch.__file__).parent}/"
_AUDIT = f"{Path(__file__).parent}/"


def is_callers_code(file: str) -> bool:
    return not file.startswith((_TORCH, _AUDIT, "<frozen "))


class Locator:
    """Called by a `Tracer` for each allocation."""

    def __init__(self, root: nn.Module) -> None:
        self._names = {id(module): name for name, module in root.named_modules()}
        self._running = [""]

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Global hooks, since hooks on a module would change it, and turn off some of its fast paths.
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def __call__(self) -> Site:
        """The innermost line outside PyTorch; for a model of stock layers alone, the layer's own line."""
        frame: FrameType | None = sys._getframe()
        in_torch = None
        while frame and frame.f_code is not Tracer.run.__code__:
            if is_callers_code(frame.f_code.co_filename):
                return self._site(frame)
            if not in_torch and frame.f_code.co_filename.startswith(_TORCH):
                in_torch = frame
            frame = frame.f_back
        return self._site(in_torch) if in_torch else Site()

    def _site(self, frame: FrameType) -> Site:
        return Site(frame.f_code.co_filename, frame.f_lineno, self._running[-1])

    def _enter(self, module: nn.Module, *_: object) -> None:
        self._running.append(self._names.get(id(module), self._running[-1]))

    def _leave(self, *_: object) -> None:
        self._running.pop()
