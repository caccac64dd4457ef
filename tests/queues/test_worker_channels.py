"""A worker that serves every channel, among idle ones and other programs' jobs."""

from collections import Counter

import anyio
import pytest

from batchsender import GzipCodec, InvalidMessage, JsonCodec
from batchsender.queues import Length, Worker, WorkerSettings, open_queue
from batchsender.queues.drivers.memory import MemoryDriver
from batchsender.testing import FakeHandler

from ..support.helpers import asyncio_only, until
from .workers import drain, make_worker, running

pytestmark = pytest.mark.anyio

#: As version 1 stores it.
JOB = {"version": 1, "job": "app.mail", "args": {"to": "a@example.com"}, "transaction_id": "t"}


@pytest.mark.parametrize("codec", [JsonCodec(), GzipCodec()])
async def test_a_handler_for_every_channel_leaves_jobs_alone(queue, sink, caplog, codec):
    queue = open_queue("memory://", codec=codec)
    await queue.publish([JOB, {"version": 1, "job": "plumber"}], "default")
    await queue.publish([JOB], "default", ttl=0.001)
    await anyio.sleep(1)
    await drain(queue, sink)
    assert sink.payloads == [{"version": 1, "job": "plumber"}]
    assert [(each.payload, each.attempts) for each in await queue.peek("default")] == [(JOB, 0)] * 2
    assert "left its jobs for their own worker" in caplog.text


async def test_a_handler_that_is_given_the_channel_gets_its_jobs(queue, sink):
    await queue.publish([JOB], "default")
    worker = Worker(queue, WorkerSettings(max_idle=0))
    worker.add_message_handler(sink, "default")
    await worker.run()
    assert sink.payloads == [JOB]


async def test_a_relay_to_another_queue_moves_jobs(queue):
    await queue.publish([JOB], "default")
    await drain(queue, other := open_queue("memory://"))
    assert await other.length("default") == Length(1, 0, 0)


async def test_a_handler_whose_channel_is_refused_is_not_kept(queue, sink):
    worker = Worker(queue, WorkerSettings(max_idle=0))
    worker.add_message_handler(sink, "good")
    with pytest.raises(InvalidMessage):
        worker.add_message_handler(sink, "x" * 300)
    assert await worker.run() == "max_idle"


@pytest.fixture(params=[0.02, None], ids=["glance", "no glance"])
async def crowded(request, queue, monkeypatch):
    """A queue with 300 idle channels, where a lease takes 5 ms and is counted."""

    async def lease(driver, channel, *args):
        crowded.leases[channel] += 1
        await anyio.sleep(0.005)
        return await real(driver, channel, *args)

    real = MemoryDriver.lease
    monkeypatch.setattr(MemoryDriver, "lease", lease)
    monkeypatch.setattr(MemoryDriver, "glance_seconds", request.param)
    crowded = open_queue("memory://")
    crowded.leases = Counter()
    for number in range(300):
        await crowded.publish([0], f"idle {number}", delay=3600)
    return crowded


@asyncio_only
async def test_idle_channels_take_little_from_a_busy_one(crowded):
    await crowded.publish(range(1000), "busy")
    async with running(make_worker(crowded, handler := FakeHandler(delay=0.095), batch_size=1)):
        await anyio.sleep(2)
        before = len(handler.messages)
        await anyio.sleep(10)
        assert len(handler.messages) - before > 0.9 * 300


@asyncio_only
async def test_idle_channels_are_polled_at_a_bounded_rate_and_still_served(crowded, sink):
    has_glance = crowded.glance_seconds is not None
    async with running(make_worker(crowded, sink)):
        await anyio.sleep(2)
        crowded.leases.clear()
        await anyio.sleep(5)
        assert crowded.leases.total() <= 5 * (3 if has_glance else 110)
        await crowded.publish(["news"], "idle 150")
        await until(lambda: sink.payloads == ["news"], timeout=0.2 if has_glance else 3.5)


@asyncio_only
async def test_an_idle_channel_is_served_while_another_keeps_every_slot_busy(crowded):
    await crowded.publish(range(5000), "busy")
    async with running(make_worker(crowded, handler := FakeHandler(delay=0.5), batch_size=1)):
        await anyio.sleep(3)
        await crowded.publish(["news"], "idle 150")
        await until(lambda: "news" in handler.payloads, timeout=15)


@asyncio_only
async def test_a_long_call_does_not_put_off_the_polls_that_follow_it(queue, monkeypatch):
    monkeypatch.setattr(MemoryDriver, "glance_seconds", None)
    queue, handler = open_queue("memory://"), FakeHandler(delay=60)
    await queue.publish(range(2), "a")
    await queue.publish(range(2), "b")
    async with running(make_worker(queue, handler, batch_size=1)):
        await anyio.sleep(125)
        await queue.publish(["news"], "a")
        await until(lambda: len(handler.batches) == 5, timeout=1)
