"""Turns the scheduler's chunks into tensors, and runs the network on them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from auricle.engine.device import PoolMemory
from auricle.engine.graphs import DecodeGraphs, record_encoder
from auricle.engine.job import Opened, Token
from auricle.engine.plan import Plan
from auricle.engine.progress import Progress
from auricle.engine.sampler import pick
from auricle.engine.scheduler import Chunk, Entry
from auricle.models.network import Batch, CrossAttending, Network
from auricle.models.spec import Geometry
from auricle.ops.graphs import make_recorder
from auricle.ops.layout import slots_of
from auricle.ops.paged import PageLists, Span
from auricle.ops.precision import PROMPT_ROWS

Work = Sequence[tuple[Chunk, Progress]]


class Runner:
    def __init__(self, network: Network, geometry: Geometry, plan: Plan, spool_fd: int) -> None:
        self.network = network
        self.geometry = geometry
        self.plan = plan
        self.memory = PoolMemory(geometry, plan)
        self._device = torch.device(plan.precision.device)
        self._spool_fd = spool_fd
        self._graphs = None
        if plan.graph_sizes:
            record = make_recorder(self._device)
            record_encoder(network, record)
            self._graphs = DecodeGraphs(network, geometry, plan, self.memory.cache, record)

    @torch.inference_mode()
    def run(self, work: Work) -> list[Token | Opened]:
        """One result for each chunk that reaches its job's end. Running the same work again is harmless."""
        audio_rows = self._encode(work)
        parts = [self._forward(part, audio_rows) for part in self._passes(work)]
        hidden = torch.cat(parts) if len(parts) > 1 else parts[0]
        ends = accumulate(chunk.stop - chunk.start for chunk, _ in work)
        last = [end - 1 for end, (chunk, _) in zip(ends, work, strict=True) if chunk.samples_next]
        if len(last) < len(hidden):
            hidden = hidden[self._tensor(np.array(last, np.int64))]
        rows = [progress for chunk, progress in work if chunk.samples_next]
        tile = self.plan.step.sampled_rows
        picks = [
            pick(self.network.logits(hidden[start : start + tile]), rows[start : start + tile])
            for start in range(0, len(rows), tile)
        ]
        return [result for tile_picks in picks for result in tile_picks.read()]

    @torch.inference_mode()
    def align(self, entry: Entry, progress: Progress) -> list[int]:
        """For a finished job, whose pages are still filled."""
        # A token is listened for at the position before its own, where it is predicted.
        chunk = Chunk(entry, progress.output_start - 1, entry.num_tokens, ())
        (window,) = progress.job.windows
        samples_a_row = self.geometry.window_samples / self.geometry.window_rows
        audible_rows = int(
            np.clip((window.stop_sample - window.start_sample) // samples_a_row, 1, window.rows)
        )
        batch = self._batch([(chunk, progress)], None, self._device)
        network = cast(CrossAttending, self.network)
        return network.align(batch, self.memory.cache, audible_rows)

    def _passes(self, work: Work) -> list[Work]:
        """Whisper's int8 decoder picks its kernel by the number of rows, in which no batch-mate may count."""
        if not (self.geometry.cross_attends and self.plan.precision.int8):
            return [work]
        passes: list[list[tuple[Chunk, Progress]]] = []
        num_rows = PROMPT_ROWS
        for chunk, progress in work:
            num_rows += chunk.stop - chunk.start
            if num_rows >= PROMPT_ROWS:
                passes.append([])
                num_rows = chunk.stop - chunk.start
            passes[-1].append((chunk, progress))
        return list(passes)

    def _forward(self, work: Work, audio_rows: Tensor | None) -> Tensor:
        if self._graphs and audio_rows is None and all(chunk.stop == chunk.start + 1 for chunk, _ in work):
            return self._graphs.forward(self._batch(work, None, torch.device("cpu")))
        return self.network.forward(self._batch(work, audio_rows, self._device), self.memory.cache)

    def _tensor(self, array: NDArray, device: torch.device | None = None) -> Tensor:
        return torch.from_numpy(array).to(device or self._device, non_blocking=True)

    def _encode(self, work: Work) -> Tensor | None:
        """The rows that stand in this step's prompts. A cross-attending model's go to their pages instead."""
        due = [
            (window, progress.job.clips[window.clip_index])
            for chunk, progress in work
            for window in chunk.windows
        ]
        if not due:
            return None
        samples = [self._tensor(clip.read(self._spool_fd, w.start_sample, w.stop_sample)) for w, clip in due]
        rows = self.network.encode([window for window, _ in due], samples)
        if not self.geometry.cross_attends:
            return rows
        entries = [chunk.entry for chunk, _ in work if chunk.windows]
        slots = np.concatenate([slots_of(entry.cross_pages, 0, entry.cross_rows) for entry in entries])
        cast(CrossAttending, self.network).store_cross(rows, self._tensor(slots), self.memory.cache)
        return None

    def _batch(self, work: Work, audio_rows: Tensor | None, device: torch.device) -> Batch:
        chunks = [chunk for chunk, _ in work]
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        columns = np.empty((3, sum(lengths)), np.int64)
        audio_index = []
        offset = 0
        for (chunk, progress), length in zip(work, lengths, strict=True):
            columns[0, offset : offset + length] = progress.tokens[chunk.start : chunk.stop]
            columns[1, offset : offset + length] = range(chunk.start, chunk.stop)
            columns[2, offset : offset + length] = slots_of(chunk.entry.pages, chunk.start, chunk.stop)
            audio_index += [np.arange(w.rows) + (offset + w.position - chunk.start) for w in chunk.windows]
            offset += length
        tokens, positions, slots = self._tensor(columns, device)
        own = [Span(chunk.stop - chunk.start, chunk.stop, chunk.entry.pages) for chunk in chunks]
        cross = [Span(c.stop - c.start, c.entry.cross_rows, c.entry.cross_pages) for c in chunks]

        def per_token(flags: list[bool]) -> Tensor:
            return self._tensor(np.repeat(flags, lengths), device)

        switch = self.geometry.rope_switch_tokens
        text_only = [not chunk.entry.windows for chunk in chunks]
        return Batch(
            tokens,
            positions,
            slots,
            own=PageLists(own, device),
            cross=PageLists(cross, device) if self.geometry.cross_attends else None,
            long_rope=per_token([chunk.entry.num_tokens > switch for chunk in chunks]) if switch else None,
            text_only=per_token(text_only) if any(text_only) else None,
            audio_rows=audio_rows,
            audio_index=None if audio_rows is None else self._tensor(np.concatenate(audio_index)),
        )
