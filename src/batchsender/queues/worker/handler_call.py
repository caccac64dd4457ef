"""One call of the handler, in a task of its own."""

import threading
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextvars import copy_context
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from ..._core.handler import Outcome, read_outcome
from ..._core.message import Message
from ..._core.runtime.tasks import Task, as_async
from .advice import NO_ADVICE, Advice
from .context import WorkerContext
from .lease import Lease
from .poller import ChannelPoller

#: How long messages that a handler takes one by one may wait behind each other.
SLICE_SECONDS = 0.05
#: Calls that never wait would keep the other slots from sending their requests to the queue. So the
#: loop gets a turn this often.
YIELD_SECONDS = 0.004

#: Such a call ends after so many failures, which may be an outage.
MOST_FAILURES = 10

#: The verdicts that blame the destination, and so use no try.
DESTINATIONS_FAULT = ("deferred", "doubtful")


class HandlerCall:
    """Owns the task that calls the handler, and the outcome so far.

    The handler gets the whole batch at once or, if it takes one message, each in turn. Blocking
    messages in a row share one visit to a thread, so a lock guards the outcome and the unstarted.
    """

    def __init__(
        self, context: WorkerContext, poller: ChannelPoller, lease: Lease, messages: list[Message]
    ) -> None:
        self._context = context
        self._poller = poller
        self.began_at = context.loop.time()
        self._current = messages[:1] if poller.is_one_by_one else messages
        self._unstarted = deque(messages[len(self._current) :])
        self._advice: dict[Message, Advice] = {}
        if poller.advisor is not None:
            self._advice = {each: lease.advice_of(lease.running[each]) for each in messages}
        self._outcome = Outcome([], [], [], [])
        self._lock = threading.Lock()
        self._is_over = anyio.Event()
        timeout = poller.destination.settings.handler_timeout
        self.task = context.tasks.spawn(self._work, timeout, self._end, outwaits_threads=True)

    async def _work(self) -> object:
        context, destination, channel = self._context, self._poller.destination, self._poller.name
        send = context.invoker.send
        ends_at, yields_at = self.began_at + SLICE_SECONDS, self.began_at + YIELD_SECONDS
        while self._current:
            if self._is_blocking():
                await as_async(self._work_in_a_thread)(ends_at - context.loop.time())
                continue
            if not self._unstarted:
                return await send(destination, self._current, channel)
            try:
                returned = await _in_its_own_context(send(destination, self._current, channel))
            except Exception as error:
                outcome = read_outcome(self._current, None, error)
            else:
                outcome = read_outcome(self._current, returned, None)
            now = context.loop.time()
            self._move_on(outcome, has_time=now < ends_at)
            if now > yields_at and self._current:
                await checkpoint()
                yields_at = context.loop.time() + YIELD_SECONDS
        return []

    def _work_in_a_thread(self, seconds: float) -> None:
        advisor, ends_at = self._poller.advisor, time.monotonic() + seconds
        assert advisor is not None
        while self._current and self._is_blocking():
            returned = copy_context().run(advisor.send_blocking, self._current[0])
            outcome = read_outcome(self._current, returned, None)
            self._move_on(outcome, has_time=time.monotonic() < ends_at)

    def _is_blocking(self) -> bool:
        return self._advice.get(self._current[0], NO_ADVICE).is_blocking

    def _move_on(self, outcome: Outcome, *, has_time: bool) -> None:
        with self._lock:
            goes_on = self._add(outcome) and has_time and not self._context.is_stopping
            self._current = [self._unstarted.popleft()] if goes_on and self._unstarted else []

    @property
    def is_past_its_timeout(self) -> bool:
        """Only a call in a thread can be, for more than a moment."""
        timeouts = [self._advice.get(each, NO_ADVICE).thread_timeout for each in self._current[:1]]
        seconds = self._context.loop.time() - self.began_at - SLICE_SECONDS
        is_late = self.task.is_overdue or any(each and seconds > each for each in timeouts)
        return is_late and self.task.is_in_a_thread

    @property
    def subject(self) -> str:
        """What it is calling now, for a log line."""
        for message in self._current[:1]:
            if kind := self._advice.get(message, NO_ADVICE).kind:
                return f"job {kind} {message.id!r}"
        return "the handler"

    def _end(self, task: Task) -> None:
        if not task.is_cancelled or task.result is not None:
            with self._lock:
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
        if len(total.failed) + len(total.delayed) >= MOST_FAILURES:
            return False
        if self._advice:  # The next may be of another kind.
            return True
        is_down = any(message.verdict in DESTINATIONS_FAULT for message in outcome.failed)
        return not (outcome.delayed or is_down)

    async def wait(self, seconds: float | None = None) -> bool:
        with anyio.move_on_after(seconds):
            await self._is_over.wait()
        return self._is_over.is_set()

    def take_progress(self) -> tuple[Outcome, list[Message]]:
        """What has ended since the last time, and the messages that now will not start."""
        with self._lock:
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
