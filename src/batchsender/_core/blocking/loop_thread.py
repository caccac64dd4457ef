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


class Errand(Generic[T]):
    """Work for the loop, and its answer for the one thread that waits."""

    _value: T
    is_done = False

    def __init__(self, work: Callable[[], Awaitable[T]], context: Context) -> None:
        self._work = work
        self.context = context
        self.task: asyncio.Task[None] | None = None
        self._answer: SimpleQueue[BaseException | None] = SimpleQueue()  # no lock to interrupt

    async def run(self) -> None:
        if sniffio := sys.modules.get("sniffio"):  # the caller's context may say "trio"
            sniffio.current_async_library_cvar.set("asyncio")
        try:
            self._value = await self._work()
        except BaseException as error:
            self.end(error)
        else:
            self.end(None)

    def end(self, error: BaseException | None) -> None:
        self.is_done = True
        self._answer.put(error)

    def result(self, timeout: float | None = None) -> T:
        """Raises what the work raised, or Empty after `timeout`."""
        seconds = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        if (error := self._answer.get(timeout=seconds)) is not None:
            raise error
        return self._value


class LoopThread:
    """Callers take no lock, since they may be signal handlers or be interrupted by one.

    A caller that finds no loop starts a thread, and the threads settle which of them runs it.
    """

    def __init__(self, name: str, is_needed: Callable[[], bool]) -> None:
        self._name = name
        self._is_needed = is_needed
        self._errands: deque[Errand[Any]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._turn = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ident: int | None = None
        self._spare_may_go = threading.Event()

    @property
    def is_current(self) -> bool:
        return self._ident == threading.get_ident()

    def submit(self, work: Callable[[], Awaitable[T]], context: Context | None = None) -> Errand[T]:
        errand = Errand(work, Context() if context is None else context)
        self._errands.append(errand)
        if (loop := self._loop) is not None:
            with suppress(RuntimeError):  # it has just closed, so its thread will look for errands
                loop.call_soon_threadsafe(self._begin_errands, loop)
            return errand
        try:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        except RuntimeError:
            with suppress(ValueError):
                self._errands.remove(errand)
            raise
        return errand

    def cancel(self, errand: Errand[Any]) -> None:
        async def cancel() -> None:
            assert errand.task is not None  # errands begin in order
            errand.task.cancel()

        if not errand.is_done:
            self.submit(cancel)

    def hold_still(self, until: threading.Event, patience: float) -> None:
        """Return once the loop is between two callbacks, where it holds no lock, and stays so."""
        is_still: SimpleQueue[None] = SimpleQueue()

        async def stand() -> None:
            is_still.put(None)
            until.wait(patience)

        if not self.is_current:
            self.submit(stand)
            with suppress(Empty):
                is_still.get(timeout=patience)

    def release_the_spare_worker(self) -> None:
        async def until_it_is_idle() -> None:
            self._spare_may_go.set()
            await self._spare

        if self._loop is not None:
            with suppress(Empty):
                self.submit(until_it_is_idle).result(GRACE_SECONDS)

    # The methods below run in the thread.

    def _work(self) -> None:
        while self._errands and self._turn.acquire(blocking=False):
            try:
                self._ident = threading.get_ident()
                self._run_a_loop()
            except Exception as error:  # no file descriptor for the loop, say
                while self._errands:
                    self._errands.popleft().end(error)
            finally:
                self._ident = self._loop = None
                self._turn.release()

    def _run_a_loop(self) -> None:
        loop = _quietly(_DaemonLoop)
        self._spare_may_go = threading.Event()
        try:
            self._keep_a_spare_worker(loop)
            self._loop = loop
            self._begin_errands(loop)
            while self._tasks or self._is_needed():
                with suppress(KeyboardInterrupt, SystemExit):  # a handler's: no signal comes here
                    loop.run_forever()
        finally:
            self._loop = None
            self._spare_may_go.set()
            loop.run_until_complete(_end_other_tasks())
            loop.close()

    def _keep_a_spare_worker(self, loop: asyncio.AbstractEventLoop) -> None:
        """Early releases of Python 3.12 start no thread once the main thread has returned."""
        # Resolving a name imports this codec, and a fork during an import breaks it for the child.
        loop.run_until_complete(loop.run_in_executor(None, "localhost".encode, "idna"))
        self._spare = loop.run_in_executor(None, self._spare_may_go.wait)

    def _begin_errands(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._errands and self._loop is loop:
            errand = self._errands.popleft()
            errand.task = loop.create_task(errand.run(), context=errand.context)
            self._tasks.add(errand.task)
            errand.task.add_done_callback(self._end_errand)

    def _end_errand(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not (self._tasks or self._is_needed()):
            task.get_loop().stop()


class _DaemonLoop(asyncio.SelectorEventLoop):
    def run_in_executor(
        self, executor: Any, func: Callable[[*Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        """The default executor refuses work at exit, and one hung call of its prevents the exit."""
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        return self.create_task(anyio.to_thread.run_sync(func, *args, abandon_on_cancel=True))


def _quietly(make_loop: Callable[[], T]) -> T:
    """A new loop logs a line, and whoever waits for it may be a log handler, holding its lock."""
    logger, thread = logging.getLogger("asyncio"), threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_from_elsewhere)
    try:
        return make_loop()
    finally:
        logger.removeFilter(is_from_elsewhere)


async def _end_other_tasks() -> None:
    """As `asyncio.run` does, but it would wait for ever for a task that ignores cancellation."""
    loop = asyncio.get_running_loop()
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    tasks.add(loop.create_task(loop.shutdown_asyncgens()))
    await asyncio.wait(tasks, timeout=GRACE_SECONDS)
