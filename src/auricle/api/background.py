"""Calls that may block for ever, such as a download or a read from a pipe."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_background(work: Callable[..., T], *arguments: object) -> T:
    """Like `asyncio.to_thread`, but exit does not wait for the thread, so Ctrl-C is prompt."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work(*arguments))
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
