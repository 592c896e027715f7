"""The published sizes of Phi-4-multimodal-instruct's speech path, so that benchmarks need no download."""

import json
import tempfile
from pathlib import Path
from typing import Any

from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4.spec import Phi4Spec
from auricle.options import EngineOptions

PHI4_CONFIG: dict[str, Any] = {
    "model_type": "phi4mm",
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 0.75,
    "rope_theta": 10000.0,
    # The long factors span the published range. Their values have no bearing on time or memory.
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0] * 48,
        "long_factor": [47.77 ** (pair / 47) for pair in range(48)],
    },
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "speech_lora": {"r": 320, "lora_alpha": 640},
    "embd_layer": {"audio_embd_layer": {"projection_cls": "mlp"}},
    "audio_processor": {
        "name": "cascades",
        "config": {
            "activation": "swish",
            "attention_dim": 1024,
            "attention_heads": 16,
            "causal": True,
            "chunk_size": -1,
            "conv_activation": "swish",
            "conv_glu_type": "swish",
            "depthwise_seperable_out_channel": 1024,
            "dropout_rate": 0.0,
            "encoder_embedding_config": {"input_size": 80},
            "ext_pw_out_channel": 1024,
            "input_size": 80,
            "kernel_size": 3,
            "left_chunk": 18,
            "linear_units": 1536,
            "nemo_conv_settings": {"conv_channels": 1024},
            "num_blocks": 24,
            "relative_attention_bias_args": {"t5_bias_max_distance": 500, "type": "t5"},
            "time_reduction": 8,
        },
    },
}


def phi4_spec(config: dict[str, Any] = PHI4_CONFIG) -> Phi4Spec:
    with tempfile.TemporaryDirectory(prefix="auricle-") as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        return Phi4Spec.read(Checkpoint.open(folder), EngineOptions())
