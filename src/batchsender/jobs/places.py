"""Where the parts of an attempt run: on the event loop, or all in one thread.

An attempt is written once, as a coroutine. In a thread it awaits only blocking code, so it needs no
event loop there.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, contextmanager
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.from_thread
from anyio.from_thread import BlockingPortal, start_blocking_portal
from anyio.lowlevel import current_token

from .._core.runtime.tasks import as_async, is_a_signals_exit
from .timeouts import SharedTimer, within

T = TypeVar("T")


class Place(ABC):
    @abstractmethod
    async def run(self, work: Callable[[], Any], seconds: float | None) -> Any:
        """Call it, async or plain. What it sets in context variables stays set for the caller.

        Raises TimeoutError after `seconds`, if the work is of a kind that can be interrupted.
        """

    def run_a_job(self, call: Callable[[], Any], seconds: float | None) -> Awaitable[Any]:
        return self.run(call, seconds)

    @abstractmethod
    async def enter(self, stack: AsyncExitStack, manager: Any) -> None:
        """Enter a context manager, async or plain."""


class OnTheLoop(Place):
    """Plain work gets a thread, so that it does not block the loop."""

    def __init__(self, timer: SharedTimer | None = None) -> None:
        self._timer = timer

    async def run(self, work: Callable[[], Any], seconds: float | None) -> Any:
        if is_async(work):
            return await self.run_a_job(work, seconds)
        contexts: list[Context] = []

        def work_and_keep_its_context() -> Any:
            try:
                return work()
            finally:
                contexts.append(copy_context())

        try:
            return await within(seconds, as_async(work_and_keep_its_context))
        finally:
            for context in contexts:
                _take_over(context)

    def run_a_job(self, call: Callable[[], Any], seconds: float | None) -> Awaitable[Any]:
        return within(seconds, call, self._timer)  # Only an async job comes here.

    async def enter(self, stack: AsyncExitStack, manager: Any) -> None:
        if isinstance(manager, AbstractAsyncContextManager):
            await stack.enter_async_context(manager)
        else:
            stack.enter_context(manager)


class InAWorkerThread(Place):
    """Async work goes to the loop that started this thread. Only async managers need `portal`."""

    def __init__(self, portal: BlockingPortal | None = None) -> None:
        self._portal = portal

    async def run(self, work: Callable[[], Any], seconds: float | None) -> Any:
        result = work()
        if result is None or not inspect.isawaitable(result):
            return result

        async def finish() -> tuple[Any, Context]:
            with exits_as_errors():
                return await within(seconds, lambda: result), copy_context()

        value, context = self._wait_for(finish)
        _take_over(context)
        return value

    async def enter(self, stack: AsyncExitStack, manager: Any) -> None:
        if isinstance(manager, AbstractAsyncContextManager):
            bridged = self._open_portal().wrap_async_context_manager(_WithItsContext(manager))
            _take_over(stack.enter_context(bridged))
        else:
            stack.enter_context(manager)

    def _wait_for(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return anyio.from_thread.run(work)

    def _open_portal(self) -> BlockingPortal:
        assert self._portal is not None
        return self._portal


class InAnyThread(InAWorkerThread):
    """Async work gets a loop of its own. Owns that loop's thread, if it needs one, in `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self._stack = stack

    def _wait_for(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._portal is None and not _has_a_loop():
            return anyio.run(work)
        return self._open_portal().call(work)

    def _open_portal(self) -> BlockingPortal:
        self._portal = self._portal or self._stack.enter_context(start_blocking_portal())
        return self._portal


ON_THE_LOOP = OnTheLoop()
IN_A_WORKER_THREAD = InAWorkerThread()


class _WithItsContext:
    """Gives the context variables as another async manager has set them."""

    def __init__(self, inner: AbstractAsyncContextManager[object]) -> None:
        self._inner = inner

    async def __aenter__(self) -> Context:
        with exits_as_errors():
            await self._inner.__aenter__()
        return copy_context()

    async def __aexit__(self, *error: Any) -> bool | None:
        with exits_as_errors():
            return await self._inner.__aexit__(*error)


@contextmanager
def exits_as_errors() -> Iterator[None]:
    """Raised in a task of its own, a job's `sys.exit()` would end the event loop."""
    try:
        yield
    except SystemExit as error:
        if is_a_signals_exit(error):
            raise
        raise as_an_error(error) from error


def as_an_error(error: BaseException) -> Exception:
    if isinstance(error, SystemExit):
        return RuntimeError(f"it called sys.exit({error.code!r})")
    return RuntimeError(f"it raised {type(error).__name__}")


def is_async(function: Callable[..., object]) -> bool:
    while isinstance(function, partial):
        function = function.func
    return as_async(function) is function


def _take_over(context: Context) -> None:
    """Set here what was set in another thread, but for sniffio's note of which loop runs."""
    for variable, value in context.items():
        if variable.name != "current_async_library_cvar":
            variable.set(value)


def _has_a_loop() -> bool:
    try:
        current_token()
    except RuntimeError:
        return False
    return True
