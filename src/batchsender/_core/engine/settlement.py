"""The end of an attempt: the policy judges it, and then every count is brought up to date."""

from .. import log_throttle
from ..handler import Outcome
from ..message import explain_giving_up
from ..settings import SenderSettings
from .admission import Admission
from .channel import Attempt, Channel
from .completion import Completions
from .registry import ChannelRegistry
from .scheduler import Scheduler

#: For this long after a delivery, only an open circuit makes a channel count as failing.
FLOWING_SECONDS = 1.0


class Settlement:
    """Takes settled messages from their channel to Completions, and gives their room back.

    It owns each channel's `condition` and histograms.
    """

    def __init__(
        self,
        settings: SenderSettings,
        registry: ChannelRegistry,
        scheduler: Scheduler,
        admission: Admission,
        completions: Completions,
    ) -> None:
        self._keeps_statistics = settings.statistics_enabled
        self._registry = registry
        self._scheduler = scheduler
        self._admission = admission
        self._completions = completions

    def settle(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        if not attempt.is_open:
            return
        channel, log = attempt.channel, self._completions.log
        has_failed = len(outcome.sent) < attempt.count and self._note_trouble(channel, outcome)
        given_up = self._scheduler.judge(attempt, outcome, now)
        sent = outcome.sent
        patience = channel.destination.settings.handler_timeout / 3
        # Bad messages cause many failures, and the channel flows around them all the while.
        has_just_delivered = now - channel.condition.answered_at < FLOWING_SECONDS
        is_expected = has_just_delivered or (
            attempt.is_suspect and not channel.buffer.holds_everything_back()
        )
        is_failing = has_failed and (channel.evidence.circuit.is_open or not is_expected)
        channel.condition.call_ended(bool(sent), is_failing, attempt.started_at, now, patience)
        if self._keeps_statistics:
            series = channel.series
            series.batch_size.observe(attempt.count)
            series.handler_seconds.observe(now - attempt.started_at)
            if sent:
                series.delivery_seconds.observe(max(0.0, now - sent[0]._accepted_at))

        if given_up:
            self._completions.give_up(channel, given_up)
        self._scheduler.end_attempt(attempt, now)
        if len(sent) == attempt.count:
            self._admission.release(channel, sent, attempt.size)
        else:
            self._admission.release(channel, sent + given_up)
        self._completions.confirm(channel, sent)

        if has_failed:
            self._expire(channel, now)
        if given_up and not channel.pending:
            channel.condition.ran_empty(now)
        if sent and log.has_trouble and channel.is_recovered:
            log.recovered(channel)

    def record_overdue(self, attempt: Attempt, scheduler: Scheduler, now: float) -> None:
        """The call has passed its timeout, and goes on. `on_failure` has its own scheduler."""
        if not attempt.is_open or attempt.is_overdue:
            return
        channel = attempt.channel
        timeout = channel.destination.settings.handler_timeout
        reason = f"no answer within {timeout:g} s, and the call cannot be interrupted"
        self._completions.log.count(log_throttle.OVERDUE, channel, 1, reason)
        channel.destination.last_error = reason
        scheduler.record_overdue(attempt, now)

    def _note_trouble(self, channel: Channel, outcome: Outcome) -> bool:
        """Return whether any message was tried in vain and may be retried."""
        failed = outcome.failed + [m for m in outcome.delayed if m.verdict != "postponed"]
        if failed:
            self._completions.log.note(log_throttle.FAILING, channel, failed, outcome.error)
        if troubled := failed or outcome.rejected:
            channel.condition.last_error = troubled[0].last_error
        return bool(failed)

    def _expire(self, failing: Channel, now: float) -> None:
        """Apply `max_age`. While a destination is down, one probe counts for all its channels."""
        destination = failing.destination
        max_age = destination.policy.max_age
        if max_age is None:
            return
        channels = [failing]
        if destination.circuit.is_open:
            channels = [each for each in self._registry.busy if each.destination is destination]
        for channel in channels:
            self._admission.drain(channel, now)
            expired = channel.pop_older_than(now - max_age)
            if expired:
                for message in expired:
                    if message.last_error is None:
                        message._mark(None, failing.condition.last_error)
                explain_giving_up(expired, f"older than max_age={max_age:g} s")
                self._completions.give_up(channel, expired)
                self._admission.release(channel, expired)
                if not channel.pending:
                    channel.condition.ran_empty(now)

    def abandon_all(self) -> None:
        """Let go of whatever is pending. Admission has stopped, so nothing more can come."""
        channels = list(self._registry.busy)
        self._scheduler.abandon(self._registry.channels.values())
        for channel in channels:
            self._admission.abandon(channel, *channel.all_messages())
