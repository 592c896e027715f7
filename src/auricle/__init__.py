"""Speech inference with memory planned before the first request."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `auricle --help` and the decoder processes start without PyTorch.
_HOMES = {
    "load": "auricle.api.model",
    "Model": "auricle.api.model",
    "Segment": "auricle.api.transcript",
    "Word": "auricle.api.transcript",
    "Limits": "auricle.options",
    "accelerate": "auricle.integrations.accelerate",
    "attention_maps": "auricle.integrations.attention",
    "AuricleError": "auricle.errors",
    "InvalidRequest": "auricle.errors",
    "BadAudio": "auricle.errors",
    "TooLarge": "auricle.errors",
    "Overloaded": "auricle.errors",
    "EngineError": "auricle.errors",
    "SetupError": "auricle.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'auricle' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
