"""Limits a hook to the attempts that succeed, or to those that fail."""

from typing import Literal, get_args

from ..._core.errors import ConfigurationError
from ..._core.runtime.tasks import as_async
from ..context import RunningJob
from ..hook_set import Hook

When = Literal["always", "success", "failure"]


class Limited:
    def __init__(self, hook: Hook, when: When, *, reads_output: bool = True) -> None:
        if when not in get_args(When):
            raise ConfigurationError(f"when={when!r} is not valid; use one of {get_args(When)}")
        self._hook = as_async(hook)
        self._when = when
        #: Such a hook is refused before a job, where it would report a success with no output.
        self.needs_the_outcome = reads_output or when != "always"

    async def __call__(self, job: RunningJob) -> None:
        if self._when in ("always", "success" if job.error is None else "failure"):
            await self._hook(job)
