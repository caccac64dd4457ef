"""Which kind of work a channel does next, and when it falls due. Nothing here changes a channel."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from .channel import PROBES, Channel, Lane, Work
from .circuit import Rank

#: How long a partial batch gathers more messages while an earlier call is running.
GATHER_SECONDS = 0.1
#: While other work waits, a suspect gets one call in this many.
CALLS_FOR_A_SUSPECT = 8


@dataclass(slots=True)
class Haste:
    """Which messages, on any channel, someone is waiting for. The scheduler owns it."""

    #: A flush: messages accepted up to this time wait for neither `linger` nor the interval.
    flushed_until: float = -inf
    #: A wait for idleness: those up to this time do not wait for `min_batch_interval`.
    awaited_until: float = -inf
    is_closing: bool = False


def plan(channel: Channel, now: float, haste: Haste) -> tuple[Lane | None, float]:
    """The lane of the work that is due now, if any, and the time when more urgent work is."""
    if not channel.pending or (channel.attempts and channel.binding.ordered):
        return None, inf
    if channel.has_only_fresh_work():
        due_at = _fresh_due_at(channel, haste)
        return (lane_for(channel, "fresh"), inf) if due_at <= now else (None, due_at)
    next_at = inf
    for work, due_at in _offers(channel, haste):
        if due_at <= now:
            return lane_for(channel, work), next_at
        next_at = min(next_at, due_at)
    return None, next_at


def choose_work(channel: Channel, now: float, haste: Haste, suspects_fit: bool) -> Work:
    """For a channel that has been given a slot. Less urgent work gets a turn now and then."""
    if channel.has_only_fresh_work():
        return "fresh"
    due = [work for work, due_at in _offers(channel, haste) if due_at <= now]
    if (
        suspects_fit
        and "suspect" in due
        and channel.calls_since_a_suspect >= CALLS_FOR_A_SUSPECT - 1
    ):
        return "suspect"
    if due == ["untried_probe", "repeat"] and channel.last_work == "untried_probe":
        return "repeat"
    return due[0] if due else "fresh"


def lane_for(channel: Channel, work: Work) -> Lane:
    destination = channel.destination
    if work == "suspect":
        return Lane(destination, Rank.REPEAT, "suspect")
    if work in ("untried_probe", "repeat"):
        rank = Rank.UNTRIED if work == "untried_probe" else Rank.REPEAT
        return Lane(destination, rank, "slow" if channel.evidence.circuit.is_slow else "quick")
    if destination.circuit.failed_calls and destination.proven_channel is channel:
        return Lane(destination, Rank.PROVEN, "regular")
    return channel.regular_lane


def _offers(channel: Channel, haste: Haste) -> Iterator[tuple[Work, float]]:
    """Each kind of work with the time when it is due, the most urgent kind first."""
    retries, throttles, circuit = channel.retries, channel.throttles, channel.evidence.circuit
    probes = [each for each in channel.attempts if each.work in PROBES and not each.is_overdue]
    # A suspect may hang, so nothing that is likely to succeed waits for its probe.
    may_probe = all(each.is_suspect for each in probes)

    if circuit.is_open:
        if may_probe and (channel.buffer.oldest_sendable() or retries.has_untried_messages):
            yield "untried_probe", circuit.probe_at(Rank.UNTRIED)
        if not probes:
            has_work_at = -inf if retries.waiting else throttles.due_at()
            yield "repeat", max(has_work_at, circuit.probe_at(Rank.REPEAT))
        return

    needs_a_witness = retries.needs_a_witness or (
        retries.has_undecided and channel.evidence.has_doubts
    )
    if needs_a_witness and may_probe:
        yield "witness", -inf
    yield "retry", retries.scheduled.due_at()
    if channel.last_work == "delayed":  # These two take turns, since either may never run dry.
        yield "fresh", _fresh_due_at(channel, haste)
    yield "delayed", throttles.due_at()
    yield "fresh", _fresh_due_at(channel, haste)
    if not (needs_a_witness or probes):
        yield "repeat", max(retries.undecided_due_at, circuit.probe_at(Rank.REPEAT))
    yield "suspect", retries.suspects.due_at()


def _fresh_due_at(channel: Channel, haste: Haste) -> float:
    oldest = channel.buffer.oldest_sendable()
    if oldest is None:
        return inf
    if haste.is_closing or channel.room_in_batch() <= 0:
        return -inf
    accepted_at = oldest._accepted_at
    due_at = -inf
    # A producer that has no room cannot fill this batch, so waiting for that would gain nothing.
    if accepted_at > max(haste.flushed_until, channel.flushed_until) and not channel.is_full():
        settings = channel.destination.settings
        if settings.linger:
            due_at = accepted_at + settings.linger
        if accepted_at > haste.awaited_until:
            due_at = max(due_at, channel.partial_batch_at + settings.min_batch_interval)
    for attempt in channel.attempts:
        if attempt.work == "fresh":
            return max(due_at, accepted_at + GATHER_SECONDS)
    return due_at
