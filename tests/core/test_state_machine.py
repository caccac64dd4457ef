"""Random programs against the public API, with the books checked after every step."""

import asyncio
import itertools
import logging
import random
from collections import Counter
from contextlib import suppress
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from batchsender import (
    BufferFull,
    DeliveryFailed,
    DeliveryStalled,
    MessageHandler,
    MessageTooLarge,
    QueueMessageSender,
    RetryPolicy,
    SenderClosed,
    SenderSettings,
    UndeliveredError,
)

from ..support.virtual_time import VirtualTimeLoop

REFUSALS = (BufferFull, SenderClosed, MessageTooLarge)
CHANNELS = st.sampled_from(["plain", "ordered", "other", "another"])
SIZES = st.sampled_from([8, 8, 8, 600, 3000])
KEYS = st.sampled_from([None, "a", "b"])
PICK = st.integers(0, 7)
SETTINGS = st.builds(
    SenderSettings,
    max_concurrency=st.integers(1, 4),
    requests_per_worker=st.sampled_from([1, 3, 8]),
    linger=st.sampled_from([0, 0, 2]),
    max_pending=st.sampled_from([2, 8, 40]),
    max_pending_bytes=st.sampled_from([2000, 20_000]),
    max_total_pending=st.sampled_from([8, 1000]),
    max_total_bytes=st.sampled_from([4000, 30_000]),
    max_channels=st.sampled_from([2, 10]),
    when_full=st.sampled_from(["raise", "raise", "drop_newest", "drop_oldest"]),
    handler_timeout=st.just(5),
    retry=st.builds(
        RetryPolicy,
        max_attempts=st.sampled_from([None, None, 2, 4]),
        max_age=st.sampled_from([None, None, 8]),
        stuck_after=st.sampled_from([3, 300]),
    ),
)


def number_of(message):
    return int(message.payload)


class Puppet(MessageHandler):
    """Each call waits for the machine to choose its outcome."""

    max_batch_bytes = 4000

    def __init__(self, ordering):
        self.ordering = ordering
        self.calls = []
        self.confirmed = []
        self.is_healthy = False

    async def send_batch(self, messages, channel):
        call = (messages, asyncio.get_running_loop().create_future())
        self.calls.append(call)
        try:
            failed = [] if self.is_healthy else await call[1]
        finally:
            self.calls.remove(call)
        self.confirmed += [message for message in messages if message not in failed]
        return failed


class SenderMachine(RuleBasedStateMachine):
    @initialize(
        options=SETTINGS,
        ordering=st.sampled_from(["kept", "one_per_key"]),
        has_on_failure=st.booleans(),
    )
    def create(self, options, ordering, has_on_failure):
        async def on_failure(messages):
            self.given_up += messages

        self.loop = VirtualTimeLoop()
        self.loop_errors = []
        self.loop.set_exception_handler(lambda _, context: self.loop_errors.append(context))
        self.handler = Puppet(ordering)
        with mock.patch("random.Random", return_value=random.Random(0)):  # the same jitter
            self.sender = QueueMessageSender(
                options,
                on_failure=on_failure if has_on_failure else None,
                logger=logging.Logger("quiet", logging.CRITICAL),
            )
        self.sender.add_message_handler(self.handler)
        self.sender.add_message_handler(self.handler, "ordered", ordered=True)
        self.has_on_failure = has_on_failure
        self.numbers = itertools.count()
        self.accepted, self.given_up, self.tasks = set(), [], []
        self.closing = None
        self.loop.run_until_complete(self.sender.start())

    def payload(self, size):
        return str(next(self.numbers)).rjust(size)

    def run(self, seconds=0.0001):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def settled(self):
        return {number_of(message) for message in self.handler.confirmed + self.given_up}

    @rule(channel=CHANNELS, sizes=st.lists(SIZES, min_size=1, max_size=10), key=KEYS)
    def enqueue(self, channel, sizes, key):
        for payload in map(self.payload, sizes):
            with suppress(*REFUSALS):
                self.sender.enqueue(payload, channel, key=key)
                self.accepted.add(int(payload))

    @rule(channel=CHANNELS, sizes=st.lists(SIZES, max_size=10))
    def enqueue_many(self, channel, sizes):
        payloads = list(map(self.payload, sizes))
        with suppress(*REFUSALS):
            self.sender.enqueue_many(payloads, channel)
            self.accepted.update(map(int, payloads))

    @rule(channel=CHANNELS, size=SIZES, timeout=st.sampled_from([None, 0, 1]))
    def put(self, channel, size, timeout):
        async def put(payload):
            with suppress(*REFUSALS):
                # A key of its own: its place among other callers' messages is not defined.
                await self.sender.put(payload, channel, key=payload, timeout=timeout)
                self.accepted.add(int(payload))

        self.tasks.append(self.loop.create_task(put(self.payload(size))))

    @precondition(lambda self: self.closing is None)
    @rule(channel=CHANNELS)
    def send(self, channel):
        async def send(payload):
            self.accepted.add(int(payload))
            try:
                await self.sender.send(payload, channel, key=payload, timeout=0)
            except REFUSALS:
                self.accepted.discard(int(payload))
            except DeliveryFailed:
                assert int(payload) not in map(number_of, self.handler.confirmed)
            else:
                assert int(payload) in map(number_of, self.handler.confirmed)

        self.run()  # earlier flushes begin first, since this message counts as accepted early
        self.tasks.append(self.loop.create_task(send(self.payload(8))))
        self.run()

    @rule()
    def flush(self):
        async def flush():
            before = set(self.accepted)
            try:
                is_clean = await self.sender.flush()
            except DeliveryStalled:
                assert not self.handler.is_healthy
                return
            assert is_clean or self.sender.failed_message_count
            assert not self.has_on_failure or before <= self.settled()

        self.tasks.append(self.loop.create_task(flush()))

    @rule(pick=PICK, turns=st.integers(0, 6))
    def cancel_a_waiter(self, pick, turns):
        for _ in range(turns):
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()
        if waiting := [task for task in self.tasks if not task.done()]:
            waiting[pick % len(waiting)].cancel()

    @rule(
        pick=PICK,
        outcome=st.sampled_from(["sent", "some", "reject", ValueError, ValueError, OSError]),
        every=st.integers(1, 3),
    )
    def end_a_call(self, pick, outcome, every):
        self.run()
        if not self.handler.calls:
            return
        messages, answer = self.handler.calls[pick % len(self.handler.calls)]
        # A handler that keeps order fails all that follow a failure.
        failed = messages[every - 1 :] if messages[0].channel == "ordered" else messages[::every]
        if outcome == "sent":
            answer.set_result([])
        elif outcome == "some":
            answer.set_result(failed)
        elif outcome == "reject":
            answer.set_result([messages[0].reject("no")])
        else:
            answer.set_exception(outcome())
        self.loop.run_until_complete(asyncio.sleep(0))

    @rule(seconds=st.sampled_from([0.0001, 0.2, 2, 6]))
    def wait(self, seconds):
        self.run(seconds)

    @rule(channel=CHANNELS, weight=st.sampled_from([0.5, 3]))
    def set_weight(self, channel, weight):
        self.sender.set_channel_weight(channel, weight)

    @precondition(lambda self: self.closing is None and len(self.accepted) > 5)
    @rule(timeout=st.sampled_from([0, 1, 7]))
    def close(self, timeout):
        async def close():
            with suppress(UndeliveredError):
                await self.sender.aclose(timeout)

        self.closing = self.loop.create_task(close())
        self.run()

    @precondition(lambda self: self.closing is not None)
    @rule(cancel=st.booleans())
    def end_the_close_and_start_again(self, cancel):
        if cancel:
            self.closing.cancel()
        self.loop.run_until_complete(asyncio.wait([self.closing], timeout=7.1))
        assert self.closing.done()
        assert self.sender.pending_message_count == 0
        self.given_up += self.sender.undelivered
        self.closing = None
        self.loop.run_until_complete(self.sender.start())

    @rule()
    def read_stats(self):
        """A rule and no invariant, since a reading ends every quota and would hide their faults."""
        stats, limits = self.sender.stats(), self.sender.settings
        assert stats.enqueued == len(self.accepted) == stats.sent + stats.failed + stats.pending
        assert stats.pending <= limits.max_total_pending
        assert stats.pending_bytes <= limits.max_total_bytes
        assert len(stats.channels) <= limits.max_channels
        for channel in stats.channels.values():
            assert 0 <= channel.pending <= limits.max_pending
            assert channel.pending_bytes <= limits.max_pending_bytes

    @invariant()
    def each_message_is_settled_at_most_once_and_in_order(self):
        settled = [number_of(message) for message in self.handler.confirmed + self.given_up]
        assert len(settled) == len(set(settled))
        assert set(settled) <= self.accepted
        for key in (None, "a", "b"):
            sent = [m for m in self.handler.confirmed if (m.channel, m.key) == ("ordered", key)]
            assert sent == sorted(sent, key=number_of)

    @invariant()
    def no_call_passes_a_cap(self):
        limits, calls = self.sender.settings, [messages for messages, _ in self.handler.calls]
        assert len(calls) <= limits.max_concurrency
        assert sum(messages[0].channel == "ordered" for messages in calls) <= 1
        assert max(Counter(itertools.chain(*calls)).values(), default=1) == 1
        for messages in calls:
            assert 1 <= len(messages) <= limits.requests_per_worker
            assert sum(len(message.payload) for message in messages) <= Puppet.max_batch_bytes
        assert not self.loop_errors

    def teardown(self):
        """Heal the destination, and demand that everything settles."""
        if not hasattr(self, "loop"):
            return
        try:
            if self.closing is not None:
                self.end_the_close_and_start_again(cancel=False)
            self.handler.is_healthy = True
            self.run(60)
            assert all(task.done() for task in self.tasks)
            for task in self.tasks:
                assert task.cancelled() or task.result() is None
            self.read_stats()
            self.each_message_is_settled_at_most_once_and_in_order()
            self.no_call_passes_a_cap()
            stats = self.sender.stats()
            assert (stats.pending, stats.pending_bytes) == (0, 0)
            assert stats.sent == len(self.handler.confirmed)
            assert not self.has_on_failure or self.settled() == self.accepted
        finally:
            for task in asyncio.all_tasks(self.loop):
                task.cancel()
            self.run(30)
            self.loop.close()


class CheckedAtEveryStep(SenderMachine):
    @invariant()
    def each_message_is_pending_or_settled_within_every_bound(self):
        self.read_stats()


TestSender = SenderMachine.TestCase
TestSenderCheckedAtEveryStep = CheckedAtEveryStep.TestCase
TestSender.settings = TestSenderCheckedAtEveryStep.settings = settings(stateful_step_count=80)
