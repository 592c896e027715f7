"""The device that a plan is made for, and the number formats used on it."""

from dataclasses import dataclass
from typing import Literal

FloatType = Literal["float32", "bfloat16", "float16"]
FLOAT_BYTES: dict[FloatType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Hardware:
    device: str
    """`cpu` or `cuda:N`."""
    name: str
    total_bytes: int
    """The card's memory, or on a CPU the host's."""
    free_bytes: int
    host_bytes: int
    """The host's memory, within the cgroup's limit."""
    cores: int
    """Those that this process may really use."""
    fast_bfloat16: bool
    """The device multiplies bfloat16 natively."""
    runtime_bytes: int
    """Resident host memory of a process that has only imported PyTorch: far more for a CUDA build."""

    @property
    def is_cuda(self) -> bool:
        return self.device.startswith("cuda")


@dataclass(frozen=True)
class Precision:
    device: str
    activations: FloatType
    """Also the type of every weight that is not int8."""
    cache: FloatType
    int8: bool = False
    """Linear layers hold int8 weights and quantise their input row by row."""

    @property
    def is_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def activation_bytes(self) -> int:
        return FLOAT_BYTES[self.activations]

    @property
    def linear_bytes(self) -> int:
        return 1 if self.int8 else self.activation_bytes

    def __str__(self) -> str:
        return "int8" if self.int8 else self.activations
