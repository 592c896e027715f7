"""Where every byte goes, worked out from the config before anything is loaded."""

from dataclasses import dataclass

from auricle.hardware import Hardware, Precision


@dataclass(frozen=True)
class StepBudget:
    """The most that one step may hold. The scheduler keeps to it, and warm-up runs it."""

    sequences: int
    tokens: int
    encoder_rows: int


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    precision: Precision
    step: StepBudget
    num_pages: int
    context_tokens: int
    """The longest sequence, prompt and output together."""
    graph_sizes: tuple[int, ...]
    """Batch sizes whose decode step is a CUDA graph, ascending. Empty on a CPU."""
    num_decoders: int
    queue_bytes: int
    """Host memory for requests: bodies, buffers and answers."""
    spool_bytes: int
    device_parts: dict[str, int]
    """Bytes by purpose. On a CPU the device is the engine's process."""
    host_parts: dict[str, int]
