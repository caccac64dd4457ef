"""A request that may hang, without a caller who hangs with it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")

SLICES = 4  # of a wait, so that a pause of the event loop uses up only one


class BackgroundRequest(Generic[T]):
    """Owns one task at a time, which outlives a caller who gives up or is cancelled.

    RabbitMQ takes a minute to answer for a queue whose node is down. The first caller waits
    for a while. Later callers do not wait, until a request has succeeded again.
    """

    def __init__(self) -> None:
        self._task: asyncio.Task[T] | None = None
        self._is_overdue = False

    async def result(self, start: Callable[[], Coroutine[Any, Any, T]], seconds: float) -> T:
        """That of the request in progress, or else of a new one. Raises TimeoutError."""
        if (task := self._task) is None:
            task = self._task = asyncio.create_task(start())
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        for _ in range(SLICES):
            if not (task.done() or self._is_overdue):
                await asyncio.wait([task], timeout=seconds / SLICES)
        if not task.done():
            self._is_overdue = True
            raise TimeoutError
        if self._task is task:
            self._task = None
        if task.cancelled():  # aiormq cancels the requests of a connection that closes.
            raise ConnectionError("the connection to RabbitMQ was closed")
        result = task.result()
        self._is_overdue = False
        return result

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None
