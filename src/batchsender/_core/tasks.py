"""Runs user code so that nothing it does can stop the sender."""

from __future__ import annotations

import asyncio
import inspect
import signal
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import anyio
import anyio.to_thread

from .loop import Loop

current_task: ContextVar[Task | None] = ContextVar("batchsender.current_task", default=None)


class Task:
    """Work with a time limit that never raises: it ends with a `result` or an `error`."""

    def __init__(
        self,
        loop: Loop,
        work: Callable[[], Awaitable[object]],
        timeout: float,
        done: Callable[[Task], None],
        outwaits_threads: bool,
    ) -> None:
        self.loop = loop
        self.result: object = None
        self.error: BaseException | None = None
        self.outwaits_threads = outwaits_threads
        self.thread_scope: anyio.CancelScope | None = None
        self.is_done = self.is_cancelled = self.was_interrupted = self._has_begun = False
        self._scope: anyio.CancelScope | None = None

        def report() -> None:
            if not (self._has_begun or self.is_cancelled):
                loop.spawn(run, report)  # someone cancelled every task, and nothing was tried
                return
            self.is_done = True
            done(self)
            self.result = self.error = None  # what the work started may keep this object alive

        run = partial(self._run, work, timeout)
        loop.spawn(run, report)

    async def _run(self, work: Callable[[], Awaitable[object]], timeout: float) -> None:
        if self.is_cancelled:
            return
        self._has_begun = True
        try:
            current_task.set(self)
            # Shielded, because trio cancels these tasks as the program ends, before the drain.
            with anyio.move_on_after(timeout, shield=True) as self._scope:
                self.result = await work()
                return
            self.error = TimeoutError(f"no answer within {timeout:g} s: outcome unknown")
        except asyncio.CancelledError:
            self.was_interrupted = True
            self.error = TimeoutError("the call was cancelled: outcome unknown")
        except BaseException as error:
            self.error = error
            if isinstance(error, (KeyboardInterrupt, GeneratorExit)) or _is_a_signals_exit(error):
                raise

    def cancel(self) -> None:
        self.is_cancelled, self.outwaits_threads = True, False
        if self._scope is not None:
            self._scope.cancel()
        if self.thread_scope is not None:
            self.thread_scope.shield = False


def _is_a_signals_exit(error: BaseException) -> bool:
    """A handler's own `sys.exit()` only fails its call, but one on SIGTERM must end the program."""
    if not isinstance(error, SystemExit):
        return False
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


class Tasks:
    """The tasks of one run."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.running: set[Task] = set()
        self._all_done = anyio.Event()

    def spawn(
        self,
        work: Callable[[], Awaitable[object]],
        timeout: float,
        done: Callable[[Task], None],
        *,
        outwaits_threads: bool = False,
    ) -> Task:
        def ended(task: Task) -> None:
            self.running.remove(task)
            done(task)
            if not self.running:
                self._all_done.set()

        task = Task(self._loop, work, timeout, ended, outwaits_threads)
        self.running.add(task)
        return task

    def cancel_all(self) -> None:
        for task in self.running:
            task.cancel()

    async def wait(self, timeout: float) -> None:
        if self.running:
            self._all_done = anyio.Event()
            with anyio.move_on_after(timeout):
                await self._all_done.wait()


async def call_function(function: Callable[..., object], *args: object) -> Any:
    """Call user code: on the loop if it is async, else in a thread, and await what it returns."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    ):
        return await function(*args)  # type: ignore[misc]

    # A thread cannot be interrupted. To resend its batch while it runs would only pile up threads.
    task = current_task.get()
    with anyio.CancelScope(shield=task is not None and task.outwaits_threads) as scope:
        if task is not None:
            task.thread_scope = scope
        # Its own limiter, so as not to compete with a web framework for the default one.
        # The result is boxed because trio refuses a bare coroutine.
        [result] = await anyio.to_thread.run_sync(
            lambda: [function(*args)], abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )
    return await result if inspect.isawaitable(result) else result
