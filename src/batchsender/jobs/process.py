"""Runs a job in a child process, which can be killed at the job's timeout.

Only the worker's own code names what a child imports. A message supplies JSON, which the worker
has decoded by the job's annotations before anything crosses to the child.
"""

import inspect
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, TypeVar

from .._core.errors import BatchSenderError, ConfigurationError
from .._core.runtime.tasks import as_async
from . import django
from .attempt import Attempt
from .context import JobRejected, RunningJob
from .hook_set import as_a_manager
from .job import Job
from .output import keep
from .places import InAnyThread
from .timeouts import within
from .tracebacks import FRAMES, drop_our_frames, frames_of, summary_of

T = TypeVar("T")

#: For a child to start and import the job's module. That is no part of the job's own time.
STARTING_SECONDS = 120.0


class ProcessDied(BatchSenderError):
    """The child process that ran a job ended before the job did."""


def path_of(function: Callable[..., object]) -> str:
    """How a child finds it. Raises ConfigurationError if it could not."""
    function = inspect.unwrap(function)
    name = getattr(function, "__qualname__", "<unnamed>")
    if "<" in name or inspect.ismethod(function):
        raise ConfigurationError(
            f"a child process could not import {name}; for a job with process=True, define it "
            "and every around hook as a function at the top level of a module"
        )
    return f"{function.__module__}:{name}"


class Request(NamedTuple):
    job: RunningJob
    function: str
    around: list[str]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    wants_the_result: bool


class _Reply(NamedTuple):
    result: Any
    error: BaseException | None
    output: str
    ends_its_chain: bool


class ChildProcesses:
    """Owns the idle children of one worker. It never has more than have run at once."""

    def __init__(self, prepare: Callable[[], None] | None) -> None:
        self._prepare = prepare or django.set_up
        self._idle: list[_Child] = []

    async def run(self, request: Request, timeout: float | None) -> Any:
        child = await self._ready_child([request.function, *request.around])
        try:
            reply = await within(timeout, partial(child.call, _run, request))
        except BaseException:
            child.kill()
            raise
        self._idle.append(child)
        keep(reply.output)
        request.job.ends_its_chain = reply.ends_its_chain
        if reply.error is not None:
            raise reply.error
        return reply.result

    async def _ready_child(self, paths: list[str]) -> "_Child":
        while self._idle:
            with suppress(ProcessDied):  # It died while it was idle, which is no job's fault.
                return await self._idle.pop().load(paths)
        return await _Child(self._prepare).load(paths)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().end()


class _Child:
    """Owns a pool of one process, so that to kill it harms no other job."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare = prepare
        # A fork would copy the worker's connections, and the locks that its threads hold.
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid: int | None = None

    async def load(self, paths: list[str]) -> "_Child":
        try:
            if self._pid is None:
                self._pid = await within(STARTING_SECONDS, partial(self.call, _set_up))
                await within(STARTING_SECONDS, partial(self.call, self._prepare))
            await within(STARTING_SECONDS, partial(self.call, _load, paths))
        except BaseException:
            self.kill()
            raise
        return self

    async def call(self, function: Callable[..., T], *args: object) -> T:
        try:
            future: Future[T] = self._pool.submit(function, *args)
            result: T = await as_async(future.result)()
        except BrokenProcessPool:
            raise ProcessDied(
                "its process died; it crashed, ran out of memory, or could not import the program"
            ) from None
        return result

    def kill(self) -> None:
        if self._pid is not None:
            _kill_with_its_group(self._pid)
        self._pool.shutdown(wait=False, cancel_futures=True)

    async def end(self) -> None:
        """Let it exit in good order, so that its `atexit` work is done."""
        try:
            await as_async(self._pool.shutdown)()
        except BaseException:
            self.kill()
            raise


def _kill_with_its_group(pid: int) -> None:
    with suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(pid, signal.SIGKILL)
        else:
            os.kill(pid, signal.SIGTERM)


# The rest runs in the child.


def _set_up() -> int:
    if hasattr(os, "setsid"):
        os.setsid()  # It leads a group, so the programs that a job starts are killed with it.
    # A service manager signals every process, and the worker then lets its jobs finish.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_die_with_the_worker, daemon=True).start()
    return os.getpid()


def _die_with_the_worker() -> None:
    """Or the job would run on beside its own retry."""
    if worker := multiprocessing.parent_process():
        worker.join()
        _kill_with_its_group(os.getpid())


def _load(paths: list[str]) -> None:
    try:
        for path in paths:
            resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise JobRejected(
            f"its child process could not import it ({error}); define it at the top level of a "
            'module, and not under `if __name__ == "__main__"`'
        ) from None


def _run(request: Request) -> _Reply:
    job, found = request.job, resolve_name(request.function)
    function = found.function if isinstance(found, Job) else found
    call = partial(function, *request.args, **request.kwargs)
    around = [as_a_manager(resolve_name(path)) for path in request.around]
    # An after hook, even one that does nothing, makes the attempt collect the job's output.
    attempt = Attempt(job, call, True, None, (), around, [lambda _: None])
    error = None
    try:
        with ExitStack() as stack:
            django.with_fresh_connections(attempt).run_blocking(InAnyThread(stack))
    except Exception as raised:
        error = _fit_to_send(raised)
    result = job.result if request.wants_the_result else None
    return _Reply(result, error, job.output, job.ends_its_chain)


def _fit_to_send(error: Exception) -> BaseException:
    """The error itself if pickle can rebuild it, with its traceback as text."""
    drop_our_frames(error)
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(summary_of(error))
    setattr(copy, FRAMES, frames_of(error))
    copy.add_note("In the child process:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy
