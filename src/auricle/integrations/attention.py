"""The conformer's attention maps, on request. Only this path builds them, and it keeps none."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from auricle.errors import InvalidRequest
from auricle.hardware import Precision
from auricle.integrations.borrow import borrow_encoder, find_encoders
from auricle.integrations.tower import feature_windows
from auricle.models.checkpoint import Checkpoint
from auricle.models.phi4.config import EncoderConfig
from auricle.models.phi4.encoder import Encoder
from auricle.models.phi4.encoder_weights import AUDIO_PREFIX, Converted, build_encoder
from auricle.models.phi4.features import LogMel
from auricle.models.phi4.windows import cut_windows, frames_of
from auricle.models.spec import Window
from auricle.models.weights import StoredWeights
from auricle.ops.conformer import Packing, attention_weights


@dataclass(frozen=True)
class AttentionMap:
    window: int
    layer: int
    first_row: int
    """The clip's row at which the window begins. A row is 80 ms of audio."""
    weights: Tensor
    """float32 [heads, queries, keys]. In a padded last window, keys beyond the queries are padding."""


def attention_maps(
    model: nn.Module | str | os.PathLike[str],
    audio: ArrayLike | Tensor,
    layers: Collection[int] | None = None,
) -> Iterator[AttentionMap]:
    """Computes one map at a time, window by window and within a window layer by layer.

    model: anything that `accelerate` takes, which is left as it is, or a checkpoint's hub name or folder.
    audio: one clip, as 16 kHz mono samples or as [frames, mels] features.
    """
    is_checkpoint = isinstance(model, str | os.PathLike)
    encoder = _load_encoder(str(model)) if is_checkpoint else borrow_encoder(find_encoders(model)[0])
    known = range(encoder.config.blocks)
    chosen = set(known if layers is None else layers)
    if not chosen or not chosen <= set(known):
        raise InvalidRequest(f"layers must be some of 0 to {known[-1]}, not {sorted(chosen)}.", "layers")
    if (
        isinstance(audio, str | bytes | os.PathLike)
        or not (clip := torch.as_tensor(audio)).is_floating_point()
    ):
        raise InvalidRequest("audio must be an array of float samples at 16 kHz, or of features.", "audio")
    if clip.dim() == 1:
        return _maps(encoder, clip, cut_windows(len(clip), encoder.config.frames_per_row), chosen)
    return _maps(encoder, clip, feature_windows(encoder, clip), chosen)


def _load_encoder(name: str) -> Encoder:
    checkpoint = Checkpoint.open(name)
    with checkpoint.parsing("config.json"):
        config = EncoderConfig.read(checkpoint.read_json("config.json"))
    weights, precision = StoredWeights(checkpoint.weight_files()), Precision("cpu", "float32", "float32")
    return build_encoder(Converted(weights, precision, AUDIO_PREFIX + "encoder."), config)


@torch.no_grad()
def _maps(encoder: Encoder, clip: Tensor, windows: list[Window], layers: set[int]) -> Iterator[AttentionMap]:
    bias = encoder.stack.bias()
    log_mel = LogMel(encoder.config.mels, bias.device)
    for index, window in enumerate(windows):
        if clip.dim() == 1:
            features = log_mel(
                [clip[window.start_sample : window.stop_sample].to(bias.device, torch.float32)]
            )
        else:
            features = clip[frames_of(window)].to(bias.device)
        x, packing = encoder.subsample([window], features), Packing.of([window.computed_rows], bias.device)
        for layer, block in enumerate(encoder.stack.blocks[: max(layers) + 1]):
            if layer in layers:
                queries, keys, _ = block.attention.project(block.up_to_attention(x)[1])
                yield AttentionMap(
                    index, layer, window.position, attention_weights(queries, keys, bias)[:, : window.rows]
                )
            x = block(x, bias, packing)
