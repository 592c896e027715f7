"""What an operator chooses at start-up: how the model runs, and how much one request may ask."""

import os
import re
from dataclasses import dataclass, field, fields
from typing import Literal, get_args

from auricle.errors import SetupError
from auricle.sizes import GiB, MiB

DType = Literal["auto", "float32", "bfloat16", "float16", "int8"]
LoadFormat = Literal["auto", "safetensors", "dummy"]


@dataclass(frozen=True)
class EngineOptions:
    device: str = "auto"
    dtype: DType = "auto"
    max_memory_bytes: int | None = None
    gpu_memory_utilization: float | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    load_format: LoadFormat = "auto"
    enforce_eager: bool = False
    """Run decode steps without CUDA graphs."""
    full_window: bool = False
    """Compute every row of Whisper's 30 s, as the reference does, and not a sample of the silent ones."""
    speech_adapter: str | None = None
    """A folder with a Phi-4 speech adapter, to use in place of the checkpoint's own."""
    host_share: float = 1.0
    """Of the host's memory and cores, where replicas divide them."""
    hosting_bytes: int = 0
    """What the front process holds for whatever hosts it, such as Ray."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise SetupError(f"The device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")
        for name, choices in (("dtype", get_args(DType)), ("load_format", get_args(LoadFormat))):
            if getattr(self, name) not in choices:
                raise SetupError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise SetupError("gpu_memory_utilization must be above 0 and at most 1.")
        for name in ("max_memory_bytes", "max_model_len", "max_num_seqs"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise SetupError(f"{name} must be positive.")


def _number_from_environment(name: str) -> float | None:
    text = os.environ.get(name)
    try:
        return float(text) if text else None
    except ValueError:
        raise SetupError(f"{name} must be a number, not {text!r}.") from None


def _default_upload_bytes() -> int:
    megabytes = _number_from_environment("VLLM_MAX_AUDIO_CLIP_FILESIZE_MB")
    return 2 * GiB if megabytes is None else int(megabytes * MiB)


def _default_audio_s() -> float:
    seconds = _number_from_environment("VLLM_MAX_AUDIO_DECODE_DURATION_S")
    return 12 * 3600 if seconds is None else seconds


@dataclass(frozen=True)
class Limits:
    """Each is enforced while reading, and on every interface alike."""

    max_upload_bytes: int = field(default_factory=_default_upload_bytes)
    max_audio_s: float = field(default_factory=_default_audio_s)
    max_json_bytes: int = 128 * MiB
    max_spool_bytes: int = 16 * GiB
    """Disk for all uploads and decoded samples together."""
    max_clips: int = 64
    max_choices: int = 16
    max_stop_strings: int = 16
    max_top_logprobs: int = 20

    def __post_init__(self) -> None:
        for limit in fields(self):
            if not getattr(self, limit.name) >= 0:
                raise SetupError(f"{limit.name} must not be negative.")
