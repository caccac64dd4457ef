import gc
import tracemalloc
from contextlib import suppress

import anyio
import pytest

from batchsender import BufferFull, MessageTooLarge
from batchsender.testing import FakeHandler

from ..support.helpers import asyncio_only, let_it_run, make_sender, until

pytestmark = pytest.mark.anyio


def fill(sender, payload, channel="orders"):
    accepted = 0
    with suppress(BufferFull):
        while True:
            sender.enqueue(payload, channel)
            accepted += 1
    return accepted


@pytest.mark.parametrize("limit", [1, 2, 499, 500, 1234])
def test_a_channel_holds_exactly_max_pending(sink, limit):
    sender = make_sender(sink, max_pending=limit)
    assert fill(sender, "x") == limit
    assert sender.stats().refused == 1


@pytest.mark.parametrize("payload", [b"x" * 100, "x" * 100, bytearray(100)])
def test_bytes_and_text_count_their_length(sink, payload):
    sender = make_sender(sink, max_pending_bytes=100_050)
    assert fill(sender, payload) == 1000
    assert sender.stats().pending_bytes == 100_000


def test_room_that_one_channel_has_not_used_is_there_for_another(sink):
    sender = make_sender(sink, max_total_bytes=1_000_000)
    for number in range(50):
        sender.enqueue(b"x" * 100, f"quiet-{number}")
    assert fill(sender, b"x" * 100) == 10_000 - 50


def test_the_error_names_the_limit_and_the_remedy(sink):
    sender = make_sender(sink, max_pending=1)
    sender.enqueue(1, "orders")
    with pytest.raises(BufferFull, match=r"'orders'.*max_pending=1.*put\(\)"):
        sender.enqueue(2, "orders")


async def test_messages_in_flight_and_waiting_to_retry_take_room(sink):
    sink.fail("retrying", times=None)
    async with make_sender(sink, max_pending=2) as sender:
        sender.enqueue("retrying", "orders")
        await let_it_run()
        sink.hang()
        sender.enqueue("in flight", "orders")
        await let_it_run()
        assert fill(sender, "x") == 0
        sink.recover()


def test_bulk_overflow_accepts_none(sink):
    sender = make_sender(sink, max_pending=100)
    with pytest.raises(BufferFull):
        sender.enqueue_many(range(101), "orders")
    assert (sender.stats().enqueued, sender.stats().refused) == (0, 101)
    sender.enqueue_many(range(100), "orders")


async def test_one_oversize_message_raises_and_the_others_arrive(sink):
    sink.max_message_bytes = 10
    async with make_sender(sink) as sender:
        sender.enqueue("small", "orders")
        with pytest.raises(MessageTooLarge, match=r"11 bytes.*at most 10"):
            sender.enqueue("x" * 11, "orders")
        sender.enqueue("x" * 10, "orders")
    assert sink.payloads == ["small", "x" * 10]


async def test_a_message_that_could_never_fit_does_not_wait(sink):
    async with make_sender(sink, max_pending_bytes=10) as sender:
        with pytest.raises(MessageTooLarge, match="max_pending_bytes"):
            await sender.put("x" * 11, "orders")


async def test_at_the_channel_limit_idle_channels_are_forgotten_but_not_the_totals(sink):
    async with make_sender(sink, max_channels=2) as sender:
        for number in range(10):
            await sender.send(number, f"channel-{number}")
        stats = sender.stats()
    assert set(stats.channels) == {"channel-8", "channel-9"}
    assert stats.sent == 10


def test_at_the_channel_limit_with_none_idle_a_new_channel_is_refused(sink):
    sender = make_sender(sink, max_channels=2)
    sender.enqueue(1, "a")
    sender.enqueue(2, "b")
    with pytest.raises(BufferFull, match="max_channels"):
        sender.enqueue(3, "c")
    assert sender.stats().refused == 1


@pytest.mark.parametrize(
    ("policy", "kept", "dropped"),
    [("drop_newest", [0, 1, 2], [3, 4]), ("drop_oldest", [2, 3, 4], [0, 1])],
)
async def test_dropped_messages_are_counted_and_passed_on(
    sink, dead_letters, policy, kept, dropped
):
    sender = make_sender(sink, on_failure=dead_letters, max_pending=3, when_full=policy)
    for number in range(5):
        sender.enqueue(number, "orders")
    await sender.aclose()
    assert (sink.payloads, dead_letters.payloads) == (kept, dropped)
    assert (sender.stats().enqueued, sender.stats().failed) == (5, 2)
    assert "buffer was full" in dead_letters.messages[0].last_error


@pytest.mark.parametrize("ordered", [False, True])
async def test_drop_oldest_reaches_messages_that_wait_to_retry(sink, dead_letters, ordered):
    sink.raise_error(times=None)
    options = {"max_pending": 3, "when_full": "drop_oldest", "ordered": ordered}
    async with make_sender(sink, on_failure=dead_letters, **options) as sender:
        sender.enqueue_many([0, 1, 2], "orders")
        await let_it_run()
        sender.enqueue_many([3, 4, 5], "orders")
        sink.recover()
    assert (sorted(sink.payloads), dead_letters.payloads) == ([3, 4, 5], [0, 1, 2])


async def test_drop_oldest_cannot_take_a_message_in_flight(sink, dead_letters):
    sink.delay = 1
    options = {"max_pending": 1, "when_full": "drop_oldest"}
    async with make_sender(sink, on_failure=dead_letters, **options) as sender:
        sender.enqueue("in flight", "orders")
        await let_it_run()
        sender.enqueue("new", "orders")
    assert (sink.payloads, dead_letters.payloads) == (["in flight"], ["new"])


async def test_a_batch_that_is_dropped_while_its_probe_runs_frees_its_room(sink, dead_letters):
    sink.delay = 1
    sink.raise_error(ValueError(), times=2)  # The batch, and then its probe.
    options = {"max_pending": 4, "when_full": "drop_oldest"}
    async with make_sender(sink, on_failure=dead_letters, **options) as sender:
        sender.enqueue_many(["a", "b", "c", "d"], "orders")
        await until(lambda: ["a"] in sink.batches)
        sender.enqueue_many(["e", "f", "g"], "orders")
        await sender.wait_for_idle()
        assert (sorted(sink.payloads), dead_letters.payloads) == (list("aefg"), list("bcd"))
        assert sender.stats().pending_bytes == 0


def test_dropping_stops_when_on_failure_falls_behind(sink, dead_letters):
    options = {"max_pending": 1, "max_total_bytes": 1000, "when_full": "drop_newest"}
    sender = make_sender(sink, on_failure=dead_letters, **options)
    assert fill(sender, b"x" * 100) == 1 + 10


@asyncio_only
async def test_a_dead_destination_keeps_memory_near_the_byte_limit():
    async def dead(messages, channel):
        raise ConnectionError

    sender = make_sender(dead, on_failure=FakeHandler(), shutdown_timeout=0)
    async with sender:
        tracemalloc.start()
        for number in range(100_000):
            with suppress(BufferFull):
                sender.enqueue(bytes(100_000), "orders")
            if number % 1000 == 0:
                await anyio.sleep(1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        stats = sender.stats()
    assert peak < 1.1 * sender.settings.max_pending_bytes
    assert (stats.pending, stats.refused) == (671, 100_000 - 671)


@asyncio_only
async def test_short_lived_channels_leave_nothing_behind():
    """The upkeep benchmark runs the same with a million channels."""

    async def discard(messages, channel):
        return []

    async def send_round(names):
        for name in names:
            for number in range(5):
                await sender.put(number, f"channel-{name}")
            if name % 50 == 0:
                await sender.flush()
        await sender.flush()
        gc.collect()
        return len(gc.get_objects())

    async with make_sender(discard, max_channels=200) as sender:
        early = await send_round(range(1000))
        late = await send_round(range(1000, 11_000))
        stats = sender.stats()
    assert late - early < 100
    assert (stats.sent, len(stats.channels), len(stats.series)) == (55_000, 200, 101)
