"""The SQL driver on an application's own SQLite file, which the application also writes to."""

import asyncio
import gc
import sqlite3
from contextlib import closing

import pytest

from batchsender.queues import QueueError, open_queue

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app.db"


@pytest.fixture
async def queue(path):
    async with open_queue(f"sqlite+aiosqlite:///{path}") as queue:
        await queue.migrate()
        yield queue


@pytest.fixture
def application(path):
    with closing(sqlite3.connect(path, isolation_level=None, timeout=2)) as connection:
        yield connection


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


async def test_a_garbage_collection_after_a_failed_statement_does_not_block_the_loop(
    queue, application, no_collections
):
    application.execute(
        "CREATE TRIGGER picky BEFORE INSERT ON batchsender_queue WHEN new.channel = 'refused' "
        "BEGIN SELECT RAISE(ABORT, 'no'); END"
    )
    with pytest.raises(QueueError):
        await queue.publish(["a"], "refused")
    application.execute("BEGIN IMMEDIATE")
    restart = asyncio.create_task(queue.request_restart())
    await asyncio.sleep(0.2)
    gc.collect()
    application.execute("COMMIT")
    await restart
    assert await queue.restart_mark() is not None


async def test_a_cancelled_call_leaves_the_file_unlocked(queue, application, no_collections):
    application.execute("BEGIN IMMEDIATE")
    restart = asyncio.create_task(queue.request_restart())
    await asyncio.sleep(0.2)
    restart.cancel()
    await asyncio.sleep(0.1)
    application.execute("COMMIT")
    await asyncio.sleep(0.5)
    await queue.publish(["a"], "events")
    assert (await queue.length("events")).pending == 1


async def test_concurrent_publishers_are_served_in_their_order(queue, application):
    application.execute("BEGIN IMMEDIATE")
    calls = [asyncio.create_task(queue.publish([number], "events")) for number in range(20)]
    await asyncio.sleep(0.2)
    application.execute("COMMIT")
    await asyncio.gather(*calls)
    assert [each.payload for each in await queue.lease("events", 20)] == list(range(20))


async def test_a_read_does_not_wait_behind_a_write_that_waits_for_the_lock(queue, application):
    application.execute("BEGIN IMMEDIATE")
    publishing = asyncio.create_task(queue.publish(["a"], "events"))
    await asyncio.sleep(0.1)
    assert (await queue.length("events")).pending == 0
    assert not publishing.done()
    application.execute("COMMIT")
    await publishing
