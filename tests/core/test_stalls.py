"""Waits with no timeout end, and flush does not call a loss a success."""

import math
import threading
from contextlib import suppress

import anyio
import pytest

from batchsender import (
    DeliveryFailed,
    DeliveryStalled,
    DestinationError,
    GlobalMessageHandler,
    QueueMessageSender,
    UndeliveredError,
)
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, let_it_run, make_sender, payloads, real_time, until

pytestmark = pytest.mark.anyio

both_waits = pytest.mark.parametrize(
    "wait", [QueueMessageSender.wait_for_idle, QueueMessageSender.flush]
)


async def down(messages, channel):
    raise ConnectionError("no route")


async def one_bad(messages, channel):
    if 1 in payloads(messages):
        raise ValueError("a constraint")
    return []


async def paused(messages, channel):
    raise DestinationError("come back tomorrow", retry_after=86400)


async def one_deferred(messages, channel):
    return [each.defer("tomorrow", 86400) for each in messages if each.payload == 1]


async def postponing(messages, channel):
    return [each.postpone() for each in messages]


async def slowly_postponing(messages, channel):
    await anyio.sleep(0.3)
    return [each.postpone() for each in messages]


async def slowly_down(messages, channel):
    await anyio.sleep(3)
    raise ConnectionError


async def hung(messages, channel):
    await anyio.sleep_forever()


@both_waits
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(
    ("ship", "within"),
    [
        (down, 11),
        (one_bad, 12),
        (paused, 11),
        (one_deferred, 11),
        (postponing, 11),
        (slowly_postponing, 12),
        (slowly_down, 20),
        (hung, 41),
    ],
)
async def test_a_bare_wait_raises_and_the_close_hands_back_the_rest(wait, ship, within, ordered):
    sender = make_sender(ship, ordered=ordered)
    await sender.start()
    sender.enqueue_many(range(3), "orders")
    watch = Stopwatch()
    with anyio.fail_after(within), pytest.raises(DeliveryStalled, match=r"math\.inf.*'orders'"):
        await wait(sender)
    assert watch.seconds >= 10
    assert sender.failed_message_count == 0
    with pytest.raises(UndeliveredError) as caught:
        await sender.aclose()
    assert 1 in payloads(caught.value.messages)
    assert len(caught.value.messages) + sender.sent_message_count == 3


async def test_an_outage_of_hundreds_of_channels_stalls_under_constant_traffic():
    async def produce():
        for number in range(10_000):
            sender.enqueue(number, f"channel-{number % 300}")
            await anyio.sleep(0.01)

    sender = make_sender(down, on_failure=FakeHandler())
    async with sender, anyio.create_task_group() as tasks:
        tasks.start_soon(produce)
        await let_it_run()
        with anyio.fail_after(12), pytest.raises(DeliveryStalled, match="no route"):
            await sender.wait_for_idle()
        tasks.cancel_scope.cancel()


async def test_after_a_stall_the_close_hands_back_even_what_it_gives_up(sink):
    sink.fail(1, times=None)
    sender = make_sender(sink)
    await sender.start()
    sender.enqueue(1, "orders")
    with pytest.raises(DeliveryStalled):
        await sender.wait_for_idle()
    sink.reject(1)
    with pytest.raises(UndeliveredError) as caught:
        await sender.aclose()
    assert payloads(caught.value.messages) == [1]


async def test_an_on_failure_that_is_down_stalls_a_wait(sink, dead_letters):
    sink.reject(1)
    dead_letters.raise_error(times=None)
    async with make_sender(sink, on_failure=dead_letters) as sender:
        sender.enqueue(1, "orders")
        with anyio.fail_after(11), pytest.raises(DeliveryStalled, match="on_failure says"):
            await sender.wait_for_idle()
        dead_letters.recover()
    assert dead_letters.payloads == [1]


async def test_later_traffic_on_another_channel_does_not_keep_a_flush_waiting(sink):
    async def produce():
        while True:
            await anyio.sleep(0.1)
            sender.enqueue(1, "healthy")

    sender = make_sender(down, on_failure=FakeHandler())
    sender.add_message_handler(sink, "healthy")
    async with sender, anyio.create_task_group() as tasks:
        tasks.start_soon(produce)
        sender.enqueue(1, "orders")
        with anyio.fail_after(11), pytest.raises(DeliveryStalled):
            await sender.flush()
        tasks.cancel_scope.cancel()


@real_time
async def test_a_wait_behind_threads_that_never_return_stalls(sink):
    let_go = threading.Event()
    stuck = GlobalMessageHandler(lambda messages: let_go.wait(20))
    sender = make_sender(stuck, max_concurrency=1, handler_timeout=0.05, shutdown_timeout=0.2)
    sender.add_message_handler(sink, "healthy")
    async with sender:
        sender.enqueue(1, "orders")
        await until(lambda: sender.stats().active_workers)
        sender.enqueue(2, "healthy")
        with anyio.fail_after(10), pytest.raises(DeliveryStalled):
            await sender.wait_for_idle()
        let_go.set()
        assert await sender.wait_for_idle(10)


@both_waits
async def test_an_infinite_timeout_outlasts_an_outage(wait):
    async def ship(messages, channel):
        return messages if watch.seconds < 600 else []

    watch = Stopwatch()
    async with make_sender(ship) as sender:
        sender.enqueue(1, "orders")
        assert await wait(sender, math.inf)


async def slow(messages, channel):
    await anyio.sleep(25)
    return []


async def slow_after_a_failure(messages, channel):
    return await slow(messages, channel) if messages[0].retry_count else messages


async def slow_to_fail_too(messages, channel):
    await anyio.sleep(12)
    return [] if messages[0].retry_count else messages


async def too_slow_for_a_batch(messages, channel):
    await anyio.sleep(0.5 * len(messages))
    return []


async def one_at_a_time(messages, channel):
    await anyio.sleep(4)
    return messages[1:]


@both_waits
@pytest.mark.parametrize(
    "ship", [slow, slow_after_a_failure, slow_to_fail_too, too_slow_for_a_batch, one_at_a_time]
)
async def test_a_destination_that_is_slow_but_works_is_no_stall(wait, ship):
    async with make_sender(ship) as sender:
        sender.enqueue_many(range(500 if ship is too_slow_for_a_batch else 20), "orders")
        assert await wait(sender)


@pytest.mark.parametrize("options", [{"linger": 100}, {"max_calls_per_second": 0.01}])
async def test_a_wait_that_the_user_asked_for_is_no_stall(sink, options):
    sender = QueueMessageSender()
    sender.add_message_handler(sink, requests_per_worker=2, **options)
    async with sender:
        sender.enqueue_many(range(3), "orders")
        assert await sender.wait_for_idle()


async def test_a_wait_that_begins_late_in_an_outage_still_gives_it_time(sink):
    sink.raise_error(times=None)
    async with make_sender(sink) as sender:
        sender.enqueue(1, "orders")
        await anyio.sleep(600)
        sink.recover()
        assert await sender.flush()


# Losses.


@pytest.mark.parametrize("is_lost_first", [False, True])
async def test_flush_reports_a_loss_once(sink, is_lost_first):
    sink.reject("bad")
    async with make_sender(sink) as sender:
        sender.enqueue_many(["good", "bad"], "orders")
        if is_lost_first:
            assert await sender.wait_for_idle()
        assert not await sender.flush()
        sender.enqueue("good", "orders")
        assert await sender.flush()


@pytest.mark.parametrize("policy", ["drop_oldest", "drop_newest"])
async def test_a_dropped_message_is_a_loss(sink, policy):
    async with make_sender(sink, max_pending=1, when_full=policy) as sender:
        sender.enqueue(1, "orders")
        sender.enqueue(2, "orders")
        assert not await sender.flush()


@pytest.mark.parametrize("is_taken", [False, True])
async def test_a_message_is_lost_only_if_on_failure_does_not_take_it(sink, dead_letters, is_taken):
    sink.reject(1)
    if not is_taken:
        dead_letters.reject(1)
    with suppress(UndeliveredError):
        async with make_sender(sink, on_failure=dead_letters) as sender:
            sender.enqueue(1, "orders")
            answer = await sender.flush()
    assert answer is is_taken


@real_time
@pytest.mark.parametrize("on_failure_rejects", [False, True])
async def test_what_a_spool_keeps_is_no_loss(sink, dead_letters, tmp_path, on_failure_rejects):
    sink.reject(1)
    dead_letters.reject(1)
    on_failure = dead_letters if on_failure_rejects else None
    async with make_sender(sink, spool=tmp_path / "spool.db", on_failure=on_failure) as sender:
        sender.enqueue(1, "orders")
        assert await sender.flush()


async def test_each_flush_that_waited_for_a_lost_message_reports_it():
    async def flush():
        answers.append(await sender.flush())

    sink, answers = FakeHandler(delay=1), []
    sink.reject("bad")
    async with make_sender(sink) as sender, anyio.create_task_group() as tasks:
        sender.enqueue("bad", "orders")
        tasks.start_soon(flush)
        tasks.start_soon(flush)
    assert answers == [False, False]


async def test_the_loss_of_a_later_message_is_for_the_next_flush(sink):
    async def lose_one():
        await let_it_run()
        with suppress(DeliveryFailed):
            await sender.send("bad", "quick")

    sink.reject("bad")
    sender = make_sender(FakeHandler(delay=1))
    sender.add_message_handler(sink, "quick")
    async with sender, anyio.create_task_group() as tasks:
        sender.enqueue("good", "slow")
        tasks.start_soon(lose_one)
        assert [await sender.flush(), await sender.flush()] == [True, False]


async def test_a_flush_that_is_cancelled_leaves_the_loss_to_the_next(sink):
    sink.reject("bad")
    sender = make_sender(FakeHandler(delay=1))
    sender.add_message_handler(sink, "quick")
    async with sender:
        sender.enqueue("bad", "quick")
        sender.enqueue("good", "slow")
        with anyio.move_on_after(0.5):
            await sender.flush()
        assert not await sender.flush()
