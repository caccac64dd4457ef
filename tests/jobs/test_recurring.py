"""Recurring jobs, in virtual time."""

import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from itertools import count
from zoneinfo import ZoneInfo

import anyio
import pytest

from batchsender import ConfigurationError
from batchsender.jobs import Jobs
from batchsender.queues import QueueError, Unsupported, WorkerSettings, open_queue
from batchsender.queues.drivers.memory import MemoryDriver

from ..support.helpers import backend_options

pytestmark = pytest.mark.anyio

START = datetime(2030, 1, 1, tzinfo=UTC).timestamp()


@pytest.fixture
def anyio_backend():
    return backend_options("virtual-asyncio")


class World:
    """One queue, a clock that can be set, and the times at which the job ran."""

    def __init__(self, monkeypatch):
        self.queue, self.ran = open_queue("memory://"), []
        self.set_clock(1)
        monkeypatch.setattr(time, "time", lambda: self._offset + anyio.current_time())

    def set_clock(self, seconds):
        self._offset = START + seconds - anyio.current_time()

    def deploy(self, lasts=0, **options):
        jobs = Jobs(self.queue, queues={"bulk": "memory://"})

        @jobs.job(name="tick", **options)
        async def tick():
            self.ran.append(int(time.time() - START))
            await anyio.sleep(lasts)

        return jobs

    async def work(self, seconds, *workers):
        async with anyio.create_task_group() as tasks:
            for worker in workers:
                tasks.start_soon(worker.run)
            await anyio.sleep(seconds)
            for worker in workers:
                worker.stop()

    async def visit(self, seconds, jobs):
        """At that time, a worker does what there is to do, and stops."""
        self.set_clock(seconds)
        await jobs.worker(WorkerSettings(max_idle=0)).run()


@pytest.fixture
async def world(monkeypatch):
    return World(monkeypatch)


async def test_each_tick_runs_once_however_many_workers_there_are(world):
    await world.work(7.5, *(world.deploy(every=timedelta(seconds=2)).worker() for _ in range(3)))
    assert world.ran == [2, 4, 6, 8]


async def test_ticks_that_were_missed_run_once_and_a_restart_repeats_none(world):
    for moment in (1, 5, 95, 96, 100):
        await world.visit(moment, world.deploy(every=10))
    assert world.ran == [95, 100]


async def test_a_changed_schedule_starts_with_its_deploy(world):
    await world.visit(1, world.deploy(every=100))
    for moment in (55, 59, 61):
        await world.visit(moment, world.deploy(every=10))
    assert world.ran == [61]


async def test_a_removed_schedule_leaves_nothing_behind(world):
    await world.work(1.5, world.deploy(every=2).worker())
    await world.work(5, world.deploy().worker())
    assert (world.ran, await world.queue.channels()) == ([2], [])


async def test_a_tick_that_two_deploys_share_runs_once(world):
    await world.work(5.5, world.deploy(every=2).worker(), world.deploy(every=3).worker())
    assert world.ran == [2, 3, 4, 6]


async def test_a_unique_job_skips_the_ticks_that_come_while_it_runs(world):
    await world.work(8, world.deploy(every=2, unique="one", lasts=3).worker())
    assert world.ran == [2, 6]


async def test_only_a_worker_that_would_run_the_job_dispatches_it(world):
    jobs = world.deploy(every=2, channel="slow")
    quick, bulk = jobs.worker(), jobs.worker(queue="bulk")
    quick.channels = ["default"]
    await world.work(4, quick, bulk)
    assert (await world.queue.channels(), await bulk.queue.channels()) == ([], [])


async def test_a_job_of_a_named_queue_recurs_there(world):
    await world.work(2, world.deploy(every=2, queue="bulk").worker(queue="bulk"))
    assert world.ran == [2]


async def test_a_worker_for_one_message_waits_for_a_tick(world):
    assert (
        await world.deploy(every=3).worker(WorkerSettings(max_messages=1)).run() == "max_messages"
    )
    assert world.ran == [3]


async def test_an_idle_worker_first_runs_what_is_due_even_if_the_queue_is_slow(world, monkeypatch):
    put_once = MemoryDriver.put_once

    async def slowly(*arguments):
        await anyio.sleep(2)
        return await put_once(*arguments)

    monkeypatch.setattr(MemoryDriver, "put_once", slowly)
    for moment in (1, 150):
        await world.visit(moment, world.deploy(every=100))
    assert world.ran == [152]


@pytest.mark.parametrize(("is_stored", "ran"), [(False, [5]), (True, [4])])
async def test_a_tick_whose_write_fails_runs_once(world, monkeypatch, is_stored, ran):
    put_once, writes = MemoryDriver.put_once, count()

    async def fail_once(*arguments):
        fails = next(writes) == 1
        answer = await put_once(*arguments) if is_stored or not fails else None
        if fails:
            raise QueueError("cut off")
        return answer

    monkeypatch.setattr(MemoryDriver, "put_once", fail_once)
    await world.work(6, world.deploy(every=4).worker())
    assert world.ran == ran


async def test_a_clock_that_was_far_ahead_does_not_stop_the_job(world, caplog):
    world.set_clock(1_000_001)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(world.work, 6, world.deploy(every=2).worker())
        await anyio.sleep(0.5)
        world.set_clock(0.2)
    assert world.ran == [2, 4]
    assert "check the clocks" in caplog.text


@pytest.mark.parametrize(
    ("cron", "day", "expected"),
    [
        ("30 2 * * *", "2030-03-31", ["03:00+0200"]),
        ("30 2 * * *", "2030-10-27", ["02:30+0200"]),
        ("30 * * * *", "2030-03-31", ["01:30+0100", "03:30+0200", "04:30+0200"]),
        ("30 * * * *", "2030-10-27", ["01:30+0200", "02:30+0200", "02:30+0100"]),
    ],
)
async def test_cron_is_right_when_the_clocks_change(world, cron, day, expected):
    zone = ZoneInfo("Europe/Berlin")
    first = int(datetime.fromisoformat(f"{day}T01:00").replace(tzinfo=zone).timestamp() - START)
    for moment in range(first, first + 3 * 3600, 900):
        await world.visit(moment, world.deploy(cron=cron, timezone="Europe/Berlin"))
    assert [f"{datetime.fromtimestamp(START + at, zone):%H:%M%z}" for at in world.ran] == expected


async def test_a_schedule_that_starts_in_the_repeated_hour_has_missed_nothing(world):
    second_time = datetime(2030, 10, 27, 1, 10, tzinfo=UTC).timestamp() - START
    for moment in (second_time, second_time + 1800):
        await world.visit(moment, world.deploy(cron="30 2 * * *", timezone="Europe/Berlin"))
    assert world.ran == []


async def test_cron_is_in_utc_by_default(world):
    for moment in (1, 6 * 3600 - 1, 6 * 3600):
        await world.visit(moment, world.deploy(cron="0 6 * * *"))
    assert world.ran == [6 * 3600]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"every": 0}, "every=0 is not valid"),
        ({"every": float("nan")}, "every=nan is not valid"),
        ({"every": "5"}, "use seconds"),
        ({"every": 5, "cron": "* * * * *"}, "keep one"),
        ({"every": 5, "timezone": "UTC"}, "only for cron"),
        ({"cron": "* * * * * *"}, "give minute, hour"),
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "0 0 30 2 *"}, "day"),
        ({"cron": "* * * * *", "timezone": "../Mars"}, "is not known"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(jobs, options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        jobs.job(**options)


def test_a_recurring_job_can_need_no_argument(jobs):
    with pytest.raises(ConfigurationError, match="nothing can pass it 'day'"):
        jobs.job(lambda day: None, name="report", every=5)


def test_a_dispatch_cannot_recur(jobs):
    with pytest.raises(ConfigurationError, match=r"give it to @jobs\.job"):
        jobs.noop.options(every=5)


def test_a_worker_on_a_queue_that_cannot_do_it_fails_at_its_start(tmp_path):
    jobs = Jobs(f"file://{tmp_path}")
    jobs.job(lambda: None, name="tick", cron="0 0 1 1 *")
    with pytest.raises(Unsupported, match="recurring job atomically"):
        anyio.run(jobs.worker().run)


WORKER = """
import asyncio, os, sys, time
from batchsender.jobs import Jobs
from batchsender.queues import WorkerSettings
from batchsender.queues.drivers.sqlite import driver

jobs = Jobs("sqlite:///queue.db")
jobs.job(lambda: print("ran"), name="tick", every=100)
time.time = lambda: 150 if sys.argv[1] == "first" else 250
if sys.argv[1] == "die":  # The tick is claimed, and its job is not written yet.
    driver.insert_messages = lambda *args: os.kill(os.getpid(), 9)
asyncio.run(jobs.worker(WorkerSettings(max_idle=0)).run())
"""


def test_a_kill_between_claiming_a_tick_and_storing_its_job_loses_nothing(tmp_path):
    results = [
        subprocess.run([sys.executable, "-c", WORKER, mode], cwd=tmp_path, capture_output=True)
        for mode in ("first", "die", "last")
    ]
    assert [(r.returncode, r.stdout) for r in results] == [(0, b""), (-9, b""), (0, b"ran\n")]
