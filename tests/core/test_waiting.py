"""put, send, flush and wait_for_idle."""

import asyncio
import itertools
import sys

import anyio
import pytest

from batchsender import BufferFull, DeliveryFailed, SenderClosed, WouldDeadlock
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, asyncio_only, let_it_run, make_sender
from ..support.virtual_time import run_repeatably

pytestmark = pytest.mark.anyio


async def test_put_waits_for_room(sink):
    sink.delay = 1
    async with make_sender(sink, max_pending=1) as sender:
        watch = Stopwatch()
        await sender.put(1, "orders")
        await sender.put(2, "orders")
        assert watch.seconds == pytest.approx(1)
    assert sink.payloads == [1, 2]


async def test_put_raises_buffer_full_on_timeout(sink):
    sink.delay = 5
    async with make_sender(sink, max_pending=1) as sender:
        await sender.put(1, "orders")
        watch = Stopwatch()
        with pytest.raises(BufferFull):
            await sender.put(2, "orders", timeout=2)
        assert watch.seconds == pytest.approx(2)
    assert (sink.payloads, sender.stats().refused) == ([1], 1)


async def test_put_waits_even_when_the_policy_is_to_drop(sink):
    async with make_sender(sink, max_pending=1, when_full="drop_oldest") as sender:
        for number in range(3):
            await sender.put(number, "orders")
    assert sink.payloads == [0, 1, 2]


@pytest.mark.parametrize("room", [1, 3, 50])
async def test_waiting_puts_are_served_in_order(sink, room):
    sink.delay = 1
    async with make_sender(sink, max_pending=room) as sender, anyio.create_task_group() as tasks:
        sender.enqueue_many([-1] * room, "orders")
        for number in range(20):
            tasks.start_soon(sender.put, number, "orders")
            await let_it_run()
    assert [n for batch in sink.batches for n in batch] == [-1] * room + list(range(20))


@pytest.mark.parametrize(
    ("limit", "channel"), [("max_pending_bytes", "orders"), ("max_total_bytes", "another")]
)
async def test_enqueue_does_not_overtake_a_waiting_put(sink, limit, channel):
    sink.delay = 1
    async with make_sender(sink, **{limit: 10}) as sender, anyio.create_task_group() as tasks:
        sender.enqueue("123456", "orders")
        tasks.start_soon(sender.put, "abcdef", "orders")
        await let_it_run()
        with pytest.raises(BufferFull, match="waiting"):
            sender.enqueue("x", channel)
    assert sink.payloads == ["123456", "abcdef"]


async def test_a_put_that_gives_up_lets_the_next_one_in(sink):
    async def put_large():
        with pytest.raises(BufferFull):
            await sender.put("abcdef", "orders", timeout=1)

    sink.hang()
    async with (
        make_sender(sink, max_pending_bytes=10) as sender,
        anyio.create_task_group() as tasks,
    ):
        sender.enqueue("123456", "orders")
        tasks.start_soon(put_large)
        await let_it_run()
        await sender.put("x", "orders", timeout=1.5)
        sink.recover()
    assert sorted(sink.payloads) == ["123456", "x"]


async def test_a_put_in_a_cancelled_scope_accepts_nothing(sink):
    async with make_sender(sink) as sender:
        with anyio.CancelScope() as scope:
            scope.cancel()
            await sender.put(1, "orders")
    assert sender.stats().enqueued == 0


@asyncio_only
@pytest.mark.parametrize("turns", range(12))
async def test_a_put_cancelled_at_any_moment_either_returned_or_accepted_nothing(sink, turns):
    sink.hang()
    async with make_sender(sink, max_pending=1) as sender:
        sender.enqueue("first", "orders")
        put = asyncio.create_task(sender.put("second", "orders"))
        await let_it_run()
        sink.recover()
        for _ in range(turns):
            await asyncio.sleep(0)
        put.cancel()
        await asyncio.wait([put])
    assert sink.payloads == (["first"] if put.cancelled() else ["first", "second"])
    assert sender.stats().enqueued == len(sink.payloads)


async def test_a_tight_loop_of_puts_lets_the_sender_run(sink):
    async with make_sender(sink) as sender:
        for number in range(20_000):
            await sender.put(number, "orders")
        assert len(sink.messages) > 10_000
    assert sink.payloads == list(range(20_000))


async def test_closing_turns_waiting_puts_away(sink):
    async def put():
        with pytest.raises(SenderClosed):
            await sender.put(2, "orders")

    sink.delay = 1
    async with anyio.create_task_group() as tasks, make_sender(sink, max_pending=1) as sender:
        sender.enqueue(1, "orders")
        tasks.start_soon(put)
        await let_it_run()
    assert sink.payloads == [1]


async def test_send_returns_once_its_message_is_confirmed(sink):
    sink.fail("a", times=2)
    sink.fail("other", times=None)
    async with make_sender(sink) as sender:
        sender.enqueue("other", "orders")
        await sender.send("a", "orders")
        assert sink.payloads == ["a"]
        sink.recover()


async def test_send_raises_when_its_message_is_given_up(sink):
    sink.reject("a")
    async with make_sender(sink) as sender:
        with pytest.raises(DeliveryFailed, match="rejected") as raised:
            await sender.send("a", "orders")
    assert raised.value.message.payload == "a"


@asyncio_only
async def test_cancelling_one_send_changes_nothing_for_the_others(sink):
    sink.delay = 1
    async with make_sender(sink) as sender:
        sends = [asyncio.create_task(sender.send(number, "orders")) for number in range(10)]
        await anyio.sleep(0.5)
        sends.pop(3).cancel()
        sends += [asyncio.create_task(sender.send(number, "orders")) for number in range(10, 20)]
        assert await asyncio.gather(*sends) == [None] * 19
    assert sink.batches == [list(range(10)), list(range(10, 20))]


async def test_wait_for_idle_covers_retries_and_is_false_on_timeout(sink):
    sink.fail("a", times=None)
    async with make_sender(sink) as sender:
        sender.enqueue("a", "orders")
        assert await sender.wait_for_idle(60) is False
        sink.recover()
        assert await sender.wait_for_idle(60) is True
        assert sink.payloads == ["a"]


async def test_idle_means_settled_and_handed_to_on_failure(sink):
    sink.reject("a")
    slow_dead_letters = FakeHandler(delay=3)
    async with make_sender(sink, on_failure=slow_dead_letters) as sender:
        sender.enqueue("a", "orders")
        assert await sender.wait_for_idle()
        assert (sender.failed_message_count, slow_dead_letters.payloads) == (1, ["a"])


async def test_flush_ends_under_constant_traffic(sink):
    async def traffic():
        while True:
            sender.enqueue("later", "orders")
            await anyio.sleep(0.05)

    sink.delay = 1
    sink.fail("early", times=2)
    async with make_sender(sink) as sender, anyio.create_task_group() as tasks:
        sender.enqueue("early", "orders")
        tasks.start_soon(traffic)
        assert await sender.flush(60)
        assert "early" in sink.payloads
        assert not await sender.wait_for_idle(60)
        tasks.cancel_scope.cancel()


async def test_later_messages_do_not_end_a_flush(sink):
    async def send_later():
        await let_it_run()
        for number in range(20):
            sender.enqueue(number, "orders")

    sink.fail("early", times=None)
    async with make_sender(sink) as sender, anyio.create_task_group() as tasks:
        sender.enqueue("early", "orders")
        tasks.start_soon(send_later)
        assert not await sender.flush(5)
        sink.recover()


WAITS = {
    "send": lambda sender: sender.send(2, "orders"),
    "put": lambda sender: sender.put(2, "orders"),
    "flush": lambda sender: sender.flush(),
    "wait_for_idle": lambda sender: sender.wait_for_idle(),
}


@pytest.mark.parametrize("call", WAITS)
async def test_waiting_on_a_sender_that_is_not_started_raises(sink, call):
    sender = make_sender(sink, max_pending=1)
    sender.enqueue(1, "orders")
    with pytest.raises(WouldDeadlock, match="start"):
        await WAITS[call](sender)
    assert sender.stats().enqueued == 1


async def test_an_empty_sender_is_idle_even_if_not_started(sink):
    assert await make_sender(sink).wait_for_idle()


@pytest.mark.parametrize("call", [*WAITS, "aclose"])
async def test_waiting_in_the_senders_own_handler_raises(call):
    errors = []

    async def handler(messages, channel):
        try:
            await WAITS.get(call, lambda sender: sender.aclose())(sender)
        except WouldDeadlock as error:
            errors.append(error)
        return []

    async with make_sender(handler, max_pending=1) as sender:
        await sender.send(1, "orders")
    assert len(errors) == 1


async def test_a_handler_may_enqueue_to_its_own_sender_and_wait_on_another(sink):
    async def relay(messages, channel):
        if channel == "first":
            sender.enqueue("again", "second")
        else:
            await other.send(messages[0].payload, "out")
        return []

    async with make_sender(sink) as other, make_sender(relay) as sender:
        sender.enqueue(1, "first")
        await sender.wait_for_idle()
        assert sink.payloads == ["again"]


async def test_put_blocking_on_the_loops_thread_raises(sink):
    async with make_sender(sink) as sender:
        with pytest.raises(WouldDeadlock, match="await put"):
            sender.put_blocking(1, "orders")


def calls_made_by(main):
    """A measure of work that no other load on the machine can change."""
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        run_repeatably(main)
    finally:
        sys.setprofile(None)
    return next(counter)


async def put_on_many_channels(count):
    async with make_sender(FakeHandler(delay=0.01), max_total_bytes=5000) as sender:
        await asyncio.gather(*(sender.put(b"x" * 1000, f"channel-{n}") for n in range(count)))


async def flush_after_each_message(count):
    async def enqueue_and_flush(number):
        sender.enqueue(number, f"channel-{number}")
        await sender.flush()

    async with make_sender(FakeHandler(delay=0.01), linger=1) as sender:
        await asyncio.gather(*map(enqueue_and_flush, range(count)))


@pytest.mark.parametrize("work", [put_on_many_channels, flush_after_each_message])
def test_waiting_costs_linear_time(work):
    assert calls_made_by(work(800)) < 4.4 * calls_made_by(work(200))
