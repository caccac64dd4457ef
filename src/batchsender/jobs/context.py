"""What a job can know and say while it runs."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from .._core.errors import BatchSenderError, ConfigurationError
from ..queues.delivery import LONGEST_SECONDS
from .wire import Failure

__all__ = ["Failure", "JobRejected", "RetryLater", "RunningJob", "current_job"]


class JobRejected(BatchSenderError):
    """Raise this from a job when no further try can help. The job is set aside at once."""


class RetryLater(BatchSenderError):
    """Raise this from a job to run it again after `seconds`.

    It uses a try, and does not count as a sign of an outage.
    """

    def __init__(self, seconds: float | timedelta) -> None:
        super().__init__(seconds)
        number = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not (isinstance(number, int | float) and number <= LONGEST_SECONDS):
            raise ConfigurationError(f"RetryLater({seconds!r}): give seconds, up to 10 years")
        self.seconds = max(float(number), 0.001)

    def __str__(self) -> str:
        return f"it asked to run again in {self.seconds:g} s"


@dataclass(slots=True, eq=False, repr=False)
class RunningJob:
    """One attempt at one job. `current_job()` returns it, and hooks get it as their argument."""

    #: The job's id, which is the same on each attempt.
    id: str
    name: str
    channel: str
    #: 1 on the first attempt, 2 on the second, and so on.
    attempt: int
    headers: Mapping[str, Any]
    #: Shared with every job that this one dispatches, and with the jobs that those dispatch.
    transaction_id: str
    #: In a chain's `on_failure` job, the step that failed.
    failure: Failure | None = None
    #: What the job returned, for the hooks that run afterward.
    result: Any = None
    #: What the job raised, for the hooks that run afterward.
    error: BaseException | None = None
    #: The job's output, for the hooks that run afterward.
    output: str = ""
    #: Whether `end_chain` was called.
    ends_its_chain: bool = False

    def end_chain(self) -> None:
        """Skip the later steps of the job's chain, if this attempt succeeds."""
        self.ends_its_chain = True

    def __repr__(self) -> str:
        return f"<RunningJob {self.name} {self.id}, attempt {self.attempt}>"


running: ContextVar[RunningJob | None] = ContextVar("batchsender.running_job", default=None)


def current_job() -> RunningJob:
    """Return the running job. Call it in the job's task or thread, or in a task that it starts.

    Raises:
        BatchSenderError: The caller is not inside a job that was dispatched.
    """
    if (job := running.get()) is None:
        raise BatchSenderError("current_job() works only inside a job that was dispatched")
    return job
