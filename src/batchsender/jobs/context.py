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
    """For a job to raise when no further try can help. It is set aside at once."""


class RetryLater(BatchSenderError):
    """For a job to raise to run again after so long. It uses a try, and is no sign of an outage."""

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
    """One attempt at one job. Hooks get it as their argument."""

    id: str  # the same on each attempt
    name: str
    channel: str
    attempt: int  # from 1
    headers: Mapping[str, Any]
    #: Shared with every job that this one dispatches, and those that they do.
    transaction_id: str
    #: For a chain's failure job.
    failure: Failure | None = None
    # For the hooks that run afterward.
    result: Any = None
    error: BaseException | None = None
    output: str = ""
    ends_its_chain: bool = False

    def end_chain(self) -> None:
        """If this attempt succeeds, no later step runs."""
        self.ends_its_chain = True

    def __repr__(self) -> str:
        return f"<RunningJob {self.name} {self.id}, attempt {self.attempt}>"


running: ContextVar[RunningJob | None] = ContextVar("batchsender.running_job", default=None)


def current_job() -> RunningJob:
    """The job that calls this, from its own task or thread or any task that it starts."""
    if (job := running.get()) is None:
        raise BatchSenderError("current_job() works only inside a job that was dispatched")
    return job
