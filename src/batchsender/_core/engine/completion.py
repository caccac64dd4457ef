"""The one way out: every accepted message ends here, and whoever waits for it is told."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from .. import log_throttle
from ..message import Message, accepted_at
from .channel import Channel
from .failures import FailureBacklog, Report

Wake = Callable[[], object]


@dataclass(eq=False, slots=True)
class Watch:
    """Waits for `remaining` messages accepted up to `until` or, with None, for idleness."""

    wake: Wake
    until: float | None = None
    remaining: int = 0
    is_met: bool = False


@dataclass(eq=False, slots=True)
class Receipt:
    wake: Wake
    was_sent: bool = False


class Completions:
    without_on_failure = log_throttle.LOST

    def __init__(self, reports: FailureBacklog | None, wake_later: Callable[[Wake], None]) -> None:
        self.reports = reports
        self._wake_later = wake_later
        self.log = log_throttle.LogThrottle()
        self.unfinished = 0  # pending, or given up and not yet through on_failure
        self.watches: dict[Watch, None] = {}
        self.receipts: dict[Message, Receipt] = {}
        self.is_closing = False
        self.leftovers: list[Message] = []  # what the latest close could not hand over

    def watch(self, watch: Watch) -> None:
        watch.remaining = self.unfinished
        watch.is_met = not self.unfinished
        if not watch.is_met:
            self.watches[watch] = None

    def confirm(self, channel: Channel, messages: list[Message]) -> None:
        for tally in channel.tallies:
            tally.sent += len(messages)
        self.finish(messages, was_sent=True)

    def give_up(
        self, channel: Channel, messages: list[Message], *, left_over: bool = False
    ) -> None:
        if not messages:
            return
        for tally in channel.tallies:
            tally.failed += len(messages)
        if self.reports is not None:
            self.reports.add(channel, messages)
            self.log.note(log_throttle.GIVEN_UP, channel, messages)
            return
        self.log.note(
            log_throttle.LOST if left_over else self.without_on_failure, channel, messages
        )
        if left_over:
            self.leftovers += messages
        self.finish(messages)

    @property
    def is_swamped(self) -> bool:
        return self.reports is not None and self.reports.is_swamped

    def end_report(
        self, report: Report, not_taken: list[Message], error: BaseException | None = None
    ) -> None:
        if self.reports is None or report not in self.reports.running:
            return
        if not_taken:
            self.log.note(log_throttle.NOT_TAKEN, report.channel, not_taken, error)
            if self.is_closing:
                self.leftovers += not_taken
        self.reports.end(report)
        self.finish(list(report.reasons))

    def abandon_reports(self) -> None:
        if self.reports is not None:
            self.reports.begin(everything=True)
            for report in list(self.reports.running):
                self.end_report(report, list(report.reasons))

    def finish(self, messages: list[Message], *, was_sent: bool = False) -> None:
        self.unfinished -= len(messages)
        for message in messages if self.receipts else ():
            if receipt := self.receipts.pop(message, None):
                receipt.was_sent = was_sent
                self._wake_later(receipt.wake)

        if self.watches:
            self._count_down(messages)

    def _count_down(self, messages: list[Message]) -> None:
        times: list[float] = []
        for watch in list(self.watches):
            if watch.until is None:
                watch.remaining = self.unfinished
            else:
                times = times or sorted(map(accepted_at, messages))
                watch.remaining -= bisect_right(times, watch.until)
            if not watch.remaining:
                watch.is_met = True
                del self.watches[watch]
                self._wake_later(watch.wake)
