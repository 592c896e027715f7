"""Puts Auricle's audio encoder into a loaded transformers or vLLM model, in place.

Only methods are replaced, on the instances: classes, submodules and parameters stay as they are. The
replacements are partials of plain functions, so a model can still be copied and pickled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from auricle.errors import InvalidRequest, SetupError
from auricle.integrations.borrow import find_encoders
from auricle.integrations.tower import Tower

Model = TypeVar("Model", bound=nn.Module)


def accelerate(module: Model) -> Model:
    """Gives the Phi-4 audio encoder inside `module` a workspace that does not grow with the audio.

    Returns `module`. Raises SetupError, and changes nothing, if it holds no such encoder.
    """
    towers = {encoder: Tower(encoder) for encoder in find_encoders(module) if tower_of(encoder) is None}
    for encoder, tower in towers.items():
        vars(encoder)["_auricle_tower"] = tower
        encoder.register_load_state_dict_post_hook(tower.forget)
        is_native = hasattr(encoder.get_submodule("encoders.0.self_attn"), "q_proj")
        _replace(encoder, "forward", _native_encoder if is_native else _official_encoder)
        for layer in encoder.modules():
            # What vLLM 0.31 and Microsoft's code kept from earlier calls.
            if isinstance(vars(layer).get("attn"), Tensor):
                vars(layer)["attn"] = None
    for parent in module.modules():
        if tower_of(parent._modules.get("encoder")) is None:
            continue
        if hasattr(parent, "up_proj_for_speech"):
            _replace(parent, "forward", _native_embedding)
        elif projects_row_by_row(parent):
            _replace(parent, "get_audio_features", _official_features)
    return module


def tower_of(encoder: nn.Module | None) -> Tower | None:
    return getattr(encoder, "_auricle_tower", None)


def projects_row_by_row(embedding: Any) -> bool:
    """Other variants of vLLM's `AudioEmbedding` keep their own code after the encoder."""
    pools = any(getattr(embedding, name, None) is not None for name in ("qformer", "conv_ds"))
    is_official = hasattr(embedding, "audio_projection") and hasattr(embedding, "get_audio_features")
    return is_official and not pools and getattr(embedding, "linear_downsample_rate", None) == 1


def projection_of(embedding: Any, mode: str) -> tuple[nn.Module, int]:
    """The projection of vLLM's or Microsoft's `AudioEmbedding` for that mode, and the width that it gives."""
    if mode not in ("speech", "vision"):
        raise InvalidRequest(f"audio_projection_mode must be 'speech' or 'vision', not {mode!r}.")
    if isinstance(embedding.audio_projection, nn.ModuleDict):
        projection: Any = embedding.audio_projection[mode]
    else:
        projection = embedding.audio_projection if mode == "speech" else embedding.audio_projection_for_vision
    return projection, projection[-1].out_features


def _replace(module: nn.Module, method: str, function: Callable[..., Any]) -> None:
    # A device map wraps `forward` to move the inputs, and calls what it finds under this name.
    name = "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method
    if getattr(vars(module).get(name), "func", None) is not function:
        vars(module)[name] = partial(function, module)


class _RefuseBackward(torch.autograd.Function):
    """Calls outside `no_grad` work, but gradients never go missing silently."""

    @staticmethod
    def forward(context: Any, compute: Callable[[], Tensor], *needing_gradients: Tensor) -> Tensor:
        return compute()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise SetupError(
            "An accelerated audio encoder has no backward pass; freeze it with requires_grad_(False), "
            "or train a model that is not accelerated."
        )


def _native_encoder(encoder: Any, hidden_states: Tensor, mask: Tensor | None = None, **kwargs: Any) -> Tensor:
    compute = partial(encoder._auricle_tower.encode_padded, hidden_states, mask)
    if not torch.is_grad_enabled():
        return compute()
    return _RefuseBackward.apply(compute, hidden_states, *encoder.parameters())


def _official_encoder(
    encoder: Any, xs_pad: Tensor, masks: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    rows = _native_encoder(encoder, xs_pad, masks)
    return rows, None if masks is None else encoder._auricle_tower.row_mask(masks)


def _needs_gradients(embedding: nn.Module, *inputs: Tensor) -> bool:
    """The projections can be trained: their own code then runs, on the whole clip, around our encoder."""
    return torch.is_grad_enabled() and any(t.requires_grad for t in (*inputs, *embedding.parameters()))


def _official_features(
    embedding: Any,
    input_embeds: Tensor,
    audio_attention_mask: Tensor | None = None,
    audio_projection_mode: str = "speech",
) -> Tensor:
    if _needs_gradients(embedding, input_embeds):
        original = type(embedding).get_audio_features
        return original(embedding, input_embeds, audio_attention_mask, audio_projection_mode)
    projection = projection_of(embedding, audio_projection_mode)
    return embedding.encoder._auricle_tower.encode_padded(input_embeds, audio_attention_mask, *projection)


def _native_embedding(
    embedding: Any,
    input_ids: Tensor,
    inputs_embeds: Tensor,
    audio_input_features: Tensor,
    audio_embed_sizes: Any = None,
    audio_attention_mask: Tensor | None = None,
    audio_projection_mode: str = "speech",
) -> Tensor:
    if _needs_gradients(embedding, audio_input_features):
        arguments = (audio_input_features, audio_embed_sizes, audio_attention_mask, audio_projection_mode)
        return type(embedding).forward(embedding, input_ids, inputs_embeds, *arguments)
    mode = "speech" if audio_projection_mode == "speech" else "vision_speech"
    up, down = getattr(embedding, f"up_proj_for_{mode}"), getattr(embedding, f"down_proj_for_{mode}")
    rows = embedding.encoder._auricle_tower.encode_padded(
        audio_input_features, audio_attention_mask, lambda x: down(F.gelu(up(x))), down.out_features
    )
    sizes = [int(size) for size in audio_embed_sizes]
    places = (input_ids == embedding.config.audio_config.audio_token_id).nonzero()
    result = inputs_embeds.clone()
    for clip, own in zip(rows, places.split(sizes), strict=True):
        result[own.unbind(1)] = clip[: len(own)].to(result)
    return embedding.drop(result)
