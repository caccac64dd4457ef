"""What a worker logs, besides the failed attempts that a sender logs too."""

import logging

from ..._core.log_throttle import Topic

SET_ASIDE = Topic(logging.ERROR, "channel %r: set %d message(s) aside as failed: %s")
UNREPORTED = Topic(logging.WARNING, "channel %r: %d message(s) will be given out again: %s")
OVERDUE = Topic(logging.WARNING, "channel %r: %d renewal(s) of a call past handler_timeout: %s")
QUEUE_FAILING = Topic(logging.WARNING, "%s: %d request(s) to the queue failed: %s")
