"""Which messages of a new lease run, and in what batches. It never waits, and decodes nothing."""

from collections import defaultdict
from itertools import groupby

from ..envelope import DIED_TWICE, LAST_CHANCE, MOST_DEATHS, Envelope
from . import topics
from .context import WorkerContext
from .decoding import is_a_job
from .lease import Lease
from .outage import SHORTEST_PUT_OFF_SECONDS, Breaker
from .poller import ChannelPoller

#: With no `tries`, a message is set aside after MOST_DEATHS deaths in a row.
#: They take about this many times `lease`, since each makes the next lease longer.
DEATHS_TAKE_LEASES = 15
SUSPECT_FROM_DEATHS = 2
LONGEST_WAIT_FOR_A_SUSPECT = 30.0


class Selection:
    """Owns the sorting of one lease. What is not to run leaves the lease's `waiting`."""

    def __init__(self, context: WorkerContext, poller: ChannelPoller, lease: Lease) -> None:
        self._context = context
        self._poller = poller
        self._lease = lease
        self._now = context.clock()
        #: How many go back only because they could not share this lease.
        self.surplus = 0

    def leave_jobs_alone(self) -> int:
        """Give back any stored jobs, which this handler would delete unrun. Return their number."""
        lease, limit = self._lease, self._context.queue.max_unpacked_bytes
        if not self._poller.leaves_jobs_alone:
            return 0
        jobs = [each for each in lease.waiting if is_a_job(each, limit)]
        expired = [each for each in lease.failed if not each.damage and is_a_job(each, limit)]
        if count := len(jobs) + len(expired):
            lease.failed = [each for each in lease.failed if each not in expired]
            lease.released[0] += expired  # Their own worker has to carry their chains on.
            self._hold_back(jobs, 0)
            remedy = "other messages may wait behind them, so send those to another channel"
            self._context.log.count(topics.JOBS_LEFT_ALONE, self._poller, 1, remedy)
        return count

    def batches(self, *, is_full: bool) -> list[list[Envelope]]:
        """`is_full` if more messages may stand behind these in the queue."""
        lease, poller = self._lease, self._poller
        has_single_tries = poller.is_one_by_one and any(map(lease.is_on_last_try, lease.waiting))
        is_retry = any(each.attempts > 1 for each in lease.waiting)
        if is_retry:
            self._return_lost_tries()
            self._doubt_shared_deaths()
            self._set_aside_the_exhausted()
            self._put_off_further_suspects()
        if poller.open_breakers:
            self._keep_only_probes(is_full)
        if not (lease.waiting and (is_retry or has_single_tries)):
            return [lease.waiting] if lease.waiting else []

        envelopes = lease.waiting
        if not poller.is_ordered:
            envelopes = sorted(envelopes, key=self._most_suspect_first)
        if poller.is_ordered or poller.is_one_by_one or any(each.deaths for each in envelopes):
            # There is one batch, so that nothing waits in a process that may be about to die.
            count = max(1, self._longest_start_of(envelopes))
            lease.waiting = envelopes[:count]
            lease.give_back(envelopes[count:])
            self.surplus = len(envelopes) - count
            if self._is_due_a_last_chance(envelopes[0]):
                lease.give_a_last_chance(envelopes[0])
                return []
            return [lease.waiting]
        batches: list[list[Envelope]] = []
        for size, group in groupby(envelopes, self._largest_batch_for):
            alike = list(group)
            batches[:0] = (alike[start : start + size] for start in range(0, len(alike), size))
        return batches

    def _hold_back(self, envelopes: list[Envelope], delay: float) -> None:
        """Give them back and, on an ordered channel, all that would otherwise pass them."""
        lease, chosen, keys = self._lease, set(envelopes), set[str | None]()
        waiting, lease.waiting = lease.waiting, []
        for each in waiting:
            if each in chosen:
                keys.add(each.key)
                lease.give_back([each], delay)
            elif self._poller.is_ordered and each.key in keys:
                lease.give_back([each])
            else:
                lease.waiting.append(each)

    def _set_aside_the_exhausted(self) -> None:
        lease = self._lease
        waiting, lease.waiting = lease.waiting, []
        for each in waiting:
            if self._is_deadly(each) or each.attempts > lease.tries_of(each):
                why = f"failed {each.attempts - 1} attempt(s); last error: {each.last_error}"
                lease.set_aside_untried(each, why)
            else:
                lease.waiting.append(each)

    # Messages that may kill the process.

    def is_suspect(self, envelope: Envelope) -> bool:
        """No two run at once in a process, so the one that kills it cannot doom the other."""
        if not envelope.deaths:
            return False
        return envelope.deaths >= SUSPECT_FROM_DEATHS or self._lease.is_on_last_try(envelope)

    def _most_suspect_first(self, envelope: Envelope) -> tuple[int, int, bool]:
        has_no_last_chance = envelope.last_error != LAST_CHANCE
        return self._largest_batch_for(envelope), -envelope.deaths, has_no_last_chance

    def _doubt_shared_deaths(self) -> None:
        """Suspects run alone, so several with one count probably lost their leases together."""
        seen = set[str | None]()
        for each in self._lease.waiting:
            if each.deaths > SUSPECT_FROM_DEATHS and each.last_error in seen:
                each.last_error = DIED_TWICE
            seen.add(each.last_error)

    def _return_lost_tries(self) -> None:
        """Deaths are counted only to four, so any number of attempts may have been lost leases."""
        for each in self._lease.waiting:
            if each.deaths >= MOST_DEATHS - 1 and self._lease.chosen_tries_of(each) is None:
                each.attempts = min(each.attempts, each.deaths + 1)

    def _is_due_a_last_chance(self, envelope: Envelope) -> bool:
        if envelope.deaths != MOST_DEATHS - 1 or self._lease.chosen_tries_of(envelope) is not None:
            return False
        # A queue that is full may fail to store the note, and the message must then run without it.
        return envelope.last_error != LAST_CHANCE and envelope.id not in self._poller.last_chances

    def _is_deadly(self, envelope: Envelope) -> bool:
        if envelope.deaths < MOST_DEATHS or self._lease.chosen_tries_of(envelope) is not None:
            return False
        # If the queue has failed since the first of those deaths, it may have lost the leases.
        context = self._context
        return self._now >= context.troubled_at + DEATHS_TAKE_LEASES * context.settings.lease

    def _put_off_further_suspects(self) -> None:
        if (since := self._context.suspect_since) is not None:
            delay = min(self._now - since + SHORTEST_PUT_OFF_SECONDS, LONGEST_WAIT_FOR_A_SUSPECT)
            self._hold_back(list(filter(self.is_suspect, self._lease.waiting)), delay)

    # Outages.

    def _keep_only_probes(self, is_full: bool) -> None:
        by_kind: defaultdict[str | None, list[Envelope]] = defaultdict(list)
        for each in self._lease.waiting:
            by_kind[self._lease.advice_of(each).kind].append(each)
        for kind, envelopes in by_kind.items():
            if breaker := self._poller.open_breakers.get(kind):
                # A channel that has other kinds of message must go on.
                self._keep_a_probe(breaker, envelopes, may_rest=is_full and kind is None)

    def _keep_a_probe(self, breaker: Breaker, envelopes: list[Envelope], *, may_rest: bool) -> None:
        now, on_last_try = self._now, set(filter(self._lease.is_on_last_try, envelopes))
        firsts = set(self._lease.waiting)
        if self._poller.is_ordered:
            firsts = set({each.key: each for each in reversed(self._lease.waiting)}.values())
        candidates = [each for each in envelopes if each in firsts]
        probe = breaker.choose_probe(candidates, on_last_try, now) if candidates else None
        if others := [each for each in envelopes if each is not probe]:
            wait = breaker.next_probe_in(others, on_last_try, now)
            spare = not on_last_try.issuperset(others)
            delay = breaker.put_off(len(others), wait, now, hide=may_rest, have_spare_tries=spare)
            self._hold_back(others, delay)
            if may_rest:
                self._poller.back_off(wait, now)

    # The sizes of batches.

    def _longest_start_of(self, envelopes: list[Envelope]) -> int:
        """How many of the first may share a call."""
        most = len(envelopes)
        for count, envelope in enumerate(envelopes):
            most = min(most, self._largest_batch_for(envelope))
            if most <= count:
                return count
        return most

    def _largest_batch_for(self, envelope: Envelope) -> int:
        """Where a message can fail its whole batch, that shrinks with each attempt."""
        poller, attempts = self._poller, envelope.attempts
        if self.is_suspect(envelope):
            return 0
        # Those with a single try may share a call, but must not wait where another can kill them.
        if self._lease.is_on_last_try(envelope) and (attempts > 1 or poller.is_one_by_one):
            return 1
        if attempts > 1 and self._now < poller.fails_whole_batches_until:
            return max(1, poller.usual >> 2 * min(attempts - 1, 16))
        return max(1, poller.usual // 4) if envelope.deaths else poller.most
