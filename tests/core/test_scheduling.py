from collections import Counter

import anyio
import pytest

from batchsender import (
    BufferFull,
    ChannelSpecificMessageHandler,
    ConfigurationError,
    DestinationError,
    RetryPolicy,
)
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, let_it_run, make_sender

pytestmark = pytest.mark.anyio


class Timed:
    """A handler whose calls take a set time for each channel, and that adds up that time."""

    def __init__(self, **seconds):
        self.seconds = seconds
        self.used = Counter()
        self.running = self.most_running = 0

    async def __call__(self, messages, channel):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await anyio.sleep(self.seconds.get(channel, 1))
        finally:
            self.running -= 1
        self.used[channel] += self.seconds.get(channel, 1)
        return []


def backlogged(handler, *channels, **settings):
    options = {"requests_per_worker": 1, "shutdown_timeout": 0, **settings}
    sender = make_sender(handler, on_failure=FakeHandler(), **options)
    for channel in channels:
        sender.enqueue_many(range(3000), channel)
    return sender


async def test_an_idle_channel_sends_at_once(sink):
    async with make_sender(sink) as sender:
        watch = Stopwatch()
        await sender.send(1, "orders")
        assert watch.seconds == 0


async def test_messages_gather_behind_a_call_for_100_ms(sink):
    sink.delay = 1
    async with make_sender(sink) as sender:
        for number in range(4):
            sender.enqueue(number, "orders")
            await anyio.sleep(0.03)
        assert sink.batches == [[0]]
        await anyio.sleep(0.02)
        assert sink.batches == [[0], [1, 2, 3]]


async def test_partial_batches_start_an_interval_apart(sink):
    async with make_sender(sink) as sender:
        for number in range(7):
            sender.enqueue(number, "orders")
            await anyio.sleep(0.003)
        assert sink.batches == [[0], [1, 2, 3], [4, 5, 6]]


async def test_a_full_batch_does_not_wait_for_the_interval(sink):
    async with make_sender(sink, requests_per_worker=50) as sender:
        await sender.send("first", "orders")
        for number in range(50):
            sender.enqueue(number, "orders")
        await let_it_run()
        assert list(map(len, sink.batches)) == [1, 50]


@pytest.mark.parametrize(
    "event",
    [
        lambda sender: sender.send("x", "orders"),
        lambda sender: sender.flush(),
        lambda sender: sender.wait_for_idle(),
        lambda sender: sender.aclose(),
    ],
)
async def test_what_ends_the_interval(sink, event):
    async with make_sender(sink, min_batch_interval=5) as sender:
        await sender.send("first", "orders")
        sender.enqueue("a", "orders")
        await let_it_run()
        assert sink.payloads == ["first"]
        watch = Stopwatch()
        await event(sender)
        assert "a" in sink.payloads
        assert watch.seconds < 0.01


async def test_the_interval_does_not_slow_a_key_that_moves_one_message_a_call(sink):
    sink.ordering = "one_per_key"
    async with make_sender(sink, ordered=True) as sender:
        sender.enqueue_many(range(100), "orders")
        await let_it_run()
        assert len(sink.batches) == 100


@pytest.mark.parametrize("limit", ["max_batch_messages", "max_batch_bytes"])
async def test_a_full_batch_gets_a_further_worker_at_once(sink, limit):
    sink.delay = 1
    setattr(sink, limit, 30)
    async with make_sender(sink) as sender:
        for _ in range(31):
            sender.enqueue("x", "orders")
            await let_it_run()
        assert list(map(len, sink.batches)) == [1, 30]


async def test_batches_start_in_order_within_every_limit(sink):
    sink.max_batch_bytes = 10
    sender = make_sender(sink, requests_per_worker=3)
    sender.enqueue_many(["a", "b", "c", "d", "eeeeeeeee", "ff", "gggggggggg", "h"], "orders")
    await sender.aclose()
    assert sink.batches == [["a", "b", "c"], ["d", "e" * 9], ["ff"], ["g" * 10], ["h"]]


async def test_a_batch_never_mixes_channels():
    seen = []

    async def handler(messages, channel):
        seen.append((channel, {message.channel for message in messages}))
        return []

    async with make_sender(handler) as sender:
        for number in range(100):
            sender.enqueue(number, "ab"[number % 2])
    assert sorted(seen) == [("a", {"a"}), ("b", {"b"})]


@pytest.mark.parametrize("channels", ["a", "ab", "abcdefghijklmnop"])
@pytest.mark.parametrize("slots", [1, 2, 8])
async def test_every_slot_is_used_and_no_more(slots, channels):
    handler = Timed()
    async with backlogged(handler, *channels, max_concurrency=slots):
        await anyio.sleep(5)
    assert handler.most_running == slots


async def test_linger_waits_for_a_fuller_batch(sink):
    async with make_sender(sink, linger=5) as sender:
        watch = Stopwatch()
        sender.enqueue(1, "orders")
        await anyio.sleep(4)
        sender.enqueue(2, "orders")
        await sender.wait_for_idle()
        assert (sink.batches, watch.seconds) == ([[1, 2]], pytest.approx(5))


async def overflow(sender):
    with pytest.raises(BufferFull):
        sender.enqueue("x" * 100, "orders")


async def overflow_the_sender(sender):
    with pytest.raises(BufferFull):
        sender.enqueue("x" * 100, "another")


async def add_nineteen(sender):
    for _ in range(19):
        sender.enqueue("x", "orders")


@pytest.mark.parametrize(
    ("settings", "event"),
    [
        ({"requests_per_worker": 20}, add_nineteen),
        ({"max_pending": 20}, add_nineteen),
        ({"max_pending_bytes": 100}, overflow),
        ({"max_total_bytes": 100}, overflow_the_sender),
        ({"max_pending_bytes": 100}, lambda sender: sender.put("x" * 100, "orders")),
        ({"max_total_bytes": 100}, lambda sender: sender.put("x" * 100, "another")),
        ({}, lambda sender: sender.flush()),
        ({}, lambda sender: sender.send("x", "orders")),
        ({}, lambda sender: sender.aclose()),
    ],
)
async def test_what_ends_a_linger(sink, settings, event):
    async with make_sender(sink, linger=60, **settings) as sender:
        watch = Stopwatch()
        sender.enqueue("a", "orders")
        await let_it_run()
        assert sink.batches == []
        await event(sender)
        await let_it_run()
        assert "a" in sink.payloads
        assert watch.seconds < 0.01


async def test_a_flush_does_not_end_the_linger_of_later_messages(sink):
    async with make_sender(sink, linger=60) as sender:
        sender.enqueue(1, "orders")
        await sender.flush()
        sender.enqueue(2, "orders")
        await anyio.sleep(59)
        assert sink.payloads == [1]


@pytest.mark.parametrize("slots", [1, 2, 8])
@pytest.mark.parametrize(("heavy_call", "light_call"), [(1, 1), (0.2, 2), (2, 0.2)])
async def test_weight_is_a_share_of_worker_time(slots, heavy_call, light_call):
    handler = Timed(heavy=heavy_call, light=light_call)
    sender = backlogged(handler, "heavy", "light", max_concurrency=slots)
    sender.set_channel_weight("heavy", 3)
    async with sender:
        await anyio.sleep(600 / slots)
    assert handler.used["heavy"] / handler.used["light"] == pytest.approx(3, rel=0.1)


async def test_a_weight_can_change_while_running():
    handler = Timed()
    async with backlogged(handler, "a", "b", max_concurrency=2) as sender:
        await anyio.sleep(100)
        handler.used.clear()
        sender.set_channel_weight("b", 4)
        await anyio.sleep(100)
    assert handler.used["b"] / handler.used["a"] == pytest.approx(4, rel=0.1)


async def test_a_forgotten_channel_keeps_its_weight():
    handler = Timed()
    async with backlogged(handler, max_concurrency=1, max_channels=2) as sender:
        sender.set_channel_weight("a", 3)
        for channel in "axy":
            await sender.send(1, channel)
        assert "a" not in sender.stats().channels
        handler.used.clear()
        for channel in "ab":
            sender.enqueue_many(range(500), channel)
        await anyio.sleep(200)
    assert handler.used["a"] / handler.used["b"] == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), "3"])
def test_a_weight_must_be_a_positive_number(sink, weight):
    with pytest.raises(ConfigurationError, match="weight"):
        make_sender(sink).set_channel_weight("a", weight)


async def test_an_idle_channel_banks_no_credit():
    handler = Timed()
    async with backlogged(handler, "busy", max_concurrency=1) as sender:
        await sender.send(0, "late")
        await anyio.sleep(500)
        handler.used.clear()
        sender.enqueue_many(range(500), "late")
        await anyio.sleep(40)
    assert handler.used["busy"] == pytest.approx(20, abs=2)


async def test_a_stream_of_new_channels_does_not_starve_an_old_one():
    handler = Timed()
    async with backlogged(handler, "old", max_concurrency=1) as sender:
        for number in range(0, 200, 2):
            sender.enqueue(0, f"new-{number}")
            sender.enqueue(0, f"new-{number + 1}")
            await anyio.sleep(2)
    assert handler.used["old"] >= 10


@pytest.mark.parametrize("limit", [{"max_calls_per_second": 0.5}, {"max_concurrency": 1}])
async def test_weights_hold_on_a_limited_destination_beside_a_busy_one(limit):
    limited = Timed()
    sender = backlogged(Timed(), "neighbour")
    handler = ChannelSpecificMessageHandler(limited.__call__)
    for channel, weight in [("heavy", 9), ("light", 1)]:
        sender.add_message_handler(handler, channel, **limit)
        sender.set_channel_weight(channel, weight)
        sender.enqueue_many(range(1000), channel)
    async with sender:
        await anyio.sleep(100)
    assert limited.used["light"] / limited.used.total() == pytest.approx(0.1, abs=0.03)


async def test_channels_are_equal_again_after_a_restart():
    handler = Timed()
    sender = backlogged(handler)
    async with sender:
        sender.enqueue_many(range(500), "early")
        await sender.wait_for_idle()
    handler.used.clear()
    async with sender:
        for channel in ["early", "late"]:
            sender.enqueue_many(range(500), channel)
        await anyio.sleep(20)
    assert handler.used["early"] == pytest.approx(handler.used["late"], abs=8)


async def test_a_channel_that_max_age_emptied_during_a_pause_works_after_a_restart(sink):
    sink.delay = 2
    sink.raise_error(DestinationError("429", retry_after=30))
    sender = backlogged(sink, retry=RetryPolicy(max_age=1))
    async with sender:
        sender.enqueue("old", "orders")
        await anyio.sleep(5)
    sink.delay = 0
    async with sender:
        await sender.send("new", "orders")
    assert sink.payloads == ["new"]


async def test_a_dead_neighbour_leaves_a_channel_its_room_and_a_slot(sink):
    dead = FakeHandler()
    dead.hang(times=None)
    sender = backlogged(dead, max_pending=1000)
    sender.add_message_handler(sink, channel="healthy")
    async with sender:
        sender.enqueue_many(range(1000), "dead")
        await anyio.sleep(1)
        assert len(dead.batches) == 7
        watch = Stopwatch()
        sender.enqueue_many(range(1000), "healthy")
        await sender.send("last", "healthy")
        assert (len(sink.messages), watch.seconds) == (1001, 0)


async def test_handler_timeout_bounds_the_wait_behind_hung_channels(sink):
    dead = FakeHandler()
    dead.hang(times=None)
    async with backlogged(dead, "a", "b", max_concurrency=2, handler_timeout=5) as sender:
        await let_it_run()
        sender.add_message_handler(sink, channel="healthy")
        watch = Stopwatch()
        await sender.send(1, "healthy")
        assert watch.seconds <= 5
