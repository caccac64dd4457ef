"""What a worker logs."""

from logging import ERROR, WARNING

from ..._core.log_throttle import Topic

FAILING = Topic(WARNING, "channel %r: %d failed attempt(s) to handle a message: %s")
PAUSED = Topic(WARNING, "channel %r: paused %d time(s), since many messages fail in a row: %s")
RESUMED = Topic(WARNING, "channel %r: ended %d pause(s): %s")
SET_ASIDE = Topic(ERROR, "channel %r: set %d message(s) aside as failed; the latest is %s")
JOBS_LEFT_ALONE = Topic(WARNING, "channel %r: left its jobs for their own worker %d time(s); %s")
ABANDONED = Topic(WARNING, "channel %r: %d message(s) came back after their lease had ended: %s")
#: It is never throttled, since the last such line before a crash names the likely cause.
SUSPECT = Topic(WARNING, "channel %r: running %s as a suspect, since %s")
LEASE_LOST = Topic(WARNING, "channel %r: lost the lease of %d message(s), which may run twice: %s")
UNREPORTED = Topic(WARNING, "channel %r: %d message(s) will be given out again: %s")
OVERDUE = Topic(WARNING, "channel %r: %d renewal(s) of a call past its timeout: %s")
QUEUE_IS_BACK = Topic(WARNING, "%s: the queue came back %d time(s): %s")
QUEUE_FAILING = Topic(WARNING, "%s: %d request(s) to the queue failed: %s")
