"""Runs Auricle's encoder on the current parameters of another library's."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from auricle.errors import InvalidRequest, SetupError
from auricle.integrations.borrow import borrow_encoder
from auricle.integrations.replay import Replay
from auricle.models.phi4.encoder import Encoder
from auricle.models.phi4.graphs import ENCODER_GRAPH_ROWS
from auricle.models.phi4.windows import cut_windows, frames_of, samples_in
from auricle.models.spec import Window

Project = Callable[[Tensor], Tensor]


class Tower:
    """It owns no tensor. The module's weights can be loaded, moved and saved as before."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.forget()
        self.encoder()

    def forget(self, *_: object) -> None:
        """Lets go of parameters that may have been replaced."""
        self._encoder: Encoder | None = None
        self._entries: list[tuple[dict[str, Any], str, Any]] = []
        self._replay = Replay()

    def encoder(self) -> Encoder:
        """Borrowed anew once a layer or a parameter has been replaced, which is far quicker to check."""
        if self._encoder is None or any(table.get(name) is not was for table, name, was in self._entries):
            self.forget()
            self._encoder = borrow_encoder(self._module)
            tables = (t for m in self._module.modules() for t in (m._modules, m._parameters, m._buffers))
            self._entries = [(table, name, value) for table in tables for name, value in table.items()]
        return self._encoder

    def encode_clips(self, clips: Sequence[Tensor], project: Project, width: int) -> list[Tensor]:
        """From each clip's [frames, mels] to its own [rows, width], all in one batch.

        It records no graphs, which would take memory that a server has already planned for other use.
        """
        encoder = self.encoder()
        outputs = [_weight(encoder).new_empty(_rows_in(encoder, len(clip)), width) for clip in clips]
        self._fill(encoder, clips, project, outputs)
        return outputs

    def encode_padded(
        self, features: Tensor, mask: Tensor | None, project: Project | None = None, width: int | None = None
    ) -> Tensor:
        """From [clips, frames, mels] to [clips, rows, width], with zeros for rows beyond a clip's end."""
        if features.dim() != 3 or not features.shape[1]:
            raise InvalidRequest(f"Audio features must be [clips, frames, mels], not {list(features.shape)}.")
        if mask is not None and mask.shape != features.shape[:2]:
            raise InvalidRequest(f"The mask is {list(mask.shape)}, not {list(features.shape[:2])}.")
        encoder = self.encoder()
        lengths = [features.shape[1]] * len(features) if mask is None else mask.count_nonzero(1).tolist()
        shape = (len(features), _rows_in(encoder, features.shape[1]), width or encoder.config.width)
        result = _weight(encoder).new_zeros(shape)
        clips = [clip[:length] for clip, length in zip(features, lengths, strict=True)]
        with self._fastest(encoder, shape[0] * shape[1]) as fastest:
            self._fill(fastest, clips, project or nn.Identity(), list(result))
        return result

    def row_mask(self, mask: Tensor) -> Tensor:
        """From [clips, frames] to [clips, 1, rows]."""
        step = self.encoder().config.frames_per_row
        first_frames = torch.arange(0, mask.shape[1], step, device=mask.device)
        return first_frames < mask.count_nonzero(1)[:, None, None]

    def _fastest(self, encoder: Encoder, rows: int) -> AbstractContextManager[Encoder]:
        if rows > ENCODER_GRAPH_ROWS[-1]:
            return nullcontext(encoder)
        return self._replay.fastest(encoder, (was for *_, was in self._entries if isinstance(was, Tensor)))

    @torch.no_grad()
    def _fill(
        self, encoder: Encoder, clips: Sequence[Tensor], project: Project, outputs: list[Tensor]
    ) -> None:
        if self._module.training and any(isinstance(m, nn.Dropout) and m.p for m in self._module.modules()):
            raise SetupError("An accelerated audio encoder applies no dropout; call eval() on it.")
        weight = _weight(encoder)
        if weight.is_meta and not all(clip.is_meta for clip in clips):
            raise SetupError("An accelerated audio encoder needs its weights on a device, not offloaded.")
        windows = [
            window for index, clip in enumerate(clips) for window in feature_windows(encoder, clip, index)
        ]
        inputs = [clips[window.clip_index][frames_of(window)] for window in windows]
        parts = [outputs[w.clip_index][w.position : w.position + w.rows] for w in windows]
        with torch.autocast("cuda" if weight.is_cuda else "cpu", enabled=False):
            encoder.encode(windows, inputs, lambda some: torch.cat(some).to(weight.device), project, parts)


def feature_windows(encoder: Encoder, features: Tensor, clip_index: int = 0) -> list[Window]:
    config = encoder.config
    if features.dim() != 2 or features.shape[1] != config.mels:
        raise InvalidRequest(
            f"A clip's features must be [frames, {config.mels}], not {list(features.shape)}."
        )
    if not len(features):
        return []
    return cut_windows(samples_in(len(features)), config.frames_per_row, 0, clip_index)


def _rows_in(encoder: Encoder, num_frames: int) -> int:
    return -(-num_frames // encoder.config.frames_per_row)


def _weight(encoder: Encoder) -> Tensor:
    """Any weight, for its device and type."""
    return encoder.subsampler.first.weight
