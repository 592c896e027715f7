"""Assembles the audio encoder from tensors that have the official checkpoint's names."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from auricle.hardware import Precision
from auricle.models.phi4.config import EncoderConfig
from auricle.models.phi4.conformer import (
    Affine,
    Attention,
    Block,
    Convolution,
    FeedForward,
    Stack,
    Subsampler,
)
from auricle.models.phi4.encoder import Encoder
from auricle.models.weights import Weights
from auricle.ops.linear import Linear, make_linear

AUDIO_PREFIX = "model.embed_tokens_extend.audio_embed."


class Source(Protocol):
    def tensor(self, name: str, *shape: int) -> Tensor:
        """On the device, in the type of the activations."""

    def linears(self, names: list[str], *shape: int) -> tuple[Linear, ...]:
        """Layers of one weight shape that share their input: each on its own, or all fused into one."""


@dataclass(frozen=True)
class Converted:
    """A checkpoint's tensors below `prefix`, converted as they are asked for."""

    weights: Weights
    precision: Precision
    prefix: str

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self.weights.take(self.prefix + name, *shape)
        return tensor.to(self.precision.device, getattr(torch, self.precision.activations))

    def linears(self, names: list[str], *shape: int) -> tuple[Linear, ...]:
        weight = torch.cat([self.weights.take(f"{self.prefix}{name}.weight", *shape) for name in names])
        bias = torch.cat([self.weights.take(f"{self.prefix}{name}.bias", shape[0]) for name in names])
        return (make_linear(weight.flatten(1), bias, self.precision, "many"),)


def build_encoder(source: Source, config: EncoderConfig) -> Encoder:
    table_name = "relative_attention_bias_layer.bias_values.weight"
    table = source.tensor(table_name, 2 * config.bias_distance, config.heads)
    blocks = tuple(_block(source, f"encoders.{index}", config) for index in range(config.blocks))
    return Encoder(config, _subsampler(source, config), Stack(table, blocks))


def linear(source: Source, name: str, *shape: int) -> Linear:
    return source.linears([name], *shape)[0]


def _affine(source: Source, name: str, *shape: int) -> Affine:
    return Affine(source.tensor(f"{name}.weight", *shape), source.tensor(f"{name}.bias", shape[0]))


def _subsampler(source: Source, config: EncoderConfig) -> Subsampler:
    channels = config.channels
    stages = range(2, 3 * config.halvings - 1, 3)
    return Subsampler(
        mean=source.tensor("encoder_embedding.global_mean", config.mels),
        inverse_std=source.tensor("encoder_embedding.global_invstd", config.mels),
        first=_affine(source, "embed.conv.0", channels, 1, 3, 3),
        depthwise=tuple(_affine(source, f"embed.conv.{i}", channels, 1, 3, 3) for i in stages),
        pointwise=tuple(linear(source, f"embed.conv.{i + 1}", channels, channels, 1, 1) for i in stages),
        out=linear(source, "embed.out", config.width, config.flat_width),
    )


def _block(source: Source, name: str, config: EncoderConfig) -> Block:
    width = config.width
    attention = Attention(
        norm=_affine(source, f"{name}.layer_norm_att", width),
        qkv=source.linears([f"{name}.self_attn.linear_{part}" for part in "qkv"], width, width),
        out=linear(source, f"{name}.self_attn.linear_out", width, width),
        heads=config.heads,
    )
    return Block(
        before=_feed_forward(source, f"{name}.feed_forward_in", config),
        attention=attention,
        convolution=_convolution(source, f"{name}.conv", config),
        after=_feed_forward(source, f"{name}.feed_forward_out", config),
        norm=_affine(source, f"{name}.layer_norm", width),
    )


def _feed_forward(source: Source, name: str, config: EncoderConfig) -> FeedForward:
    return FeedForward(
        norm=_affine(source, f"{name}.layer_norm", config.width),
        up=linear(source, f"{name}.net.0.linear", 2 * config.inner_width, config.width),
        down=linear(source, f"{name}.net.2", config.width, config.inner_width),
    )


def _convolution(source: Source, name: str, config: EncoderConfig) -> Convolution:
    width = config.width
    return Convolution(
        norm=_affine(source, f"{name}.layer_norm", width),
        up=linear(source, f"{name}.glu.ext_pw_conv_1d", 2 * width, width, 1),
        value_bias=source.tensor(f"{name}.glu.b1", 1, width, 1),
        gate_bias=source.tensor(f"{name}.glu.b2", 1, width, 1),
        depthwise=_affine(source, f"{name}.dw_sep_conv_1d.dw_conv", width, 1, config.conv_taps),
        mix=linear(source, f"{name}.dw_sep_conv_1d.pw_conv", width, width, 1),
        out=linear(source, f"{name}.ext_pw_conv_1d", width, width, 1),
    )
