"""Runs a job in a child process, which can be killed at the job's timeout.

Only the worker's own code names what a child imports. A message supplies JSON, which the worker
has decoded by the job's annotations before anything crosses to the child.
"""

import inspect
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, TypeVar

from .._core.errors import BatchSenderError, ConfigurationError, DestinationError
from .._core.runtime.tasks import as_async
from . import django
from .attempt import Attempt
from .context import JobRejected, RetryLater, RunningJob
from .deploys import NotDeployed
from .hook_set import as_a_manager
from .job import Job
from .output import keep
from .places import InAnyThread
from .timeouts import within
from .tracebacks import FRAMES, IN_THE_CHILD, drop_our_frames, frames_of, summary_of

T = TypeVar("T")

#: For a child to start and import the job's module. That is no part of the job's own time.
STARTING_SECONDS = 120.0


class ProcessDied(BatchSenderError):
    """The child process that ran a job ended before the job did."""


def path_of(function: Callable[..., object]) -> str:
    """How a child finds it. Raises ConfigurationError if it could not."""
    name = getattr(function, "__qualname__", "<unnamed>")
    if "<" in name or inspect.ismethod(function):
        raise ConfigurationError(
            f"a child process could not import {name}; for a job with process=True, define it "
            "and every around hook as a function at the top level of a module"
        )
    return f"{function.__module__}:{name}"


def checked_path_of(function: Callable[..., object]) -> str:
    """Once its module is loaded, this also checks that the name leads to this very function."""
    path = path_of(function)
    found = None
    with suppress(ImportError, AttributeError):
        found = _function_at(path)
    # An around hook that yields has been wrapped as a context manager, which the child does again.
    is_a_manager = inspect.isgeneratorfunction(found) or inspect.isasyncgenfunction(found)
    if found is not function and not (is_a_manager and found is inspect.unwrap(function)):
        raise ConfigurationError(
            f"a child process would find another function at {path}; "
            "give it a name of its own at the top level of its module, with its decorators"
        )
    return path


def _function_at(path: str) -> Any:
    found = resolve_name(path)
    return found.function if isinstance(found, Job) else found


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
        with suppress(ProcessDied):  # A signal for the worker can end a child that is starting.
            return await _Child(self._prepare).load(paths)
        return await _Child(self._prepare).load(paths)

    async def aclose(self) -> None:
        try:
            while self._idle:
                await self._idle.pop().end()
        finally:  # Otherwise Python would wait for them at its exit.
            while self._idle:
                self._idle.pop().kill()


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
        except BaseException as error:
            if isinstance(error, ProcessDied):
                self._pid = None  # It may have died long ago, and another process have its number.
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

_watchers: list[subprocess.Popen[bytes]] = []  # Python warns of one that is dropped while it runs.


def _set_up() -> int:
    if hasattr(os, "setsid"):
        os.setsid()  # It leads a group, so the programs that a job starts are killed with it.
    # A service manager signals every process, and the worker then lets its jobs finish.
    for number in (signal.SIGTERM, signal.SIGINT):
        usual = signal.signal(number, lambda *_: None)
        if hasattr(os, "register_at_fork"):  # The job must be able to end the forks that it makes.
            os.register_at_fork(after_in_child=partial(signal.signal, number, usual))
    _die_with_the_worker()
    return os.getpid()


def _die_with_the_worker() -> None:
    """Or the job would run on beside its own retry. A thread could not do it under a held GIL."""
    worker = multiprocessing.parent_process()
    if worker is not None and os.name == "posix":
        # The pipe ends when the worker does, and the shell then kills this whole process group.
        _watchers.append(
            subprocess.Popen(
                ["/bin/sh", "-c", "trap '' INT TERM; read _; kill -9 0"],
                stdin=worker.sentinel,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        )


def _load(paths: list[str]) -> None:
    try:
        for path in paths:
            resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise NotDeployed(
            f"its child process could not import it ({error}); either the code has changed on "
            'disk, or it is defined under `if __name__ == "__main__"`'
        ) from None


def _run(request: Request) -> _Reply:
    job = request.job
    call = partial(_function_at(request.function), *request.args, **request.kwargs)
    around = [as_a_manager(resolve_name(path)) for path in request.around]
    # An after hook, even one that does nothing, makes the attempt collect the job's output.
    attempt = Attempt(job, call, True, None, (), around, [lambda _: None])
    error = None
    try:
        with ExitStack() as stack:
            django.with_fresh_connections(attempt).run_blocking(InAnyThread(stack))
    except Exception as raised:
        error = _fit_to_send(raised)
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()  # The next job may be killed.
    result = job.result if request.wants_the_result else None
    return _Reply(result, error, job.output, job.ends_its_chain)


def _fit_to_send(error: Exception) -> BaseException:
    """The error itself if pickle can rebuild it, with its traceback as text."""
    drop_our_frames(error)
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = _plain_copy_of(error)
    setattr(copy, FRAMES, frames_of(error))
    copy.add_note(f"{IN_THE_CHILD}\n{''.join(traceback.format_exception(error)).rstrip()}")
    return copy


def _plain_copy_of(error: Exception) -> Exception:
    """It means the same to the worker."""
    if isinstance(error, JobRejected):
        return JobRejected(str(error))
    if isinstance(error, RetryLater):
        return RetryLater(error.seconds)
    if isinstance(error, DestinationError):
        return DestinationError(str(error), retry_after=error.retry_after)
    return RuntimeError(summary_of(error))
