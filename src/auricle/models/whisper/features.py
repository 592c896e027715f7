"""Whisper's log-mel spectrogram."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from auricle.audio import SAMPLE_RATE
from auricle.models.whisper.spec import FFT_SAMPLES, HOP_SAMPLES

_LOG_FLOOR = -10.0
_LOG_RANGE = 8.0


class LogMel:
    def __init__(self, mel_bins: int, device: str) -> None:
        self.taper = torch.hann_window(FFT_SAMPLES, device=device)
        self.filters = _mel_filters(mel_bins).to(device, torch.float32)

    def __call__(self, samples: Tensor, num_frames: int) -> Tensor:
        """[num_frames, mel_bins] for the samples followed by silence."""
        # Frames that lie wholly in the silence are all at the floor, and need no transform.
        heard = min(num_frames, (len(samples) + 2 * FFT_SAMPLES) // HOP_SAMPLES)
        padded = F.pad(samples, (0, heard * HOP_SAMPLES - len(samples)))
        spectrum = torch.stft(padded, FFT_SAMPLES, HOP_SAMPLES, window=self.taper, return_complex=True).T[:-1]
        power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
        mel = (power @ self.filters).log10_().clamp_min_(_LOG_FLOOR)
        mel = F.pad(mel, (0, 0, 0, num_frames - heard), value=_LOG_FLOOR)
        return mel.clamp_min_(mel.max() - _LOG_RANGE).add_(4).div_(4)


def _mel_filters(mel_bins: int) -> Tensor:
    """[frequencies, mel_bins]: triangles of equal area on Slaney's scale, linear up to 15 mel = 1 kHz."""
    log_step = math.log(6.4) / 27
    top_hz = SAMPLE_RATE / 2
    mels = torch.linspace(0, 15 + math.log(top_hz / 1000) / log_step, mel_bins + 2, dtype=torch.float64)
    corners = torch.where(mels < 15, mels * 1000 / 15, 1000 * torch.exp(log_step * (mels - 15)))
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hz = torch.linspace(0, top_hz, FFT_SAMPLES // 2 + 1, dtype=torch.float64)[:, None]
    return (
        torch.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)).clamp_min(0) * 2 / (high - low)
    )
