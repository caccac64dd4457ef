"""Unique and timed jobs. The drivers' contract has the life of a key on each service."""

import subprocess
import sys
import time
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from enum import StrEnum

import anyio
import pytest

from batchsender import ConfigurationError
from batchsender.jobs import JobRejected, Jobs, chain, current_job, group
from batchsender.jobs.routes import MessageRoute, Router
from batchsender.queues import QueueError, Unsupported, WorkerSettings, open_queue
from batchsender.queues.drivers.memory import MemoryDriver

from ..queues import outbox as libraries
from ..spool.support import query
from .support import errors, work

pytestmark = pytest.mark.anyio


async def pending(jobs):
    return [each.id for each in await jobs.queue.peek("default", "pending", 0, 2000)]


async def test_a_dispatch_returns_the_id_of_the_job_that_waits_or_runs(jobs):
    seen = []

    @jobs.job(unique="all", tries=2)
    async def rebuild(note: str):
        seen.append((note, await rebuild.dispatch("from within")))
        assert current_job().attempt == 2

    first = await rebuild.dispatch("first")
    assert await rebuild.options(channel="slow").dispatch("second") == first
    await work(jobs)
    assert seen == [("first", first)] * 2
    assert await rebuild.dispatch("third") != first


async def test_a_job_that_is_set_aside_frees_its_key(jobs):
    @jobs.job(unique="all")
    async def hopeless():
        raise JobRejected("no")

    first = await hopeless.dispatch()
    await work(jobs)
    assert await pending(jobs) == []
    assert await hopeless.dispatch() != first


async def test_each_job_and_each_prefix_has_keys_of_its_own(jobs):
    with closing(Jobs(jobs.queue.with_prefix("staging-"))) as staging:
        ids = [await job.options(unique="7").dispatch() for job in (jobs.noop, staging.noop)]
    ids.append(await jobs.echo.options(unique="7").dispatch("x"))
    ids.append(await jobs.noop.options(unique="7").options(unique=None).dispatch())
    assert len(set(ids)) == 4


async def test_a_key_is_any_text_and_survives_json(jobs):
    text = "\0'; é " * 1000
    Kind = StrEnum("Kind", {"ODD": text})
    first = await jobs.noop.options(unique=Kind.ODD).dispatch()
    assert await jobs.from_json(jobs.noop.bind().options(unique=text).to_json()).dispatch() == first


@pytest.mark.parametrize("key", ["", 7, True, "\ud800"])
def test_a_key_that_is_no_text_is_refused(jobs, key):
    with pytest.raises(ConfigurationError, match="unique takes a key"):
        jobs.noop.options(unique=key)


async def test_a_write_whose_reply_is_lost_is_not_stored_again(jobs, monkeypatch):
    put_once, ran = MemoryDriver.put_once, []

    async def lose_the_reply(driver, channel, envelopes, change):
        answer = await put_once(driver, channel, envelopes, change)
        if not ran:
            ran.extend(await driver.lease(channel, 1, 30))
            await driver.acknowledge(channel, ran)
            raise QueueError("cut off")
        return answer

    monkeypatch.setattr(MemoryDriver, "put_once", lose_the_reply)
    assert await jobs.noop.options(unique="a").dispatch() == ran[0].id
    assert await pending(jobs) == []


async def test_a_queue_that_cannot_do_it_atomically_refuses(tmp_path):
    jobs = Jobs(f"file://{tmp_path}")
    with pytest.raises(Unsupported, match="cannot store a unique job atomically"):
        await jobs.noop.options(unique="a").dispatch()
    assert await jobs.queue.channels() == []


async def test_a_group_stores_one_job_for_each_key(jobs):
    await jobs.noop.options(unique="a").dispatch()
    await group(*(jobs.noop.bind().options(unique=key) for key in [*"abb", None])).dispatch()
    assert len(await pending(jobs)) == 3


async def test_a_chain_with_a_unique_step_is_refused_whole(jobs):
    plain, unique = jobs.noop.bind(), jobs.noop.bind().options(unique="a")
    for each in chain(unique, plain), chain(plain, group(unique)), chain(plain, on_failure=unique):
        with pytest.raises(ConfigurationError, match=r"options\(unique=None\)"):
            await each.dispatch()
    assert await pending(jobs) == []


async def test_a_route_drops_no_message_into_a_unique_job(jobs):
    worker = jobs.worker(WorkerSettings(max_idle=0))
    route = MessageRoute("all", "events", jobs.noop.options(unique="a"))
    worker.add_message_handler(Router([route]), "events")
    await jobs.queue.publish([{}], "events")
    await worker.run()
    assert "is unique" in (await errors(jobs, "events"))[0]


def test_with_sync_a_key_is_held_while_its_job_runs():
    jobs, seen = Jobs("sync://"), []

    @jobs.job(unique="all")
    def again():
        seen.append((current_job().id, again.dispatch_blocking()))
        raise ValueError

    for _ in range(2):
        with pytest.raises(ValueError):
            again.dispatch_blocking()
    assert [own == holder for own, holder in seen] == [True, True]


async def test_a_worker_removes_the_keys_of_jobs_that_are_long_gone(tmp_path, monkeypatch):
    file = tmp_path / "queue.db"
    with closing(Jobs(f"sqlite:///{file}")) as jobs:
        await group(*(jobs.noop.bind().options(unique=str(n)) for n in range(600))).dispatch()
        await jobs.noop.options(unique="waits", delay=9999).dispatch()
        await jobs.queue.acknowledge("default", await jobs.queue.lease("default", 600))
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 301)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon((worker := jobs.worker()).run)
            with anyio.fail_after(20):
                while len(query(file, "SELECT * FROM marks WHERE name LIKE 'unique/%'")) != 1:
                    await anyio.sleep(0.02)
            worker.stop()


RACER = """
import os, sys
from batchsender.jobs import Jobs
from batchsender.queues.drivers.sqlite import unique

if sys.argv[1:]:
    unique.point = lambda *args: os.kill(os.getpid(), 9)  # The job is written, and its key is not.
noop = Jobs("sqlite:///queue.db").noop
print(*(noop.options(unique=str(key)).dispatch_blocking() for key in range(20)))
"""


async def test_processes_agree_on_each_key_even_if_one_is_killed_in_its_write(tmp_path):
    def start(*arguments):
        command = [sys.executable, "-c", RACER, *arguments]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    with start("die") as killed:
        assert killed.wait() == -9
    first, second = (each.communicate()[0].split() for each in [start(), start()])
    assert first == second == await pending(Jobs(f"sqlite:///{tmp_path}/queue.db"))
    assert len(first) == 20


# In the caller's transaction.


@pytest.fixture
async def outbox(request, postgresql, tmp_path, monkeypatch):
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # These tests block their own loop.
    is_sqlite = getattr(request, "param", None) == "sqlite"
    url = f"sqlite+aiosqlite:///{tmp_path}/app.db" if is_sqlite else postgresql.url
    async with open_queue(url, table=f"t{time.time_ns()}") as queue:
        with closing(Jobs(queue)) as jobs:
            yield url, jobs


async def dispatch_in(caller, jobs):
    job = jobs.noop.options(unique="a", connection=caller.connection)
    return job.dispatch_blocking() if caller.is_blocking else await job.dispatch()


@pytest.mark.parametrize(
    ("outbox", "begin"),
    [
        ("postgresql", libraries.asyncpg_pooled),
        ("postgresql", libraries.django_atomic),
        ("postgresql", libraries.sqlalchemy_async_connection),
        ("sqlite", libraries.plain_sqlite3),
        ("sqlite", libraries.sqlalchemy_session),
    ],
    indirect=["outbox"],
)
async def test_a_transaction_takes_a_key_only_if_it_commits(outbox, begin):
    url, jobs = outbox
    with suppress(libraries.RollBack):
        async with begin(url) as caller:
            await dispatch_in(caller, jobs)
            raise libraries.RollBack
    async with begin(url) as caller:
        first = await dispatch_in(caller, jobs)
        assert await dispatch_in(caller, jobs) == first
    assert [await jobs.noop.options(unique="a").dispatch()] == await pending(jobs) == [first]
    await jobs.queue.set_aside("default", await jobs.queue.lease("default"))
    async with begin(url) as caller:
        assert await dispatch_in(caller, jobs) != first


async def test_a_dispatch_waits_for_the_transaction_that_has_its_key(outbox):
    url, jobs = outbox
    ids = []

    async def dispatch():
        ids.append(await jobs.noop.options(unique="a").dispatch())

    async with anyio.create_task_group() as tasks, libraries.asyncpg_pooled(url) as caller:
        first = await dispatch_in(caller, jobs)
        tasks.start_soon(dispatch)
        await anyio.sleep(0.2)
        assert ids == []
    assert ids == await pending(jobs) == [first]


async def test_a_waiting_job_does_not_start_before_a_transaction_that_asked_for_it_ends(outbox):
    url, jobs = outbox
    first = await jobs.noop.options(unique="a").dispatch()
    async with libraries.asyncpg_pooled(url) as caller:
        assert await dispatch_in(caller, jobs) == first
        assert await jobs.queue.lease("default") == []
    assert len(await jobs.queue.lease("default")) == 1


async def test_a_worker_does_not_wait_for_an_old_key_that_a_transaction_has(outbox, monkeypatch):
    url, jobs = outbox
    monkeypatch.setattr("batchsender.jobs.unique.KEEP_SECONDS", 0)
    await jobs.noop.options(unique="a").dispatch()
    await jobs.queue.acknowledge("default", await jobs.queue.lease("default"))
    async with libraries.asyncpg_pooled(url) as caller:
        second = await dispatch_in(caller, jobs)
        with anyio.fail_after(10):
            await jobs.worker(WorkerSettings(max_idle=0)).run()
    assert await jobs.noop.options(unique="a").dispatch() == second


# Timed jobs.


async def test_a_job_is_due_at_its_moment_and_one_in_the_past_at_once(jobs):
    now = datetime.now(UTC)
    await jobs.noop.options(delay=5).options(at=now + timedelta(hours=1)).dispatch()
    past = await jobs.noop.options(at=now - timedelta(hours=1)).dispatch()
    assert [each.id for each in await jobs.queue.lease("default", 2)] == [past]
    [waiting] = await jobs.queue.peek("default")
    assert waiting.due_at == pytest.approx(now.timestamp() + 3600, abs=0.001)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"at": datetime(2030, 1, 1)}, "at=2030-01-01 00:00:00 has no time zone"),
        ({"at": 60}, "use delay"),
        ({"at": datetime.now(UTC), "delay": 1}, "give only one"),
    ],
)
def test_a_moment_that_is_unclear_is_refused(jobs, options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        jobs.noop.options(**options)
