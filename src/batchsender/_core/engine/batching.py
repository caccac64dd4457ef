"""Begins an attempt: moves the messages for one handler call out of their queues.

The attempt is registered before any message moves to it, and each message joins it before it leaves
its queue. So a close finds them all, wherever a KeyboardInterrupt strikes.
"""

from ..message import history_of, total_size
from .channel import PROBES, Attempt, Channel, Work
from .planning import lane_for
from .retry import FAIR_BATCH_SIZE, Batch
from .throttle import NEEDS_NO_TURN


def begin_attempt(channel: Channel, work: Work, now: float) -> Attempt:
    """The attempt is empty if the messages that were due have been dropped."""
    destination = channel.destination
    _, rank, pool = lane_for(channel, work)
    if destination.circuit.is_open and work in ("fresh", "retry"):
        work = "witness"  # A whole batch might fail for a bad message, and so prove nothing.
    attempt = Attempt(
        now,
        rank,
        destination.pool_for(rank, pool),
        destination.circuit.is_open,
        channel=channel,
        work=work,
        messages=[],
        began_while_down=channel.evidence.circuit.is_open,
    )
    channel.add_attempt(attempt)
    if work == "fresh":
        _take_fresh(attempt, now)
    else:
        _take_other_work(attempt, now)
        attempt.size = total_size(attempt.messages)
    attempt.count = len(attempt.messages)
    if work != "fresh" or channel.binding.ordered:  # Only those can have been tried before.
        _clear_marks(attempt)
    return attempt


def _take_fresh(attempt: Attempt, now: float) -> None:
    channel = attempt.channel
    most, most_bytes = channel.destination.batch_limits(now)
    attempt.size = channel.buffer.move_batch_to(
        attempt.messages, most, most_bytes, channel.not_in_flight()
    )
    if 0 < len(attempt.messages) < most and channel.buffer.oldest_sendable() is None:
        channel.partial_batch_at = now


def _take_other_work(attempt: Attempt, now: float) -> None:
    channel, work = attempt.channel, attempt.work
    retries = channel.retries
    if work == "delayed" or (work == "repeat" and _repeats_the_delayed(attempt, now)):
        limits = channel.destination.batch_limits(now)
        attempt.turns = channel.throttles.move_batch_to(attempt.messages, *limits, now)
        attempt.is_unsuspected = attempt.is_fair_sample = False
    elif work == "retry":
        _take_whole(attempt, retries.scheduled.pop(now), now)
    elif work == "suspect":
        _take_whole(attempt, retries.suspects.pop(now), now)
    elif work == "untried_probe" and channel.destination.policy.max_attempts:
        _take_fresh(attempt, now)  # Single messages would never use the attempts up.
    elif work != "repeat" and channel.buffer.oldest_sendable():
        channel.buffer.move_probe_to(attempt.messages)
    if not attempt.messages and work in PROBES and retries.waiting:
        _take_probe_from_a_batch(attempt, now)


def _repeats_the_delayed(attempt: Attempt, now: float) -> bool:
    """While the circuit is open, delayed and failed messages take turns."""
    channel = attempt.channel
    if not attempt.began_while_down or channel.throttles.due_at() > now:
        return False
    channel.repeated_the_delayed = not (channel.repeated_the_delayed and channel.retries.waiting)
    return channel.repeated_the_delayed


def _take_probe_from_a_batch(attempt: Attempt, now: float) -> None:
    retries = attempt.channel.retries
    is_up = not attempt.began_while_down and retries.has_undecided
    batch = None if attempt.work == "repeat" else retries.choose_for_an_untried_probe(is_up)
    if batch is None and attempt.work == "untried_probe":
        return
    batch = batch or retries.choose_for_a_repeat(is_up)
    position = retries.position_of_a_probe(batch, must_be_single=attempt.work != "repeat")
    if position is None:
        retries.unschedule(batch)
        _take_whole(attempt, batch, now)
        return
    is_large = len(batch.messages) >= FAIR_BATCH_SIZE
    attempt.is_suspect = batch.is_suspect
    attempt.is_unsuspected = not batch.is_suspect and (is_large or not batch.is_part)
    attempt.is_fair_sample = not batch.is_suspect and is_large
    attempt.origin = batch, position
    attempt.messages.append(batch.messages[position])
    del batch.messages[position]


def _take_whole(attempt: Attempt, batch: Batch, now: float) -> None:
    channel = attempt.channel
    attempt.batch = batch
    attempt.is_suspect = batch.is_suspect
    attempt.is_unsuspected = attempt.is_fair_sample = False
    channel.retries.move_batch_to(attempt.messages, batch, *channel.destination.batch_limits(now))


def _clear_marks(attempt: Attempt) -> None:
    """Also count the retries, and note whether any message has failed alone before."""
    needs_no_turn = attempt.turns is None and attempt.work != "fresh"
    retried = 0
    for message in attempt.messages:
        if (history := message._history) is not None:
            retried += history.verdict != "postponed"
            history.retry_count = history.attempts
            history.verdict = history.retry_after = None
            if history.deliveries_seen is not None:
                attempt.is_unsuspected = attempt.is_fair_sample = False
        if needs_no_turn:
            history_of(message).limiter = NEEDS_NO_TURN
    for tally in attempt.channel.tallies:
        tally.retried += retried
