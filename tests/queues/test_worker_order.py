"""A worker with `ordered=True`, on a queue in memory and in virtual time."""

import random
from collections import defaultdict

import anyio
import pytest

from batchsender import (
    BatchRefused,
    BatchTooLarge,
    DestinationError,
    MessageHandler,
    RateLimiter,
)
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.queues import Length, QueueError, Unsupported, Worker, WorkerSettings, open_queue
from batchsender.testing import FakeHandler

from ..support.helpers import asyncio_only
from ..support.simulated_kinesis import SimulatedKinesis
from .workers import drain, failures, make_worker, running

pytestmark = pytest.mark.anyio


async def publish(queue, count, keys):
    chance, by_key = random.Random(0), defaultdict(list)
    for number in range(count):
        key = f"k{chance.randrange(keys)}"
        await queue.publish([number], "events", key=key)
        by_key[key].append(number)
    return by_key


async def until_it_is_empty(queue):
    with anyio.fail_after(3600):
        while (left := await queue.length("events")).pending or left.in_progress:
            await anyio.sleep(0.1)


class Unreliable(MessageHandler):
    """Fails in every way that a handler can, and is as careless as its `ordering` allows."""

    def __init__(self, ordering, most):
        self.ordering, self.max_batch_messages = ordering, most
        self.arrived = defaultdict(list)
        self._chance, self._limiter = random.Random(0), RateLimiter(200)

    async def send_batch(self, messages, channel):
        chance, limiter, broken_keys = self._chance, self._limiter, set()
        await anyio.sleep(100 if chance.random() < 0.02 else chance.random() / 50)
        if chance.random() < 0.2:
            errors = ValueError, DestinationError, BatchRefused, BatchTooLarge
            raise chance.choice(errors)("no")
        marks = [
            lambda message: message.fail("no"),
            lambda message: message.defer("no"),
            lambda message: message.defer("no", retry_after=0.3),
            lambda message: message.postpone(),
            lambda message: limiter.throttle(message, "no"),
        ]
        for message in messages[:: -1 if self.ordering == "one_per_key" else 1]:
            if chance.random() < 0.1 or (self.ordering == "kept" and message.key in broken_keys):
                broken_keys.add(chance.choice(marks)(message).key)
            elif message.key not in broken_keys:  # A reader drops what has come too early.
                self.arrived[message.key].append(message.payload)
        return []


@asyncio_only
@pytest.mark.parametrize(
    ("ordering", "most"),
    [("kept", 20), ("resend_after_failure", 20), ("one_per_key", 20), ("kept", 1)],
)
async def test_each_key_arrives_in_order_through_every_kind_of_failure(queue, ordering, most):
    expected, handler = await publish(queue, 400, keys=12), Unreliable(ordering, most)
    first, second = (
        make_worker(queue, handler, ordered=True, tries=50, handler_timeout=1) for _ in range(2)
    )
    async with running(first), running(second):
        await until_it_is_empty(queue)
    assert handler.arrived == expected


async def test_other_keys_pass_a_failing_one_which_goes_on_once_it_is_set_aside(queue):
    await queue.publish(range(6000), "events", key="stuck")
    await queue.publish(["other"], "events", key="other")
    arrived = []

    async def deliver(messages):
        if any(message.payload == 0 for message in messages):
            raise ValueError("no")
        arrived.extend(message.payload for message in messages)

    await drain(queue, deliver, ordered=True, concurrency=1, tries=7)
    assert arrived == ["other", *range(1, 6000)]
    assert await failures(queue) == [(0, "failed 7 attempt(s); last error: ValueError: no")]


@asyncio_only
@pytest.mark.parametrize("retry_after", [None, 0.1])
async def test_keys_that_are_deferred_for_ever_starve_no_other(queue, retry_after):
    for number in range(20):
        await queue.publish(range(300), "events", key=f"stuck {number}")
    await queue.publish(range(1000), "events", key="other")
    arrived = []

    async def deliver(messages):
        arrived.extend(message.payload for message in messages if message.key == "other")
        return [each.defer("down", retry_after) for each in messages if each.key != "other"]

    async with running(make_worker(queue, deliver, ordered=True)):
        await anyio.sleep(10)
    assert arrived == list(range(1000))


async def test_a_message_uses_no_try_for_an_earlier_one_of_its_key(queue):
    await queue.publish(range(5), "events", key="k")

    async def deliver(messages):
        return messages if messages[0].payload == 0 else []

    await drain(queue, deliver, ordered=True, tries=1)
    assert [payload for payload, _ in await failures(queue)] == [0]


async def test_a_worker_whose_lease_may_have_passed_on_makes_no_more_calls(queue, monkeypatch):
    await queue.publish(range(4), "events", key="k")
    calls = []

    async def deliver(messages):
        calls.append([message.payload for message in messages])
        if len(calls) == 1:
            await anyio.sleep(5)
            raise BatchTooLarge("no")  # which would have it send each half

    async def unreachable(*_, **__):
        raise QueueError("no answer")

    monkeypatch.setattr(queue, "extend", unreachable)
    async with running(make_worker(queue, deliver, ordered=True, lease=1, concurrency=1)):
        await anyio.sleep(2)
        await queue.acknowledge("events", await queue.lease("events", 4, per_key=4))
        await anyio.sleep(10)
    assert calls == [[0, 1, 2, 3]]


@asyncio_only
@pytest.mark.parametrize("aggregate", [False, True])
async def test_a_stream_that_throttles_and_fails_gets_each_key_in_order(queue, aggregate):
    kinesis, chance = SimulatedKinesis(2, limit="sliding"), random.Random(0)
    kinesis.entry_error = lambda *_: "InternalFailure" if chance.random() < 0.01 else None
    for number in range(3000):
        await queue.publish([b"%2000d" % number], "events", key=f"k{number % 200}")
    handler = KinesisHandler("stream", aggregate=aggregate, **kinesis.options)
    async with running(make_worker(queue, handler, ordered=True)):
        await until_it_is_empty(queue)
    assert kinesis.throttled
    assert sorted(kinesis.numbers(), key=lambda number: number % 200) == sorted(
        range(3000), key=lambda number: number % 200
    )


async def test_order_is_asked_for_by_channel(queue):
    ordered, unordered = FakeHandler(delay=10), FakeHandler(delay=10)
    worker = Worker(queue, WorkerSettings(batch_size=1, concurrency=10))
    worker.add_message_handler(ordered, "a", ordered=True)
    worker.add_message_handler(unordered)
    for channel in "ab":
        await queue.publish(range(3), channel, key="k")
    async with running(worker):
        await anyio.sleep(5)
        assert [await queue.length(each) for each in "ab"] == [Length(2, 1, 0), Length(0, 3, 0)]


async def test_a_queue_that_cannot_keep_order_is_refused_at_once(tmp_path, sink):
    queue = open_queue(f"file://{tmp_path}")
    with pytest.raises(Unsupported, match="cannot keep the order"):
        Worker(queue).add_message_handler(sink, ordered=True)
    with pytest.raises(Unsupported, match="cannot keep the order"):
        await make_worker(queue, sink, ordered=True).run()
