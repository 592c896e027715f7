"""What `auricle bench gpu` runs on, and the form of its results."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from auricle.bench.full_size import PHI4_CONFIG, WHISPER_CONFIG
from auricle.bench.gpu_limits import Ceilings
from auricle.hardware import Precision

OURS = "auricle"
ACCELERATED = "auricle.accelerate"


@dataclass(frozen=True)
class Workload:
    phi4: dict[str, Any] = field(default_factory=lambda: PHI4_CONFIG)
    whisper: dict[str, Any] = field(default_factory=lambda: WHISPER_CONFIG)
    time_scale: float = 1.0
    """Multiplies the length of every clip for Phi-4, and of every answer."""
    clips: int = 64
    concurrent: int = 384
    peer_batches: tuple[int, ...] = (16, 64, 128, 256, 512)
    repeats: int = 7
    ceiling_side: int = 8192

    @classmethod
    def tiny(cls) -> "Workload":
        """Shows that the benchmark runs. Its figures mean nothing."""
        phi4 = copy.deepcopy(PHI4_CONFIG)
        phi4 |= {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 1}
        phi4 |= {"num_attention_heads": 1, "num_key_value_heads": 1}
        audio = phi4["audio_processor"]["config"]
        audio |= dict.fromkeys(("attention_dim", "depthwise_seperable_out_channel", "ext_pw_out_channel"), 32)
        audio |= {"attention_heads": 2, "linear_units": 32, "num_blocks": 1}
        audio["nemo_conv_settings"] = {"conv_channels": 8}
        whisper = WHISPER_CONFIG | {"vocab_size": 512, "d_model": 32, "max_source_positions": 100}
        for side in ("encoder", "decoder"):
            whisper |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
        return cls(
            phi4, whisper, 0.05, clips=4, concurrent=3, peer_batches=(1, 2), repeats=1, ceiling_side=128
        )

    def tokens(self, count: int) -> int:
        return max(2, round(count * self.time_scale))


@dataclass(frozen=True)
class Setup:
    work: Workload
    precision: Precision
    ceilings: Ceilings
    vllm_source: Path | None

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision.activations)


@dataclass(frozen=True)
class Result:
    row: str
    runner: str
    value: float | None
    """None where it could not be measured; `note` then says why."""
    unit: str = "ms"
    limit: float | None = None
    """The best value that the measured ceilings allow."""
    audio_s: float | None = None
    workspace_bytes: int | None = None
    note: str = ""

    def speed_over(self, other: float | None) -> float | None:
        """How many times as fast as that value this one is."""
        if not self.value or not other:
            return None
        return other / self.value if self.unit == "ms" else self.value / other
