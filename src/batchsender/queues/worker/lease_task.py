"""One use of a slot: lease messages, call the handler, and tell the queue."""

from collections.abc import Awaitable, Callable
from functools import partial
from math import inf

import anyio

from ..._core import log_throttle
from ..._core.engine.slots import Call
from ..._core.handler import Outcome, clear_marks
from ..._core.message import Message, total_size
from ..._core.stats import Load
from ..envelope import Envelope
from ..errors import QueueError
from . import topics
from .call_plan import CallPlan
from .context import WorkerContext
from .handler_call import DESTINATIONS_FAULT, SLICE_SECONDS, HandlerCall
from .lease import Lease
from .poller import QUICK_SECONDS, ChannelPoller

Request = Callable[[str, list[Envelope]], Awaitable[None]]

#: The time for a cancelled handler to unwind, before its messages go to someone else.
UNWIND_SECONDS = 1.0
RELEASE_SECONDS = 5.0
#: How long a lease may hold its slot with no delivery, while the handler delays its messages.
LONGEST_HOLD_SECONDS = 2.0


class LeaseTask:
    """Owns one lease, from the request for it until the queue has heard of every message.

    `most` is the number of messages that it may hand to the handler.
    """

    def __init__(
        self, context: WorkerContext, poller: ChannelPoller, most: int, now: float
    ) -> None:
        self._context = context
        self._queue = context.queue
        self._settings = context.settings
        self._clock = context.clock
        self.poller = poller
        self._most = most
        #: The slot that it holds at its destination.
        self.call = Call(now)
        self.lease = Lease(poller, [], self._settings)
        self.found_work = False
        self._renewed_at = now
        #: After this, its messages may have passed to another worker.
        self._ours_until = -inf
        #: Renewing can change the receipts, so it must not overlap a report.
        self._queue_is_ours = anyio.Lock(fast_acquire=True)
        self._scope = anyio.CancelScope(shield=True)
        self._call_scope = anyio.CancelScope()
        self._handler_call: HandlerCall | None = None
        self._is_aborted = False

    async def run(
        self, leased: Callable[[], None], until_it_is_alone: Callable[[], Awaitable[None]]
    ) -> None:
        """Nothing cancels it but `abort`, since its lease must end in good order."""
        with self._scope:
            await self._take_a_lease()
            self._context.budget += self._most - len(self.lease.running)
            leased()
            await self._report()  # This is for those that cannot start.
            if self.lease.running:
                with self._call_scope:
                    await until_it_is_alone()
                    if not self._context.is_stopping:
                        await self._handle()
                self._count(retried=len(self.lease.running))
                self.lease.give_back_the_rest()
                await self._report()

    def abort(self) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            if self._handler_call is not None:
                self._handler_call.task.cancel()
            self._call_scope.deadline = anyio.current_time() + UNWIND_SECONDS
            self._scope.deadline = self._call_scope.deadline + RELEASE_SECONDS

    # Leasing.

    async def _take_a_lease(self) -> None:
        poller = self.poller
        leased: list[Envelope] = []
        unfit: list[Envelope] = []
        try:
            leased = await self._queue.lease(
                poller.name, self._most, self._settings.lease, unfit=unfit, per_key=poller.per_key
            )
            poller.failed_leases = 0
            poller.lease_error = None
        except QueueError as error:
            self._context.note_trouble(error)
            poller.failed_leases = self._back_off(poller.failed_leases)
            poller.lease_error = error
        count = len(leased) + len(unfit)
        poller.record_lease(count, self._most, self._clock(), self._context.longest_poll)
        if count:
            self.found_work = True
            self._ours_until = self._clock() + self._settings.lease
            self.lease = Lease(poller, leased + unfit, self._settings)
            self.lease.failed += unfit
            self._choose(leased)
        else:
            poller.looked_in_vain_at = self.call.started_at

    def _choose(self, leased: list[Envelope]) -> None:
        lease, context, poller = self.lease, self._context, self.poller
        if context.is_stopping or context.isolated is not None:
            lease.give_back(leased)
        else:
            lease.choose(self._queue.max_unpacked_bytes, self._clock())
            if lease.released or not poller.is_one_by_one:
                poller.record_use(len(lease.running) + len(lease.failed), len(lease.held))
            if any(map(lease.is_crash_suspect, lease.running.values())):
                context.isolated = self
        self._count(enqueued=len(lease.running) + len(lease.failed), failed=len(lease.failed))
        if lease.failed:
            context.log.count(
                topics.SET_ASIDE, poller, len(lease.failed), lease.failed[0].last_error
            )

    # Handling.

    async def _handle(self) -> None:
        """Call the handler until every message is settled, or the rest must wait in the queue."""
        lease, poller = self.lease, self.poller
        plan = CallPlan(poller, list(lease.running))
        moved_at = self._clock()
        while lease.running:
            if poller.is_ordered and self._clock() > self._ours_until:
                return  # Another worker may be further on with these keys by now.
            now, due_at = self._clock(), plan.due_at()
            if plan.is_throttled(now) and max(now, due_at) > moved_at + LONGEST_HOLD_SECONDS:
                self._wait_in_the_queue(due_at - now)
                return
            if due_at > now:
                await anyio.sleep(self._context.seconds_until(due_at))
            elif messages := plan.next_batch(now):
                outcome = await self._call_the_handler(messages, plan)
                is_put_off = not (outcome.sent or lease.running) and bool(outcome.delayed)
                if is_put_off:
                    self._rest_the_channel()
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

    async def _call_the_handler(self, messages: list[Message], plan: CallPlan) -> Outcome:
        poller = self.poller
        clear_marks(messages)
        call = self._handler_call = HandlerCall(self._context, poller, messages)
        try:
            if poller.is_one_by_one and len(messages) > 1 and not await call.wait(SLICE_SECONDS):
                poller.count = 1
                self._take_progress(call, plan)  # None should wait for the slow one.
                await self._report()
            await call.wait()
        finally:
            outcome = self._take_progress(call, plan)
        seconds = anyio.current_time() - call.began_at
        is_quick = seconds < QUICK_SECONDS
        is_delivered = len(outcome.sent) == len(messages)
        if is_delivered:
            poller.record_speed(len(messages), seconds)
        else:
            poller.forget_speed()
        if poller.is_one_by_one:
            may_grow = is_quick and self.lease.may_be_larger
            poller.record_use(len(messages) if may_grow else len(messages) // 2, len(messages))
        elif is_delivered:
            limit = poller.destination.batch_size
            limit.delivered(len(messages), total_size(messages), seconds, self._clock())
        poller.series.batch_size.observe(len(messages))
        poller.series.handler_seconds.observe(seconds)
        return outcome

    def _take_progress(self, call: HandlerCall, plan: CallPlan) -> Outcome:
        outcome, unstarted = call.take_progress()
        now = self._clock()
        if failed := outcome.failed + [m for m in outcome.delayed if m.verdict == "deferred"]:
            self._context.log.note(log_throttle.FAILING, self.poller, failed, outcome.error)
            self.poller.destination.record_error(outcome, failed[0].last_error, now)
        plan.take_back(outcome, now)
        self._judge(outcome)
        self._give_back(unstarted + plan.take_followers())
        self._context.budget += len(unstarted)
        return outcome

    def _give_back(self, messages: list[Message]) -> None:
        running = self.lease.running
        if envelopes := [running.pop(message) for message in messages if message in running]:
            self.lease.give_back(envelopes)
            self._count(retried=len(envelopes))

    def _judge(self, outcome: Outcome) -> None:
        before = len(self.lease.running)
        given_up = self.lease.judge(outcome, self._context.jitter())
        if given_up:
            self._context.log.note(topics.SET_ASIDE, self.poller, given_up)
        if outcome.sent:
            self.poller.series.delivery_seconds.observe(self._clock() - self.call.started_at)
        sent, failed = len(outcome.sent), len(given_up)
        retried = before - len(self.lease.running) - sent - failed
        self._count(sent=sent, failed=failed, retried=retried)

    def _wait_in_the_queue(self, seconds: float) -> None:
        """The handler has delayed the rest for too long to hold a slot. No try is used."""
        self._rest_the_channel()
        self._count(retried=len(self.lease.running))
        self.lease.give_back_the_rest(max(seconds, self._delay(self.poller.deferred_calls)))

    def _rest_the_channel(self) -> None:
        if not self.poller.destination.handler.has_several_destinations:
            self.poller.deferred_calls = self._back_off(self.poller.deferred_calls)

    def _wait_for_the_destination(self, *, is_down: bool) -> None:
        """It is at fault, so the rest of the messages go back with no try used."""
        lease, poller, jitter = self.lease, self.poller, self._context.jitter
        self._count(retried=len(lease.running))
        if poller.destination.handler.has_several_destinations:
            # The channel hardly rests, and these stay away, so that those behind them get a turn.
            now = self._clock()
            poller.back_off(self._delay(1) if is_down else 0, now)
            lease.scatter_the_rest(max(poller.redelivery_delay(now), self._delay(1)), jitter)
            return
        if is_down:
            poller.deferred_calls = self._back_off(poller.deferred_calls)
        if is_down and lease.has_failed_before:
            lease.scatter_the_rest(poller.destination.policy.max_delay, jitter)
        else:
            lease.give_back_the_rest(self._delay(poller.deferred_calls))

    def _back_off(self, failures: int) -> int:
        """Rest the channel, and return the new count. Tasks that fail together count once."""
        now = self._clock()
        failures += now >= self.poller.backs_off_until
        self.poller.back_off(self._delay(failures), now)
        return failures

    def _delay(self, failures: int) -> float:
        return self.poller.destination.policy.delay(max(1, failures), self._context.jitter())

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

    # Reporting and renewing.

    async def _report(self) -> None:
        lease, queue, advisor = self.lease, self._queue, self.poller.advisor
        done, failed, released = lease.take_reports()
        await self._settle(queue.acknowledge, done)
        if advisor is None or await self._insist(advisor.before_set_aside, failed):
            await self._settle(queue.set_aside, failed)
        for delay, envelopes in released.items():
            await self._settle(partial(queue.release, delay=delay), envelopes)
        lease.held = dict.fromkeys(lease.running.values())  # Any others are left to lapse.

    async def _settle(self, request: Request, envelopes: list[Envelope]) -> None:
        async def between_renewals(channel: str, envelopes: list[Envelope]) -> None:
            async with self._queue_is_ours:
                await request(channel, envelopes)
                for envelope in envelopes:
                    del self.lease.held[envelope]

        await self._insist(between_renewals, envelopes)

    async def _insist(self, request: Request, envelopes: list[Envelope]) -> bool:
        """Retry for the length of a lease. After that the queue gives the messages out again."""
        failures = 0
        deadline = self._renewed_at + self._settings.lease
        while envelopes:
            try:
                await request(self.poller.name, envelopes)
                break
            except QueueError as error:
                self._context.note_trouble(error)
                if self._clock() > deadline:
                    self._context.log.count(
                        topics.UNREPORTED, self.poller, len(envelopes), str(error)
                    )
                    self._ours_until = -inf
                    return False
            failures += 1
            await anyio.sleep(self._delay(failures))
        return True

    @property
    def needs_renewing(self) -> bool:
        is_due = self._clock() - self._renewed_at > self._settings.lease / 4
        return is_due and bool(self.lease.held) and not self._queue_is_ours.locked()

    async def renew(self) -> None:
        asked_at, call = self._clock(), self._handler_call
        if call and call.task.is_overdue and call.task.is_in_a_thread:
            self._context.log.count(
                topics.OVERDUE, self.poller, 1, "a thread cannot be interrupted"
            )
        try:
            async with self._queue_is_ours:
                await self._queue.extend(self.poller.name, [*self.lease.held], self._settings.lease)
            if self._clock() <= self._ours_until:
                self._ours_until = max(self._ours_until, asked_at + self._settings.lease)
            self._renewed_at = asked_at
        except QueueError as error:
            self._context.note_trouble(error)
