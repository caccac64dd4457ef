"""Runs user code so that nothing it does can stop the sender."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from math import inf
from typing import Any

import anyio
import anyio.to_thread

from .loop import Alarm, Loop
from .signal_handlers import call_in_a_worker_thread, find_a_signals_exit

current_task: ContextVar[Task | None] = ContextVar("batchsender.current_task", default=None)


class Task:
    """Work with a time limit that never raises: it ends with a `result` or an `error`.

    It lives on the loop's thread.
    """

    result: object = None
    error: BaseException | None = None
    has_begun = False
    is_done = False
    is_in_a_thread = False
    is_overdue = False
    #: Its owner has cancelled it.
    is_cancelled = False

    def __init__(
        self,
        owner: Tasks,
        work: Callable[[], Awaitable[object]],
        timeout: float,
        done: Callable[[Task], None],
        outwaits_threads: bool,
        overdue: Callable[[Task], None] | None,
    ) -> None:
        self.owner = owner
        self.deadline = owner.loop.time() + timeout
        self._timeout = timeout
        self._outwaits_threads = outwaits_threads
        self._overdue = overdue
        self._interrupt = owner.loop.spawn(partial(self._run, work, done))

    async def _run(
        self, work: Callable[[], Awaitable[object]], done: Callable[[Task], None]
    ) -> None:
        try:
            self.has_begun = True
            current_task.set(self)
            if not self.is_cancelled:
                self.result = await work()
        except self.owner.cancellations:
            why = f"no answer within {self._timeout:g} s" if self.is_overdue else "it was cancelled"
            self.error = TimeoutError(f"{why}: outcome unknown")
        except BaseException as error:
            self.error = error
            if isinstance(error, (KeyboardInterrupt, GeneratorExit)):
                raise
            if signals_exit := find_a_signals_exit(error):
                raise signals_exit from None
        finally:
            self.is_done = True
            if not isinstance(self.error, GeneratorExit):  # With that error, the loop is gone.
                self.owner.end(self, done)
            self.result = self.error = None  # What the work started may keep this object alive.

    def expire(self) -> None:
        """Past the deadline, and again each second for work that swallows its cancellation."""
        # A thread cannot be interrupted. To resend its batch while it runs would pile up threads.
        is_outwaited = self.is_in_a_thread and self._outwaits_threads
        goes_on = is_outwaited or self.is_overdue
        self.is_overdue = True
        self.deadline = self.owner.loop.time() + 1
        if self.has_begun and not is_outwaited:
            self._interrupt()
        if goes_on and (overdue := self._overdue):
            self._overdue = None
            overdue(self)

    @property
    def timed_out(self) -> bool:
        return self.is_overdue and self.error is not None

    def cancel(self) -> None:
        if self.has_begun and not self.is_cancelled:
            self._interrupt()
        self.is_cancelled = True
        self._outwaits_threads = False


def is_a_signals_exit(error: BaseException) -> bool:
    """A handler's own `sys.exit()` only fails its call, but one on SIGTERM must end the program."""
    return find_a_signals_exit(error) is not None


class Tasks:
    """Owns the tasks of one session, and the one timer that enforces all their timeouts."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.cancellations = (asyncio.CancelledError, anyio.get_cancelled_exc_class())
        self.running: dict[Task, None] = {}
        self._all_done: anyio.Event | None = None
        self.watchdog = Alarm(loop, loop.time, self._expire_the_overdue)

    def spawn(
        self,
        work: Callable[[], Awaitable[object]],
        timeout: float,
        done: Callable[[Task], None],
        *,
        outwaits_threads: bool = False,
        overdue: Callable[[Task], None] | None = None,
    ) -> Task:
        """`done` is called when it ends, and `overdue` once if it goes on past its timeout.

        With `outwaits_threads`, work that is in a thread at its timeout is left to finish.
        """
        task = Task(self, work, timeout, done, outwaits_threads, overdue)
        self.running[task] = None
        self.watchdog.ring_by(task.deadline)
        return task

    def end(self, task: Task, done: Callable[[Task], None]) -> None:
        self.running.pop(task, None)
        done(task)
        if self._all_done is not None and not self.running:
            self._all_done.set()

    def _expire_the_overdue(self) -> None:
        for task in list(self.running):
            if task.deadline <= self.loop.time():
                task.expire()
        self.watchdog.ring_by(min((task.deadline for task in self.running), default=inf))

    def cancel_all(self) -> None:
        for task in self.running:
            task.cancel()

    async def wait(self, timeout: float) -> None:
        if self.running:
            self._all_done = anyio.Event()
            with anyio.move_on_after(timeout):
                await self._all_done.wait()


def as_async(function: Callable[..., object]) -> Callable[..., Awaitable[Any]]:
    """User code runs on the loop if it is async, and otherwise in a thread."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    ):
        return function  # type: ignore[return-value]
    return partial(_call_in_a_thread, function)


async def _call_in_a_thread(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    task = current_task.get()
    try:
        if task is not None:
            task.is_in_a_thread = True
        # Its own limiter, so as not to compete with a web framework for the default one.
        [result] = await anyio.to_thread.run_sync(
            call_in_a_worker_thread,
            partial(function, *args, **kwargs),
            abandon_on_cancel=True,
            limiter=anyio.CapacityLimiter(1),
        )
    finally:
        if task is not None:
            task.is_in_a_thread = False
    return await result if inspect.isawaitable(result) else result
