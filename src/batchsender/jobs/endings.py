"""What the end of an attempt means for its message, and the line that is logged for it."""

import logging
import time

from .._core.errors import DestinationError
from .._core.log_throttle import log_safely
from .._core.message import Message
from .._core.stats import JobOutcome
from .attempt import Attempt
from .context import JobRejected, RetryLater
from .deploys import NotDeployed, wait_for_a_newer_worker
from .tracebacks import drop_our_frames, summary_of, to_store

_LEVELS: dict[JobOutcome, int] = {
    "succeeded": logging.INFO,
    "retry_later": logging.INFO,
    "deferred": logging.WARNING,
    "failed": logging.WARNING,
    "rejected": logging.ERROR,
}

logger = logging.getLogger("batchsender.jobs")


def mark(message: Message, error: Exception) -> JobOutcome:
    """Tell the worker what is to become of a job that has raised this."""
    drop_our_frames(error)
    if isinstance(error, RetryLater):
        message._mark("failed", str(error), error.seconds)
        return "retry_later"
    if isinstance(error, NotDeployed):
        is_waiting = wait_for_a_newer_worker(message, error, time.time()).verdict == "deferred"
        return "deferred" if is_waiting else "rejected"
    if isinstance(error, JobRejected):
        message.reject(str(error))
        return "rejected"
    if isinstance(error, DestinationError):
        message.defer(summary_of(error), error.retry_after)
        return "deferred"
    message.fail(to_store(error, summary_of(error)))
    return "failed"


def log(attempt: Attempt, outcome: JobOutcome, seconds: float, error: Exception | None) -> None:
    is_late = attempt.is_plain and attempt.timeout is not None and seconds > attempt.timeout
    level = max(_LEVELS[outcome], logging.WARNING if is_late else 0)
    if not logger.isEnabledFor(level):
        return
    job, more = attempt.job, ""
    if is_late:
        more += f", past its timeout of {attempt.timeout:g} s, which needs process=True to end it"
    if error is not None:
        # The outcome already says which of our own two exceptions it was.
        reason = str(error) if isinstance(error, RetryLater | JobRejected) else summary_of(error)
        more += "".join(f": {first!r}" for first in reason.splitlines()[:1])
    fields = {
        "job": job.name,
        "job_id": job.id,
        "attempt": job.attempt,
        "seconds": seconds,
        "outcome": outcome,
    }
    log_safely(
        logger,
        level,
        "job %s %r, attempt %d: %s in %.3f s%s",
        *(job.name, job.id, job.attempt, outcome, seconds, more),
        error=error if outcome in ("failed", "rejected") else None,
        extra=fields,
    )
