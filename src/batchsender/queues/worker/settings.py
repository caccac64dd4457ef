"""The worker's settings."""

from dataclasses import dataclass

from ..._core.errors import ConfigurationError
from ..._core.settings import Count, PositiveSeconds, RetryPolicy, Seconds, validate

#: With the usual delays, so many tries span about two hours.
USUAL_TRIES = 25
USUAL_RETRY = RetryPolicy(max_delay=900)
LONGEST_LEASE = 43_200


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """Limits and timing for one worker; docs/how-to/workers.md describes each."""

    concurrency: Count = 3
    batch_size: Count | None = None
    tries: Count | None = None
    lease: PositiveSeconds = 30
    handler_timeout: PositiveSeconds | None = 600
    retry: RetryPolicy = USUAL_RETRY
    ordered: bool = False
    max_messages: Count | None = None
    max_memory: Count | None = None  # In bytes.
    max_idle: Seconds | None = None

    def __post_init__(self) -> None:
        check_retry(self.retry)
        validate(self)
        if not 0.1 <= self.lease <= LONGEST_LEASE:
            raise ConfigurationError(f"lease={self.lease!r} is not valid; use 0.1 s to 12 hours")


def check_retry(retry: RetryPolicy) -> None:
    if not isinstance(retry, RetryPolicy) or retry.max_attempts or retry.max_age:
        raise ConfigurationError(
            "retry must be a RetryPolicy with only its delays set; "
            "limit attempts with tries, and age with each message's ttl"
        )
