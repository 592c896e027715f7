"""A tiny random Phi-4-multimodal in the official layout, and the same model in transformers."""

import json
import math
import re
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

AUDIO = "model.embed_tokens_extend.audio_embed"
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("l", "l"), ("he", "ll"), ("hell", "o"), ("Ġ", "Ġ")]
CONTROLS = ["endoftext", "endoftext10", "endoftext11", "assistant", "end", "user", "system", "tool"]
TOKEN_IDS = {name: 256 + len(MERGES) + index for index, name in enumerate(CONTROLS)}


def tiny_config(**changes):
    audio = {
        "activation": "swish",
        "attention_dim": 32,
        "attention_heads": 2,
        "causal": True,
        "chunk_size": -1,
        "conv_activation": "swish",
        "conv_glu_type": "swish",
        "depthwise_seperable_out_channel": 32,
        "dropout_rate": 0.0,
        "encoder_embedding_config": {"input_size": 80},
        "ext_pw_out_channel": 32,
        "input_size": 80,
        "kernel_size": 3,
        "left_chunk": 18,
        "linear_units": 48,
        "nemo_conv_settings": {"conv_channels": 16},
        "num_blocks": 2,
        # Far less than a window, so that the clamp binds.
        "relative_attention_bias_args": {"t5_bias_max_distance": 20, "type": "t5"},
        "time_reduction": 8,
    }
    return {
        "model_type": "phi4mm",
        "audio_processor": {"name": "cascades", "config": audio | changes.pop("audio", {})},
        "embd_layer": {"audio_embd_layer": {"projection_cls": "mlp"}},
        "vocab_size": 288,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 0.75,
        "rope_theta": 10000.0,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.0, 1.1, 1.2, 1.3, 1.4],
            "long_factor": [1.5, 2.0, 4.0, 9.0, 20.0, 40.0],
        },
        "rms_norm_eps": 1e-5,
        "speech_lora": {"r": 8, "lora_alpha": 12},
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    } | changes


def tensor_shapes(config):
    """The speech path's tensors, by their official names."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    rank = config["speech_lora"]["r"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    projections = {
        "self_attn.qkv_proj": (width + 2 * kv_width, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_up_proj": (2 * inner, width),
        "mlp.down_proj": (width, inner),
    }
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        shapes |= {f"{layer}.{norm}_layernorm.weight": (width,) for norm in ("input", "post_attention")}
        for name, (outputs, inputs) in projections.items():
            shapes[f"{layer}.{name}.base_layer.weight"] = (outputs, inputs)
            shapes[f"{layer}.{name}.lora_A.speech.weight"] = (rank, inputs)
            shapes[f"{layer}.{name}.lora_B.speech.weight"] = (outputs, rank)
    audio_shapes = _audio_shapes(config["audio_processor"]["config"], width)
    return shapes | {f"{AUDIO}.{name}": shape for name, shape in audio_shapes.items()}


def _audio_shapes(audio, text_width):
    width, inner = audio["attention_dim"], audio["linear_units"]
    channels, reduction = audio["nemo_conv_settings"]["conv_channels"], audio["time_reduction"]
    distance = audio["relative_attention_bias_args"]["t5_bias_max_distance"]
    shapes = {f"encoder.encoder_embedding.global_{name}": (80,) for name in ("mean", "invstd")}
    shapes["encoder.relative_attention_bias_layer.bias_values.weight"] = (
        2 * distance,
        audio["attention_heads"],
    )
    biased = {
        "encoder.embed.conv.0": (channels, 1, 3, 3),
        "encoder.embed.out": (width, channels * 80 // reduction),
    }
    for stage in range(int(math.log2(reduction)) - 1):
        biased[f"encoder.embed.conv.{3 * stage + 2}"] = (channels, 1, 3, 3)
        biased[f"encoder.embed.conv.{3 * stage + 3}"] = (channels, channels, 1, 1)
    for mode in ("speech", "vision"):
        biased[f"audio_projection.{mode}.0"] = (text_width, width)
        biased[f"audio_projection.{mode}.2"] = (text_width, text_width)
    for block in (f"encoder.encoders.{index}" for index in range(audio["num_blocks"])):
        shapes |= {f"{block}.conv.glu.{name}": (1, width, 1) for name in ("b1", "b2")}
        biased |= {
            f"{block}.{name}": (width,) for name in ("layer_norm", "layer_norm_att", "conv.layer_norm")
        }
        biased |= {f"{block}.self_attn.linear_{name}": (width, width) for name in ("q", "k", "v", "out")}
        for name in (f"{block}.feed_forward_in", f"{block}.feed_forward_out"):
            biased[f"{name}.layer_norm"] = (width,)
            biased[f"{name}.net.0.linear"] = (2 * inner, width)
            biased[f"{name}.net.2"] = (width, inner)
        biased[f"{block}.conv.glu.ext_pw_conv_1d"] = (2 * width, width, 1)
        biased[f"{block}.conv.dw_sep_conv_1d.dw_conv"] = (width, 1, audio["kernel_size"])
        biased[f"{block}.conv.dw_sep_conv_1d.pw_conv"] = (width, width, 1)
        biased[f"{block}.conv.ext_pw_conv_1d"] = (width, width, 1)
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def random_tensors(config, seed=0):
    """At scales where every tensor counts: attention is peaked, and the adapter is not a small correction."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        if name.endswith("global_mean"):
            tensor = 16 + noise
        elif name.endswith("global_invstd"):
            tensor = 0.3 + 0.03 * noise
        elif "bias_values" in name:
            tensor = 2 * noise
        elif name.endswith(("bias", "b1", "b2")):
            tensor = 0.2 * noise
        elif len(shape) == 1:
            tensor = 1 + 0.2 * noise
        else:
            gain = (
                0.4 if "lora_B" in name else 2 if name.startswith(("model.embed_tokens.", "lm_head")) else 1
            )
            tensor = gain * noise / math.prod(shape[1:]) ** 0.5
        tensors[name] = tensor.bfloat16()
    return tensors


def tiny_tokenizer():
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in MERGES]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    for name in CONTROLS:
        token = AddedToken(
            f"<|{name}|>", rstrip="endoftext" not in name, special=name != "tool", normalized=False
        )
        tokenizer.add_tokens([token])
    return tokenizer


def write_checkpoint(folder, *, sharded=True, **changes) -> Path:
    """`changes` replace entries of config.json; `audio={...}` those of the encoder's section."""
    folder, config = Path(folder), tiny_config(**changes)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    stops = [TOKEN_IDS["end"], TOKEN_IDS["endoftext"]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    tensors = random_tensors(config)
    tensors["model.embed_tokens_extend.image_embed.glb_GN"] = torch.ones(1, 1, 8)
    tensors["model.layers.0.mlp.down_proj.lora_A.vision.weight"] = torch.ones(4, config["intermediate_size"])
    if not sharded:
        save_file(tensors, folder / "model.safetensors")
        return folder
    # Dealt in turns, so that every projection straddles the shards.
    places = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def read_tensors(folder):
    files = Path(folder).glob("model*.safetensors")
    return {name: tensor.float() for path in files for name, tensor in load_file(path).items()}


_NATIVE_NAMES = {
    r"\.base_layer": "",
    r"net\.0\.linear": "gate_up_proj",
    r"net\.2": "down_proj",
    r"linear_([qkvo])(ut)?": r"\1_proj",
    r"audio_projection\.speech\.0": "up_proj_for_speech",
    r"audio_projection\.speech\.2": "down_proj_for_speech",
    r"audio_projection\.vision\.0": "up_proj_for_vision_speech",
    r"audio_projection\.vision\.2": "down_proj_for_vision_speech",
}


def native_model(folder, *, adapter=True):
    """transformers' model of the checkpoint in float32, with the speech adapter merged or left out."""
    from transformers import Phi4MultimodalForCausalLM

    from auricle.bench.native_phi4 import native_config

    config, tensors = json.loads((Path(folder) / "config.json").read_text()), read_tensors(folder)
    lora, state = config["speech_lora"], {}
    for name, tensor in tensors.items():
        if "lora_" in name or "image_embed" in name:
            continue
        if adapter and "base_layer" in name:
            down, up = (tensors[name.replace("base_layer", f"lora_{half}.speech")] for half in "AB")
            tensor = tensor + lora["lora_alpha"] / lora["r"] * up @ down
        for pattern, replacement in _NATIVE_NAMES.items():
            name = re.sub(pattern, replacement, name)
        state[name] = tensor
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    model = Phi4MultimodalForCausalLM(native_config(config, audio_token_id=TOKEN_IDS["endoftext11"])).eval()
    missing, unexpected = model.load_state_dict(state, strict=False)
    assert not unexpected and all("image_embed" in name for name in missing), (missing, unexpected)
    return model


def noise_clip(seconds, seed=0):
    """Noise and a sweep whose loudness changes, so that no two rows are alike."""
    rng, time = np.random.default_rng(seed), np.arange(round(seconds * 16000)) / 16000
    loudness = 0.1 * (1.1 + np.sin(7 * time + seed))
    sweep = np.sin(2 * np.pi * (900 * time + 300 * np.sin(2 * time + seed)))
    return (loudness * (0.3 * rng.standard_normal(len(time)) + sweep)).astype(np.float32)


def native_features(samples):
    """[frames, 80] from transformers' extractor, less the one mel weight that Microsoft's does not have."""
    from transformers import Phi4MultimodalFeatureExtractor

    extractor = Phi4MultimodalFeatureExtractor()
    extractor.mel_filters[246] = 0
    return extractor(samples, sampling_rate=16000, return_tensors="pt")["audio_input_features"][0]


@torch.no_grad()
def native_logprobs(model, tokens, clips=()):
    """[tokens, vocabulary] from one uncached pass, with each clip encoded on its own.

    Clips fill the first placeholders: one that the model itself generated is an ordinary token.
    """
    tokens = torch.tensor([list(tokens)])
    embeddings = model.model.embed_tokens(tokens)
    tower = model.model.embed_tokens_extend.audio_embed
    free = (tokens[0] == TOKEN_IDS["endoftext11"]).nonzero()[:, 0]
    for clip in clips:
        rows = tower.up_proj_for_speech(tower.encoder(native_features(clip)[None], None)[0])
        embeddings[0, free[: len(rows)]] = tower.down_proj_for_speech(torch.nn.functional.gelu(rows))
        free = free[len(rows) :]
    return model(inputs_embeds=embeddings, use_cache=False).logits[0].log_softmax(-1)
