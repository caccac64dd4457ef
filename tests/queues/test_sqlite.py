import os

import anyio
import pytest

from batchsender import ConfigurationError, QueueMessageSender
from batchsender.queues import Length, Worker, WorkerSettings, open_queue
from batchsender.testing import QueueContract

from ..spool.support import leave_behind, outage, query, run_until_it_dies
from ..support.helpers import backend_options, make_sender, until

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


class TestSQLite(QueueContract):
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
    assert os.listdir(file.parent) == []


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
