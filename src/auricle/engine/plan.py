"""Where every byte goes. `planner` works it out; the limits, the scheduler and warm-up all read it."""

from dataclasses import dataclass

from auricle.hardware import Hardware, Precision
from auricle.sizes import MiB

# What CUDA takes of a card outside PyTorch's allocator: the context, kernels' code and library handles.
CUDA_CONTEXT_BYTES = 640 * MiB


@dataclass(frozen=True)
class StepBudget:
    """The most that one step may hold. The scheduler keeps to it, and warm-up runs it."""

    sequences: int
    tokens: int
    encoder_rows: int
    sampled_rows: int
    """Logits exist for this many sequences at a time."""


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    precision: Precision
    step: StepBudget
    num_pages: int
    page_bytes: int
    context_tokens: int
    """The longest sequence, prompt and output together."""
    graph_sizes: tuple[int, ...]
    """Batch sizes whose decode step is a CUDA graph, ascending. Empty on a CPU."""
    num_decoders: int
    decoder_bytes: int
    queue_bytes: int
    """Host memory for requests: bodies, buffers and answers."""
    spool_bytes: int
    limit_bytes: int
    """What the plan had to fit in: on a GPU the device's parts, on a CPU all parts."""
    device_parts: dict[str, int]
    """Bytes by purpose. On a CPU the device is the engine's process."""
    host_parts: dict[str, int]

    @property
    def device_bytes(self) -> int:
        return sum(self.device_parts.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host_parts.values())

    @property
    def limited_bytes(self) -> int:
        """The bytes that count against `limit_bytes`."""
        return self.device_bytes + (0 if self.precision.is_cuda else self.host_bytes)
