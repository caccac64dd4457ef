"""What a job can know and say while it runs."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from .._core.errors import BatchSenderError
from .wire import Failure

__all__ = ["Failure", "JobRejected", "RunningJob", "current_job"]


class JobRejected(BatchSenderError):
    """For a job to raise when no further try can help. It is set aside at once."""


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
