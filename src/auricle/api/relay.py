"""Carries results from the model's event loop to a caller's thread, or to a caller's own loop."""

import asyncio
import queue
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from auricle.errors import EngineError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Starts the work, given where to put its items. No item is None, which marks the end.
Start = Callable[[Callable[[Item], None]], Future[Result]]


class _Relay(Generic[Item, Result]):
    """The work starts at first use and runs ahead of its reader. Closing or dropping the relay stops it."""

    def __init__(self, start: Start[Item, Result]) -> None:
        self._start = start
        self._future: Future[Result] | None = None
        self._ended = False

    def close(self) -> None:
        self._ended = True
        if self._future:
            self._future.cancel()

    def _begin(self, put: Callable[[Item | None], None]) -> Future[Result]:
        if self._future is None:
            self._future = self._start(put)
            self._future.add_done_callback(lambda _: put(None))
            weakref.finalize(self, self._future.cancel)
        return self._future

    def _outcome(self) -> Result:
        try:
            if self._future:
                return self._future.result()
        except CancelledError:
            pass
        raise EngineError("The model or this request was closed before the work ended.")


class Stream(_Relay[Item, Result]):
    def __init__(self, start: Start[Item, Result]) -> None:
        super().__init__(start)
        self._items: queue.SimpleQueue[Item | None] = queue.SimpleQueue()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if not self._ended:
            self._begin(self._items.put)
            try:
                item = self._items.get()
            except KeyboardInterrupt:
                self.close()
                raise
            if item is not None:
                return item
            self._ended = True
            self._outcome()
        raise StopIteration

    def result(self) -> Result:
        """Waits for the whole, which includes what was iterated before."""
        for _ in self:
            pass
        return self._outcome()


class AsyncStream(_Relay[Item, Result]):
    """Awaiting it gives the whole."""

    def __init__(self, start: Start[Item, Result]) -> None:
        super().__init__(start)
        self._items: asyncio.Queue[Item | None] = asyncio.Queue()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        if not self._ended:
            loop, items = asyncio.get_running_loop(), self._items

            def put(item: Item | None) -> None:
                with suppress(RuntimeError):  # The caller's loop has closed.
                    loop.call_soon_threadsafe(items.put_nowait, item)

            self._begin(put)
            try:
                item = await items.get()
            except asyncio.CancelledError:
                self.close()
                raise
            if item is not None:
                return item
            self._ended = True
            self._outcome()
        raise StopAsyncIteration

    async def result(self) -> Result:
        async for _ in self:
            pass
        return self._outcome()

    def __await__(self) -> Generator[Any, None, Result]:
        return self.result().__await__()
