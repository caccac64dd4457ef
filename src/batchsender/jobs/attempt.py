"""One attempt at one job, between its hooks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal

from .._core.runtime.tasks import as_async, is_a_signals_exit
from ..queues.outbox import run_without_a_loop
from .context import RunningJob, running
from .hook_set import Around, Hook
from .output import capturing
from .places import IN_A_WORKER_THREAD, ON_THE_LOOP, InAWorkerThread, OnTheLoop, Place, as_an_error

HOOK_SECONDS = 30.0

_logger = logging.getLogger("batchsender.jobs")


@dataclass(slots=True, eq=False)
class Attempt:
    """Owns all that one attempt needs. It leaves the result in `job`, or raises the job's error."""

    job: RunningJob
    #: The function with its arguments.
    call: Callable[[], Any]
    is_plain: bool
    timeout: float | None
    before: Sequence[Hook]
    around: Sequence[Around]
    after: Sequence[Hook]

    def run(self, loop: OnTheLoop = ON_THE_LOOP) -> Awaitable[None]:
        """From the event loop. A plain job gets one thread for itself and all of its hooks."""
        return self._run_in_a_thread() if self.is_plain else self.run_in(loop)

    async def _run_in_a_thread(self) -> None:
        if not self.around:
            await as_async(self.run_blocking)(IN_A_WORKER_THREAD)
        else:
            failure: Exception | None = None
            async with BlockingPortal() as portal:
                try:
                    await as_async(self.run_blocking)(InAWorkerThread(portal))
                except Exception as error:  # The portal would wrap it in a group.
                    failure = error
            if failure is not None:
                raise failure

    def run_blocking(self, place: Place) -> None:
        run_without_a_loop(self.run_in(place))

    async def run_in(self, place: Place) -> None:
        job = self.job
        token = running.set(job)
        try:
            if self.before:
                await _run_hooks(self.before, job, place)
            if not self.after:
                return await self._call(place)
            with capturing() as printed:
                try:
                    await self._call(place)
                except Exception as error:
                    job.error = error
            returned = job.result if isinstance(job.result, str) else ""
            job.output = printed.text or printed.add(returned)
            await _run_hooks(self.after, job, place)
            if job.error is not None:
                raise job.error
        finally:
            running.reset(token)

    async def _call(self, place: Place) -> None:
        try:
            if not self.around:
                self.job.result = await place.run_a_job(self.call, self.timeout)
            elif isinstance(place, OnTheLoop):  # An async wrapper could hang too.
                longest = self.timeout and self.timeout + HOOK_SECONDS
                await place.run(partial(self._call_wrapped, place), longest)
            else:
                await self._call_wrapped(place)
        except BaseException as error:
            if isinstance(error, Exception) or _is_from_outside(error, place):
                raise
            raise as_an_error(error) from error

    async def _call_wrapped(self, place: Place) -> None:
        async with AsyncExitStack() as stack:
            for around in self.around:
                await place.enter(stack, around(self.job))
            self.job.result = await place.run_a_job(self.call, self.timeout)


async def _run_hooks(hooks: Sequence[Hook], job: RunningJob, place: Place) -> None:
    fate = job.result, job.error, job.ends_its_chain
    for hook in hooks:
        try:
            await place.run(partial(hook, job), HOOK_SECONDS)
        except BaseException as error:
            if _is_from_outside(error, place):
                raise
            _logger.exception("job %s %r: a hook failed, and the job goes on", job.name, job.id)
        job.result, job.error, job.ends_its_chain = fate  # which no hook can change


def _is_from_outside(error: BaseException, place: Place) -> bool:
    """Whether the worker or the caller is being stopped, which is no failure of a job or a hook."""
    if isinstance(error, BaseExceptionGroup):
        return any(_is_from_outside(each, place) for each in error.exceptions)
    if isinstance(place, OnTheLoop) and isinstance(error, anyio.get_cancelled_exc_class()):
        if not isinstance(error, asyncio.CancelledError):
            return True
        task = asyncio.current_task()  # User code also raises this if it awaits a cancelled task
        return task is None or task.cancelling() > 0
    if isinstance(error, GeneratorExit):  # Only a task can be closed while it waits.
        return isinstance(place, OnTheLoop)
    return isinstance(error, KeyboardInterrupt) or is_a_signals_exit(error)
