"""Time limits for async work."""

from collections.abc import Awaitable, Callable
from math import inf
from typing import TypeVar

import anyio

from .._core.runtime.loop import Alarm, Loop

T = TypeVar("T")


class SharedTimer:
    """Owns one timer for all the jobs on a loop, which costs less than a timer for each."""

    def __init__(self) -> None:
        loop = Loop.current()
        self._time = loop.time
        self._alarm = Alarm(loop, loop.time, self._cancel_the_overdue)
        self._deadlines: dict[anyio.CancelScope, float] = {}
        #: This loop's own kind of cancel scope. anyio would detect the loop again for each job.
        self.new_scope = type(anyio.CancelScope())

    def watch(self, scope: anyio.CancelScope, seconds: float) -> None:
        deadline = self._deadlines[scope] = self._time() + seconds
        self._alarm.ring_by(deadline)

    def forget(self, scope: anyio.CancelScope) -> None:
        self._deadlines.pop(scope, None)

    def stop(self) -> None:
        self._alarm.stop()

    def _cancel_the_overdue(self) -> None:
        now = self._time()
        for scope in [scope for scope, deadline in self._deadlines.items() if deadline <= now]:
            self.forget(scope)
            scope.cancel()
        self._alarm.ring_by(min(self._deadlines.values(), default=inf))


async def within(
    seconds: float | None, work: Callable[[], Awaitable[T]], timer: SharedTimer | None = None
) -> T:
    """Its TimeoutError has the traceback of where the work was waiting."""
    if seconds is None:
        return await work()
    waiting_at = None  # It stays so if the cancellation comes inside a group.
    with anyio.move_on_after(seconds) if timer is None else timer.new_scope() as scope:
        if timer is not None:
            timer.watch(scope, seconds)
        try:
            return await work()
        except anyio.get_cancelled_exc_class() as cancellation:
            waiting_at = cancellation.__traceback__
            raise
        finally:
            if timer is not None:
                timer.forget(scope)
    raise TimeoutError(f"it did not end within {seconds:g} s").with_traceback(waiting_at)
