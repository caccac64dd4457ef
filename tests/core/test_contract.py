"""Whatever a built-in handler can say, a user's can, and a wrapper can pass on."""

import inspect

import anyio
import pytest

from batchsender import (
    ConfigurationError,
    GlobalMessageHandler,
    HandlerWrapper,
    JsonCodec,
    Message,
    MessageHandler,
    QueueMessageSender,
    RateLimiter,
    RetryPolicy,
)
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.jobs.routes import MessageRoute, Router
from batchsender.opentelemetry import TracedHandler
from batchsender.queues import Length, open_queue
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, asyncio_only, backends, make_sender, payloads
from ..support.simulated_kinesis import Limit, SimulatedKinesis

pytestmark = pytest.mark.anyio


class ByHand(MessageHandler):
    """Makes new messages for its inner handler, and trusts only what that returns."""

    codec = JsonCodec()

    def __init__(self, inner):
        self.inner = inner

    async def aclose(self):
        await self.inner.aclose()

    async def send_batch(self, messages, channel):
        originals = {Message(m.payload, channel, m.key, None, m.format): m for m in messages}
        return [originals[each] for each in await self.inner.send_batch(list(originals), channel)]


class Copying(HandlerWrapper):
    async def send_batch(self, messages, channel):
        originals = {message.copy(b" " + message.payload): message for message in messages}
        unsent = await super().send_batch(list(originals), channel)
        return [originals[copy].mark_like(copy) for copy in unsent]


@asyncio_only
@pytest.mark.parametrize("wrap", [ByHand, Copying, HandlerWrapper])
@pytest.mark.parametrize("aggregate", [False, True])
async def test_a_wrapper_around_throttled_kinesis_loses_nothing(wrap, aggregate):
    kinesis = SimulatedKinesis(limit="bucket", share=0.2 if aggregate else 1)
    handler = wrap(KinesisHandler("stream", aggregate=aggregate, **kinesis.options))
    async with make_sender(handler) as sender:
        sender.enqueue_many([b"%200d" % number for number in range(4000)], "clicks")
        assert await sender.wait_for_idle(60)
    assert kinesis.throttled
    assert sorted(kinesis.numbers()) == list(range(4000))


@asyncio_only
async def test_a_wrapper_that_passes_the_marks_on_keeps_the_pacing():
    kinesis = SimulatedKinesis(limit="bucket")
    async with make_sender(Copying(KinesisHandler("stream", **kinesis.options))) as sender:
        sender.enqueue_many(range(15_000), "clicks")
        assert await sender.wait_for_idle(16)
    assert kinesis.throttled / kinesis.offered < 0.1


async def test_a_router_returns_what_its_target_did_not_take(sink):
    sink.fail(1)
    async with make_sender(ByHand(Router([MessageRoute("r", "a", sink)]))) as sender:
        sender.enqueue_many([1, 2], "a")
    assert sink.payloads == [2, 1]


@pytest.mark.parametrize("wrap", [HandlerWrapper, lambda handler: handler])
async def test_a_message_that_is_only_marked_is_returned_too(wrap):
    async def mark(messages):
        messages[0].reject("no")
        return messages[2:]

    messages = [Message(number, "a") for number in range(3)]
    assert payloads(await wrap(GlobalMessageHandler(mark)).send_batch(messages, "a")) == [0, 2]


async def test_a_message_that_a_second_handler_takes_counts_as_sent(sink):
    class Fallback(HandlerWrapper):
        async def send_batch(self, messages, channel):
            return await spare.send_batch(await super().send_batch(messages, channel), channel)

    spare = FakeHandler()
    sink.reject(1)
    async with make_sender(Fallback(sink)) as sender:
        sender.enqueue_many([1, 2], "a")
    assert (sink.payloads, spare.payloads, sender.sent_message_count) == ([2], [1], 2)


async def test_a_wrapper_can_take_a_mark_back(sink):
    class Forgiving(HandlerWrapper):
        async def send_batch(self, messages, channel):
            for message in await super().send_batch(messages, channel):
                message.unmark()
            return []

    sink.fail(1)
    async with make_sender(Forgiving(sink)) as sender:
        sender.enqueue(1, "a")
    assert (sink.batches, sender.sent_message_count) == ([[1]], 1)


@backends("asyncio")
async def test_a_wrapper_forwards_every_member_of_the_contract():
    def recorder(name):
        return lambda self, *_: used.add(name) or []

    used = set()
    members = {name: each for name, each in vars(MessageHandler).items() if name[0] != "_"}
    methods = {name for name, each in members.items() if callable(each)}
    values = {name: 100 + number for number, name in enumerate(members.keys() - methods)}
    wrapper = HandlerWrapper(type("Inner", (), values | {n: recorder(n) for n in methods})())
    assert {name: getattr(wrapper, name) for name in values} == values
    for name in methods:
        method = getattr(wrapper, name)
        answer = method(*[[]] * len(inspect.signature(method).parameters))
        if inspect.iscoroutine(answer):
            await answer
    assert used == methods


async def test_a_subclass_can_replace_a_forwarded_limit(sink):
    class Small(HandlerWrapper):
        max_batch_messages = 2

    async with make_sender(Small(sink)) as sender:
        sender.enqueue_many(range(4), "a")
    assert sink.batches == [[0, 1], [2, 3]]


def test_only_a_handler_can_be_wrapped():
    with pytest.raises(ConfigurationError, match="not a handler"):
        HandlerWrapper(print)


@pytest.mark.parametrize("wrap", [HandlerWrapper, TracedHandler, Copying])
async def test_a_wrapped_queue_stores_dead_letters_as_failed(sink, wrap):
    sink.reject(1)
    async with open_queue("memory://") as queue:
        async with make_sender(sink, on_failure=wrap(queue)) as sender:
            sender.enqueue(1, "mail")
        assert await queue.length("mail") == Length(0, 0, 1)
        assert (await queue.peek("mail", "failed"))[0].last_error == "FakeHandler rejected it"


def test_a_wrapped_queue_is_still_refused_as_its_senders_spool(tmp_path):
    sender = QueueMessageSender(spool=tmp_path / "one.db")
    with pytest.raises(ConfigurationError, match="two files"):
        sender.add_message_handler(TracedHandler(open_queue(f"sqlite:///{tmp_path}/one.db")))


class Tenants(MessageHandler):
    """An API that allows each key 1,000 messages a second."""

    def __init__(self):
        self.limits, self.limiters = {}, {}
        self.taken = self.throttled = 0

    async def send_batch(self, messages, channel):
        await anyio.sleep(0.01)
        return [message for message in messages if not self._take(message)]

    def _take(self, message):
        key = message.key
        if key in self.limiters and not self.limiters[key].admit(message):
            return False
        if self.limits.setdefault(key, Limit("bucket")).admit(1, anyio.current_time()):
            self.taken += 1
            return True
        self.limiters.setdefault(key, RateLimiter(1000)).throttle(message, "slow down")
        self.throttled += 1
        return False


async def test_a_users_handler_can_pace_one_part_of_its_destination():
    api = Tenants()
    async with make_sender(api, retry=RetryPolicy(stuck_after=1)) as sender:
        watch = Stopwatch()
        for number in range(10_000):
            sender.enqueue(number, "calls", key="busy")
        await anyio.sleep(1)
        await sender.send(1, "calls", key="quiet")
        assert watch.seconds < 1.05
        assert await sender.wait_for_idle(10)
    assert (api.taken, api.throttled < 1000) == (10_001, True)


def test_a_limiters_rate_must_be_positive():
    with pytest.raises(ConfigurationError, match="above 0"):
        RateLimiter(0)
