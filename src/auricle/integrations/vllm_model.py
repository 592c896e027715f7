"""The class that the plugin registers: ours where vLLM has all that it builds on, or else vLLM's own."""

import inspect

from vllm.model_executor.models import phi4mm

from auricle.integrations.vllm_plugin import stand_aside

_OVERRIDDEN = {
    ("Phi4MMForCausalLM", "__init__"): ["self", "vllm_config", "prefix"],
    ("Phi4MMForCausalLM", "embed_multimodal"): ["self", "kwargs"],
    ("Phi4MMForCausalLM", "_process_audio_input"): ["self", "audio_input", "audio_projection_mode"],
    ("Phi4MMDummyInputsBuilder", "get_dummy_mm_data"): ["self", "seq_len", "mm_counts", "mm_options"],
    ("Phi4MMDummyInputsBuilder", "_get_dummy_audios"): ["self", "length", "num_audios", "overrides"],
}

try:
    for (owner, method), parameters in _OVERRIDDEN.items():
        if list(inspect.signature(getattr(getattr(phi4mm, owner), method)).parameters) != parameters:
            raise TypeError(f"{owner}.{method} takes other arguments")
    from auricle.integrations.vllm_phi4 import Phi4MMForCausalLM
except (ImportError, AttributeError, TypeError) as error:
    stand_aside(f"this vLLM's model has changed ({error})")
    Phi4MMForCausalLM = phi4mm.Phi4MMForCausalLM  # type: ignore[misc]
