"""Loads vLLM's Phi-4 audio tower without vLLM: its two files are plain PyTorch but for one function."""

import builtins
import zipfile
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from auricle.errors import SetupError

_PACKAGE = "vllm.model_executor.models"


def load_tower_code(source: str | Path | None = None) -> ModuleType:
    """vLLM's `phi4mm_audio`, from a wheel, a folder that holds `vllm/`, or else the installed package.

    Nothing enters `sys.modules`, so several versions can be loaded side by side.
    """
    root = _open(source)
    known: dict[str, Any] = {
        "vllm.utils.torch_utils": SimpleNamespace(async_tensor_h2d=lambda data, device: data.to(device))
    }

    def import_known(name: str, *args: Any, **kwargs: Any) -> Any:
        return known[name] if name in known else builtins.__import__(name, *args, **kwargs)

    for name in (f"{_PACKAGE}.phi4mm_utils", f"{_PACKAGE}.phi4mm_audio"):
        file = root / f"{name.replace('.', '/')}.py"
        if not file.is_file():
            raise SetupError(f"vLLM's audio tower is not there: {file} does not exist.")
        known[name] = module = ModuleType(name)
        vars(module).update(__file__=str(file), __builtins__={**vars(builtins), "__import__": import_known})
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    return module


def build_tower(config: dict[str, Any], source: str | Path | None = None) -> nn.Module:
    """vLLM's `AudioEmbedding` for an official config.json, with untrained weights."""
    tower = load_tower_code(source).AudioEmbedding
    return tower(SimpleNamespace(**config), **config["embd_layer"]["audio_embd_layer"]).eval()


def _open(source: str | Path | None) -> Path | zipfile.Path:
    if source is not None:
        return zipfile.Path(source) if zipfile.is_zipfile(source) else Path(source)
    installed = find_spec("vllm")
    if installed is None or installed.origin is None:
        raise SetupError(
            "vLLM is not installed; name its wheel, which `pip download --no-deps vllm` fetches."
        )
    return Path(installed.origin).parents[1]
