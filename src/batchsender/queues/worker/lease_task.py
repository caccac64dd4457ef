"""One use of a slot: lease messages, call the handler, and tell the queue."""

from collections.abc import Awaitable, Callable
from math import inf

import anyio

from ..._core.engine.slots import Call
from ..._core.handler import Outcome, clear_marks
from ..._core.log_throttle import log_safely
from ..._core.message import Message, total_size
from ..._core.stats import Load
from ..envelope import Envelope
from ..errors import QueueError
from . import topics
from .call_plan import CallPlan
from .context import WorkerContext
from .evidence import adapt_the_lease_size, record_evidence
from .handler_call import DESTINATIONS_FAULT, MOST_FAILURES, SLICE_SECONDS, HandlerCall
from .holdings import Holdings
from .keeper import LeaseKeeper
from .lease import Lease
from .poller import LONGEST_BACKOFF_SECONDS, QUICK_SECONDS, ChannelPoller
from .selection import Selection

#: The time for a cancelled handler to unwind, before its messages go to someone else.
UNWIND_SECONDS = 1.0
RELEASE_SECONDS = 5.0
#: How long a lease may hold its slot with no delivery, while the handler delays its messages.
LONGEST_HOLD_SECONDS = 2.0
#: A poll that took longer met trouble, and says nothing of what the next will cost.
LONGEST_POLL_SECONDS = 0.25
#: How long the later batches of a lease may wait for the earlier ones.
LONGEST_WAIT_SECONDS = 1.0


class LeaseTask:
    """Owns one lease, from the request for it until the queue has heard of every message.

    `most` is the number of messages that it may hand to the handler.
    """

    def __init__(
        self,
        context: WorkerContext,
        poller: ChannelPoller,
        holdings: Holdings,
        most: int,
        now: float,
    ) -> None:
        self._context = context
        self._queue = context.queue
        self._clock = context.clock
        self.poller = poller
        self._holdings = holdings
        self._most = most
        #: The slot that it holds at its destination.
        self.call = Call(now)
        self.lease = Lease(poller, context.settings, [], [])
        self._keeper: LeaseKeeper | None = None
        self._held_ids: list[str] = []
        #: Those that the handler has seen, if they count toward `max_messages`.
        self._handed: set[Message] = set()
        self.found_work = False
        #: Its message may kill the process.
        self.has_the_suspect = False
        #: It has its lease, and has given back what is not to run.
        self.has_sorted_its_lease = False
        self._may_be_larger = True
        self._scope = anyio.CancelScope(shield=True)
        self._call_scope = anyio.CancelScope()
        self._handler_call: HandlerCall | None = None
        self._is_aborted = False

    async def run(
        self, leased: Callable[[], None], make_room: Callable[[], Awaitable[None]]
    ) -> None:
        """Nothing cancels it but `abort`, since its lease must end in good order."""
        with self._scope:
            batches = await self._take_a_lease()
            self._reserve(len(self.lease.waiting))
            leased()
            if (keeper := self._keeper) is None:
                return
            try:
                await keeper.report()  # This is for those that cannot start.
                self.has_sorted_its_lease = True
                if self._context.suspect_since is not None:
                    self._context.wake()
                with self._call_scope:
                    if self.has_the_suspect:
                        await make_room()
                    await self._run_batches(batches, keeper)
                self._give_back(list(self.lease.running))
                self.lease.give_back_the_waiting()
                self._reserve(len(self._handed))
                await keeper.report()
            finally:
                self._holdings.remove(self.lease, self._held_ids)

    def _reserve(self, count: int) -> None:
        """Keep so many of `max_messages`, and leave the rest to other tasks."""
        self._context.budget += self._most - count
        self._most = count

    def abort(self) -> None:
        """It is called from the loop itself, outside any task."""
        if not self._is_aborted:
            self._is_aborted = True
            if self._handler_call is not None:
                self._handler_call.task.cancel()
            self._call_scope.deadline = self._context.loop.time() + UNWIND_SECONDS
            self._scope.deadline = self._call_scope.deadline + RELEASE_SECONDS

    # Leasing.

    async def _take_a_lease(self) -> list[list[Envelope]]:
        """Return the batches to run."""
        poller, asked_at = self.poller, self._clock()
        seconds = poller.lease_seconds(asked_at)
        leased: list[Envelope] = []
        unfit: list[Envelope] = []
        try:
            leased = await self._queue.lease(
                poller.name, self._most, seconds, unfit=unfit, per_key=poller.per_key
            )
            poller.failed_leases = 0
            poller.lease_error = None
        except QueueError as error:
            self._context.note_trouble(error)
            poller.failed_leases = poller.back_off_again(poller.failed_leases)
            poller.lease_error = error
        poller.record_lease(len(leased) + len(unfit), self._most, self._clock())
        if not (leased or unfit):
            poller.looked_in_vain_at = self.call.started_at
            poller.empty_lease_seconds = min(self._clock() - asked_at, LONGEST_POLL_SECONDS)
            return []
        self.lease = Lease(poller, self._context.settings, leased, unfit)
        self._keeper = LeaseKeeper(
            self._context, poller, self._holdings, self.lease, asked_at=asked_at, seconds=seconds
        )
        batches = self._select()
        self._note_untried_failures()
        return batches

    def _select(self) -> list[list[Envelope]]:
        lease, context, poller, now = self.lease, self._context, self.poller, self._clock()
        count, selection = len(lease.held), Selection(context, poller, lease)
        if selection.leave_jobs_alone() == count:
            poller.back_off(LONGEST_BACKOFF_SECONDS, now)
            poller.looked_in_vain_at = poller.rests_until
            return []
        self.found_work = True
        self._held_ids = self._holdings.add(lease, now, is_ordered=poller.is_ordered)
        if context.is_stopping:
            lease.give_back_the_waiting()
        batches = selection.batches(is_full=count >= self._most)
        self._may_be_larger = not (lease.waiting and lease.is_on_last_try(lease.waiting[0]))
        if selection.surplus or not (poller.is_one_by_one and lease.waiting):
            poller.record_use(count - selection.surplus, count)
        if abandoned := lease.has_failed_before and sum(e.deaths > 0 for e in lease.waiting):
            context.log.count(topics.ABANDONED, poller, abandoned, "their worker may have died")
        if batches and selection.is_suspect(batches[0][0]):
            self.has_the_suspect = True
            context.suspect_since, context.quiet_until = now, inf
        return batches

    def _note_untried_failures(self) -> None:
        if failed := self.lease.failed:
            self._count(enqueued=len(failed), failed=len(failed))
            self._log_set_aside(failed)

    def _log_set_aside(self, envelopes: list[Envelope]) -> None:
        latest = f"{self.lease.name_of(envelopes[-1])}: {envelopes[-1].last_error}"
        self._context.log.count(topics.SET_ASIDE, self.poller, len(envelopes), latest)

    # Handling.

    async def _run_batches(self, batches: list[list[Envelope]], keeper: LeaseKeeper) -> None:
        lease, poller, context = self.lease, self.poller, self._context
        if batches and lease.has_failed_before:
            await keeper.lengthen_after_deaths()
        ends_at = self._clock() + LONGEST_WAIT_SECONDS
        for number, batch in enumerate(batches):
            if number:
                await keeper.report()
                if poller.is_paused or self._clock() > ends_at or keeper.notice_a_lapse():
                    return
            if context.is_stopping or lease.running or not lease.waiting:
                return
            if self.has_the_suspect:
                subject = poller.name, lease.name_of(batch[0]), batch[0].last_error
                log_safely(context.logger, *topics.SUSPECT, *subject)
            lease.start(batch, self._queue.max_unpacked_bytes, self._clock())
            if lease.released:  # They did not fit, so it asks for fewer next time.
                poller.record_use(len(lease.running) + len(lease.failed), len(batch))
            self._count(enqueued=len(lease.running))
            self._note_untried_failures()
            if lease.released or lease.failed:
                await keeper.report()
            await self._handle(keeper)

    async def _handle(self, keeper: LeaseKeeper) -> None:
        """Call the handler until every message is settled, or the rest must wait in the queue."""
        lease, poller = self.lease, self.poller
        plan = CallPlan(poller, list(lease.running))
        moved_at = self._clock()
        while lease.running and not keeper.notice_a_lapse():
            now, due_at = self._clock(), plan.due_at()
            if plan.is_throttled(now) and max(now, due_at) > moved_at + LONGEST_HOLD_SECONDS:
                self._wait_in_the_queue(due_at - now)
                return
            if due_at > now:
                await anyio.sleep(self._context.seconds_until(due_at))
            elif messages := plan.next_batch(now):
                outcome = await self._call_the_handler(messages, plan, keeper)
                is_put_off = not (outcome.sent or lease.running) and bool(outcome.delayed)
                if is_put_off:
                    poller.record_deferral()
                elif outcome.sent or not lease.running:
                    poller.deferred_calls = 0
                    moved_at = self._clock()
                if not self._is_aborted and any(
                    message.verdict in DESTINATIONS_FAULT for message in lease.running
                ):
                    self._wait_for_the_destination(is_down=not outcome.sent)
            self._give_back(plan.take_followers())
            if self._is_aborted or (due_at > now and self._context.is_stopping):
                return

    async def _call_the_handler(
        self, messages: list[Message], plan: CallPlan, keeper: LeaseKeeper
    ) -> Outcome:
        poller = self.poller
        clear_marks(messages)
        if self._context.settings.max_messages:
            self._handed.update(messages)
        call = self._handler_call = HandlerCall(self._context, poller, self.lease, messages)
        try:
            # No message should wait for a slow one that is in another call.
            if poller.is_one_by_one and len(messages) > 1 and not await call.wait(SLICE_SECONDS):
                poller.count = 1
                self._take_progress(call, plan)
                await keeper.report()
            elif self.lease.waiting and not await call.wait(LONGEST_WAIT_SECONDS):
                self.lease.give_back_the_waiting()
                await keeper.report()
            await call.wait()
        finally:
            outcome = self._take_progress(call, plan)
        seconds = anyio.current_time() - call.began_at
        adapt_the_lease_size(poller, messages, outcome, seconds, self._clock())
        if poller.is_one_by_one:
            is_cut_short = len(outcome.failed) + len(outcome.delayed) >= MOST_FAILURES
            may_grow = seconds < QUICK_SECONDS and self._may_be_larger and not is_cut_short
            poller.record_use(len(messages) if may_grow else len(messages) // 2, len(messages))
        poller.series.batch_size.observe(len(messages))
        poller.series.handler_seconds.observe(seconds)
        return outcome

    def _take_progress(self, call: HandlerCall, plan: CallPlan) -> Outcome:
        outcome, unstarted = call.take_progress()
        now = self._clock()
        if failed := outcome.failed + [m for m in outcome.delayed if m.verdict == "deferred"]:
            self._context.log.note(topics.FAILING, self.poller, failed, outcome.error)
            self.poller.destination.record_error(outcome, failed[0].last_error, now)
        record_evidence(self.poller, self.lease, outcome, self.call.started_at, now)
        plan.take_back(outcome, now)
        self._judge(outcome, plan)
        self._give_back(unstarted + plan.take_followers())
        self._handed.difference_update(unstarted)
        return outcome

    def _give_back(self, messages: list[Message]) -> None:
        running = self.lease.running
        if envelopes := [running.pop(message) for message in messages if message in running]:
            self.lease.give_back(envelopes)
            self._count(retried=len(envelopes))

    def _judge(self, outcome: Outcome, plan: CallPlan) -> None:
        before = len(self.lease.running)
        given_up = self.lease.judge(outcome, plan.unacceptable, self._context.jitter())
        if given_up:
            self._log_set_aside(self.lease.failed[-len(given_up) :])
        if outcome.sent:
            self.poller.series.delivery_seconds.observe(self._clock() - self.call.started_at)
        sent, failed = len(outcome.sent), len(given_up)
        retried = before - len(self.lease.running) - sent - failed
        self._count(sent=sent, failed=failed, retried=retried)

    def _wait_in_the_queue(self, seconds: float) -> None:
        """The handler has delayed the rest for too long to hold a slot. No try is used."""
        poller = self.poller
        poller.record_deferral()
        self._count(retried=len(self.lease.running))
        self.lease.give_back_the_running(max(seconds, poller.delay(poller.deferred_calls)))

    def _wait_for_the_destination(self, *, is_down: bool) -> None:
        """It is at fault, so the rest of the messages go back with no try used."""
        lease, poller, jitter = self.lease, self.poller, self._context.jitter
        self._count(retried=len(lease.running))
        if poller.destination.handler.has_several_destinations:
            # The channel hardly rests, and these stay away, so that those behind them get a turn.
            now = self._clock()
            poller.back_off(poller.delay(1) if is_down and not poller.advisor else 0, now)
            lease.scatter_the_running(max(poller.redelivery_delay(now), poller.delay(1)), jitter)
            return
        if is_down:
            poller.record_deferral()
        if is_down and lease.has_failed_before:
            lease.scatter_the_running(poller.backoff.max_delay, jitter)
        else:
            lease.give_back_the_running(poller.delay(poller.deferred_calls))

    def _count(
        self, *, enqueued: int = 0, sent: int = 0, failed: int = 0, retried: int = 0
    ) -> None:
        for tally in self.poller.tallies:
            tally.enqueued += enqueued
            tally.sent += sent
            tally.failed += failed
            tally.retried += retried
            tally.released += retried

    def load(self) -> Load:
        """Safe from any thread."""
        if messages := list(self.lease.running):
            return Load(total_size(messages), max(0.0, self._clock() - self.call.started_at), 1)
        return Load()

    # Renewing.

    def claim_a_renewal(self) -> LeaseKeeper | None:
        """The keeper whose `renew` is to be called now, if that is due."""
        if self._keeper is None or not self._keeper.claim_a_renewal():
            return None
        call = self._handler_call
        if call and call.is_past_its_timeout:
            why = f"{call.subject} keeps its slot, since a thread cannot be interrupted"
            self._context.log.count(topics.OVERDUE, self.poller, 1, why)
        return self._keeper
