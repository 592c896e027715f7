"""The sizes in a checkpoint's config.json. An option that would change the computation is refused by name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from auricle.errors import SetupError

Json = Mapping[str, Any]

_DECODER_OPTIONS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "lm_head_bias": False,
    "quantization_config": None,
}
_ENCODER_OPTIONS = {
    "activation": "swish",
    "conv_activation": "swish",
    "conv_glu_type": "swish",
    "input_layer": "nemo_conv",
    "causal": True,
    "bias_in_glu": True,
    "batch_norm": False,
    "linear_glu_in_convm": False,
    "export": False,
    "chunk_size": -1,
    "depthwise_multiplier": 1,
    "ext_pw_kernel_size": 1,
    "attention_group_size": 1,
}
_PROJECTION_OPTIONS = {
    "projection_cls": "mlp",
    "downsample_rate": 1,
    "use_conv_downsample": False,
    "use_qformer": False,
}


@dataclass(frozen=True)
class EncoderConfig:
    mels: int
    channels: int
    """Of the subsampler."""
    frames_per_row: int
    width: int
    heads: int
    inner_width: int
    blocks: int
    conv_taps: int
    bias_distance: int
    """The bias table has a row for each key - query from -bias_distance to bias_distance - 1."""

    @classmethod
    def read(cls, config: Json) -> "EncoderConfig":
        require(config["audio_processor"], {"name": "cascades"}, "audio_processor.")
        audio = config["audio_processor"]["config"]
        bias, subsampler = audio["relative_attention_bias_args"], audio.get("nemo_conv_settings") or {}
        width, reduction = size(audio, "attention_dim"), size(audio, "time_reduction", 8)
        same_width = {"depthwise_seperable_out_channel": width, "ext_pw_out_channel": width}
        require(audio, _ENCODER_OPTIONS | same_width, "audio_processor.config.")
        require(bias, {"type": "t5", "t5_bias_symmetric": False}, "relative_attention_bias_args.")
        plain = {"subsampling": "dw_striding", "is_causal": False, "activation": None}
        require(subsampler, plain, "nemo_conv_settings.")
        projection = (config.get("embd_layer") or {}).get("audio_embd_layer", {})
        require(projection, _PROJECTION_OPTIONS | {"compression_rate": reduction}, "audio_embd_layer.")
        if reduction < 4 or reduction.bit_count() != 1:
            raise SetupError(f"time_reduction={reduction} is not supported, only a power of two from 4.")
        if width % size(audio, "attention_heads"):
            raise SetupError("attention_dim must be a multiple of attention_heads.")
        return cls(
            mels=size(audio, "input_size"),
            channels=size(subsampler, "conv_channels", 256),
            frames_per_row=reduction,
            width=width,
            heads=size(audio, "attention_heads"),
            inner_width=size(audio, "linear_units"),
            blocks=size(audio, "num_blocks"),
            conv_taps=size(audio, "kernel_size", 3),
            bias_distance=size(bias, "t5_bias_max_distance", 1000),
        )

    @property
    def halvings(self) -> int:
        return self.frames_per_row.bit_length() - 1

    @property
    def flat_width(self) -> int:
        """Of a row as it leaves the subsampler's convolutions."""
        return self.channels * -(-self.mels // self.frames_per_row)


@dataclass(frozen=True)
class RotaryConfig:
    theta: float
    short_factors: tuple[float, ...]
    """One for each pair of dimensions that turns."""
    long_factors: tuple[float, ...]
    magnitude: float
    """Multiplies cos and sin, with either set of factors."""
    switch_tokens: int | None

    @classmethod
    def read(cls, config: Json, head_dim: int) -> "RotaryConfig":
        scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
        rope = {**config, **scaling}
        turning = int(head_dim * rope.get("partial_rotary_factor", 1.0))
        if turning % 2 or not 0 < turning <= head_dim:
            raise SetupError("partial_rotary_factor must select an even number of a head's dimensions.")
        theta, kind = float(rope.get("rope_theta", 1e4)), scaling.get("rope_type", scaling.get("type"))
        if not scaling or kind == "default":
            return cls(theta, (1.0,) * (turning // 2), (1.0,) * (turning // 2), 1.0, None)
        supported = {"type": "longrope", "short_mscale": None, "long_mscale": None}
        require({**scaling, "type": kind}, supported, "rope_scaling.")
        short, long = (tuple(map(float, scaling[name])) for name in ("short_factor", "long_factor"))
        if not len(short) == len(long) == turning // 2 or min(short + long) <= 0:
            raise SetupError(f"short_factor and long_factor must each hold {turning // 2} positive numbers.")
        switch = size(rope, "original_max_position_embeddings", 4096)
        stretch = scaling.get("factor") or size(config, "max_position_embeddings") / switch
        magnitude = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(switch))
        return cls(theta, short, long, scaling.get("attention_factor") or magnitude, switch)


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    inner_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_tokens: int
    norm_eps: float
    tied_head: bool
    rotary: RotaryConfig

    @classmethod
    def read(cls, config: Json) -> "DecoderConfig":
        require(config, _DECODER_OPTIONS)
        width, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
        kv_heads, head_dim = (
            size(config, "num_key_value_heads", heads),
            size(config, "head_dim", width // heads),
        )
        context = size(config, "max_position_embeddings")
        if heads % kv_heads:
            raise SetupError("num_attention_heads must be a multiple of num_key_value_heads.")
        if size(config, "sliding_window", context) < context:
            raise SetupError("A sliding_window shorter than max_position_embeddings is not supported.")
        return cls(
            vocab_size=size(config, "vocab_size"),
            width=width,
            inner_width=size(config, "intermediate_size"),
            layers=size(config, "num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            context_tokens=context,
            norm_eps=float(config.get("rms_norm_eps", 1e-5)),
            tied_head=bool(config.get("tie_word_embeddings", False)),
            rotary=RotaryConfig.read(config, head_dim),
        )

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The shape of each linear layer of one decoder layer, by its name."""
        return {
            "self_attn.qkv_proj": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.width),
            "self_attn.o_proj": (self.width, self.heads * self.head_dim),
            "mlp.gate_up_proj": (2 * self.inner_width, self.width),
            "mlp.down_proj": (self.width, self.inner_width),
        }

    @property
    def all_projections(self) -> dict[str, tuple[int, int]]:
        shapes = self.projections.items()
        return {f"layers.{layer}.{name}": shape for layer in range(self.layers) for name, shape in shapes}


def size(section: Json, name: str, default: int | None = None) -> int:
    value = default if section.get(name) is None else section[name]
    if value is None:
        raise KeyError(name)
    if type(value) is not int or value < 1:
        raise SetupError(f"{name} must be a positive integer, not {value!r}.")
    return value


def require(section: Json, supported: Json, prefix: str = "") -> None:
    for name, value in supported.items():
        if section.get(name, value) != value:
            raise SetupError(f"The option {prefix}{name}={section[name]!r} is not supported, only {value!r}.")
