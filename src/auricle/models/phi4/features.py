"""Log-mel features, as Microsoft's extractor computes them for 16 kHz audio."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.audio import SAMPLE_RATE
from auricle.models.phi4.windows import (
    FEATURE_TILE_FRAMES,
    FFT_BATCH_STEP,
    FFT_SAMPLES,
    FRAME_SAMPLES,
    HOP_SAMPLES,
    frames_in,
)

PREEMPHASIS = 0.97
PCM_SCALE = 32768
TOP_HZ = 7690


class LogMel:
    def __init__(self, mels: int, device: torch.device | str) -> None:
        self.taper = torch.tensor(np.hamming(FRAME_SAMPLES) * PCM_SCALE, dtype=torch.float32).to(device)
        self.filters = torch.tensor(_mel_filters(mels), dtype=torch.float32).to(device)

    def __call__(self, pieces: Sequence[Tensor]) -> Tensor:
        """From pieces of float32 samples to [the frames of each piece in turn, mels]."""
        pieces = [p if len(p) >= FRAME_SAMPLES else F.pad(p, (0, FRAME_SAMPLES - len(p))) for p in pieces]
        firsts = np.cumsum([0, *map(len, pieces[:-1])])
        starts = [
            at + HOP_SAMPLES * np.arange(frames_in(len(p))) for at, p in zip(firsts, pieces, strict=True)
        ]
        num_frames = sum(map(len, starts))
        starts.append(np.zeros(-num_frames % FFT_BATCH_STEP, np.int64))
        index = torch.from_numpy(np.concatenate(starts)).to(self.taper.device, non_blocking=True)
        frame_at = torch.cat(pieces).unfold(0, FRAME_SAMPLES, 1)
        parts = [self._transform(frame_at[part]) for part in index.split(FEATURE_TILE_FRAMES)]
        return torch.cat(parts)[:num_frames]

    def _transform(self, frames: Tensor) -> Tensor:
        frames.sub_(torch.cat((frames[:, :1], frames[:, :-1]), 1), alpha=PREEMPHASIS).mul_(self.taper)
        power = torch.view_as_real(torch.fft.rfft(frames, FFT_SAMPLES)).square_()
        return ((power[..., 0] + power[..., 1]) @ self.filters).clamp_(min=1).log_()


def _mel_filters(mels: int) -> np.ndarray:
    """[FFT bins, mels]: triangles of peak 1, evenly spaced and linear in mel."""
    bins = np.arange(FFT_SAMPLES // 2 + 1)
    spacing = np.log1p(TOP_HZ / 700) / (mels + 1)
    place = np.log1p(bins * SAMPLE_RATE / FFT_SAMPLES / 700) / spacing
    filters = np.maximum(1 - np.abs(place[:, None] - np.arange(1, mels + 1)), 0)
    # Microsoft's bank stops short of the bin that holds the top edge; transformers' does not.
    filters[TOP_HZ * FFT_SAMPLES // SAMPLE_RATE :] = 0
    return filters
