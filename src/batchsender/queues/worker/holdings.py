"""Recognises a message that comes back to the worker that has it, or has finished it.

That happens when a lease is lost: the loop was blocked, the queue was out of reach, or leases ended
with their connection. Nothing here waits.
"""

from collections import OrderedDict
from operator import attrgetter

from ..envelope import Envelope
from .lease import Lease

#: How long, and for how many messages, it remembers a success that the queue may not have heard of.
REMEMBER_SECONDS = 600.0
MOST_REMEMBERED = 100_000
#: A message that was stored twice waits for so long while its other copy runs.
COPY_WAITS_SECONDS = 1.0

_id_of = attrgetter("id")


class Holdings:
    """Owns one channel's index of the messages in hand, and its memory of unreported successes."""

    def __init__(self) -> None:
        self._leases: dict[str, Lease] = {}  # By a message's id.
        #: When each was finished, oldest first, by its id and the hash of its body.
        self._finished: OrderedDict[tuple[str, int], float] = OrderedDict()

    def add(self, lease: Lease, now: float, *, is_ordered: bool) -> list[str]:
        """Take what it knows out of the lease's `waiting`. Return the ids to pass to `remove`."""
        if self._finished:
            self._settle_the_finished(lease, now)
        if lease.has_failed_before and not is_ordered:
            _put_off_the_copies(lease)
        if not self._leases.keys().isdisjoint(map(_id_of, lease.waiting)):
            count = len(lease.waiting)
            self._take_out_the_held(lease)
            if is_ordered and len(lease.waiting) < count:
                lease.give_back_the_waiting()  # They could pass the ones that still run.
        ids = list(map(_id_of, lease.waiting))
        self._leases.update(dict.fromkeys(ids, lease))
        return ids

    def remove(self, lease: Lease, ids: list[str]) -> None:
        leases = self._leases
        for each in ids:
            if leases.get(each) is lease:
                del leases[each]

    def remember_as_finished(self, envelopes: list[Envelope], now: float) -> None:
        if len(self._finished) < MOST_REMEMBERED:
            self._finished.update(dict.fromkeys(map(_identity_of, envelopes), now))

    def _settle_the_finished(self, lease: Lease, now: float) -> None:
        finished = self._finished
        while finished and now > finished[oldest := next(iter(finished))] + REMEMBER_SECONDS:
            del finished[oldest]
        waiting, lease.waiting = lease.waiting, []
        for each in waiting:
            is_finished = finished.pop(_identity_of(each), None) is not None
            (lease.done if is_finished else lease.waiting).append(each)

    def _take_out_the_held(self, lease: Lease) -> None:
        holders = {self._leases[each.id] for each in lease.waiting if each.id in self._leases}
        originals = {
            (each.id, each.body): (holder, each)
            for holder in holders
            for each in reversed(holder.held)  # So that an original wins over its twins.
        }
        waiting, lease.waiting = lease.waiting, []
        for each in waiting:
            if (found := originals.get((each.id, each.body))) is None:
                lease.waiting.append(each)
                continue
            holder, original = found
            if each.attempts > original.attempts or original in holder.lost:
                del lease.held[each]
                holder.adopt(original, each)
            else:
                lease.give_back([each], COPY_WAITS_SECONDS)


def _put_off_the_copies(lease: Lease) -> None:
    """Some services release a message by copying it, so a release that is repeated leaves two."""
    firsts = {(each.id, each.body): each for each in reversed(lease.waiting)}
    if len(firsts) < len(lease.waiting):
        kept = set(firsts.values())
        lease.give_back([each for each in lease.waiting if each not in kept], COPY_WAITS_SECONDS)
        lease.waiting = [each for each in lease.waiting if each in kept]


def _identity_of(envelope: Envelope) -> tuple[str, int]:
    """Another program may give different messages the same id."""
    return envelope.id, hash(envelope.body)
