"""What the outcome of a handler's call says about its channel. It never waits."""

from ..._core.handler import Outcome
from ..._core.message import Message, history_of, total_size
from .handler_call import DESTINATIONS_FAULT
from .lease import Lease
from .poller import ChannelPoller

#: How long it is remembered that one message may have failed its whole batch.
WARY_SECONDS = 60.0


def record_evidence(
    poller: ChannelPoller, lease: Lease, outcome: Outcome, began_at: float, now: float
) -> None:
    """Call it while the messages are still in the lease's `running`."""
    if outcome.failed or outcome.delayed or poller.has_breakers:
        _tell_the_breakers(poller, lease, outcome, began_at, now)
    if not poller.is_one_by_one and _has_failed_as_a_whole(outcome):
        poller.fails_whole_batches_until = now + WARY_SECONDS
    if outcome.sent:
        poller.has_worked_since_a_doubt = True
    elif any(each.verdict == "doubtful" for each in outcome.failed):
        if len(outcome.failed) == 1 and poller.has_worked_since_a_doubt:
            _blame_a_lone_doubt(poller, lease, outcome.failed[0])
        poller.has_worked_since_a_doubt = False


def _tell_the_breakers(
    poller: ChannelPoller, lease: Lease, outcome: Outcome, began_at: float, now: float
) -> None:
    sent = outcome.sent if poller.advisor else outcome.sent[:1]  # Otherwise all are of one kind.
    kinds_sent = {lease.advice_of(lease.running[each]).kind for each in sent}
    poller.record_successes(kinds_sent, began_at, now)
    if poller.advisor:
        failed = outcome.failed + [each for each in outcome.delayed if each.verdict == "deferred"]
        failed = [each for each in failed if lease.advice_of(lease.running[each]).kind]
    else:  # A handler that blames its destination makes the whole channel back off.
        failed = [each for each in outcome.failed if each.verdict == "failed"]
    calls = [[each] for each in failed] if poller.is_one_by_one else filter(None, [failed])
    for messages in calls:
        batch = [lease.running[each] for each in messages]
        if (kind := lease.advice_of(batch[0]).kind) not in kinds_sent:
            poller.record_failure(kind, batch, str(messages[0].last_error), now)


def _has_failed_as_a_whole(outcome: Outcome) -> bool:
    blamed = [each for each in outcome.failed if each.verdict not in DESTINATIONS_FAULT]
    if len(blamed) < 2:
        return False
    # That a few retries all fail again is no sign that one of them has failed the others.
    return outcome.error is not None or not (outcome.sent or all(m.retry_count for m in blamed))


def _blame_a_lone_doubt(poller: ChannelPoller, lease: Lease, message: Message) -> None:
    """One that keeps getting a 500 while others are handled must not wait for ever."""
    if poller.destination.handler.has_several_destinations:
        return
    envelope = lease.running[message]
    is_repeat = envelope.last_error == message.last_error
    if is_repeat and lease.chosen_tries_of(envelope) is None:
        history_of(message).verdict = "failed"


def adapt_the_lease_size(
    poller: ChannelPoller, messages: list[Message], outcome: Outcome, seconds: float, now: float
) -> None:
    """Messages that the handler names as failed say nothing against the size of their batch."""
    count = len(messages)
    named = sum(each.verdict == "failed" for each in outcome.failed) + len(outcome.rejected)
    if outcome.error is not None or len(outcome.sent) + named < count:
        poller.forget_speed()
    elif 2 * len(outcome.sent) > count:
        poller.record_speed(count, seconds)
        if not poller.is_one_by_one:
            poller.destination.batch_size.delivered(count, total_size(messages), seconds, now)
