"""The entry point that vLLM calls in each of its processes, whatever the model. It imports nothing heavy."""

import logging
import re

ARCHITECTURE = "Phi4MMForCausalLM"
_BUILT_IN = "vllm.model_executor.models.phi4mm"
_OURS = "auricle.integrations.vllm_model"
_KNOWN_FROM, _KNOWN_BEFORE = (0, 31), (1, 0)

# vLLM gives handlers only to loggers below its own.
logger = logging.getLogger("vllm.auricle")


def register() -> None:
    """Names our class, which vLLM imports only to load Phi-4-multimodal. Never raises."""
    try:
        import vllm

        version = tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))
        if not _KNOWN_FROM <= version < _KNOWN_BEFORE:
            return stand_aside(f"it does not know vLLM {vllm.__version__}")
        current = getattr(vllm.ModelRegistry.models[ARCHITECTURE], "module_name", None)
        if current == _BUILT_IN:
            vllm.ModelRegistry.register_model(ARCHITECTURE, f"{_OURS}:{ARCHITECTURE}")
        elif current != _OURS:
            stand_aside("another class is registered for the model")
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        stand_aside(f"vLLM's model registry has changed ({error!r})")


def stand_aside(reason: str) -> None:
    logger.warning("Auricle leaves Phi-4-multimodal's audio encoder as it is: %s.", reason.rstrip("."))
