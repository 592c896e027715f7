"""Assembles the decoder from the official checkpoint, one tensor at a time."""

import torch
from torch import Tensor

from auricle.errors import SetupError
from auricle.hardware import Precision
from auricle.models.phi4.adapter import Adapter
from auricle.models.phi4.config import DecoderConfig
from auricle.models.phi4.decoder import Adapted, Decoder, Layer, Rotary
from auricle.models.phi4.encoder_weights import Converted
from auricle.models.weights import StoredWeights, Weights
from auricle.ops.linear import make_embedding, make_linear


def build_decoder(weights: Weights, precision: Precision, config: DecoderConfig, adapter: Adapter) -> Decoder:
    # The largest tensors come first, while there is room to convert them.
    shape = (config.vocab_size, config.width)
    embedding = head = make_embedding(weights.take("model.embed_tokens.weight", *shape), precision)
    if not config.tied_head:
        head = make_linear(weights.take("lm_head.weight", *shape), None, precision)
    merger = _Merger(weights, precision, adapter)
    source = Converted(weights, precision, "model.")
    names = [f"layers.{index}" for index in range(config.layers)]
    norms = [source.tensor(f"{name}.input_layernorm.weight", config.width) for name in names]
    norms.append(source.tensor("norm.weight", config.width))
    layers = []
    for name, next_norm in zip(names, norms[1:], strict=True):
        qkv, out, gate_up, down = (merger.merge(f"{name}.{p}", *s) for p, s in config.projections.items())
        mlp_norm = source.tensor(f"{name}.post_attention_layernorm.weight", config.width)
        layers.append(Layer(qkv, out, gate_up, down, mlp_norm, next_norm))
    return Decoder(config, embedding, head, Rotary(config.rotary, precision.device), norms[0], tuple(layers))


class _Merger:
    def __init__(self, weights: Weights, precision: Precision, adapter: Adapter) -> None:
        self.weights = weights
        self.precision = precision
        self.adapter = adapter
        self.adapter_weights = StoredWeights([adapter.file]) if adapter.file else weights

    def merge(self, name: str, outputs: int, inputs: int) -> Adapted:
        adapter, precision = self.adapter, self.precision
        # A projection that no adapter wraps is stored under its plain name.
        plain = f"model.{name}.weight"
        stored = plain if plain in self.weights else f"model.{name}.base_layer.weight"
        if name not in adapter.tensors:
            if not adapter.file and f"model.{name}.lora_A.speech.weight" in self.weights:
                raise SetupError(f"The checkpoint has a speech adapter on {name} that speech_lora omits.")
            return Adapted(make_linear(self.weights.take(stored, outputs, inputs), None, precision), None)
        down_name, up_name = adapter.tensors[name]
        wide = (precision.device, torch.float32)
        down = self.adapter_weights.take(down_name, adapter.rank, inputs).to(*wide)
        up = self.adapter_weights.take(up_name, outputs, adapter.rank).to(*wide).mul_(adapter.scale)
        merged = _add_product(self.weights.take(stored, outputs, inputs), up, down, precision)
        pair = (make_linear(down, None, precision), make_linear(up, None, precision))
        return Adapted(make_linear(merged, None, precision), pair)


def _add_product(base: Tensor, up: Tensor, down: Tensor, precision: Precision) -> Tensor:
    """`base + up @ down` in float32, rounded once. In parts, as fresh memory is slow to touch."""
    times_down = make_linear(down.T, None, Precision(precision.device, "float32", "float32"))
    merged = up.new_empty(base.shape, dtype=getattr(torch, precision.activations))
    for part, own_base, own_up in zip(*(whole.chunk(8) for whole in (merged, base, up)), strict=True):
        part.copy_(times_down(own_up).add_(own_base.to(up.device)))
    return merged
