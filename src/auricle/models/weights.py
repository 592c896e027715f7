"""Where a network takes its tensors from: safetensors files, or a seeded generator."""

import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from auricle.errors import SetupError


class Weights(Protocol):
    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor of that name and shape, on the CPU and in its stored type. The caller owns it."""

    def __contains__(self, name: str) -> bool: ...


class StoredWeights:
    def __init__(self, files: Iterable[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    # Fine-tunes saved under activation checkpointing carry the wrapper in their names.
                    for stored in file.keys():  # noqa: SIM118
                        self._places[stored.replace("_checkpoint_wrapped_module.", "")] = (path, stored)
            except SafetensorError as error:
                raise SetupError(f"{path.name} is damaged or cut off: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._places:
            raise SetupError(f"The checkpoint has no tensor {name}.")
        path, stored = self._places[name]
        # Mapped for one tensor at a time: pages of a mapping count as resident until it is closed.
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(stored).clone()
        if tensor.shape != shape:
            raise SetupError(f"The tensor {name} is {list(tensor.shape)}; the config implies {list(shape)}.")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise SetupError(f"The tensor {name} is {tensor.dtype}; quantised checkpoints are not supported.")
        return tensor


class DummyWeights:
    """Random bfloat16 tensors, the same for a name on every run, scaled so that activations stay finite."""

    def __init__(self) -> None:
        # Drawing billions of numbers takes minutes on a CPU, so tensors are cut from a ring of them.
        self._ring = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        count = math.prod(shape)
        ring = self._ring.roll(zlib.crc32(name.encode()) % len(self._ring))[:count]
        if len(shape) > 1:
            ring = ring * 0.5 * math.prod(shape[1:]) ** -0.5
        else:
            ring = ring * 0.02 + name.endswith(("weight", "invstd"))
        ring = ring.bfloat16()
        return torch.cat([ring] * (count // len(ring)) + [ring[: count % len(ring)]]).view(shape)
