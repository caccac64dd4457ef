"""Carries out the engine's decisions on the event loop."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from ..engine.channel import Attempt
from ..engine.destination import Destination
from ..handler import read_outcome
from ..log_throttle import Line, write
from .invoker import HandlerInvoker
from .loop import Alarm, Loop
from .state import State
from .tasks import Task, Tasks, current_task


class SendLoop:
    """Owns the tasks that call handlers, and the alarm for the engine's next decision.

    It takes a step when a caller asks, a call ends or the alarm rings. A step never waits. All of
    it runs on the loop's thread, except `request_step`.
    """

    def __init__(self, state: State, loop: Loop, logger: logging.Logger) -> None:
        self._state = state
        self._loop = loop
        self._logger = logger
        self.tasks = Tasks(loop)
        self.invoker = HandlerInvoker(self.tasks, logger)
        self.is_stopped = False
        self._step_is_requested = False
        #: The attempts whose tasks have not begun yet.
        self._unstarted: defaultdict[Destination, deque[Attempt]] = defaultdict(deque)
        self._attempts: dict[Task | None, Attempt] = {}
        self._alarm = Alarm(loop, state.clock, self.step)

    def request_step(self) -> bool:
        """Safe from anywhere. False if the loop has finished."""
        if self._step_is_requested:
            return not self._loop.has_finished()
        self._step_is_requested = True
        try:
            return self._loop.call_soon(self._requested_step)
        except BaseException:  # A KeyboardInterrupt here must not end all waking.
            self._step_is_requested = False
            raise

    def forget_request(self) -> None:
        """For a signal handler, which may interrupt `request_step` before it wakes the loop."""
        self._step_is_requested = False

    def _requested_step(self) -> None:
        self._step_is_requested = False
        self.step()

    def step(self, change: Callable[[float], None] | None = None) -> None:
        """Make the change under the lock, and start whatever is due after it."""
        attempts: list[Attempt] = []
        try:
            decided = self._state.lock.run(self._decide, change, attempts)
        finally:
            for attempt in attempts:
                self._start(attempt)
        if decided:
            lines, next_step_at = decided
            self._alarm.ring_by(next_step_at)
            if lines:
                self.log(lines)

    def _decide(
        self, change: Callable[[float], None] | None, attempts: list[Attempt]
    ) -> tuple[list[Line], float] | None:
        if self.is_stopped:
            return None
        state = self._state
        now = state.clock()
        if change is not None:
            change(now)
        due_at = state.begin_attempts(attempts, now)
        log = state.completions.log
        if log.is_quiet:
            return [], due_at
        lines = log.take_lines(now)
        return lines, min(due_at, log.due_at())

    def _start(self, attempt: Attempt) -> None:
        destination = attempt.channel.destination
        self._unstarted[destination].append(attempt)
        self.tasks.spawn(
            partial(self._call_the_handler, destination),
            destination.settings.handler_timeout,
            self._settle,
            outwaits_threads=True,
            overdue=self._record_overdue,
        )

    async def _call_the_handler(self, destination: Destination) -> object:
        """Each task takes the oldest attempt, since trio begins tasks in random order."""
        unstarted = self._unstarted[destination]
        if not unstarted:
            return None
        attempt = unstarted.popleft()
        self._attempts[current_task.get()] = attempt
        if not attempt.is_open:
            return None
        messages = attempt.channel.binding.ready_for_a_call(attempt.messages)
        return await self.invoker.send(destination, messages, attempt.channel.name)

    def _settle(self, task: Task) -> None:
        attempt = self._attempts.pop(task, None)
        if attempt is not None and attempt.is_open:
            outcome = read_outcome(attempt.messages, task.result, task.error, task.timed_out)
            self.step(partial(self._state.settle, attempt, outcome))

    def _record_overdue(self, task: Task) -> None:
        if (attempt := self._attempts.get(task)) is not None:
            self.step(partial(self._state.record_overdue, attempt))

    def cancel_abandoned_calls(self) -> None:
        for task, attempt in self._attempts.items():
            if task is not None and not attempt.is_open:
                task.cancel()

    def stop(self) -> None:
        """Begin no more calls. Safe from any thread."""
        self.is_stopped = True

    def forget_unstarted_calls(self) -> None:
        self._unstarted.clear()

    def stop_for_good(self) -> None:
        self.invoker.stop_opening()
        self.tasks.cancel_all()
        self.tasks.watchdog.stop()
        self._alarm.stop()

    def log(self, lines: list[Line]) -> None:
        write(self._logger, lines)
