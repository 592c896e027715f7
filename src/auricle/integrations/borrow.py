"""Recognises a Phi-4 audio encoder by its structure, and builds ours on the very same parameters."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from auricle.errors import SetupError
from auricle.models.phi4.config import EncoderConfig
from auricle.models.phi4.conformer import NORM_EPS
from auricle.models.phi4.encoder import Encoder
from auricle.models.phi4.encoder_weights import build_encoder
from auricle.ops import onednn
from auricle.ops.linear import Linear

_PARTS = ("encoder_embedding", "embed", "relative_attention_bias_layer", "encoders")
_CHECKPOINTING = "_checkpoint_wrapped_module."
# transformers' names for the layers that it renames. vLLM and Microsoft's code keep the checkpoint's.
_OFFICIAL_NAMES = {
    ".gate_up_proj.": ".net.0.linear.",
    ".down_proj.": ".net.2.",
    ".q_proj.": ".linear_q.",
    ".k_proj.": ".linear_k.",
    ".v_proj.": ".linear_v.",
    ".o_proj.": ".linear_out.",
}
_ACTIVATION_ATTRIBUTES = ("act", "act_fn", "glu_act")


def find_encoders(model: object) -> list[nn.Module]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    encoders = [module for module in modules if all(part in module._modules for part in _PARTS)]
    if not encoders:
        raise SetupError(
            f"{type(model).__name__} holds no Phi-4-multimodal audio encoder; pass transformers' "
            "Phi4MultimodalForCausalLM, Phi4MultimodalAudioEmbedding or Phi4MultimodalAudioModel, "
            "or vLLM's AudioEmbedding or ConformerEncoder."
        )
    return encoders


def borrow_encoder(module: nn.Module) -> Encoder:
    """Refuses an encoder that would compute anything else than ours."""
    source = _Borrowed(module)
    config = source.read_config()
    encoder = build_encoder(source, config)
    if source.unused:
        raise _unsupported(f"it has the extra tensor {min(source.unused)}")
    for difference in _differences(module, config):
        raise _unsupported(difference)
    return encoder


def _unsupported(reason: str) -> SetupError:
    return SetupError(f"This is not Phi-4-multimodal's audio encoder as Auricle runs it: {reason}.")


class _BorrowedLinear(Linear):
    """The weight may be a pointwise convolution's, and may change its device and type between calls."""

    def __call__(self, x: Tensor) -> Tensor:
        # A traced tensor is of a subclass. On some x86 CPUs oneDNN has twice the speed of the default.
        is_onednn = x.is_cpu and type(x) is Tensor and onednn.multiplies(x.dtype) and x.dtype != torch.float64
        return (onednn.linear if is_onednn else F.linear)(x, self.weight.flatten(1), self.bias)


class _Borrowed:
    """A module's tensors under the official checkpoint's names."""

    def __init__(self, module: nn.Module) -> None:
        self._tensors: dict[str, Tensor] = {}
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            name = name.replace(_CHECKPOINTING, "")
            for own, official in _OFFICIAL_NAMES.items():
                name = name.replace(own, official)
            self._tensors[name] = tensor
        # Other buffers only record a device, or hold positions that are never added.
        self.unused = {name for name, tensor in self._tensors.items() if isinstance(tensor, nn.Parameter)}

    def read_config(self) -> EncoderConfig:
        table = self._find("relative_attention_bias_layer.bias_values.weight")
        convolutions = sum(n.startswith("embed.conv.") and n.endswith(".weight") for n in self._tensors)
        return EncoderConfig(
            mels=len(self._find("encoder_embedding.global_mean")),
            channels=len(self._find("embed.conv.0.weight")),
            frames_per_row=2 ** max((convolutions + 1) // 2, 2),
            width=len(self._find("embed.out.weight")),
            heads=table.shape[1],
            inner_width=self._find("encoders.0.feed_forward_in.net.2.weight").shape[1],
            blocks=len({name.split(".")[1] for name in self._tensors if name.startswith("encoders.")}),
            conv_taps=self._find("encoders.0.conv.dw_sep_conv_1d.dw_conv.weight").shape[-1],
            bias_distance=len(table) // 2,
        )

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._find(name)
        if tensor.shape != shape:
            raise _unsupported(f"{name} is {list(tensor.shape)}, not {list(shape)}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise _unsupported(f"{name} is quantised to {tensor.dtype}")
        self.unused.discard(name)
        return tensor

    def linears(self, names: list[str], *shape: int) -> tuple[Linear, ...]:
        return tuple(
            _BorrowedLinear(self.tensor(f"{name}.weight", *shape), self.tensor(f"{name}.bias", shape[0]))
            for name in names
        )

    def _find(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise _unsupported(f"it has no tensor {name}")
        return self._tensors[name]


def _differences(encoder: Any, config: EncoderConfig) -> Iterator[str]:
    """Settings that leave no trace in the shapes of the weights."""
    chunk_size = getattr(encoder, "config", encoder).chunk_size
    if not isinstance(chunk_size, int) or chunk_size >= 0:
        yield f"it attends in chunks (chunk_size={chunk_size})"
    if encoder.relative_attention_bias_layer.symmetric:
        yield "its attention bias is symmetric"
    if len({parameter.device for parameter in encoder.parameters()}) > 1:
        yield "its weights lie on several devices"
    for layer in encoder.embed.conv:
        if not isinstance(layer, nn.ReLU) and type(layer) is not nn.Conv2d:
            yield f"its subsampler has a {type(layer).__name__}"
    for name, layer in encoder.encoders.named_modules(prefix="encoders", remove_duplicate=False):
        attribute, kind = name.rpartition(".")[2], type(layer).__name__
        if isinstance(layer, nn.LayerNorm) and layer.eps != NORM_EPS:
            yield f"{name} has eps={layer.eps}"
        if attribute == "dw_conv" and layer.padding != (config.conv_taps - 1,):
            yield f"{name} is not causal"
        # Microsoft's Swish wraps a sigmoid, and its GLU an activation.
        is_activation = attribute in _ACTIVATION_ATTRIBUTES and kind != "GLU"
        if (
            is_activation
            and not _is_silu(layer)
            and not _is_silu(encoder.get_submodule(name[: -len(attribute) - 1]))
        ):
            yield f"{name} is a {kind}"


def _is_silu(layer: nn.Module) -> bool:
    return type(layer).__name__.startswith(("SiLU", "Swish"))
