"""The gauges of a worker's queue."""

import subprocess
from collections import Counter

import anyio
import pytest
from prometheus_client import CollectorRegistry, generate_latest

from batchsender.prometheus import register
from batchsender.queues import Unsupported, open_queue
from batchsender.queues.drivers.memory import MemoryDriver

from .queues.workers import make_worker, running
from .support.helpers import backend_options
from .support.processes import require
from .support.virtual_time import unix_time_following_the_loop

pytestmark = pytest.mark.anyio

LONG_AHEAD = 100_000


@pytest.fixture
def anyio_backend():
    return backend_options("virtual-asyncio")


@pytest.fixture
async def queue(monkeypatch):
    # Rare polls keep minutes of virtual time short.
    monkeypatch.setattr(MemoryDriver, "poll_seconds", 0.1)
    monkeypatch.setattr(MemoryDriver, "glance_seconds", 5)
    with unix_time_following_the_loop(monkeypatch):
        yield open_queue("memory://")


@pytest.fixture
def lengths(monkeypatch):
    """Counts the readings of each channel. Its `faults` make one raise or hang."""
    real, calls = MemoryDriver.length, Counter()
    calls.faults = {}

    async def length(driver, channel):
        calls[channel] += 1
        if fault := calls.faults.get(channel):
            await fault()
        return await real(driver, channel)

    monkeypatch.setattr(MemoryDriver, "length", length)
    return calls


async def fail():
    raise OSError("no permission")


async def stuck(messages):
    await anyio.sleep_forever()


def stuck_worker(queue, registry=None):
    worker = make_worker(queue, stuck, concurrency=1, batch_size=1, handler_timeout=None)
    if registry:
        register(worker, registry)
    return worker


@pytest.fixture
def registry():
    return CollectorRegistry()


def read(registry, name, channel="a"):
    labels = {"worker": "worker", "channel": channel}
    return registry.get_sample_value(f"batchsender_queue_{name}", labels)


async def test_the_first_scrape_has_the_depth_the_age_and_the_failed(queue, registry):
    await queue.publish(range(10), "a")
    await queue.set_aside("a", await queue.lease("a", 2))
    await anyio.sleep(40)
    async with running(stuck_worker(queue, registry)):
        await anyio.sleep(0.3)
        assert read(registry, "pending_messages") in (7, 8)  # The first lease may come before it.
        assert read(registry, "oldest_pending_seconds") == pytest.approx(40, abs=0.5)
        await anyio.sleep(5)
        names = ["pending_messages", "in_progress_messages", "failed_messages", "unread_channels"]
        assert [read(registry, name) for name in names] == [7, 1, 2, 0]
        text = generate_latest(registry)
    assert read(registry, "pending_messages") is None
    check = subprocess.run(
        [require("promtool"), "check", "metrics"], input=text, capture_output=True
    )
    assert (check.returncode, check.stdout, check.stderr) == (0, b"", b"")
    assert b"sent" not in text and b'sender="' not in text


async def test_the_figures_follow_the_queue_and_a_delay_is_no_wait(queue, registry):
    await queue.publish([1], "a", delay=LONG_AHEAD)
    async with running(stuck_worker(queue, registry)) as worker:
        await anyio.sleep(1)
        await queue.publish([2, 3], "a", delay=LONG_AHEAD)
        await anyio.sleep(5)
        assert worker.stats().backlog["a"].pending == read(registry, "pending_messages") == 3
        assert read(registry, "oldest_pending_seconds") == 0


async def test_workers_that_share_a_queue_do_not_multiply_its_backlog(queue, registry):
    await queue.publish(range(10), "a")
    async with running(stuck_worker(queue, registry)), running(stuck_worker(queue, registry)):
        await anyio.sleep(6)
        assert read(registry, "pending_messages") == 8


async def test_the_queue_is_read_only_while_someone_looks(queue, lengths):
    await queue.publish([1], "a")
    async with running(stuck_worker(queue)) as worker:
        await anyio.sleep(20)
        assert not lengths
        assert not worker.stats().backlog
        await anyio.sleep(0.3)
        assert "a" in worker.stats().backlog
        await anyio.sleep(620)
        lengths.clear()
        await anyio.sleep(20)
        assert not lengths
        assert not worker.stats().backlog


async def test_neither_channels_nor_scrapes_raise_the_rate_and_all_get_a_turn(queue, lengths):
    for number in range(130):
        await queue.publish([1, 2], f"c{number:03}", delay=LONG_AHEAD if number >= 30 else None)
    async with running(stuck_worker(queue)) as worker:
        for _ in range(105):
            stats = worker.stats()
            await anyio.sleep(1)
    assert lengths.total() <= 4 * 110
    assert (len(stats.backlog), len(stats.backlog_series)) == (130, 101)
    assert stats.backlog_series["_other"].pending == 60


async def test_a_channel_with_work_is_read_first_though_no_slot_is_free(queue, registry):
    for number in range(200):
        await queue.publish([1], f"c{number:03}", delay=LONG_AHEAD if number else None)
    async with running(stuck_worker(queue, registry)):
        await anyio.sleep(2)
        assert read(registry, "pending_messages", "_other") is None
        await queue.publish(range(50), "c199")
        await anyio.sleep(5)
        assert read(registry, "pending_messages", "_other") == 51
        assert read(registry, "unread_channels", "_other") == 99
        assert read(registry, "failed_messages", "_other") is None


async def test_a_channel_that_cannot_be_read_is_absent_until_it_can(
    queue, registry, lengths, caplog
):
    for channel in "ab":
        await queue.publish([1, 2], channel, delay=LONG_AHEAD)
    async with running(stuck_worker(queue, registry)):
        await anyio.sleep(1)
        lengths.faults["a"] = fail
        await anyio.sleep(20)
        assert [read(registry, "pending_messages", each) for each in "ab"] == [None, 2]
        assert read(registry, "unread_channels") == 1
        lengths.faults.clear()
        await anyio.sleep(6)
        assert read(registry, "pending_messages") == 2
    assert caplog.text.count("no permission") == 1


async def test_readings_that_hang_go_absent_and_hold_up_no_work(queue, registry, lengths, sink):
    for channel in "abcde":
        await queue.publish([1], channel, delay=LONG_AHEAD)
    register(worker := make_worker(queue, sink), registry)
    async with running(worker):
        await anyio.sleep(1)
        lengths.faults = dict.fromkeys("abcde", anyio.sleep_forever)
        await anyio.sleep(10)
        await queue.publish([2], "a")
        await anyio.sleep(10)
        assert worker.stats().sent == 1
        await anyio.sleep(41)
        assert [read(registry, "pending_messages", each) for each in "abcde"] == [None] * 5


async def test_slow_readings_come_less_often(queue, registry, lengths):
    await queue.publish([1], "a")
    lengths.faults["a"] = lambda: anyio.sleep(1)
    async with running(stuck_worker(queue, registry)):
        await anyio.sleep(59)
    assert lengths["a"] == 3


async def test_an_age_that_the_service_hides_is_absent(queue, registry, monkeypatch):
    async def refuse(*_):
        raise Unsupported("it cannot")

    monkeypatch.setattr(MemoryDriver, "waiting_since", refuse)
    await queue.publish([1, 2], "a")
    async with running(stuck_worker(queue, registry)):
        await anyio.sleep(6)
        assert read(registry, "pending_messages") == 1
        assert read(registry, "oldest_pending_seconds") is None
