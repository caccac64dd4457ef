"""The jobs and hooks that a program has registered, and the attempt that a stored job makes."""

from functools import partial
from typing import Any

from .._core.message import Message
from .attempt import Attempt
from .context import RunningJob
from .deploys import NotDeployed
from .hook_set import HookSet
from .job import Job
from .settings import JobSettings
from .wire import StoredJob


class Catalogue:
    """Owns what a Jobs has registered. That may grow while workers read it from any thread."""

    def __init__(self, settings: JobSettings) -> None:
        self._settings = settings
        self.jobs: dict[str, Job[..., Any]] = {}
        self.hooks_for_all = HookSet()

    def job_for(self, stored: StoredJob) -> Job[..., Any]:
        """Raises NotDeployed unless this code has all that the stored job names."""
        if (known := self.jobs.get(stored.job)) is None:
            raise NotDeployed(f"no job is named {stored.job[:100]!r} in this worker")
        parameters = known._arguments.names
        if not parameters.issuperset(stored.args):
            name = min(stored.args.keys() - parameters)[:100]
            raise NotDeployed(f"job {known.name!r} has no parameter {name!r} in this worker")
        for name in stored.hooks:
            if name not in self._settings.named_hooks:
                raise NotDeployed(f"no hook is named {name[:100]!r} in this worker")
        return known

    def timeout_of(self, stored: StoredJob, known: Job[..., Any]) -> float | None:
        return stored.timeout or known._declared.timeout or self._settings.timeout

    def attempt_at(self, stored: StoredJob, known: Job[..., Any], message: Message) -> Attempt:
        """Raises InvalidMessage if the arguments do not fit."""
        args, kwargs = known._arguments.decode(stored.args)
        job = RunningJob(
            message.id,
            known.name,
            message.channel,
            message.retry_count + 1,
            message.headers or {},
            stored.transaction_id,
            stored.failure,
        )
        for_all = self.hooks_for_all
        before, around, after = for_all.before + known.before, for_all.around, known.after
        for name in stored.hooks:
            chosen = self._settings.named_hooks[name]
            before, around = before + chosen.before, around + chosen.around
            after = chosen.after + after
        call = partial(known.function, *args, **kwargs)
        timeout = self.timeout_of(stored, known)
        return Attempt(job, call, known._is_plain, timeout, before, around, after + for_all.after)
