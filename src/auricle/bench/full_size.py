"""The sizes of Phi-4-multimodal-instruct and Whisper large-v3-turbo, so that benchmarks need no download."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tokenizers import Tokenizer, models, pre_tokenizers

from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4.spec import Phi4Spec
from auricle.models.whisper.spec import WhisperSpec
from auricle.options import EngineOptions

S = TypeVar("S")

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

WHISPER_CONFIG: dict[str, Any] = {
    "model_type": "whisper",
    "vocab_size": 51866,
    "d_model": 1280,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "decoder_layers": 4,
    "decoder_attention_heads": 20,
    "decoder_ffn_dim": 5120,
    "num_mel_bins": 128,
    "max_source_positions": 1500,
    "max_target_positions": 448,
}
_CONTROLS = {
    "phi4mm": ("endoftext", "endoftext11", "assistant", "end", "user", "system"),
    "whisper": ("endoftext", "startoftranscript", "en", "transcribe", "nospeech", "notimestamps"),
}


def write_model(folder: Path, config: dict[str, Any]) -> Path:
    """All that `--load-format dummy` reads. Text is a token a byte, and every other id is a made-up word."""
    controls = [f"<|{name}|>" for name in _CONTROLS[config["model_type"]]]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"Ġw{index}" for index in range(len(pieces), config["vocab_size"] - len(controls))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(controls)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def phi4_spec(config: dict[str, Any] = PHI4_CONFIG) -> Phi4Spec:
    return _read(Phi4Spec.read, config)


def whisper_spec(config: dict[str, Any] = WHISPER_CONFIG) -> WhisperSpec:
    return _read(WhisperSpec.read, config)


def _read(read: Callable[[Checkpoint, EngineOptions], S], config: dict[str, Any]) -> S:
    with tempfile.TemporaryDirectory(prefix="auricle-") as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        return read(Checkpoint.open(folder), EngineOptions())
