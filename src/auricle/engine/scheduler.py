"""Decides what each step holds. It sees integers only: pages, tokens, and where each window is due."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field

from auricle.engine.pages import PagePool
from auricle.engine.plan import StepBudget
from auricle.models.spec import Window
from auricle.ops.layout import pages_for

# Room for this much output comes with each grant of pages. It covers all of a Whisper job, and keeps a
# chat's pages in long runs without reserving its whole context.
HEADROOM_TOKENS = 512
# How many younger jobs may pass one that waits for pages, before they wait behind it.
MAX_OVERTAKES = 64
# Beside decodes, a prompt advances by at most two windows a step: deep into a long one, each token is costly,
# and the decodes' next tokens wait for them all.
TOKENS_BESIDE_DECODES = 1024


@dataclass(eq=False)
class Entry:
    """A job as the scheduler sees it. Ids rise with arrival."""

    id: int
    num_tokens: int
    max_tokens: int
    """The most that `num_tokens` can become."""
    windows: Sequence[Window]
    cross_rows: int
    """0 where the windows' rows stand in the prompt instead."""
    num_cached: int = 0
    pages: list[int] = field(default_factory=list)
    cross_pages: list[int] = field(default_factory=list)
    is_encoded: bool = False
    """Its cross pages are filled, and stay so when its tokens are read again from the start."""
    last_step: int = 0
    overtakes: int = 0

    @property
    def pages_lacking(self) -> int:
        return pages_for(self.num_tokens) - len(self.pages)

    @property
    def pages_wanted(self) -> int:
        return pages_for(min(self.num_tokens + HEADROOM_TOKENS, self.max_tokens)) - len(self.pages)


@dataclass(frozen=True)
class Chunk:
    """Tokens `start` to `stop` of one job, and the windows to encode for them."""

    entry: Entry
    start: int
    stop: int
    windows: Sequence[Window]

    @property
    def samples_next(self) -> bool:
        return self.stop == self.entry.num_tokens


class Scheduler:
    """The pool must hold any one job at its `max_tokens`, and a step one window beside every decode.
    Then the oldest job is never paused, so every job ends."""

    def __init__(self, budget: StepBudget, num_pages: int) -> None:
        self.budget = budget
        self.pool = PagePool(num_pages)
        self.waiting: list[Entry] = []
        self.running: list[Entry] = []
        self.preemptions = 0
        self._step = 0

    def add(self, entry: Entry) -> None:
        entry.last_step = self._step
        insort(self.waiting, entry, key=_age)

    def remove(self, entry: Entry) -> None:
        (self.running if entry.pages else self.waiting).remove(entry)
        self.pool.give_back(entry.pages + entry.cross_pages)
        entry.pages, entry.cross_pages, entry.num_cached, entry.is_encoded = [], [], 0, False

    def schedule(self) -> list[Chunk]:
        self._step += 1
        self._grow()
        self._admit()
        tokens_left, rows_left = self.budget.tokens, self.budget.encoder_rows
        most_tokens = TOKENS_BESIDE_DECODES if any(map(_decodes, self.running)) else tokens_left
        chunks = []
        # Decodes go first. Prefills take turns, so a long recording never holds up a short one.
        for entry in sorted(self.running, key=lambda entry: (not _decodes(entry), entry.last_step)):
            chunk = _next_chunk(entry, min(tokens_left, most_tokens), rows_left)
            if chunk.stop > chunk.start:
                chunks.append(chunk)
                entry.last_step, entry.is_encoded = self._step, entry.cross_rows > 0
                tokens_left -= chunk.stop - chunk.start
                rows_left -= sum(window.computed_rows for window in chunk.windows)
        return chunks

    def _grow(self) -> None:
        for entry in [entry for entry in self.running if entry.pages_lacking > 0]:
            while entry.pages and entry.pages_lacking > self.pool.num_free:
                youngest = self.running[-1]
                self.remove(youngest)
                self.add(youngest)
                self.preemptions += 1
            if entry.pages:
                entry.pages += self.pool.take(min(entry.pages_wanted, self.pool.num_free))

    def _admit(self) -> None:
        index = 0  # Those before it are waiting for pages.
        while index < len(self.waiting) and len(self.running) < self.budget.sequences:
            entry = self.waiting[index]
            if entry.pages_wanted + pages_for(entry.cross_rows) > self.pool.num_free:
                if entry.overtakes >= MAX_OVERTAKES:
                    return
                index += 1
                continue
            entry.cross_pages = self.pool.take(pages_for(entry.cross_rows))
            entry.pages = self.pool.take(entry.pages_wanted)
            insort(self.running, self.waiting.pop(index), key=_age)
            for passed in self.waiting[:index]:
                passed.overtakes += 1


def _age(entry: Entry) -> int:
    return entry.id


def _decodes(entry: Entry) -> bool:
    return entry.num_cached > 0 and entry.num_tokens - entry.num_cached == 1


def _next_chunk(entry: Entry, tokens_left: int, rows_left: int) -> Chunk:
    """A chunk holds a window whole or stops before it, so encoded rows never outlive their step."""
    start = entry.num_cached
    stop = min(entry.num_tokens, start + tokens_left)
    if entry.cross_rows and stop < entry.num_tokens:
        # Such a prompt is short. Read in parts it would round differently, and so depend on its batch-mates.
        return Chunk(entry, start, start, [])
    if entry.is_encoded:
        return Chunk(entry, start, stop, [])
    windows = []
    for window in entry.windows[bisect_left(entry.windows, start, key=lambda window: window.position) :]:
        end = window.position + (1 if entry.cross_rows else window.rows)
        if end > stop or window.computed_rows > rows_left:
            stop = min(stop, window.position)
            break
        windows.append(window)
        rows_left -= window.computed_rows
    return Chunk(entry, start, stop, windows)
