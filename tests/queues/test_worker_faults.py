"""The worker, when its queue, its destination or its process is in trouble."""

import asyncio
from functools import partial

import anyio
import pytest

from batchsender import (
    DestinationError,
)
from batchsender.queues import Length, QueueError, open_queue
from batchsender.queues.drivers.memory import MemoryDriver
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch
from ..support.virtual_time import run_repeatably
from .workers import OneByOne, drain, make_worker, running

pytestmark = pytest.mark.anyio


def break_the_queue(monkeypatch, *methods):
    async def fail(*args, **options):
        raise ConnectionError("refused")

    for method in methods:
        monkeypatch.setattr(MemoryDriver, method, fail)


async def test_an_acknowledgement_is_repeated_until_the_queue_is_back(queue, sink, caplog):
    await queue.publish(["a"], "events")
    async with running(make_worker(queue, sink)):
        with pytest.MonkeyPatch.context() as patch:
            break_the_queue(patch, "acknowledge")
            await anyio.sleep(10)
        await anyio.sleep(60)
    assert sink.payloads == ["a"]
    assert await queue.length("events") == Length(0, 0, 0)
    assert 1 <= caplog.text.count("to the queue failed: the memory queue: ConnectionError") <= 2


async def test_a_worker_that_is_cut_off_does_not_pass_for_idle(queue, sink, monkeypatch):
    break_the_queue(monkeypatch, "lease", "get_mark", "channels")
    with pytest.raises(QueueError, match="refused"):
        await make_worker(queue, sink, max_idle=5).run()


async def test_a_message_with_one_try_is_not_held_while_another_runs(queue):
    """If that other killed the process, it would be set aside without ever having started."""
    held = []

    class Watching(OneByOne):
        async def send_batch(self, messages, channel):
            held.append((await queue.length(channel)).in_progress)
            return []

    await queue.publish(range(50), "events")
    await drain(queue, Watching(), tries=1, concurrency=1)
    assert held == [1] * 50


async def test_no_further_message_of_a_shared_lease_starts_after_a_stop(queue):
    class Stopping(OneByOne):
        async def send_batch(self, messages, channel):
            if messages[0].payload == 20:
                worker.stop()
                await anyio.sleep(0.001)
            return await super().send_batch(messages, channel)

    await queue.publish(range(100), "events")
    worker = make_worker(queue, handler := Stopping(), concurrency=1)
    await worker.run()
    assert handler.payloads == list(range(21))


async def test_an_acknowledgement_that_never_works_holds_up_no_stop(queue, sink, monkeypatch):
    await queue.publish(["a"], "events")
    break_the_queue(monkeypatch, "acknowledge")
    stopwatch = Stopwatch()
    await make_worker(queue, sink, max_messages=1).run()
    assert stopwatch.seconds < 40


async def test_a_worker_that_cannot_lease_does_not_pass_for_idle(queue, sink, monkeypatch):
    await queue.publish(["a"], "events")
    break_the_queue(monkeypatch, "lease")
    with pytest.raises(QueueError, match="refused"):
        await make_worker(queue, sink, max_idle=60).run()


async def test_a_queue_that_loses_its_restart_mark_asks_for_no_restart(queue, sink, monkeypatch):
    async def lose_it():
        await anyio.sleep(1)
        monkeypatch.setattr(MemoryDriver, "get_mark", lambda *args: anyio.sleep(0))

    await queue.request_restart()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lose_it)
        await drain(queue, sink)


@pytest.mark.parametrize("count", [100, 5000])
async def test_a_message_that_breaks_the_destination_keeps_no_other_for_ever(queue, count):
    handled = []

    async def handle(messages):
        values = [message.payload for message in messages]
        await anyio.sleep(0.5)
        if 7 in values:
            raise DestinationError("it answered 500")
        handled.extend(values)

    await queue.publish(range(count), "events")
    async with running(make_worker(queue, handle)):
        await anyio.sleep(200)
    assert len(handled) == count - 1


async def test_a_long_call_does_not_put_off_the_probe_of_its_destination(queue):
    await queue.publish(["slow", "a"], "events")
    (handler := OneByOne()).raise_error(DestinationError("down"))
    async with running(make_worker(queue, handler)):
        await anyio.sleep(10)
        assert handler.payloads == ["a"]


async def test_probes_slow_down_though_other_slots_find_the_channel_empty(queue):
    times = []

    async def refuse(messages):
        times.append(anyio.current_time())
        await anyio.sleep(0.03)
        raise DestinationError("down")

    await queue.publish(["a"], "events")
    async with running(make_worker(queue, refuse)):
        await anyio.sleep(60)
    assert len(times) < 40


def test_a_release_cancels_every_call_under_a_plain_asyncio_loop():
    async def main():
        queue, handler = open_queue("memory://"), FakeHandler(delay=100)
        await queue.publish(range(3), "events")
        worker = make_worker(queue, handler, batch_size=1)
        asyncio.get_running_loop().call_later(1, partial(worker.stop, release=True))
        await worker.run()
        return anyio.current_time(), await queue.length("events")

    seconds, length = run_repeatably(main())
    assert (round(seconds), length) == (1, Length(3, 0, 0))


async def test_a_release_does_not_drop_an_acknowledgement_that_is_under_way(queue, monkeypatch):
    async def acknowledge(*args):
        await anyio.sleep(3 if handler.payloads[-1] == 2 else 0)
        await real(*args)

    real = MemoryDriver.acknowledge
    monkeypatch.setattr(MemoryDriver, "acknowledge", acknowledge)
    await queue.publish([-3, -2, -1, 2, "slow", 3], "events")
    async with running(make_worker(queue, handler := OneByOne(), concurrency=1)):
        await anyio.sleep(0.5)
    left = await queue.peek("events")
    assert [(each.payload, each.attempts) for each in left] == [("slow", 0), (3, 0)]


async def test_one_postponed_message_does_not_cut_its_channel_to_one_slot(queue):
    async def handle(messages):
        [message] = messages
        seen.append(message.payload)
        await anyio.sleep(300 if message.payload == "long" else 0)
        return [message.postpone(1e308)] if message.payload == "postponed" else []

    seen = []
    async with running(make_worker(queue, handle)):
        for payload in ("postponed", "long", "quick"):
            await queue.publish([payload], "events")
            await anyio.sleep(3)
        assert seen == ["postponed", "long", "quick"]


async def test_max_messages_counts_only_what_the_handler_has_seen(queue, sink):
    await queue.publish(range(1000), "events")
    sink.raise_error(DestinationError("wait", retry_after=10))
    await make_worker(queue, sink, max_messages=300).run()
    assert sum(map(len, sink.batches)) == 300
