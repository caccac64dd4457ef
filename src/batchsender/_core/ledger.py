"""The one way out: every accepted message ends here, and whoever waits for it is told."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field

from . import trouble
from .channel import Channel
from .handler import Outcome
from .message import Message, accepted_at, count_within, history_of, total_size
from .route import Route
from .settings import SenderSettings

Wake = Callable[[], object]

LEAST_REPORT_BACKLOG = 100_000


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


@dataclass(eq=False, slots=True)
class Report:
    """One call of `on_failure`."""

    channel: Channel
    messages: list[Message]
    reasons: dict[Message, str | None] = field(default_factory=dict)  # for giving each up


class Ledger:
    def __init__(
        self, settings: SenderSettings, on_failure: Route | None, wake_later: Callable[[Wake], None]
    ) -> None:
        self._settings = settings
        self.on_failure = on_failure
        self._wake_later = wake_later
        self.log = trouble.TroubleLog()
        self.unfinished = 0  # pending, or given up and not yet through on_failure
        self.watches: dict[Watch, None] = {}
        self.receipts: dict[Message, Receipt] = {}
        self.is_closing = False
        self.leftovers: list[Message] = []  # what the latest close could not hand over
        self._unreported: dict[Channel, list[Message]] = {}
        self._report: Report | None = None
        self._backlog = self._backlog_bytes = 0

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
        if self.on_failure is not None:
            self.log.note(trouble.GIVEN_UP, channel, messages)
            self._unreported.setdefault(channel, []).extend(messages)
            self._backlog += len(messages)
            self._backlog_bytes += total_size(messages)
            return
        self.log.note(trouble.LOST, channel, messages)
        if left_over:
            self.leftovers += messages
        self.finish(messages)

    @property
    def is_swamped(self) -> bool:
        """A slow `on_failure` must not let memory grow, so at some point intake stops."""
        return (
            self._backlog >= max(self._settings.max_pending, LEAST_REPORT_BACKLOG)
            or self._backlog_bytes >= self._settings.max_total_bytes
        )

    def begin_report(self) -> Report | None:
        if self._report or not self._unreported or self.on_failure is None:
            return None
        channel = next(iter(self._unreported))
        waiting = self._unreported.pop(channel)
        first = waiting[: self.on_failure.batch_size]
        count = count_within(first, self.on_failure.batch_bytes)
        if count < len(waiting):
            self._unreported[channel] = waiting[count:]
        self._report = Report(channel, first[:count])
        for message in self._report.messages:
            self._report.reasons[message] = message.last_error
            history_of(message).verdict = None
        return self._report

    def end_report(self, report: Report, outcome: Outcome) -> None:
        if report is self._report:
            self._report = None
            self._close_report(report, outcome.failed + outcome.rejected, outcome.error)

    def abandon_reports(self) -> None:
        reports = [self._report] if self._report else []
        reports += [Report(channel, messages) for channel, messages in self._unreported.items()]
        self._report, self._unreported = None, {}
        for report in reports:
            self._close_report(report, report.messages, None)

    def _close_report(
        self, report: Report, not_taken: list[Message], error: BaseException | None
    ) -> None:
        self._backlog -= len(report.messages)
        self._backlog_bytes -= total_size(report.messages)
        if not_taken:
            self.log.note(trouble.NOT_TAKEN, report.channel, not_taken, error)
            for message in not_taken if report.reasons else ():
                history_of(message).last_error = report.reasons[message]
            if self.is_closing:
                self.leftovers += not_taken
        self.finish(report.messages)

    def finish(self, messages: list[Message], *, was_sent: bool = False) -> None:
        self.unfinished -= len(messages)
        for message in messages if self.receipts else ():
            if receipt := self.receipts.pop(message, None):
                receipt.was_sent = was_sent
                self._wake_later(receipt.wake)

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
