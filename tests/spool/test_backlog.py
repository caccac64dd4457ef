"""A backlog that is larger than memory."""

import asyncio
import random
import threading
import tracemalloc

import anyio
import pytest

from batchsender import BufferFull, MessageTooLarge
from batchsender.testing import FakeHandler

from ..support.helpers import make_sender, real_time, until
from .support import QUICK, count_rows, leave_behind, outage, query, what_a_new_start_sends

pytestmark = pytest.mark.anyio

MIB = 1024 * 1024


def size_on_disk(spool):
    return sum(file.stat().st_size for file in spool.parent.iterdir())


@real_time
async def test_a_backlog_past_max_pending_arrives_whole_and_in_order(spool):
    sink = outage()
    async with make_sender(sink, spool=spool, ordered=True, max_pending=700, retry=QUICK) as sender:
        for number in range(10_000):
            sender.enqueue(number, "events")
        await until(lambda: count_rows(spool) == 10_000)
        assert sender.pending_message_count == 10_000
        sink.recover()
        for number in range(10_000, 11_000):
            sender.enqueue(number, "events")
        assert await sender.wait_for_idle(timeout=30)
    assert sink.payloads == list(range(11_000))


async def test_the_backlog_is_not_held_in_memory(spool):
    async def down(messages, channel):
        raise ConnectionError

    tracemalloc.start()
    try:
        async with make_sender(down, spool=spool, max_pending_bytes=MIB) as sender:
            for number in range(300):
                await sender.put(b"%-100000d" % number, "events")
            await until(lambda: tracemalloc.get_traced_memory()[0] < 5 * MIB)
            assert sender.stats().pending_bytes == 300 * 100_000
    finally:
        tracemalloc.stop()


async def test_a_full_spool_refuses_and_takes_more_once_it_drains(spool):
    sink, accepted = outage(), 0
    async with make_sender(sink, spool=spool, max_spool_bytes=2 * MIB, retry=QUICK) as sender:
        with pytest.raises(BufferFull, match="max_spool_bytes=2097152"):
            for _ in range(10_000):
                sender.enqueue(b"x" * 1000, "events")
                accepted += 1
        assert 1.2 * MIB < accepted * 1000 < 2 * MIB
        await until(lambda: count_rows(spool) == accepted)
        with pytest.raises(BufferFull):
            await sender.put(b"y" * 500_000, "events", timeout=0.05)
        sink.recover()
        await sender.send(b"y" * 500_000, "events", timeout=20)
    assert len(sink.payloads) == accepted + 1


async def test_a_message_that_could_never_fit_is_refused_at_once(spool, sink):
    sender = make_sender(sink, spool=spool, max_spool_bytes=MIB)
    with pytest.raises(MessageTooLarge, match="max_spool_bytes"):
        await sender.put({"text": "x" * MIB}, "events")


async def test_the_file_shrinks_once_it_is_drained(spool, sink):
    await leave_behind(spool, [b"x" * 1000] * 10_000)
    assert size_on_disk(spool) > 10_000_000
    async with make_sender(sink, spool=spool):
        await until(lambda: size_on_disk(spool) < 200_000)
    assert len(sink.payloads) == 10_000


async def test_flush_covers_what_is_on_disk_and_nothing_later(spool):
    sink = FakeHandler(delay=0.005)
    sink.fail("later", times=None)
    async with make_sender(sink, spool=spool, max_pending=50, shutdown_timeout=0) as sender:
        for number in range(1000):
            sender.enqueue(number, "events")
        flushing = asyncio.create_task(sender.flush(timeout=30))
        await anyio.lowlevel.checkpoint()
        sender.enqueue("later", "events")
        assert await flushing
        assert sorted(sink.payloads) == list(range(1000))


async def test_send_returns_for_a_message_that_waited_on_disk(spool):
    sink = outage()
    async with make_sender(sink, spool=spool, max_pending=2, retry=QUICK) as sender:
        sends = [asyncio.create_task(sender.send(n, "events")) for n in range(20)]
        await until(lambda: sender.pending_message_count == 20)
        sender.enqueue(20, "events")
        await until(lambda: count_rows(spool) == 21)
        sink.recover()
        await asyncio.wait_for(asyncio.gather(*sends), 20)
        assert set(sink.payloads) >= set(range(20))


async def test_put_with_no_time_to_wait_for_room_still_waits_for_its_commit(spool):
    async with make_sender(outage(), spool=spool, shutdown_timeout=0) as sender:
        await sender.put("a", "events", timeout=0)
        assert count_rows(spool) == 1


async def test_a_channel_that_is_down_leaves_others_their_memory(spool, sink):
    sender = make_sender(outage(), spool=spool, max_total_bytes=100_000, shutdown_timeout=0)
    sender.add_message_handler(sink, "healthy")
    async with sender:
        sender.enqueue_many([b"x" * 1000] * 500, "down")
        sender.enqueue_many(range(100), "healthy")
        await until(lambda: len(sink.payloads) == 100)


async def test_rows_deleted_by_hand_are_reported_and_hang_nothing(spool, caplog):
    await leave_behind(spool, range(100))
    sink = outage()
    async with make_sender(sink, spool=spool, max_pending=10, retry=QUICK) as sender:
        await until(lambda: sink.batches)
        query(spool, "DELETE FROM messages WHERE seq > 60")
        sink.recover()
        assert not await sender.flush(timeout=20)
    assert (sender.sent_message_count, sender.failed_message_count) == (60, 40)
    assert "40 message(s) are missing from the spool" in caplog.text


async def test_a_row_that_cannot_be_decoded_is_set_aside(spool):
    await leave_behind(spool, [1, 2, 3])
    query(spool, "UPDATE messages SET body = x'7b' WHERE seq = 2")
    assert (await what_a_new_start_sends(spool)).payloads == [1, 3]
    [[error]] = query(spool, "SELECT last_error FROM messages WHERE holder = -1")
    assert "could not be taken from the spool" in error


@pytest.mark.parametrize("seed", range(4))
async def test_exactly_what_was_accepted_arrives_through_cancelled_puts_and_restarts(spool, seed):
    chance, sink = random.Random(seed), FakeHandler()
    sender = make_sender(sink, spool=spool, ordered=True, max_pending=30, retry=QUICK)
    accepted, from_thread, numbers = [], [], iter(range(10**6))

    async def put(number):
        await sender.put(number, chance.choice("ab"))
        accepted.append(number)

    def enqueue_some():
        for number in range(len(from_thread), len(from_thread) + 200):
            sender.enqueue(number, "thread")
            from_thread.append(number)

    for _ in range(8):
        await sender.start()
        thread = threading.Thread(target=enqueue_some)
        thread.start()
        sink.raise_error(times=chance.randrange(8))
        puts = [asyncio.create_task(put(next(numbers))) for _ in range(60)]
        for task in chance.sample(puts, 30):
            await anyio.sleep(chance.choice([0, 0, 0.0003]))
            task.cancel()
        await asyncio.gather(*puts, return_exceptions=True)
        thread.join()
        if chance.random() < 0.6:
            await sender.aclose(timeout=0)
    sink.recover()
    async with sender:
        assert await sender.wait_for_idle(timeout=30)

    first_arrivals = {message.id: message for message in sink.messages}.values()
    assert sorted(m.payload for m in first_arrivals if m.channel != "thread") == sorted(accepted)
    assert [m.payload for m in first_arrivals if m.channel == "thread"] == from_thread
    stats = sender.stats()
    assert stats.enqueued == stats.sent == len(accepted) + len(from_thread)
    assert (stats.pending_bytes, count_rows(spool)) == (0, 0)


async def test_many_backlogs_together_stay_within_max_total_bytes(spool):
    for number in range(20):
        await leave_behind(spool, [b"x" * 10_000] * 50, f"channel-{number}")
    sink = outage()
    async with make_sender(sink, spool=spool, max_total_bytes=MIB, shutdown_timeout=0):
        await until(lambda: len(sink.batches) >= 20)
        assert sum(map(len, sink.batches[:20])) * 10_000 < 2 * MIB


async def test_rows_count_toward_the_size_even_with_tiny_payloads(spool, sink):
    with pytest.raises(BufferFull, match="max_spool_bytes"):
        make_sender(sink, spool=spool, max_spool_bytes=MIB).enqueue_many(range(50_000), "events")


@pytest.mark.parametrize(
    "parts",
    [
        lambda number: {"payload": [{"n": number} for _ in range(200)]},
        lambda number: {"payload": b"x", "headers": {"note": f"{number:020000}"}},
    ],
    ids=["decoded JSON", "headers"],
)
async def test_memory_is_bounded_by_all_that_a_message_holds(spool, parts):
    async def ship(messages, channel):
        if not is_up:
            raise ConnectionError
        peaks.append(tracemalloc.get_traced_memory()[0])
        return []

    is_up, peaks = False, []
    tracemalloc.start()
    try:
        async with make_sender(ship, spool=spool, max_pending_bytes=MIB, retry=QUICK) as sender:
            for number in range(400):
                await sender.put(channel="events", **parts(number))
            peaks.append(tracemalloc.get_traced_memory()[0])
            is_up = True
            assert await sender.wait_for_idle(30)
            assert sender.stats().pending_bytes == 0
    finally:
        tracemalloc.stop()
    assert max(peaks) < 4 * MIB


async def test_a_put_of_text_needs_only_the_room_of_its_row(spool, sink):
    async with make_sender(sink, spool=spool, max_spool_bytes=MIB) as sender:
        await sender.put("x" * 520_000, "events", timeout=2)
    assert len(sink.payloads) == 1


async def test_large_messages_on_many_failing_channels_leave_room_for_a_healthy_one(spool, sink):
    down = outage()
    sender = make_sender(down, spool=spool, max_total_bytes=8 * MIB, retry=QUICK)
    sender.add_message_handler(sink, "healthy")
    async with sender:
        for number in range(110):
            await sender.put(bytes(MIB), f"channel-{number}", timeout=5)
        await sender.send(1, "healthy", timeout=5)
        down.recover()
        assert await sender.wait_for_idle(30)
    assert len(down.payloads) == 110
