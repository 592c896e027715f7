"""A bar with speed and time left, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType

    from auricle.api.transcribe import Transcription


class Meter:
    """A file's length is unknown until it is opened, so each counts for its size."""

    def __init__(self, sizes_bytes: Sequence[int]) -> None:
        self._weights = [max(1, size) for size in sizes_bytes]
        self._total, self._done = sum(self._weights), 0
        self._open: dict[int, Transcription] = {}
        self._num_done, self._done_s = 0, 0.0
        self._started_at = time.monotonic()

    def watch(self, index: int, transcription: "Transcription") -> None:
        self._open[index] = transcription

    def finish(self, index: int) -> None:
        """A file that was never opened took no time, and says nothing about the rest."""
        self._num_done += 1
        if transcription := self._open.pop(index, None):
            self._done += self._weights[index]
            self._done_s += transcription.position_s
        else:
            self._total -= self._weights[index]

    def read(self) -> tuple[float, str]:
        """The share that is done, and the figures in words."""
        done, audio_s = float(self._done), self._done_s
        for index, each in self._open.items():
            audio_s += each.position_s
            done += self._weights[index] * min(1, each.position_s / each.expected_s) if each.expected_s else 0
        share, elapsed_s = done / max(1, self._total), max(1e-3, time.monotonic() - self._started_at)
        left = timedelta(seconds=round(elapsed_s * (1 - share) / share)) if share else "-:--:--"
        files = f"{self._num_done}/{len(self._weights)} files  " if len(self._weights) > 1 else ""
        return share, f"{share:4.0%}  {files}{audio_s / elapsed_s:.1f}x real time  {left} left"


@contextmanager
def progress_bar(meter: Meter) -> Iterator[Callable[[], None]]:
    """Gives the function that redraws it. Meanwhile, what is printed to the terminal appears above it."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    def draw() -> "RenderableType":
        share, figures = meter.read()
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(total=1, completed=share, width=24), figures)
        return row

    console = Console(stderr=True, highlight=False, markup=False, emoji=False)
    with Live(
        draw(), console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as live:
        yield lambda: live.update(draw(), refresh=True)
