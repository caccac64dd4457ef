"""The worker, when its queue, its destination or its process is in trouble."""

import anyio
import pytest

from batchsender import (
    DestinationError,
)
from batchsender.queues import Length, QueueError
from batchsender.queues.drivers.memory import MemoryDriver

from ..support.helpers import Stopwatch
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
