"""Carries out the scheduler's decisions on the event loop."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial

from ..engine.attempt import Attempt
from ..engine.failures import Report
from ..handler import read_outcome
from ..log_throttle import Line, write
from .invoker import HandlerInvoker
from .loop import Alarm, Loop
from .state import State
from .tasks import Task, Tasks, current_task


class SendLoop:
    """Takes a step when a caller asks, a call ends or the alarm rings. A step never waits."""

    def __init__(self, state: State, loop: Loop, logger: logging.Logger) -> None:
        self._state = state
        self._loop = loop
        self._logger = logger
        self._timeout = state.settings.handler_timeout
        self.tasks = Tasks(loop)
        self.invoker = HandlerInvoker(self.tasks, logger)
        self.is_stopped = self._step_is_requested = False
        self._calls_to_start: deque[Attempt] = deque()
        self._calls: dict[Task | None, Attempt] = {}
        self._alarm = Alarm(loop, state.clock, self.step)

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
        calls: list[Attempt] = []
        try:
            decided = self._state.lock.run(self._decide, change, calls)
        finally:
            for call in calls:
                self._start_call(call)
        if decided:
            reports, lines, next_step_at = decided
            for report in reports:
                self._start_report(report)
            self._alarm.ring_by(next_step_at)
            if lines:
                self.log(lines)

    def _decide(
        self, change: Callable[[float], None] | None, calls: list[Attempt]
    ) -> tuple[list[Report], list[Line], float] | None:
        if self.is_stopped:
            return None
        scheduler, completions, now = (
            self._state.scheduler,
            self._state.completions,
            self._state.clock(),
        )
        if change is not None:
            change(now)
        scheduler.begin_calls(calls, now)
        reports = completions.reports.begin() if completions.reports else []
        if completions.log.is_quiet:
            return reports, [], scheduler.due_at()
        lines = completions.log.take_lines(now)
        return reports, lines, min(scheduler.due_at(), completions.log.due_at())

    def _start_call(self, call: Attempt) -> None:
        """Each task takes the oldest call as it begins, since trio runs tasks in random order."""
        self._calls_to_start.append(call)
        self.tasks.spawn(self._send_next, self._timeout, self._settle, outwaits_threads=True)

    async def _send_next(self) -> object:
        if not self._calls_to_start:
            return None
        call = self._calls[current_task.get()] = self._calls_to_start.popleft()
        channel = call.channel
        if not call.is_open:
            return None
        return await self.invoker.send(channel.binding.handler, call.messages, channel.name)

    def _settle(self, task: Task) -> None:
        call = self._calls.pop(task, None)
        if call is not None and call.is_open:
            outcome = read_outcome(call.messages, task.result, task.error, call.unmarked_at)
            self.step(partial(self._state.scheduler.end_call, call, outcome))

    def cancel_calls(self) -> None:
        for task in filter(None, self._calls):
            task.cancel()

    def forget_calls(self) -> None:
        self._calls_to_start.clear()

    def _start_report(self, report: Report, *, is_repeat: bool = False) -> None:
        binding, messages = self._state.on_failure, list(report.reasons)

        def settle(task: Task) -> None:
            if self.is_stopped:
                return
            if task.was_interrupted and not is_repeat:  # asyncio.run cancels every task as it ends
                self._start_report(report, is_repeat=True)
                return
            outcome = read_outcome(messages, task.result, task.error)
            not_taken = outcome.failed + outcome.rejected
            self.step(
                lambda now: self._state.completions.end_report(report, not_taken, outcome.error)
            )

        assert binding is not None
        work = partial(self.invoker.hand_over, binding, messages, report.channel.name)
        self.tasks.spawn(work, self._timeout, settle)

    def stop_for_good(self) -> None:
        self.tasks.cancel_all()
        self.tasks.watchdog.stop()
        self._alarm.stop()

    def log(self, lines: list[Line]) -> None:
        write(self._logger, lines)
