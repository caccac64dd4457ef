"""The handler's part of a turn, in a task of its own."""

from collections import deque
from math import inf

import anyio

from ..._core.destinations import Destinations
from ..._core.handler import Outcome, read_outcome
from ..._core.message import Message, history_of
from ..._core.tasks import Task, Tasks
from .lane import Lane

#: How long messages that a handler takes one by one may wait behind each other.
SLICE_SECONDS = 0.05


class Call:
    """The whole batch at once or, for a handler that takes one message, each in turn."""

    def __init__(
        self,
        tasks: Tasks,
        destinations: Destinations,
        lane: Lane,
        messages: list[Message],
        timeout: float | None,
    ) -> None:
        self._destinations, self._lane = destinations, lane
        self._clock = tasks.loop.time
        self.began_at = self._clock()
        self._current, self._unstarted = messages, deque[Message]()
        if lane.is_one_by_one:
            self._current, self._unstarted = messages[:1], deque(messages[1:])
        self._outcome = Outcome([], [], [], [])
        self._is_over = anyio.Event()
        self.task = tasks.spawn(self._work, timeout or inf, self._end, outwaits_threads=True)

    async def _work(self) -> object:
        send, handler, channel = self._destinations.send, self._lane.route.handler, self._lane.name
        while self._unstarted:
            try:
                returned, error = await send(handler, self._current, channel), None
            except Exception as raised:
                returned, error = None, raised
            goes_on = self._add(read_outcome(self._current, returned, error))
            is_in_time = (
                self._clock() < self.began_at + SLICE_SECONDS and not self.task.is_cancelled
            )
            if not (goes_on and is_in_time and self._unstarted):
                self._current = []
                return []
            self._current = [self._unstarted.popleft()]
        return await send(handler, self._current, channel)

    def _end(self, task: Task) -> None:
        if not task.is_cancelled or task.result is not None:
            self._add(read_outcome(self._current, task.result, task.error))
        self._is_over.set()

    def _add(self, outcome: Outcome) -> bool:
        """Return whether the destination is fit for more."""
        total = self._outcome
        total.sent += outcome.sent
        if len(outcome.sent) == len(self._current):
            return True
        total.failed += outcome.failed
        total.rejected += outcome.rejected
        total.postponed += outcome.postponed
        total.error = total.error or outcome.error
        verdicts = {history_of(message).verdict for message in outcome.failed}
        return not outcome.postponed and "deferred" not in verdicts

    async def wait(self, seconds: float | None = None) -> bool:
        with anyio.move_on_after(seconds):
            await self._is_over.wait()
        return self._is_over.is_set()

    def take_progress(self) -> tuple[Outcome, list[Message]]:
        """What has ended since the last time, and the messages that now will not start."""
        outcome, self._outcome = self._outcome, Outcome([], [], [], [])
        unstarted, self._unstarted = list(self._unstarted), deque()
        return outcome, unstarted
