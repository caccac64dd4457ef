"""What the parts of a running worker share."""

import logging
import random
from math import inf

import anyio

from ..._core.log_throttle import LogThrottle
from ..._core.runtime.invoker import HandlerInvoker
from ..._core.runtime.loop import SHORTEST_SLEEP, Clock, Loop
from ..._core.runtime.tasks import Tasks
from ..._core.stats import Series
from ..errors import QueueError
from ..queue import Queue
from . import topics
from .settings import WorkerSettings


class WorkerContext:
    """Owns the services of one session, and the few facts that all of its tasks must agree on."""

    def __init__(
        self, name: str, queue: Queue, settings: WorkerSettings, logger: logging.Logger
    ) -> None:
        self.queue = queue
        self.settings = settings
        self.loop = Loop.current()
        #: A sender's kind of clock, since a handler's rate limiters may serve a sender too.
        self.clock = Clock()
        self.clock.follow(self.loop)
        self.jitter = random.Random().random
        self.tasks = Tasks(self.loop)
        self.invoker = HandlerInvoker(self.tasks, logger)
        self.logger = logger
        self.log = LogThrottle()
        # With these two, the worker as a whole can be the subject of a log line.
        self.name = name
        self.series = Series(name)
        self.is_stopping = False
        #: What is left of `max_messages`, less what the running tasks may still use.
        self.budget = settings.max_messages or inf
        #: When the task began whose message may kill the process. There is at most one.
        self.suspect_since: float | None = None
        #: No task starts before this, so that the suspect is alone if it kills at once.
        self.quiet_until = -inf
        #: When the loop last looked for leases to renew. If that is long ago, it was blocked.
        self.renewals_ran_at = self.clock()
        #: About the longest that the queue has lately taken to renew a lease.
        self.renewal_seconds = 0.0
        #: When a request to the queue last failed.
        self.troubled_at = -inf
        self._changed = anyio.Event()

    def wake(self) -> None:
        """Have everyone who waits for a change look again."""
        self._changed.set()
        self._changed = anyio.Event()

    async def wait_for_a_change(self) -> None:
        await self._changed.wait()

    def seconds_until(self, moment: float) -> float:
        return max(moment - self.clock(), SHORTEST_SLEEP)

    def note_trouble(self, error: QueueError) -> None:
        self.troubled_at = self.clock()
        self.log.count(topics.QUEUE_FAILING, self, 1, str(error))
