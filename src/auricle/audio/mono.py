"""From decoded frames of any format, rate and layout to mono float32 at 16 kHz."""

from collections.abc import Iterator

import av
import numpy as np
from numpy.typing import NDArray

from auricle.audio import SAMPLE_RATE
from auricle.audio.spool import Samples
from auricle.errors import BadAudio

MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_CHANNELS = 64
WINDOWS_PER_S = 8
# Frames are converted in batches: one call to numpy costs more than decoding a frame does.
BATCH_WINDOWS, BATCH_VALUES = 16, 2**16
MAX_BLOCK_SAMPLES = BATCH_WINDOWS * SAMPLE_RATE // WINDOWS_PER_S + 1024
OPPOSITE_CORRELATION = -0.7
# Lossy codecs overshoot full scale a little; only garbage goes further.
MAX_LEVEL = 2.0


class Resampler:
    """A mono stream from `rate` to 16 kHz. At 16 kHz the samples pass unchanged."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, threads=1)

    def feed(self, samples: Samples) -> Samples:
        if self._rate == SAMPLE_RATE or not len(samples):
            return samples
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.rate = self._rate
        return self._resample(frame)

    def flush(self) -> Samples:
        return self._resample(None)

    def _resample(self, frame: av.AudioFrame | None) -> Samples:
        parts = [part.to_ndarray()[0] for part in self._resampler.resample(frame)]
        return np.concatenate([np.empty(0, np.float32), *parts])


def to_floats(frame: av.AudioFrame) -> Samples:
    """[channels, samples], finite and at full scale 1."""
    values: NDArray = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(-1, frame.layout.nb_channels).T
    if values.dtype.kind == "f":
        return _tame(values).astype(np.float32, order="C", copy=False)
    floats = values.astype(np.float32, order="C")
    floats *= 2.0 ** (1 - frame.format.bits)
    return floats - 1 if values.dtype.kind == "u" else floats


def _tame(values: NDArray) -> NDArray:
    if values.min() >= -MAX_LEVEL and values.max() <= MAX_LEVEL:
        return values
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    # Scripts often save 16-bit numbers as floats without scaling them.
    if 2 * MAX_LEVEL < np.quantile(np.abs(values), 0.95) <= 2**15:
        values /= 2**15
    return values.clip(-MAX_LEVEL, MAX_LEVEL)


def mix_weights(windows: Samples) -> Samples:
    """[windows, channels, samples] to [windows, channels]: the mean, unless that would lose the sound."""
    num_windows, num_channels, _ = windows.shape
    centred = windows - windows.mean(axis=2, keepdims=True)
    power = np.einsum("wcs,wcs->wc", centred, centred)
    peak = power.max(axis=1, keepdims=True)
    with_loudest = np.einsum("wcs,ws->wc", centred, centred[np.arange(num_windows), power.argmax(axis=1)])
    audible = power >= peak / 100
    opposite = audible & (with_loudest < OPPOSITE_CORRELATION * np.sqrt(power * peak))
    # The first channel keeps its polarity, whichever is the loudest from one window to the next.
    signs = np.where(opposite == opposite[:, :1], 1, -1)
    # Unused channels of a surround or multitrack file must not thin out the one that has the speech.
    divisor = audible.sum(axis=1, keepdims=True) if num_channels > 2 else 2
    return (signs / divisor).astype(np.float32)


class Mixer:
    """Mixes channels down window by window, and fades from one window's weights to the next."""

    def __init__(self, window_samples: int) -> None:
        self._window_samples = window_samples
        self._fade = np.linspace(1, 0, window_samples // 10, dtype=np.float32)
        self._last_weights: Samples | None = None

    def mix(self, channels: Samples) -> Samples:
        num_channels, num_samples = channels.shape
        if num_channels == 1:
            return channels[0]
        if short := -num_samples % self._window_samples:
            channels = np.pad(channels, ((0, 0), (0, short)))
        windows = channels.reshape(num_channels, -1, self._window_samples).transpose(1, 0, 2)
        weights = mix_weights(windows)
        before = np.concatenate(
            [weights[:1] if self._last_weights is None else self._last_weights, weights[:-1]]
        )
        self._last_weights = weights[-1:]
        mixed = np.einsum("wc,wcs->ws", weights, windows)
        fade = len(self._fade)
        mixed[:, :fade] += np.einsum("wc,wcs->ws", before - weights, windows[..., :fade]) * self._fade
        return mixed.reshape(-1)[:num_samples]


class Converter:
    """Converts a run of frames that are all of the same form as `first`."""

    def __init__(self, first: av.AudioFrame) -> None:
        rate, num_channels = first.rate, first.layout.nb_channels
        if not MIN_RATE <= rate <= MAX_RATE:
            raise BadAudio(f"The sample rate, {rate} Hz, is outside {MIN_RATE} to {MAX_RATE} Hz.")
        if num_channels > MAX_CHANNELS:
            raise BadAudio(f"The audio has {num_channels} channels, and the limit is {MAX_CHANNELS}.")
        window_samples = rate // WINDOWS_PER_S
        num_windows = min(BATCH_WINDOWS, max(1, BATCH_VALUES // (window_samples * num_channels)))
        self._batch_samples = num_windows * window_samples
        self._fifo = av.AudioFifo()
        self._mixer = Mixer(window_samples)
        self._resampler = Resampler(rate)
        self.write(first)

    def write(self, frame: av.AudioFrame) -> bool:
        """Takes the frame, unless it has another form."""
        frame.pts = None
        try:
            self._fifo.write(frame)
        except ValueError:
            return False
        return True

    @property
    def has_batch(self) -> bool:
        return self._fifo.samples >= self._batch_samples

    def read(self, *, last: bool = False) -> Iterator[Samples]:
        """Blocks of at most `MAX_BLOCK_SAMPLES`."""
        while frame := self._fifo.read(self._batch_samples, partial=last):
            yield self._resampler.feed(self._mixer.mix(to_floats(frame)))
        if last:
            yield self._resampler.flush()
