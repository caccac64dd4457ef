"""During a deploy, an old worker can meet a job that only the new code knows."""

import re
from datetime import UTC, datetime

from .._core.errors import InvalidMessage
from .._core.message import MAX_ERROR_LENGTH, Message, as_last_error

#: How long such a job waits for a worker that knows it.
WAIT_SECONDS = 86_400.0
SHORTEST_PAUSE = 1.0
LONGEST_PAUSE = 60.0

# No queue has a field for the start of the wait, so it is kept in the last error.
_SINCE = re.compile(r"; waiting for a newer worker since (\d{4}-\d\d-\d\dT[\d:]{8}\+00:00)$")


class NotDeployed(InvalidMessage):
    """This worker's code lacks something that the job names."""


def wait_for_a_newer_worker(message: Message, error: NotDeployed, now: float) -> Message:
    """Defer it, which uses no try. After a day, reject it."""
    what = as_last_error(error)[: MAX_ERROR_LENGTH // 2]  # The time must fit after it.
    since = _start_of_the_wait(message) or datetime.fromtimestamp(int(now), UTC)
    waited = now - since.timestamp()
    if waited > WAIT_SECONDS:
        return message.reject(f"{what}, nor in any other for a day; deploy it, and retry")
    pause = min(max(waited / 10, SHORTEST_PAUSE), LONGEST_PAUSE)
    return message.defer(f"{what}; waiting for a newer worker since {since.isoformat()}", pause)


def _start_of_the_wait(message: Message) -> datetime | None:
    try:
        found = _SINCE.search(message.last_error or "")
        return datetime.fromisoformat(found[1]) if found else None
    except ValueError:
        return None
