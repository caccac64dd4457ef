"""One use of a slot: lease, call the handler, and tell the queue."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

import anyio

from ..._core import log_throttle
from ..._core.engine.throttle import throttled_among
from ..._core.handler import Outcome
from ..._core.message import history_of, total_size
from ..._core.rate_limiter import QUANTUM
from ..._core.stats import Load
from ..envelope import Envelope
from ..errors import QueueError
from . import topics
from .batch import Batch
from .call import SLICE_SECONDS, Call
from .poller import ChannelPoller

if TYPE_CHECKING:
    from .session import WorkerSession

Request = Callable[[str, list[Envelope]], Awaitable[None]]

UNWIND_SECONDS = 1.0  # for a cancelled handler, before its messages go to someone else
RELEASE_SECONDS = 5.0
LONGEST_PAUSE = 0.5  # between calls that a destination throttles
PACING_SECONDS = 2.0  # that a handler may postpone everything before the messages go back


class LeaseTask:
    def __init__(self, session: WorkerSession, poller: ChannelPoller, count: int) -> None:
        self._session, self._queue, self._settings = session, session.queue, session.settings
        self.poller = poller
        self.count = count  # of messages that it may hand to the handler
        self.started_at = self._renewed_at = anyio.current_time()
        self.batch = Batch(poller, [], self._settings)
        self._queue_is_ours = anyio.Lock(fast_acquire=True)  # renewing can change the receipts
        self._scope = anyio.CancelScope(shield=True)
        self._call_scope = anyio.CancelScope()
        self._call: Call | None = None
        self._is_aborted = self.found_work = False
        self._system_started_at = time.monotonic()  # which other threads can compare

    async def run(self) -> None:
        """Nothing cancels it but `abort`, since its lease must end in good order."""
        with self._scope:
            await self._lease()
            self._session.note_lease(self, len(self.batch.running))
            await self._report()  # on those that cannot start
            if self.batch.running:
                with self._call_scope:
                    await self._session.wait_if_alone(self)
                    if not self._session.is_stopping:
                        await self._handle()
                self._count(retried=len(self.batch.running))
                self.batch.give_back_the_rest()
                await self._report()

    def abort(self) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            if self._call is not None:
                self._call.task.cancel()
            self._call_scope.deadline = anyio.current_time() + UNWIND_SECONDS
            self._scope.deadline = self._call_scope.deadline + RELEASE_SECONDS

    async def _lease(self) -> None:
        poller, leased, unfit = self.poller, [], list[Envelope]()
        try:
            leased = await self._queue.lease(
                poller.name, self.count, self._settings.lease, unfit=unfit
            )
            poller.failed_leases, poller.lease_error = 0, None
        except QueueError as error:
            self._session.note_trouble(error)
            poller.failed_leases, poller.lease_error = self._back_off(poller.failed_leases), error
        count = len(leased) + len(unfit)
        poller.found(count, self.count, anyio.current_time(), self._queue.poll_seconds)
        if count:
            self.batch, self.found_work = Batch(poller, leased + unfit, self._settings), True
            self.batch.failed += unfit
            self._choose(leased)
        else:
            poller.looked_in_vain_at = self.started_at

    def _choose(self, leased: list[Envelope]) -> None:
        batch, session, poller = self.batch, self._session, self.poller
        if session.is_stopping or session.alone is not None:
            batch.give_back(leased)
        else:
            batch.choose(self._queue.max_unpacked_bytes, anyio.current_time())
            if batch.released or not poller.is_one_by_one:
                poller.used(len(batch.running) + len(batch.failed), len(batch.held))
            if any(map(batch.is_crash_suspect, batch.running.values())):
                session.alone = self
        self._count(enqueued=len(batch.running) + len(batch.failed), failed=len(batch.failed))
        if batch.failed:
            session.log.count(
                topics.SET_ASIDE, poller, len(batch.failed), batch.failed[0].last_error
            )

    async def _handle(self) -> None:
        """Call again for what the handler postpones, as Kinesis does to pace a shard."""
        batch, poller, moved_at = self.batch, self.poller, anyio.current_time()
        pause = 0.0
        while not self._is_aborted:
            outcome = await self._call_the_handler()
            if self._is_aborted:
                return
            if outcome.sent or not batch.running:
                poller.deferred_calls, moved_at = 0, anyio.current_time()
            is_deferred = len(batch.running) > len(outcome.postponed)
            if is_deferred or (batch.running and anyio.current_time() > moved_at + PACING_SECONDS):
                self._wait_for_the_destination(is_down=not outcome.sent)
            if not batch.running:
                return
            if outcome.sent and not throttled_among(outcome.postponed):
                pause = 0
            else:
                pause = min(max(QUANTUM, 2 * pause), LONGEST_PAUSE)
            for history in map(history_of, batch.running):
                history.verdict = history.pace = None
            await anyio.sleep(pause)

    def _wait_for_the_destination(self, *, is_down: bool) -> None:
        """It is at fault, so the messages lose no try."""
        batch, poller = self.batch, self.poller
        self._count(retried=len(batch.running))
        if poller.has_several_destinations:
            # The channel hardly rests, and these stay away, so that those behind them get a turn.
            now = anyio.current_time()
            poller.back_off(self._delay(1) if is_down else 0, now)
            batch.scatter_the_rest(max(poller.stay_away(now), self._delay(1)), self._session.jitter)
            return
        if is_down:
            poller.deferred_calls = self._back_off(poller.deferred_calls)
        if is_down and batch.has_failed_before:
            batch.scatter_the_rest(self._settings.retry.max_delay, self._session.jitter)
        else:
            batch.give_back_the_rest(self._delay(poller.deferred_calls))

    async def _call_the_handler(self) -> Outcome:
        poller, messages = self.poller, list(self.batch.running)
        call = self._call = Call(self._session, poller, messages)
        try:
            if poller.is_one_by_one and len(messages) > 1 and not await call.wait(SLICE_SECONDS):
                poller.count = 1
                self._take_progress(call)  # none should wait for the slow one, to start or to end
                await self._report()
            await call.wait()
        finally:
            outcome = self._take_progress(call)
        seconds = anyio.current_time() - call.began_at
        is_quick = seconds < SLICE_SECONDS / 2
        poller.note_speed(len(messages), is_quick and len(outcome.sent) == len(messages))
        if poller.is_one_by_one:
            may_grow = is_quick and self.batch.may_be_larger
            poller.used(len(messages) if may_grow else len(messages) // 2, len(messages))
        poller.series.batch_size.observe(len(messages))
        poller.series.handler_seconds.observe(seconds)
        return outcome

    def _take_progress(self, call: Call) -> Outcome:
        outcome, unstarted = call.take_progress()
        self._judge(outcome)
        if unstarted:
            self.batch.give_back([self.batch.running.pop(message) for message in unstarted])
            self._count(retried=len(unstarted))
            self._session.refund(len(unstarted))
        return outcome

    def _judge(self, outcome: Outcome) -> None:
        log, poller, before = self._session.log, self.poller, len(self.batch.running)
        if outcome.failed:
            log.note(log_throttle.FAILING, poller, outcome.failed, outcome.error)
        given_up = self.batch.judge(outcome, self._session.jitter())
        if given_up:
            log.note(topics.SET_ASIDE, poller, given_up)
        if outcome.sent:
            poller.series.delivery_seconds.observe(anyio.current_time() - self.started_at)
        sent, failed = len(outcome.sent), len(given_up)
        self._count(
            sent=sent, failed=failed, retried=before - len(self.batch.running) - sent - failed
        )

    def _count(
        self, *, enqueued: int = 0, sent: int = 0, failed: int = 0, retried: int = 0
    ) -> None:
        for tally in self.poller.tallies:
            tally.enqueued += enqueued
            tally.sent += sent
            tally.failed += failed
            tally.retried += retried
            tally.released += retried

    def _back_off(self, failures: int) -> int:
        """Rest the channel, and return the new count. Turns that fail together count once."""
        now = anyio.current_time()
        failures += now >= self.poller.backs_off_until
        self.poller.back_off(self._delay(failures), now)
        return failures

    def _delay(self, failures: int) -> float:
        return self._settings.retry.delay(max(1, failures), self._session.jitter())

    async def _report(self) -> None:
        batch, queue = self.batch, self._queue
        done, failed, released = batch.done, batch.failed, list(batch.released.items())
        batch.done, batch.failed = [], []
        batch.released.clear()
        advisor = self.poller.advisor
        await self._settle(queue.acknowledge, done)
        if advisor is None or await self._insist(advisor.before_set_aside, failed):
            await self._settle(queue.set_aside, failed)
        for delay, envelopes in released:
            await self._settle(partial(queue.release, delay=delay), envelopes)
        batch.held = dict.fromkeys(batch.running.values())  # any others are left to lapse

    async def _settle(self, request: Request, envelopes: list[Envelope]) -> None:
        async def between_renewals(channel: str, envelopes: list[Envelope]) -> None:
            async with self._queue_is_ours:
                await request(channel, envelopes)
                for envelope in envelopes:
                    del self.batch.held[envelope]

        await self._insist(between_renewals, envelopes)

    async def _insist(self, request: Request, envelopes: list[Envelope]) -> bool:
        """For the length of a lease. The queue then gives the messages out again by itself."""
        failures, deadline = 0, self._renewed_at + self._settings.lease
        while envelopes:
            try:
                await request(self.poller.name, envelopes)
                break
            except QueueError as error:
                self._session.note_trouble(error)
                if anyio.current_time() > deadline:
                    self._session.log.count(
                        topics.UNREPORTED, self.poller, len(envelopes), str(error)
                    )
                    return False
            failures += 1
            await anyio.sleep(self._delay(failures))
        return True

    @property
    def needs_renewing(self) -> bool:
        is_due = anyio.current_time() - self._renewed_at > self._settings.lease / 4
        return is_due and bool(self.batch.held) and not self._queue_is_ours.locked()

    async def renew(self) -> None:
        asked_at = anyio.current_time()
        if self._call and self._call.task.is_overdue and self._call.task.is_in_a_thread:
            self._session.log.count(
                topics.OVERDUE, self.poller, 1, "a thread cannot be interrupted"
            )
        try:
            async with self._queue_is_ours:
                await self._queue.extend(self.poller.name, [*self.batch.held], self._settings.lease)
            self._renewed_at = asked_at
        except QueueError as error:
            self._session.note_trouble(error)

    def load(self, now: float) -> Load:
        messages = list(self.batch.running)
        return Load(total_size(messages), now - self._system_started_at, 1) if messages else Load()
