"""transformers' own Phi-4-multimodal, the reference and a peer, at the sizes of an official config.json."""

from typing import Any

import torch
from transformers import Phi4MultimodalConfig, Phi4MultimodalForCausalLM

from auricle.models.weights import DummyWeights

_SAME_NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rms_norm_eps",
    "tie_word_embeddings",
)


def native_config(config: dict[str, Any], audio_token_id: int = 200011) -> Phi4MultimodalConfig:
    """The vision tower, which speech never runs, is cut to almost nothing."""
    audio = config["audio_processor"]["config"]
    rope = {name: config[name] for name in ("rope_theta", "partial_rotary_factor")}
    rope["factor"] = config["max_position_embeddings"] / config["original_max_position_embeddings"]
    return Phi4MultimodalConfig(
        **{name: config[name] for name in _SAME_NAMES},
        rope_parameters={**config["rope_scaling"], **rope, "rope_type": "longrope"},
        bos_token_id=None,
        eos_token_id=[0],
        pad_token_id=None,
        vision_config={
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        },
        audio_config={
            "hidden_size": audio["attention_dim"],
            "ext_pw_out_channel": audio["attention_dim"],
            "depthwise_separable_out_channel": audio["attention_dim"],
            "intermediate_size": audio["linear_units"],
            "num_blocks": audio["num_blocks"],
            "num_attention_heads": audio["attention_heads"],
            "kernel_size": audio["kernel_size"],
            "time_reduction": audio["time_reduction"],
            "nemo_conv_channels": audio["nemo_conv_settings"]["conv_channels"],
            "bias_max_distance": audio["relative_attention_bias_args"]["t5_bias_max_distance"],
            "audio_token_id": audio_token_id,
        },
    )


def dummy_model(config: dict[str, Any], dtype: torch.dtype) -> Phi4MultimodalForCausalLM:
    """On the CPU with random weights, without the minutes that its own initialisation takes at full size."""
    with torch.device("meta"):
        model = Phi4MultimodalForCausalLM(native_config(config)).eval()
    tied = ["lm_head.weight"] if config["tie_word_embeddings"] else []
    weights, shapes = (
        DummyWeights(),
        {name: t.shape for name, t in model.state_dict().items() if name not in tied},
    )
    state = {name: weights.take(name, *shape).to(dtype) for name, shape in shapes.items()}
    model.load_state_dict(state | dict.fromkeys(tied, state["model.embed_tokens.weight"]), assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # Its tables are in no state dict.
    return model
