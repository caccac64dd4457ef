"""Failover and broadcast: one message, and several destinations."""

import gzip
import json
from datetime import date

import anyio
import pytest

from batchsender import (
    BufferFull,
    Codec,
    ConfigurationError,
    CustomMessageHandler,
    DestinationError,
    Failover,
    Format,
    GlobalMessageHandler,
    GzipCodec,
    InvalidMessage,
    JsonCodec,
    Message,
    MessageTooLarge,
    QueueMessageSender,
    RetryPolicy,
    SenderSettings,
)
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.handlers.rabbitmq import properties
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, make_sender, payloads

pytestmark = pytest.mark.anyio


class Reversed(Codec):
    def encode(self, payload, headers):
        return json.dumps(payload).encode()[::-1], Format("application/x-reversed")


class Unopenable(FakeHandler):
    is_down = True

    async def open(self):
        if self.is_down:
            raise ConnectionError("no route")
        await super().open()


@pytest.fixture
def spare():
    return FakeHandler()


async def produce(sender, numbers, key=None):
    for number in numbers:
        sender.enqueue(number, "events", key=key)
        await anyio.sleep(0.1)


OUTAGES = {
    "raises": lambda fake: fake.raise_error(times=None),
    "blames itself": lambda fake: fake.raise_error(DestinationError("down"), times=None),
    "returns them": lambda fake: fake.fail(*range(10, 1210), times=None),
    "hangs": lambda fake: fake.hang(times=None),
}


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("outage", OUTAGES)
async def test_traffic_moves_to_the_secondary_and_comes_back(sink, spare, outage, ordered):
    failover = Failover(sink, spare)
    async with make_sender(failover, ordered=ordered) as sender:
        await produce(sender, range(10))
        OUTAGES[outage](sink)
        await produce(sender, range(10, 55))
        assert not spare.payloads
        await produce(sender, range(55, 140))
        assert spare.payloads
        await produce(sender, range(140, 610))
        assert failover.is_failed_over
        assert len(spare.payloads) > 500
        sink.recover()
        await produce(sender, range(610, 1610))
        assert not failover.is_failed_over
    assert sink.payloads[-100:] == list(range(1510, 1610))
    assert sorted(sink.payloads + spare.payloads) == list(range(1610))
    assert (sender.sent_message_count, sender.failed_message_count) == (1610, 0)
    if ordered:
        assert spare.payloads == sorted(spare.payloads)


async def test_a_brief_failure_stays_with_the_primary(sink, spare):
    sink.raise_error(times=3)
    async with make_sender(Failover(sink, spare)) as sender:
        await produce(sender, range(100))
    assert (sorted(sink.payloads), spare.batches) == (list(range(100)), [])


async def test_a_slow_primary_is_not_a_failing_one(spare):
    slow = FakeHandler(delay=12)
    async with make_sender(Failover(slow, spare)) as sender:
        await produce(sender, range(600))
        assert await sender.wait_for_idle()
    assert not spare.batches


async def test_a_primary_that_is_down_gets_few_probes(sink, spare):
    sink.raise_error(times=None)
    async with make_sender(Failover(sink, spare)) as sender:
        await produce(sender, range(100))
        before = len(sink.batches)
        await produce(sender, range(1000))
    assert 10 <= len(sink.batches) - before <= 20
    assert {len(batch) for batch in sink.batches[before:]} == {1}


async def test_a_pause_of_the_primary_is_kept_and_does_not_hold_the_secondary(sink, spare):
    sink.raise_error(DestinationError("later", retry_after=60))
    async with make_sender(Failover(sink, spare)) as sender:
        watch = Stopwatch()
        await sender.send("first", "events")
        assert (spare.payloads, watch.seconds < 8) == (["first"], True)
        await produce(sender, range(500))
        assert len(sink.batches) == 1
        await produce(sender, range(100))
    assert sink.payloads[-1] == 99


async def test_what_the_primary_rejects_is_given_up(sink, spare, dead_letters):
    sink.reject("bad")
    async with make_sender(Failover(sink, spare, after=0), on_failure=dead_letters) as sender:
        sender.enqueue("bad", "events")
    assert (dead_letters.payloads, spare.batches) == (["bad"], [])


async def test_one_key_that_the_primary_cannot_route_is_no_outage(spare):
    async def route(messages, channel):
        return [message.defer("unroutable", 1) for message in messages]

    primary = CustomMessageHandler(route)
    primary.has_several_destinations = True
    async with make_sender(Failover(primary, spare), on_failure=FakeHandler()) as sender:
        await produce(sender, range(200))
    assert not spare.batches


async def test_a_probe_that_the_primary_rejects_brings_traffic_back(sink, spare, dead_letters):
    for fake in (sink, spare):
        fake.raise_error(times=None)
    async with make_sender(Failover(sink, spare), ordered=True, on_failure=dead_letters) as sender:
        sender.enqueue_many(["bad", "good"], "events")
        await anyio.sleep(60)
        sink.recover()
        sink.reject("bad")
        assert await sender.wait_for_idle(30)
    assert (sink.payloads, dead_letters.payloads) == (["good"], ["bad"])


async def test_a_failure_long_ago_does_not_keep_a_message_from_the_primary(sink, spare):
    sink.raise_error()
    retry = RetryPolicy(max_attempts=1)
    async with make_sender(Failover(sink, spare), retry=retry) as sender:
        sender.enqueue("lost", "events")
        await anyio.sleep(3600)
        await sender.send("later", "events")
    assert sink.payloads == ["later"]


async def test_no_message_passes_one_that_waits_for_the_primary_on_an_ordered_channel(sink, spare):
    spare.max_message_bytes = 1
    sink.raise_error(times=None)
    async with make_sender(Failover(sink, spare), ordered=True) as sender:
        sender.enqueue_many([b"0", b"too long", b"2"], "events")
        await anyio.sleep(60)
        sink.recover()
        assert await sender.wait_for_idle(30)
    assert (spare.payloads, sink.payloads) == ([b"0"], [b"too long", b"2"])


async def test_a_secondary_function_gets_the_type_that_it_asks_for():
    async def keep(messages: list[Message[date]]):
        kept.extend(payloads(messages))

    kept, primary = [], FakeHandler(codec=JsonCodec())
    primary.raise_error(times=None)
    async with make_sender(Failover(primary, GlobalMessageHandler(keep), after=0)) as sender:
        await sender.send(date(2026, 1, 2), "events")
    assert kept == [date(2026, 1, 2)]


async def test_nothing_is_lost_while_both_are_down(sink, spare):
    for fake in (sink, spare):
        fake.raise_error(times=None)
    async with make_sender(Failover(sink, spare)) as sender:
        await produce(sender, range(600))
        assert not sender.health().is_flowing
        sink.recover()
        assert await sender.wait_for_idle(20)
    assert sorted(sink.payloads) == list(range(600))


@pytest.mark.parametrize("down", [0, 1])
async def test_either_may_be_down_at_the_start(down):
    handlers = [FakeHandler(), FakeHandler()]
    handlers[down] = Unopenable()
    async with make_sender(Failover(*handlers)) as sender:
        with anyio.fail_after(11):
            await sender.send(1, "events")
    assert handlers[1 - down].payloads == [1]
    assert not any(handler.is_open for handler in handlers)


CODECS = [None, JsonCodec(), GzipCodec(), Reversed()]


@pytest.mark.parametrize("first", CODECS, ids=lambda codec: type(codec).__name__)
@pytest.mark.parametrize("second", CODECS, ids=lambda codec: type(codec).__name__)
async def test_each_gets_its_own_encoding_once(first, second):
    def encoded(codec, payload):
        return payload if codec is None else codec.encode(payload, None)[0]

    primary, secondary = FakeHandler(codec=first), FakeHandler(codec=second)
    async with make_sender(Failover(primary, secondary, after=0)) as sender:
        await sender.send({"n": 1}, "events")
        primary.raise_error(times=None)
        await sender.send({"n": 2}, "events", key="k", headers={"h": "v"})
    assert primary.payloads == [encoded(first, {"n": 1})]
    assert secondary.payloads == [encoded(second, {"n": 2})]
    assert (secondary.messages[0].key, secondary.messages[0].headers) == ("k", {"h": "v"})


async def test_the_secondary_gets_batches_within_its_own_limits(sink, spare):
    spare.max_batch_messages = 10
    sink.raise_error(times=None)
    spare.fail(25)
    async with make_sender(Failover(sink, spare, after=0)) as sender:
        sender.enqueue_many(range(95), "events")
    assert max(map(len, spare.batches)) == 10
    assert sorted(spare.payloads) == list(range(95))


async def test_a_message_that_the_secondary_cannot_take_waits_for_the_primary(sink, spare):
    sink.max_message_bytes, spare.max_message_bytes = 100, 10
    sink.raise_error(times=None)
    async with make_sender(Failover(sink, spare)) as sender:
        with pytest.raises(MessageTooLarge):
            sender.enqueue(b"x" * 101, "events")
        sender.enqueue_many([b"x" * 50, b"small"], "events")
        await anyio.sleep(600)
        sink.recover()
        assert await sender.wait_for_idle(20)
    assert (sink.payloads, spare.payloads) == ([b"x" * 50], [b"small"])


def test_wrong_arguments_are_named(sink, spare):
    with pytest.raises(ConfigurationError, match="same one"):
        Failover(sink, sink)
    with pytest.raises(ConfigurationError, match="after=-1"):
        Failover(sink, spare, after=-1)
    with pytest.raises(ConfigurationError, match="not a handler"):
        Failover(sink, print)


# Broadcast.


def two_channels(sink, other, **settings):
    sender = QueueMessageSender(SenderSettings(**settings))
    sender.add_message_handler(sink, "a")
    sender.add_message_handler(other, "b")
    return sender


async def test_a_broadcast_reaches_each_channel_once_in_its_own_encoding(sink):
    zipped = FakeHandler(codec=GzipCodec())
    async with two_channels(sink, zipped) as sender:
        sender.broadcast({"n": 1}, ["a", "b", "a"], key="k")
    assert payloads(sink.messages) == [{"n": 1}]
    assert [gzip.decompress(each) for each in zipped.payloads] == [b'{"n":1}']
    assert {message.key for message in sink.messages + zipped.messages} == {"k"}


@pytest.mark.parametrize("limit", [{"max_pending": 5}, {"max_total_pending": 6}])
def test_a_broadcast_that_one_channel_has_no_room_for_is_accepted_on_none(sink, spare, limit):
    sender = two_channels(sink, spare, **limit)
    for number in range(5):
        sender.enqueue(number, "b")
    with pytest.raises(BufferFull):
        sender.broadcast("x", ["a", "b"])
    assert sender.stats().channels["a"].pending == 0


def test_a_broadcast_that_one_handler_refuses_is_accepted_on_none(sink, spare):
    spare.max_message_bytes = 1
    sender = two_channels(sink, spare)
    with pytest.raises(MessageTooLarge):
        sender.broadcast("xx", ["a", "b"])
    assert sender.pending_message_count == 0


def test_a_broadcast_keeps_to_max_channels(sink):
    sender = make_sender(sink, max_channels=2)
    with pytest.raises(BufferFull, match="max_channels"):
        sender.broadcast("x", ["a", "b", "c"])
    sender.broadcast("x", ["a", "b"])


def test_a_broadcast_keeps_to_each_channels_type(sink):
    sender = make_sender(sink)
    dates = sender.channel("dates", date)
    sender.broadcast(date(2026, 1, 2), [dates, "log"])
    with pytest.raises(InvalidMessage, match="takes a date"):
        sender.broadcast("today", ["log", "dates"])
    assert sender.pending_message_count == 2


def test_amqp_properties_do_not_keep_a_broadcast_from_a_destination_with_no_headers(sink):
    sender = two_channels(sink, FakeHandler(like=KinesisHandler("clicks")))
    sender.broadcast(1, ["a", "b"], headers=properties(priority=3, expiration=60))
    with pytest.raises(InvalidMessage, match="no headers"):
        sender.broadcast(1, ["a", "b"], headers=properties(priority=3, headers={"own": "one"}))
    assert sender.pending_message_count == 2


@pytest.mark.parametrize("channels", ["ab", []])
def test_a_broadcast_needs_a_list_of_channels(sink, spare, channels):
    with pytest.raises(InvalidMessage, match="list of one or more"):
        two_channels(sink, spare).broadcast("x", channels)
