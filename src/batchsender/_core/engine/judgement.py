"""What the end of an attempt means: for the destination, for the channel and for each message."""

from ..handler import Outcome
from ..message import REFUSALS, Message, history_of
from .channel import PROBES, Attempt, Channel
from .circuit import UNLUCKY_ODDS, CallFailure, Rank, run_length
from .ordering import keep_keys_together, pop_key, resend_followers
from .retry import Batch, Cause, count_attempts
from .throttle import record_feedback


def judge(attempt: Attempt, outcome: Outcome, now: float, jitter: float) -> list[Message]:
    """Put each unsent message where it waits next, and return those that are given up.

    Afterward `outcome.sent` has the messages that count as sent.
    """
    if len(outcome.sent) == attempt.count:
        if attempt.turns:
            record_feedback(attempt.turns, [], now)
        _record_success(attempt, outcome, now)
        return []

    channel = attempt.channel
    record_feedback((outcome.error is None and attempt.turns) or {}, outcome.delayed, now)
    cause = _cause_of(outcome)
    tried = [m for m in (*outcome.failed, *outcome.delayed) if m.verdict != "postponed"]
    has_failed = not all(_concerns_one_part(channel, message) for message in tried)
    given_up = outcome.rejected + _give_up_the_spent(attempt, outcome, tried)

    if channel.binding.ordered:
        if channel.binding.ordering == "resend_after_failure":
            resend_followers(attempt.messages, outcome)
        followers = channel.throttles.pop_followers(outcome.failed + outcome.delayed)
        if attempt.origin is not None and outcome.delayed:
            followers += pop_key(attempt.origin[0].messages, outcome.delayed[0].key)
        outcome.delayed += followers
        keep_keys_together(attempt.messages + followers, outcome)
        channel.buffer.block(outcome.failed + outcome.delayed)

    channel.evidence.is_fruitless |= bool(outcome.failed or outcome.delayed)
    if outcome.sent:
        _record_success(attempt, outcome, now)
    elif has_failed:
        channel.destination.record_error(outcome, tried[0].last_error, now)
        _record_failure(attempt, cause, outcome.timed_out, now, jitter)
    elif outcome.delayed and attempt.work in PROBES:
        # It showed nothing, and the next one must not follow at once.
        _record_failure(attempt, "destination", False, now, jitter)

    channel.throttles.hold(outcome.delayed, now, made_progress=bool(outcome.sent or given_up))
    if outcome.failed:
        given_up += _queue_for_a_retry(attempt, outcome, cause, now, jitter)
    return given_up


def record_overdue(attempt: Attempt, now: float, jitter: float) -> None:
    """The call has passed its timeout and goes on. The circuits do not wait for its answer."""
    _record_failure(attempt, "unknown", True, now, jitter)
    attempt.is_overdue = True


def _concerns_one_part(channel: Channel, message: Message) -> bool:
    """Whether its failure leaves the rest of the destination, and so the circuits, untouched."""
    if message.verdict == "deferred" and history_of(message).retry_after:
        return channel.destination.handler.has_several_destinations
    return message.verdict == "throttled"


def _cause_of(outcome: Outcome) -> Cause:
    verdicts = {message.verdict for message in (*outcome.failed, *outcome.delayed)}
    if verdicts <= {"deferred", "postponed", "throttled"}:
        return "destination"
    if outcome.timed_out:
        return "timeout"
    return "size" if "too_large" in verdicts else "unknown"


def _give_up_the_spent(attempt: Attempt, outcome: Outcome, tried: list[Message]) -> list[Message]:
    policy = attempt.channel.destination.policy
    if policy.max_attempts is not None and not attempt.began_while_down:
        tried = [message for message in tried if not _is_free(attempt, outcome, message)]
    spent = count_attempts(tried, policy)
    if gone := set(spent):
        outcome.failed = [message for message in outcome.failed if message not in gone]
        outcome.delayed = [message for message in outcome.delayed if message not in gone]
    return spent


def _is_free(attempt: Attempt, outcome: Outcome, message: Message) -> bool:
    """The search for a bad message uses no attempts, or it would doom the good ones beside it."""
    history = history_of(message)
    if history.verdict in ("deferred", "throttled"):
        is_paused = bool(history.retry_after or outcome.retry_after)
        is_searching = attempt.work == "witness" or bool(attempt.batch and attempt.batch.is_part)
        return is_searching and is_paused
    is_refused = history.verdict in REFUSALS
    return attempt.count > 1 and (history.is_in_search or is_refused)


def _record_success(attempt: Attempt, outcome: Outcome, now: float) -> None:
    channel = attempt.channel
    destination = channel.destination
    destination.record_success(attempt, channel, len(outcome.sent), now)
    was_an_outage = channel.evidence.record_success(
        destination.policy,
        now,
        is_suspect=attempt.is_suspect,
        is_fair_sample=attempt.count == 1 and attempt.is_fair_sample,
    )
    if attempt.count == 1 and not attempt.is_unsuspected:
        channel.evidence.record_wrong_blame(outcome.sent[0])
    if channel.retries.waiting:
        channel.retries.decide(was_an_outage, now)


def _record_failure(
    attempt: Attempt, cause: Cause, timed_out: bool, now: float, jitter: float
) -> None:
    if attempt.is_overdue:
        return  # It was recorded when it passed its timeout.
    channel = attempt.channel
    destination, evidence = channel.destination, channel.evidence
    is_probe = attempt.work in PROBES
    is_lone_trial = attempt.count == 1 and (attempt.is_unsuspected or attempt.work == "witness")
    is_conclusive = is_lone_trial or cause == "destination"
    failure = CallFailure(
        is_conclusive,
        timed_out,
        attempt.is_unsuspected,
        is_lone_trial and attempt.is_fair_sample and cause != "destination",
    )

    if cause == "timeout":
        destination.record_timeout(attempt, now)
    elif cause == "size" and attempt.count == 1:
        destination.batch_size.allow_growth()
    if attempt.work != "suspect" or attempt.probes_the_destination:
        destination.record_failure(attempt, channel, failure, now, jitter)

    if attempt.is_suspect and attempt.work != "witness":
        evidence.record_expected_failure(attempt, failure, now)
    else:
        evidence.record_failure(attempt, failure, now)
    if attempt.work == "repeat" or (evidence.circuit.is_open and (is_conclusive or is_probe)):
        _delay_the_next_probe(attempt, now, jitter)


def _delay_the_next_probe(attempt: Attempt, now: float, jitter: float) -> None:
    channel = attempt.channel
    is_fresh = attempt.work == "untried_probe" or (
        attempt.work != "repeat" and attempt.is_unsuspected
    )
    channel.evidence.circuit.back_off(
        Rank.UNTRIED if is_fresh else Rank.REPEAT,
        attempt.started_at,
        now,
        channel.destination.policy,
        jitter,
    )


def _queue_for_a_retry(
    attempt: Attempt, outcome: Outcome, cause: Cause, now: float, jitter: float
) -> list[Message]:
    """Return the message that went alone, if that has now been shown to be at fault."""
    channel = attempt.channel
    if attempt.count == 1 and cause != "destination":
        [message, *followers] = outcome.failed
        evidence, policy = channel.evidence, channel.destination.policy
        if evidence.is_to_blame(message, policy) or (
            channel.buffer.holds_everything_back()
            and evidence.has_stalled_its_channel(message, policy, now)
        ):
            outcome.failed = followers
            if followers:
                channel.retries.add_remainder(Batch(followers), now, jitter)
            return [message]
    if attempt.origin is not None and channel.retries.rejoin(outcome.failed[0], *attempt.origin):
        return []

    batch = attempt.batch or Batch([])
    batch.messages = outcome.failed
    if outcome.sent:
        channel.retries.add_remainder(batch, now, jitter)
        return []
    channel.retries.add_failure(batch, cause, now, jitter)
    if _goes_on_with_no_witness(channel, batch, cause):
        channel.retries.decide_now(batch, now)
    return []


def _goes_on_with_no_witness(channel: Channel, batch: Batch, cause: Cause) -> bool:
    """Most failed batches wait for a later success. These need none while the channel seems up."""
    evidence = channel.evidence
    if cause not in ("unknown", "size") or evidence.circuit.is_open or evidence.has_doubts:
        return False
    if len(batch.messages) > 1:
        return batch.is_part  # A bisection runs at full speed.
    # Otherwise the last unlucky messages would queue behind every bad one when the traffic ends.
    may_be_unlucky = batch.failures < run_length(evidence.chance.at_worst, UNLUCKY_ODDS)
    return may_be_unlucky or evidence.vouches_for_a_refusal(batch.messages[0])
