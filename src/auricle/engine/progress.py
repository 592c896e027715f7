"""One job's tokens so far."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import cast

import numpy as np
from numpy.typing import NDArray

from auricle.engine.job import FinishReason, Job, Opened, Opening, Token, Update
from auricle.engine.lookahead import Lookahead


@lru_cache(maxsize=8)
def _shared_array(tokens: tuple[int, ...]) -> NDArray[np.int64]:
    return np.array(tokens, np.int64)


class Progress:
    def __init__(self, job: Job, context_tokens: int) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        self.opening: Opening | None = job.opening
        """Until it is settled."""
        self.output_start = len(job.prompt) + (job.opening.num_tokens if job.opening else 0)
        self.max_tokens = min(self.output_start + job.max_tokens, context_tokens)
        self.output_counts: Counter[int] = Counter()
        self.unreported: list[Token] = []
        self.finish: FinishReason | None = None
        self.first_token_at: float | None = None
        self._opened: Opened | None = None
        self._lookahead = None
        if job.sampling.looks_ahead:
            room = self.max_tokens - self.output_start
            self._lookahead = Lookahead(job.sampling.lookahead_exempt, job.stop_tokens, room)
        self._banned = _shared_array(job.sampling.banned)
        self._banned_at_first = _shared_array(job.sampling.banned + job.sampling.banned_first)

    @property
    def num_output(self) -> int:
        return len(self.tokens) - self.output_start

    @property
    def banned(self) -> NDArray[np.int64]:
        """For the next token. Jobs with the same bans share one array, as Whisper's has 1,700 tokens."""
        return self._banned_at_first if self.num_output == 0 else self._banned

    def open(self, opened: Opened) -> int:
        """Gives how many of the tokens before this call still stand."""
        opening = cast(Opening, self.opening)
        num_standing = 0 if opening.preface else len(self.tokens)
        self.tokens[:0] = opening.preface
        self._extend([opened.choice, *opening.then])
        self.opening, self._opened = None, opened
        return num_standing

    def append(self, token: Token) -> int:
        """Gives how many of the tokens before this call still stand."""
        self.first_token_at = self.first_token_at or time.monotonic()
        if self._lookahead is None:
            num_standing = len(self.tokens)
            self._settle(token)
            return num_standing
        start = len(self.tokens) - len(self._lookahead.pending)
        self.tokens, before = self.tokens[:start], self.tokens[start:]
        for settled in self._lookahead.add(token):
            self._settle(replace(settled, rivals=()))
        self.tokens += [pending.id for pending in self._lookahead.pending]
        return start + sum(takewhile(bool, map(eq, before, self.tokens[start:])))

    def _settle(self, token: Token) -> None:
        self.unreported.append(token)
        if token.id in self.job.stop_tokens:
            self.finish = "stop"
        else:
            self.output_counts[token.id] += 1
            self._extend([token.id])

    def take_update(self, token_rows: Sequence[int] = ()) -> Update:
        tokens, self.unreported = self.unreported, []
        return Update(tokens, self.finish, self._opened, token_rows)

    def _extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        if len(self.tokens) >= self.max_tokens:
            self.finish = "length"
