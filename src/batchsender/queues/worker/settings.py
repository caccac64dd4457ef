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
    """Limits and timing for one worker. Times are in seconds."""

    #: The number of slots: handler calls at once.
    concurrency: Count = 3
    #: The most messages in one call. None means 100, rising to 1,000 while calls stay short.
    batch_size: Count | None = None
    #: The tries that a message gets before it is set aside. None means 25, or five deaths of its
    #: worker in a row.
    tries: Count | None = None
    #: How long a lease lasts unless it is renewed. The worker renews it while a handler runs.
    lease: PositiveSeconds = 30
    #: The time limit for each handler call.
    handler_timeout: PositiveSeconds | None = 600
    #: The backoff between tries, by default from 0.1 s to 15 minutes. Set only its delays.
    retry: RetryPolicy = USUAL_RETRY
    #: Keep the order of each key, on every channel.
    ordered: bool = False
    #: Stop after this many messages.
    max_messages: Count | None = None
    #: Stop once the process has more resident bytes than this. It needs the `cli` extra.
    max_memory: Count | None = None
    #: Stop after this long with nothing to do.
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
