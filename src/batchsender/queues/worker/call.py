"""The handler's part of a turn, in a task of its own."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from contextvars import copy_context
from math import inf
from typing import TYPE_CHECKING, Any

import anyio

from ..._core.handler import Outcome, read_outcome
from ..._core.message import Message, history_of
from ..._core.runtime.tasks import Task
from .poller import ChannelPoller

if TYPE_CHECKING:
    from .session import WorkerSession

#: How long messages that a handler takes one by one may wait behind each other.
SLICE_SECONDS = 0.05


class Call:
    """The whole batch at once or, for a handler that takes one message, each in turn."""

    def __init__(
        self, session: WorkerSession, poller: ChannelPoller, messages: list[Message]
    ) -> None:
        self._session, self._poller = session, poller
        self.began_at = session.loop.time()
        self._current, self._unstarted = messages, deque[Message]()
        if poller.is_one_by_one:
            self._current, self._unstarted = messages[:1], deque(messages[1:])
        self._outcome = Outcome([], [], [], [])
        self._is_over = anyio.Event()
        timeout = session.settings.handler_timeout or inf
        self.task = session.tasks.spawn(self._work, timeout, self._end, outwaits_threads=True)

    async def _work(self) -> object:
        session, handler, channel = self._session, self._poller.binding.handler, self._poller.name
        send, ends_at = session.invoker.send, self.began_at + SLICE_SECONDS
        while self._unstarted:
            try:
                returned, error = await _apart(send(handler, self._current, channel)), None
            except Exception as raised:
                returned, error = None, raised
            goes_on = self._add(read_outcome(self._current, returned, error))
            is_over = session.is_stopping or session.loop.time() >= ends_at
            if is_over or not (goes_on and self._unstarted):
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


@types.coroutine
def _apart(work: Coroutine[Any, Any, object]) -> Generator[Any, Any, object]:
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
