"""Carries out the scheduler's decisions on the event loop."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf

import anyio

from .call import Call
from .destinations import Destinations
from .handler import read_outcome
from .loop import Loop
from .reports import Report
from .state import State
from .tasks import Task, Tasks
from .trouble import Line

SHORTEST_SLEEP = 1e-6  # a shorter one could leave a rounded clock where it is


class Pump:
    """Takes a step when a caller asks, a call ends or the alarm rings. A step never waits."""

    def __init__(self, state: State, loop: Loop, logger: logging.Logger) -> None:
        self._state = state
        self._loop = loop
        self._logger = logger
        self._timeout = state.settings.handler_timeout
        self.tasks = Tasks(loop)
        self.destinations = Destinations(self.tasks, logger)
        self.is_stopped = self._step_is_requested = False
        self._calls_to_start: deque[Call] = deque()
        self._starting: Call | None = None
        self._call_tasks: dict[Call, Task] = {}
        self._alarm: Task | None = None
        self._alarm_at = inf

    def request_step(self) -> bool:
        """Safe from anywhere. False if the loop has finished."""
        if self._step_is_requested:
            return not self._loop.has_finished()
        self._step_is_requested = True
        try:
            return self._loop.call_soon(self._requested_step)
        except BaseException:  # a KeyboardInterrupt here must not end all waking
            self._step_is_requested = False
            raise

    def _requested_step(self) -> None:
        self._step_is_requested = False
        self.step()

    def step(self, change: Callable[[float], None] | None = None) -> None:
        if decided := self._state.guard.run(self._decide, change):
            calls, reports, lines, next_step_at = decided
            self._calls_to_start += calls
            self._start_next_call()
            for report in reports:
                self._start_report(report)
            self._set_alarm(next_step_at)
            self.log(lines)

    def _decide(
        self, change: Callable[[float], None] | None
    ) -> tuple[list[Call], list[Report], list[Line], float] | None:
        if self.is_stopped:
            return None
        scheduler, ledger, now = self._state.scheduler, self._state.ledger, self._state.clock()
        if change is not None:
            change(now)
        calls = scheduler.begin_calls(now)
        lines = ledger.log.take_lines(now)
        reports = ledger.reports.begin() if ledger.reports else []
        return calls, reports, lines, min(scheduler.due_at(), ledger.log.due_at())

    def _start_next_call(self) -> None:
        # One at a time: trio runs tasks in random order, and batches must start in theirs.
        while self._starting is None and self._calls_to_start:
            call = self._calls_to_start.popleft()
            if call.is_open:
                self._starting = call
                work, done = partial(self._send, call), partial(self._settle, call)
                task = self.tasks.spawn(work, self._timeout, done, outwaits_threads=True)
                self._call_tasks[call] = task

    def _has_started(self, call: Call) -> None:
        if self._starting is call:
            self._starting = None
            self._start_next_call()

    async def _send(self, call: Call) -> object:
        self._has_started(call)
        channel = call.channel
        return await self.destinations.send(channel.route.handler, call.messages, channel.name)

    def _settle(self, call: Call, task: Task) -> None:
        self._has_started(call)
        del self._call_tasks[call]
        if call.is_open:
            outcome = read_outcome(call.messages, task.result, task.error)
            self.step(partial(self._state.scheduler.end_call, call, outcome))

    def cancel_calls(self) -> None:
        for task in self._call_tasks.values():
            task.cancel()

    def _start_report(self, report: Report, *, is_repeat: bool = False) -> None:
        route, messages = self._state.on_failure, list(report.reasons)

        def settle(task: Task) -> None:
            if self.is_stopped:
                return
            if task.was_interrupted and not is_repeat:  # asyncio.run cancels every task as it ends
                self._start_report(report, is_repeat=True)
                return
            _, failed, rejected, _, error = read_outcome(messages, task.result, task.error)
            self.step(lambda now: self._state.ledger.end_report(report, failed + rejected, error))

        assert route is not None
        work = partial(self.destinations.hand_over, route, messages, report.channel.name)
        self.tasks.spawn(work, self._timeout, settle)

    def _set_alarm(self, moment: float) -> None:
        if moment < self._alarm_at:  # an alarm that rings early only costs a step
            if self._alarm is not None:
                self._alarm.cancel()
            self._alarm_at = moment
            delay = max(moment - self._state.clock(), SHORTEST_SLEEP)
            self._alarm = self.tasks.spawn(anyio.sleep_forever, delay, self._alarm_ended)

    def _alarm_ended(self, task: Task) -> None:
        if task is self._alarm:
            self._alarm, self._alarm_at = None, inf
            self.step()

    def log(self, lines: list[Line]) -> None:
        for (level, text), args, error in lines:
            with suppress(Exception):  # a broken log handler must not stop the sender
                self._logger.log(level, text, *args, exc_info=error)
