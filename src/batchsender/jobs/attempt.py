"""One attempt at one job, between its hooks."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import anyio

from .._core.tasks import as_async, is_a_signals_exit
from .context import RunningJob, running
from .job import Hook
from .output import capturing

HOOK_SECONDS = 30.0

_logger = logging.getLogger("batchsender.jobs")


async def attempt(
    job: RunningJob,
    call: Callable[[], Any],
    timeout: float | None,
    before: Sequence[Hook],
    after: Sequence[Hook],
) -> None:
    """Leaves the result in `job`, or raises what the job raised."""
    token = running.set(job)
    try:
        if before:
            await _run_hooks(before, job)
        if not after:
            job.result = await _within(timeout, as_async(call))
            return
        with capturing() as printed:
            try:
                job.result = await _within(timeout, as_async(call))
            except Exception as error:
                job.error = error
        job.output = printed.getvalue() or (job.result if isinstance(job.result, str) else "")
        await _run_hooks(after, job)
        if job.error is not None:
            raise job.error
    finally:
        running.reset(token)


async def _within(seconds: float | None, work: Callable[[], Awaitable[Any]]) -> Any:
    try:
        with anyio.move_on_after(seconds):
            return await work()
    except SystemExit as error:
        if is_a_signals_exit(error):
            raise
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error
    raise TimeoutError(f"it did not end within {seconds:g} s")


async def _run_hooks(hooks: Sequence[Hook], job: RunningJob) -> None:
    result, error = job.result, job.error
    for hook in hooks:
        try:
            await _within(HOOK_SECONDS, partial(as_async(hook), job))
        except Exception:
            _logger.exception("job %s %s: a hook failed, and the job goes on", job.name, job.id)
        job.result, job.error = result, error  # a hook cannot change what becomes of the job
