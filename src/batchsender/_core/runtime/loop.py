"""The event loop, as seen from any thread. The only module that tells asyncio from trio."""

import asyncio
import threading
import time
import types
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import copy_context
from math import inf

import anyio
import anyio.lowlevel

from ..forks import notice_a_fork

Cancel = Callable[[], object]

SHORTEST_SLEEP = 1e-6  # a shorter one could leave a rounded clock where it is


class Loop(ABC):
    """The running event loop.

    Its tasks belong to no task group, so that any task can close the sender and no handler can
    hold up the close. They see the context variables of `start()`, never those of a caller.
    """

    time: Callable[[], float]

    def __init__(self) -> None:
        self._token = anyio.lowlevel.current_token()
        self._context = copy_context()
        self.thread = threading.get_ident()

    @staticmethod
    def current() -> "Loop":
        notice_a_fork()  # A worker may be the first to use a handler in a child.
        native = anyio.lowlevel.current_token().native_token
        return (
            _AsyncioLoop(native) if isinstance(native, asyncio.AbstractEventLoop) else _TrioLoop()
        )

    def has_finished(self) -> bool:
        return False

    def call_soon(self, function: Callable[[], object]) -> bool:
        """Safe from anywhere. False if the loop has finished."""
        try:
            self._token.try_run_sync_soon(function)
        except anyio.RunFinishedError:
            return False
        return True

    @abstractmethod
    def call_later(self, seconds: float, function: Callable[[], object]) -> Cancel: ...

    @abstractmethod
    def spawn(self, run: Callable[[], Awaitable[None]], *, shield: bool = True) -> Cancel:
        """`run` always begins. `shield` hides trio's cancelling of it as the program ends."""


class _AsyncioLoop(Loop):
    """Native tasks and timers: an anyio cancel scope for each call costs more."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop
        self.time = loop.time

    def has_finished(self) -> bool:
        return self._loop.is_closed()

    def call_soon(self, function: Callable[[], object]) -> bool:
        # In one of the loop's tasks it is certain to be awake, which saves two system calls.
        if threading.get_ident() == self.thread and asyncio.current_task(self._loop):
            self._loop.call_soon(function, context=self._context.copy())
            return True
        return super().call_soon(function)

    def call_later(self, seconds: float, function: Callable[[], object]) -> Cancel:
        return self._loop.call_later(seconds, function, context=self._context.copy()).cancel

    def spawn(self, run: Callable[[], Awaitable[None]], *, shield: bool = True) -> Cancel:
        async def begin_whatever_happens() -> None:
            try:
                await _pause()
            except asyncio.CancelledError:  # someone cancelled every task before this one began
                task.uncancel()
            try:
                await run()
            except (
                KeyboardInterrupt,
                SystemExit,
            ):  # the loop raises these, so it need not log them
                task.add_done_callback(asyncio.Task.exception)
                raise
            finally:
                _asyncio_tasks.discard(task)

        coroutine = begin_whatever_happens()
        coroutine.send(None)
        # Not create_task: an eager task factory would run the handler inside our own step.
        task = asyncio.Task(
            coroutine, loop=self._loop, name="batchsender", context=self._context.copy()
        )
        _asyncio_tasks.add(task)
        return task.cancel


_asyncio_tasks: set[asyncio.Task[None]] = set()  # asyncio holds its tasks weakly


@types.coroutine
def _pause() -> Generator[None, None, None]:
    yield


class _TrioLoop(Loop):
    def __init__(self) -> None:
        import trio

        super().__init__()
        self._trio = trio
        self.time = trio.lowlevel.current_clock().current_time

    def call_later(self, seconds: float, function: Callable[[], object]) -> Cancel:
        async def sleep_then_call() -> None:
            await self._trio.sleep(seconds)
            function()

        return self.spawn(sleep_then_call)

    def spawn(self, run: Callable[[], Awaitable[None]], *, shield: bool = True) -> Cancel:
        async def run_in_scope() -> None:
            with scope:
                await run()

        scope, context = self._trio.CancelScope(shield=shield), self._context.copy()
        self._trio.lowlevel.spawn_system_task(run_in_scope, name="batchsender", context=context)
        return scope.cancel


class Alarm:
    """Rings no later than asked. To let it ring early is cheaper than to move it for each call."""

    def __init__(self, loop: Loop, clock: Callable[[], float], ring: Callable[[], object]) -> None:
        self._loop = loop
        self._clock = clock
        self._ring = ring
        self._at = inf
        self._is_stopped = False
        self._cancel: Cancel = lambda: None

    def ring_by(self, moment: float) -> None:
        if moment < self._at and not self._is_stopped:
            self._cancel()
            seconds = max(moment - self._clock(), SHORTEST_SLEEP)
            self._cancel, self._at = self._loop.call_later(seconds, self._rings), moment

    def _rings(self) -> None:
        if not self._is_stopped:
            self._at = inf
            self._ring()

    def stop(self) -> None:
        self._is_stopped = True
        self._cancel()


class Clock:
    """Starts at Unix time, follows the loop's clock, virtual or real, and serves any thread."""

    def __init__(self) -> None:
        self._loop: Loop | None = None
        self._ahead_of_loop = 0.0
        self._ahead_of_system = time.time() - time.monotonic()

    def follow(self, loop: Loop | None) -> None:
        now = self()
        self._loop = None
        if loop is not None:
            self._ahead_of_loop = now - loop.time()
            self._loop = loop

    def __call__(self) -> float:
        loop = self._loop
        if loop is None or loop.thread != threading.get_ident():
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

    async def wait(self, timeout: float | None = None) -> bool:
        with anyio.move_on_after(timeout):
            await self._event.wait()
        return self._event.is_set()
