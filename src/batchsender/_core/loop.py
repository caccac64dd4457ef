"""The event loop, as seen from any thread. The only module that tells asyncio from trio."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any

import anyio
import anyio.lowlevel

# asyncio holds its tasks weakly.
_asyncio_tasks: set[asyncio.Task[None]] = set()


class Loop:
    """The running event loop.

    Its tasks belong to no task group, so that any task can close the sender and no handler can
    hold up the close. They see the context variables of `start()`, never those of a caller.
    """

    def __init__(self) -> None:
        self._token = anyio.lowlevel.current_token()
        self._thread = threading.get_ident()
        self._context = copy_context()
        self.time: Callable[[], float]
        if isinstance(self._token.native_token, asyncio.AbstractEventLoop):
            self.time = self._token.native_token.time
        else:
            import trio

            self.time = trio.lowlevel.current_clock().current_time

    def is_current_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def has_finished(self) -> bool:
        loop = self._token.native_token
        return isinstance(loop, asyncio.AbstractEventLoop) and loop.is_closed()  # trio outwaits us

    def call_soon(self, function: Callable[[], object]) -> bool:
        """Safe from anywhere. False if the loop has finished."""
        try:
            self._token.try_run_sync_soon(function)
        except anyio.RunFinishedError:
            return False
        return True

    def spawn(self, run: Callable[[], Coroutine[Any, Any, None]], done: Callable[[], None]) -> None:
        """`done` is called however the task ends, even if it is cancelled before it begins."""

        def ended(task: asyncio.Task[None]) -> None:
            _asyncio_tasks.remove(task)
            done()
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                raise error  # our own bug, for the loop to log; an interrupt is on its way already

        loop, context = self._token.native_token, self._context.copy()
        if isinstance(loop, asyncio.AbstractEventLoop):
            # Not create_task: an eager task factory would run the handler inside our own step.
            task = asyncio.Task(run(), loop=loop, name="batchsender", context=context)
            _asyncio_tasks.add(task)
            task.add_done_callback(ended, context=context)
            return

        import trio

        async def run_then_done() -> None:
            try:
                await run()
            finally:
                done()

        trio.lowlevel.spawn_system_task(run_then_done, name="batchsender", context=context)


class Clock:
    """Seconds that follow the loop's clock, virtual or real, and can be read from any thread."""

    def __init__(self) -> None:
        self._loop: Loop | None = None
        self._ahead_of_loop = self._ahead_of_system = 0.0

    def follow(self, loop: Loop | None) -> None:
        now = self()
        self._loop = None
        if loop is not None:
            self._ahead_of_loop = now - loop.time()
            self._loop = loop

    def __call__(self) -> float:
        loop = self._loop
        if loop is None or not loop.is_current_thread():
            return time.monotonic() + self._ahead_of_system
        now = loop.time() + self._ahead_of_loop
        self._ahead_of_system = now - time.monotonic()
        return now


class Waiter:
    """Lets one task wait for a `wake()` that may come from any thread."""

    def __init__(self) -> None:
        self._token = anyio.lowlevel.current_token()
        self._event = anyio.Event()

    def wake(self) -> None:
        with suppress(anyio.RunFinishedError):
            self._token.try_run_sync_soon(self._event.set)

    async def wait(self, timeout: float | None = None) -> None:
        with anyio.move_on_after(timeout):
            await self._event.wait()
