"""One call of the handler, in a task of its own."""

import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextvars import copy_context
from typing import Any

import anyio

from ..._core.handler import Outcome, read_outcome
from ..._core.message import Message
from ..._core.runtime.tasks import Task
from .context import WorkerContext
from .poller import ChannelPoller

#: How long messages that a handler takes one by one may wait behind each other.
SLICE_SECONDS = 0.05

#: Such a call ends after so many failures, which may be an outage.
MOST_FAILURES = 10

#: The verdicts that blame the destination, and so use no try.
DESTINATIONS_FAULT = ("deferred", "doubtful")


class HandlerCall:
    """Owns the task that calls the handler, and the outcome so far.

    The handler gets the whole batch at once or, if it takes one message, each in turn.
    """

    def __init__(
        self, context: WorkerContext, poller: ChannelPoller, messages: list[Message]
    ) -> None:
        self._context = context
        self._poller = poller
        self.began_at = context.loop.time()
        self._current = messages[:1] if poller.is_one_by_one else messages
        self._unstarted = deque(messages[len(self._current) :])
        self._outcome = Outcome([], [], [], [])
        self._is_over = anyio.Event()
        timeout = poller.destination.settings.handler_timeout
        self.task = context.tasks.spawn(self._work, timeout, self._end, outwaits_threads=True)

    async def _work(self) -> object:
        context, destination, channel = self._context, self._poller.destination, self._poller.name
        send = context.invoker.send
        ends_at = self.began_at + SLICE_SECONDS
        while self._unstarted:
            try:
                returned = await _in_its_own_context(send(destination, self._current, channel))
            except Exception as error:
                goes_on = self._add(read_outcome(self._current, None, error))
            else:
                goes_on = self._add(read_outcome(self._current, returned, None))
            is_over = context.is_stopping or context.loop.time() >= ends_at
            if is_over or not (goes_on and self._unstarted):
                self._current = []
                return []
            self._current = [self._unstarted.popleft()]
        return await send(destination, self._current, channel)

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
        total.delayed += outcome.delayed
        total.error = outcome.error or total.error
        is_down = any(message.verdict in DESTINATIONS_FAULT for message in outcome.failed)
        return not (outcome.delayed or is_down) and len(total.failed) < MOST_FAILURES

    async def wait(self, seconds: float | None = None) -> bool:
        with anyio.move_on_after(seconds):
            await self._is_over.wait()
        return self._is_over.is_set()

    def take_progress(self) -> tuple[Outcome, list[Message]]:
        """What has ended since the last time, and the messages that now will not start."""
        outcome, self._outcome = self._outcome, Outcome([], [], [], [])
        unstarted, self._unstarted = list(self._unstarted), deque()
        return outcome, unstarted


@types.coroutine
def _in_its_own_context(work: Coroutine[Any, Any, object]) -> Generator[Any, Any, object]:
    """Await it with context variables of its own, as in a new task, but more cheaply."""
    context = copy_context()
    resume: Callable[[Any], Any] = work.send
    value: Any = None
    while True:
        try:
            request = context.run(resume, value)
        except StopIteration as end:
            return end.value
        try:
            resume, value = work.send, (yield request)
        except BaseException as error:
            resume, value = work.throw, error
