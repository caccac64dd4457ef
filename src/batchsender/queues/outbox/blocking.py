"""Two ways for blocking code to run a coroutine."""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing
from typing import Any, TypeVar, cast

from ..._core.blocking.loop_thread import LoopThread
from ..._core.forks import notice_a_fork

T = TypeVar("T")


def run_without_a_loop(steps: Coroutine[Any, Any, T]) -> T:
    """For a coroutine that awaits only blocking code, and so ends in its first step."""
    with closing(steps):
        try:
            steps.send(None)
        except StopIteration as end:
            return cast(T, end.value)
    raise AssertionError("a blocking call waited for an event loop")


def run_on_a_thread(work: Callable[[], Awaitable[T]]) -> T:
    """The thread and its event loop end with the work. The caller's thread may have a loop too."""
    notice_a_fork()
    return LoopThread("batchsender-publish", is_needed=lambda: False).submit(work).result()
