"""Gives a piece the text of those before it, within a run of a few pieces.

Every run follows on from the recording's first piece, which keeps one style throughout. Runs wait for nothing
else, so they make a batch, and they are counted from the start, so the words do not depend on the load. Only
sound text is passed on, and retries go without, so no fault spreads.
"""

import asyncio

from auricle.api.excerpt import Attempt, Excerpt
from auricle.api.recognisers import Earlier, Recogniser
from auricle.api.retries import find_fault, mend


class Runs:
    def __init__(self, recogniser: Recogniser) -> None:
        self._recogniser = recogniser
        self._num_pieces = 0
        self._first: asyncio.Future[Earlier] = asyncio.Future()
        self._first.set_result(Earlier())
        self._last = self._first

    async def transcribe(self, excerpt: Excerpt) -> list[Attempt]:
        """Started in the order of the pieces."""
        run_pieces = self._recogniser.run_pieces
        earlier = self._last if self._num_pieces % run_pieces else self._first
        passed_on = self._last = asyncio.Future()
        if run_pieces > 1 and not self._num_pieces:
            self._first = passed_on
        self._num_pieces += 1
        attempts = await mend(self._recogniser, await self._recogniser.begin(excerpt, earlier))
        passed_on.set_result(await _followed_by(await earlier, attempts))
        return attempts


async def _followed_by(text: Earlier, attempts: list[Attempt]) -> Earlier:
    for attempt in attempts:
        if await find_fault(attempt):
            text = Earlier()
        else:
            tokens = [*text.tokens_in(attempt.language), *(token.id for token in attempt.tokens)]
            text = Earlier(attempt.language, tokens)
    return text
