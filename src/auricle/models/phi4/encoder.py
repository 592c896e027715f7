"""Runs the audio encoder in fixed tiles, so that its workspace does not depend on how much audio there is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from auricle.models.phi4.config import EncoderConfig
from auricle.models.phi4.conformer import Stack, Subsampler
from auricle.models.phi4.windows import BLOCK_TILE_ROWS, SUBSAMPLER_TILE_ROWS, frames_of
from auricle.models.spec import Window
from auricle.ops.conformer import Packing


@dataclass(frozen=True)
class Encoder:
    config: EncoderConfig
    subsampler: Subsampler
    stack: Stack
    graphs: Callable[[Tensor, Packing], Tensor] | None = None
    """Stands in for `stack` once that has been recorded."""

    def encode(
        self,
        windows: Sequence[Window],
        inputs: Sequence[Tensor],
        features: Callable[[list[Tensor]], Tensor],
        project: Callable[[Tensor], Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        """Fills each window's tensor in `outputs` with its projected rows.

        `features` turns the `inputs` of some windows into [their frames in turn, mels].
        """
        stack = self.graphs or self.stack
        for tile in _tiles(windows):
            lengths = [window.computed_rows for window in windows[tile]]
            packing = Packing.of(lengths, outputs[0].device)
            x = project(stack(self.subsample(windows[tile], features(list(inputs[tile]))), packing))
            rows = [part[: len(output)] for part, output in zip(x.split(lengths), outputs[tile], strict=True)]
            torch._foreach_copy_(list(outputs[tile]), rows)
            del x, rows  # Or they would add to the next tile's peak.

    def subsample(self, windows: Sequence[Window], features: Tensor) -> Tensor:
        """From the windows' frames to [their computed rows, width], padding included."""
        step = self.config.frames_per_row
        frames, rows = (
            torch.from_numpy(index).to(features.device, non_blocking=True)
            for index in _timeline(windows, step)
        )
        features, live = features[frames], frames >= 0
        parts = []
        for start in range(step, len(frames), SUBSAMPLER_TILE_ROWS * step):
            tile = slice(start - step, start + SUBSAMPLER_TILE_ROWS * step)
            parts.append(self.subsampler(features[tile], live[tile])[1:])
        return torch.cat([parts[0].new_zeros(1, self.config.width), *parts])[rows]


def _tiles(windows: Sequence[Window]) -> Iterator[slice]:
    start = rows = 0
    for index, window in enumerate(windows):
        if rows + window.computed_rows > BLOCK_TILE_ROWS:
            yield slice(start, index)
            start, rows = index, 0
        rows += window.computed_rows
    if rows:
        yield slice(start, len(windows))


def _timeline(windows: Sequence[Window], frames_per_row: int) -> tuple[np.ndarray, np.ndarray]:
    """Lays the windows on one timeline, each after a leading row that keeps it apart from the one before.

    Gives the frame at each place of the timeline (-1: none), and the timeline's row for each computed row
    (0: padding). A clip's first window has no frames in its leading row.
    """
    frames = np.full(sum(window.rows + 1 for window in windows) * frames_per_row, -1)
    rows = np.zeros(sum(window.computed_rows for window in windows), np.int64)
    frame = row = computed = 0
    for window in windows:
        span = frames_of(window)
        count, at = span.stop - span.start, (row + (span.start == 0)) * frames_per_row
        frames[at : at + count] = frame + np.arange(count)
        rows[computed : computed + window.rows] = row + 1 + np.arange(window.rows)
        frame, row, computed = frame + count, row + window.rows + 1, computed + window.computed_rows
    return frames, rows
