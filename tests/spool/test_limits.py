"""What a spool takes from its machine, and how it gets out of being full."""

import asyncio
import json
import os
import sqlite3
import threading

import anyio
import pytest

from batchsender import BufferFull, SpoolError
from batchsender.queues.drivers.sqlite import SQLiteDriver

from ..support.helpers import make_sender, until
from .support import count_rows, leave_behind, outage, query, start_program, what_a_new_start_sends

pytestmark = pytest.mark.anyio

MIB = 1024 * 1024


def resources(spool):
    threads = {each for each in threading.enumerate() if each.name == "batchsender spool"}
    return threads, len(os.listdir("/dev/fd")), os.listdir(spool.parent)


async def has_released(spool, before):
    def is_back():
        threads, descriptors, files = resources(spool)
        return threads <= before[0] and descriptors <= before[1] and files == before[2]

    await until(is_back)


async def test_a_start_that_fails_part_of_the_way_releases_everything(spool, sink):
    await leave_behind(spool, range(10))
    query(spool, "CREATE TRIGGER no AFTER UPDATE ON holders BEGIN SELECT RAISE(ABORT, 'no'); END")
    before = resources(spool)
    sender = make_sender(sink, spool=spool)
    with pytest.raises(SpoolError):
        await sender.start()
    await has_released(spool, before)


@pytest.mark.parametrize("own", [[], ["own"]])
async def test_a_cancelled_start_leaves_what_it_took_over_to_others(spool, own):
    await leave_behind(spool, range(10))
    sender = make_sender(outage(), spool=spool)
    for payload in own:
        await sender.put(payload, "events")
    starting = asyncio.create_task(sender.start())
    await anyio.lowlevel.checkpoint()
    while sender.pending_message_count < 10:  # The loop is blocked, so the start cannot end.
        threading.Event().wait(0.01)
    starting.cancel()
    await until(lambda: query(spool, "SELECT 1 FROM holders WHERE owner IS NULL"))
    assert (await what_a_new_start_sends(spool)).payloads == list(range(10))
    assert sender.pending_message_count == len(own)
    await sender.aclose(timeout=0)


@pytest.mark.parametrize(("limit", "size"), [(300_000, 10), (2 * MIB, 2100), (5 * MIB, 100_000)])
async def test_a_spool_that_met_the_file_size_limit_drains_under_it(spool, limit, size):
    body = f"""
        import json, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, resource.RLIM_INFINITY))
        sent = []
        await sender.start()
        try:
            while True:
                await asyncio.gather(*[sender.put(b"x" * {size}, "events") for _ in range(10)])
        except DiskFull as error:
            advice = str(error)
        await sender.aclose(timeout=0)
        again = QueueMessageSender(spool=sys.argv[1])
        again.add_message_handler(GlobalMessageHandler(sent.extend))
        async with again:
            await again.wait_for_idle(20)
            await again.send("more", "events")
        print(json.dumps([advice, sender.enqueued_message_count, len(sent)]))
    """
    with start_program(body, spool) as program:
        advice, accepted, sent = json.loads(program.stdout.read())
    assert "ulimit -f" in advice
    assert (sent, count_rows(spool)) == (accepted + 1, 0)
    assert accepted * (size + 110) > limit / 4


async def test_a_spool_that_is_full_of_given_up_messages_names_the_remedy(spool):
    async def refuse(messages, channel):
        return [message.reject("no good") for message in messages]

    async with make_sender(refuse, spool=spool, max_spool_bytes=MIB) as sender:
        with pytest.raises(BufferFull):
            for _ in range(100):
                await sender.put(b"x" * 50_000, "events", timeout=0.05)
        remedy = f"batchsender purge --failed --url sqlite:///{spool}"
        await until(lambda: remedy in (sender.health().spool_error or ""))
        assert not sender.health().is_flowing
    async with make_sender(refuse, spool=spool, max_spool_bytes=MIB) as sender:
        with pytest.raises(BufferFull):
            sender.enqueue(b"x" * 100_000, "events")
        assert "given up" in sender.health().spool_error
        query(spool, "DELETE FROM messages WHERE holder = -1")
        await until(lambda: sender.health().is_flowing)


async def test_an_idle_sender_and_an_idle_queue_stop_making_checkpoints(spool, sink, monkeypatch):
    connect, checkpoints = sqlite3.connect, []

    def traced(path, **options):
        connection = connect(path, **options)
        connection.set_trace_callback(lambda sql: "RESTART" in sql and checkpoints.append(path))
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    monkeypatch.setattr("batchsender._core.spool.cycle.MAINTENANCE_SECONDS", 0.02)
    monkeypatch.setattr("batchsender._core.spool.writer.MAINTENANCE_SECONDS", 0.02)
    monkeypatch.setattr("batchsender.queues.drivers.sqlite.driver.CHORE_SECONDS", 0.02)
    driver = SQLiteDriver(f"sqlite:///{spool}.queue").for_a_loop()
    async with make_sender(sink, spool=spool) as sender:
        await sender.send("a", "events")
        await driver.set_mark("a", "b")
        for _ in range(25):
            assert await driver.lease("events", 1, 1) == []
            await anyio.sleep(0.025)
    await driver.aclose()
    assert 1 <= checkpoints.count(str(spool)) <= 2
    assert checkpoints.count(f"{spool}.queue") == 1
