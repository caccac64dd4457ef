import os
import sqlite3
import time
from contextlib import closing

import anyio
import pytest

from batchsender import ConfigurationError, QueueMessageSender
from batchsender.queues import Length, QueueError, Unsupported, Worker, WorkerSettings, open_queue
from batchsender.testing import QueueContract

from ..spool.support import leave_behind, outage, query, run_until_it_dies
from ..support.helpers import backend_options, make_sender, until
from .rows import RowTests, drain

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return backend_options("asyncio")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "queue.db"


@pytest.fixture
def url(file):
    return f"sqlite:///{file}"


class TestSQLite(QueueContract, RowTests):
    lacks = frozenset({"envelopes"})

    @pytest.fixture
    def publish_bare(self, file):
        async def insert(channel, text):
            query(
                file,
                "INSERT INTO messages (channel, holder, id, content_type, accepted_at, body) "
                f"VALUES ('{channel}', 0, 'by hand', 'text/plain', 0, '{text}')",
            )

        return insert


async def test_a_spools_messages_show_as_pending_and_stay_its_own(file, url):
    async with make_sender(outage(), spool=file, shutdown_timeout=0) as sender:
        await sender.put({"a": 1}, "events")
        async with open_queue(url) as queue:
            assert await queue.length("events") == Length(1, 0, 0)
            assert [each.payload for each in await queue.peek("events")] == [{"a": 1}]
            assert await queue.lease("events") == []


async def test_a_running_sender_sends_what_is_retried_in_its_spool(file, url, sink):
    sink.reject("a")
    async with make_sender(sink, spool=file) as sender, open_queue(url) as queue:
        sender.enqueue("a", "events")
        while not await queue.peek("events", "failed"):
            await anyio.sleep(0.01)
        sink.recover()
        await queue.retry("events")
        await until(lambda: sink.payloads == ["a"])


async def test_a_worker_can_drain_the_spool_of_senders_that_are_gone(file, url, sink):
    await leave_behind(file, range(3))
    run_until_it_dies("await sender.put(3, 'events')\ndie()", file)
    worker = Worker(open_queue(url), WorkerSettings(max_messages=4, tries=1))
    worker.add_message_handler(sink)
    await worker.run()
    assert sorted(sink.payloads) == [0, 1, 2, 3]


def test_a_sender_refuses_a_queue_that_is_its_own_spool(file, url):
    with pytest.raises(ConfigurationError, match="use two files"):
        QueueMessageSender(spool=file).add_message_handler(open_queue(url))


async def test_looking_at_a_missing_file_does_not_make_it(file, url):
    async with open_queue(url) as queue:
        assert (await queue.channels(), await queue.peek("a")) == ([], [])
        assert (await queue.retry("a"), await queue.purge_failed("a")) == ([], 0)
        assert await queue.find("a", "failed", "x") is await queue.waiting_since("a") is None
        assert await queue.delete("a", "failed", "x") == 0
        assert await queue.restart_mark() is None
        assert not await queue.exists()
    assert os.listdir(file.parent) == []


async def test_a_message_that_a_running_sender_would_still_send_is_not_deleted(file, url):
    async with open_queue(url) as queue:
        async with make_sender(outage(), spool=file, shutdown_timeout=0) as sender:
            await sender.put("a", "events")
            [spooled] = await queue.peek("events")
            with pytest.raises(Unsupported, match="stop that sender"):
                await queue.delete("events", "pending", spooled.id)
        assert await queue.delete("events", "pending", spooled.id) == 1


async def test_a_glance_finds_what_a_sender_left_when_it_died(file, url):
    run_until_it_dies("await sender.put(3, 'events')\ndie()", file)
    async with open_queue(url) as queue:
        with anyio.fail_after(5):
            while await queue.glance(["events", "other"]) != ["events"]:
                await anyio.sleep(0.01)


async def test_a_late_acknowledgement_spares_the_rows_of_a_new_file(file, url):
    async with open_queue(url) as queue:
        await queue.publish(["old"], "events")
        stale = await queue.lease("events")
    file.unlink()
    async with open_queue(url) as queue:
        await queue.publish(["new"], "events")
        await queue.acknowledge("events", stale)
        assert await queue.length("events") == Length(1, 0, 0)


async def test_a_renewal_keeps_its_deadline_while_the_file_is_locked(file, url):
    async with open_queue(url) as queue:
        await queue.publish(["a"], "events")
        leased = await queue.lease("events")
        with closing(sqlite3.connect(file)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(QueueError, match="no answer within"):
                await queue.extend("events", leased, timeout=0.05)
        assert await queue.extend("events", leased) == []


@pytest.mark.parametrize("per_key", [None, 1])
async def test_absurd_values_in_a_row_stop_no_channel(file, url, per_key):
    harmless = [
        *({"priority": value} for value in ("1e300", "-1e300", "'high'", "x'ff'", "0.5", "-32768")),
        *({"attempts": value} for value in (2**63 - 1, -(2**63), "'many'", "1e300")),
        *({"holder": -2, "due_at": value} for value in ("NULL", "-1e300")),
        {"expires_at": "1e999", "accepted_at": "'today'"},
        {"id": "x'ff'", "key": "x'fe'", "last_error": "x'fd'", "content_type": "x'fc'"},
    ]
    fatal = [{"expires_at": "'soon'"}, {"headers": 7}]
    never_due = [{"holder": -2, "due_at": value} for value in ("1e300", "'later'")]
    async with open_queue(url) as queue:
        await queue.migrate()
        for odd in [*harmless, *fatal, *never_due]:
            row = {"channel": "'events'", "holder": 0, "id": "'x'", "content_type": "'text/plain'"}
            row |= {"accepted_at": 0, "body": 7, **odd}
            values = ", ".join(map(str, row.values()))
            query(file, f"INSERT INTO messages ({', '.join(row)}) VALUES ({values})")
        assert await queue.waiting_since("events") <= time.time()
        handled = await drain(queue, per_key)
        failed = await queue.peek("events", "failed")
        assert await queue.length("events") == Length(0, 0, len(fatal + never_due))
    assert len(handled) == len(harmless)
    assert all(type(each.attempts) is int and 0 < each.attempts <= 10**9 for each in handled)
    assert all(each.body == b"7" and each.last_error for each in failed)


async def test_a_worker_stops_at_a_file_that_is_no_queue(file, url, sink):
    file.write_text("notes\n" * 1000)
    worker = Worker(open_queue(url))
    worker.add_message_handler(sink)
    with pytest.raises(ConfigurationError, match="is not a batchsender spool or queue"):
        await worker.run()


@pytest.mark.parametrize("url", ["sqlite://", "sqlite://queue.db", "sqlite:///:memory:"])
def test_the_url_must_name_a_file(url):
    with pytest.raises(ConfigurationError, match="names no file"):
        open_queue(url)
