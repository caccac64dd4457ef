"""An event loop in a daemon thread, which lives for as long as it has work."""

import asyncio
import logging
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, TypeVarTuple

import anyio
import anyio.to_thread

from ..runtime.session import GRACE_SECONDS

Args = TypeVarTuple("Args")
T = TypeVar("T")


class LoopCall(Generic[T]):
    """A future: the loop runs the work, and one other thread may block for its result."""

    _value: T

    def __init__(self, work: Callable[[], Awaitable[T]], context: Context) -> None:
        self._work = work
        self.context = context
        self.task: asyncio.Task[None] | None = None
        self.is_done = False
        #: Unlike an Event, it has no lock that a signal handler or an interrupt could find held.
        self._outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    async def run(self) -> None:
        if sniffio := sys.modules.get("sniffio"):  # The caller's context may say "trio".
            sniffio.current_async_library_cvar.set("asyncio")
        try:
            self._value = await self._work()
        except BaseException as error:
            self.end(error)
        else:
            self.end(None)

    def end(self, error: BaseException | None) -> None:
        self.is_done = True
        self._outcome.put(error)

    def result(self, timeout: float | None = None) -> T:
        """Raises what the work raised, or Empty after `timeout`."""
        seconds = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        if (error := self._outcome.get(timeout=seconds)) is not None:
            raise error
        return self._value


class LoopThread:
    """Owns the loop, and the calls that were submitted to it. Any thread may submit one.

    The loop runs while it has calls or `is_needed` is true. Callers take no lock, since they may
    be signal handlers or be interrupted by one. So each caller that finds no loop starts a thread.
    One of those threads gets to run the loop, and the others end at once.
    """

    def __init__(self, name: str, is_needed: Callable[[], bool]) -> None:
        self._name = name
        self._is_needed = is_needed
        #: The calls that have not begun.
        self._calls: deque[LoopCall[Any]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        #: Held by the thread that runs the loop.
        self._ownership = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ident: int | None = None
        self._spare_is_released = threading.Event()

    @property
    def is_current(self) -> bool:
        return self._ident == threading.get_ident()

    def submit(
        self, work: Callable[[], Awaitable[T]], context: Context | None = None
    ) -> LoopCall[T]:
        call = LoopCall(work, Context() if context is None else context)
        self._calls.append(call)
        if (loop := self._loop) is not None:
            # If the loop has just closed, its thread will find the call and make a new loop.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self._begin_calls, loop)
            return call
        try:
            threading.Thread(target=self._run, name=self._name, daemon=True).start()
        except RuntimeError:
            with suppress(ValueError):
                self._calls.remove(call)
            raise
        return call

    def cancel(self, call: LoopCall[Any]) -> None:
        async def cancel() -> None:
            assert call.task is not None  # Calls begin in the order of their submission.
            call.task.cancel()

        if not call.is_done:
            self.submit(cancel)

    def pause(self, until: threading.Event, timeout: float) -> None:
        """Block the loop between two callbacks, where it holds no lock. Return once it is there."""
        is_paused: SimpleQueue[None] = SimpleQueue()

        async def block_the_loop() -> None:
            is_paused.put(None)
            until.wait(timeout)

        if not self.is_current:
            self.submit(block_the_loop)
            with suppress(Empty):
                is_paused.get(timeout=timeout)

    def release_the_spare_worker(self) -> None:
        """Make the thread that `_keep_a_spare_worker` occupies available for other work."""

        async def release() -> None:
            self._spare_is_released.set()
            await self._spare

        if self._loop is not None:
            with suppress(Empty):
                self.submit(release).result(GRACE_SECONDS)

    # The methods below run on the thread.

    def _run(self) -> None:
        while self._calls and self._ownership.acquire(blocking=False):
            try:
                self._ident = threading.get_ident()
                self._run_a_loop()
            except Exception as error:  # For example, no file descriptor is left for the loop.
                while self._calls:
                    self._calls.popleft().end(error)
            finally:
                self._ident = None
                self._loop = None
                self._ownership.release()

    def _run_a_loop(self) -> None:
        loop = _without_asyncio_logging(_DaemonLoop)
        self._spare_is_released = threading.Event()
        try:
            self._keep_a_spare_worker(loop)
            self._loop = loop
            self._begin_calls(loop)
            while self._tasks or self._is_needed():
                # No signal reaches this thread, so only a message handler can have raised these.
                with suppress(KeyboardInterrupt, SystemExit):
                    loop.run_forever()
        finally:
            self._loop = None
            self._spare_is_released.set()
            loop.run_until_complete(_end_other_tasks())
            loop.close()

    def _keep_a_spare_worker(self, loop: asyncio.AbstractEventLoop) -> None:
        """Occupy a worker thread until the exit, so that the exit has one for blocking handlers.

        Early releases of Python 3.12 start no thread once the main thread has returned.
        """
        # Resolving a name imports this codec, and a fork during an import breaks it for the child.
        loop.run_until_complete(loop.run_in_executor(None, "localhost".encode, "idna"))
        self._spare = loop.run_in_executor(None, self._spare_is_released.wait)

    def _begin_calls(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._calls and self._loop is loop:
            call = self._calls.popleft()
            call.task = loop.create_task(call.run(), context=call.context)
            self._tasks.add(call.task)
            call.task.add_done_callback(self._end_call)

    def _end_call(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not (self._tasks or self._is_needed()):
            task.get_loop().stop()


class _DaemonLoop(asyncio.SelectorEventLoop):
    """Uses anyio's worker threads in place of the default executor.

    That executor refuses work during an exit, and one hung call in it would prevent the exit.
    """

    def run_in_executor(
        self, executor: Any, func: Callable[[*Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        return self.create_task(anyio.to_thread.run_sync(func, *args, abandon_on_cancel=True))


def _without_asyncio_logging(make_loop: Callable[[], T]) -> T:
    """A new loop logs a line. That would deadlock if a log handler is waiting for the start."""
    logger = logging.getLogger("asyncio")
    thread = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_from_elsewhere)
    try:
        return make_loop()
    finally:
        logger.removeFilter(is_from_elsewhere)


async def _end_other_tasks() -> None:
    """As `asyncio.run` does, but with a timeout, since a task may ignore its cancellation."""
    loop = asyncio.get_running_loop()
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    tasks.add(loop.create_task(loop.shutdown_asyncgens()))
    await asyncio.wait(tasks, timeout=GRACE_SECONDS)
