import asyncio
import json
import sys
import threading
import time
from contextvars import ContextVar

import anyio
import pytest

from batchsender import (
    BatchSenderError,
    ConfigurationError,
    DeliveryFailed,
    GzipCodec,
    InvalidMessage,
)
from batchsender.jobs import JobRejected, Jobs, current_job
from batchsender.queues import Length, Unsupported, WorkerSettings, open_queue
from batchsender.queues.drivers.memory import MemoryDriver

from ..support.helpers import real_time, run_program
from .support import errors, work

pytestmark = pytest.mark.anyio


def at_module_level():
    return "called"


@real_time
async def test_async_plain_and_lambda_jobs_run_once_stored(jobs):
    ran = []

    @jobs.job
    async def first(word: str):
        ran.append(word)

    @jobs.job(name="second")
    def second(word: str):
        ran.append(word if threading.current_thread() is not threading.main_thread() else "on loop")

    third = jobs.job(lambda word: ran.append(word), name="third")
    await first.dispatch("a")
    await second.dispatch(word="b")
    third.dispatch_blocking("c")
    assert (ran, await jobs.queue.length("default")) == ([], Length(3, 0, 0))
    await work(jobs)
    assert sorted(ran) == ["a", "b", "c"]


def test_a_job_is_named_by_its_dotted_path_and_can_still_be_called(jobs):
    job = jobs.job(at_module_level)
    assert (job.name, job()) == ("tests.jobs.test_jobs.at_module_level", "called")
    assert jobs.find("at_module_level") is job


def test_a_script_names_its_jobs_as_a_worker_that_imports_it_will(tmp_path):
    (tmp_path / "app.py").write_text(
        "from batchsender.jobs import Jobs\n@Jobs().job\ndef mail(): ...\nprint(mail.name)"
    )
    program = "import runpy; runpy.run_path('app.py', run_name='__main__'); import app"
    assert run_program(program, cwd=tmp_path).stdout == "app.mail\n" * 2


def test_names_must_be_clear(jobs):
    with pytest.raises(ConfigurationError, match="register it with name="):
        jobs.job(lambda: None)
    for name in ("a.mail", "b.mail"):
        jobs.job(at_module_level, name=name)
    with pytest.raises(ConfigurationError, match=r"two jobs are named 'a\.mail'"):
        jobs.job(at_module_level, name="a.mail")
    with pytest.raises(InvalidMessage, match=r"use one of: a\.mail, b\.mail$"):
        jobs.find("mail")


@pytest.mark.parametrize(
    ("of_job", "of_dispatch", "expected"),
    [({}, {}, 4), ({"tries": 2}, {}, 2), ({"tries": 2}, {"tries": 6}, 6)],
)
async def test_tries_come_from_the_dispatch_the_job_or_the_worker(
    jobs, of_job, of_dispatch, expected
):
    attempts = []

    @jobs.job(**of_job)
    async def fail():
        attempts.append(current_job().attempt)
        raise ValueError("no")

    await fail.options(**of_dispatch).dispatch()
    await work(jobs, tries=4)
    assert attempts == list(range(1, expected + 1))
    [error] = await errors(jobs)
    assert error.startswith(f"failed {expected} attempt(s)")


async def test_a_job_can_refuse_further_tries(jobs):
    @jobs.job
    async def refuse():
        raise JobRejected(f"attempt {current_job().attempt}: no such user")

    await refuse.dispatch()
    await work(jobs)
    assert await errors(jobs) == ["attempt 1: no such user"]


async def test_a_job_that_exits_only_fails(jobs):
    await jobs.job(lambda: sys.exit(3), name="exit", tries=1).dispatch()
    await work(jobs)
    assert "it called sys.exit(3)" in (await errors(jobs))[0]


async def test_options_reach_the_queue(jobs):
    job = jobs.job(at_module_level, channel="slow", priority=1, headers={"a": 1})
    await job.options(delay=100, ttl=200, priority=5, headers={"b": 2}).dispatch()
    await job.dispatch()
    plain, special = await jobs.queue.peek("slow")
    assert (plain.priority, plain.due_at, plain.headers) == (1, None, {"a": 1})
    assert (special.priority, special.headers) == (5, {"a": 1, "b": 2})
    assert special.due_at - time.time() == pytest.approx(100, abs=20)
    assert special.expires_at - special.due_at == pytest.approx(100, abs=1)


@pytest.mark.parametrize(
    "options",
    [
        {"tries": 0},
        {"dleay": 1},
        {"priority": 500},
        {"channel": "unknown"},
        {"queue": "unknown"},
        {"headers": {"h": b"x"}},
    ],
)
def test_a_wrong_option_is_refused(jobs, options):
    with pytest.raises(ConfigurationError):
        jobs.job(at_module_level).options(**options)


async def test_a_job_can_go_to_another_queue_and_be_compressed_there():
    jobs, ran = Jobs("memory://", queues={"bulk": open_queue("memory://", codec=GzipCodec())}), []
    await jobs.job(lambda: ran.append(1), name="job", queue="bulk").dispatch()
    await work(jobs)
    assert ran == []
    await work(jobs, queue="bulk")
    assert ran == [1]
    jobs.close()


async def test_a_worker_leaves_other_channels_of_the_queue_alone(jobs):
    await jobs.queue.publish(["not a job"], "events")
    await work(jobs)
    assert await jobs.queue.length("events") == Length(1, 0, 0)


async def test_a_job_knows_itself_and_passes_its_transaction_on(jobs):
    seen = []

    @jobs.job
    def child():
        seen.append(current_job())

    @jobs.job(headers={"tenant": "a"})
    async def parent():
        seen.append(current_job())
        await child.dispatch()
        await anyio.to_thread.run_sync(child.dispatch_blocking)

    job_id = await parent.bind().dispatch(transaction_id="request-7")
    await work(jobs)
    assert (seen[0].id, seen[0].attempt, seen[0].headers) == (job_id, 1, {"tenant": "a"})
    assert [job.transaction_id for job in seen] == ["request-7"] * 3
    assert len({job.id for job in seen}) == 3
    with pytest.raises(BatchSenderError, match="only inside a job"):
        current_job()


async def test_a_bound_job_is_a_value_that_survives_json(jobs):
    ran, numbers = [], [1]
    bound = jobs.job(lambda numbers: ran.append(numbers), name="job").bind(numbers)
    numbers.append(2)
    text = bound.options(priority=3).to_json()
    assert json.loads(text) == {"job": "job", "args": {"numbers": [1]}, "options": {"priority": 3}}
    assert await jobs.from_json(text).dispatch() != await bound.dispatch()
    await work(jobs)
    assert ran == [[1], [1]]
    with pytest.raises(InvalidMessage, match="has no parameter"):
        jobs.from_json('{"job": "job", "args": {"other": 1}}')


async def test_concurrent_dispatches_share_writes(jobs, monkeypatch):
    put, writes = MemoryDriver.put, []

    async def slow_put(self, channel, envelopes, *, failed):
        writes.append(len(envelopes))
        await anyio.sleep(0.05)
        return await put(self, channel, envelopes, failed=failed)

    monkeypatch.setattr(MemoryDriver, "put", slow_put)
    job = jobs.job(at_module_level)
    await job.dispatch()
    await asyncio.gather(*(job.dispatch() for _ in range(200)))
    assert sum(writes) == 201 and len(writes) < 20


async def test_a_dispatch_to_a_queue_that_stays_down_raises(tmp_path):
    jobs = Jobs(f"sqlite:///{tmp_path}/missing/queue.db", dispatch_timeout=0.1)
    with pytest.raises(DeliveryFailed, match="check that its folder exists"):
        await jobs.job(at_module_level).dispatch()
    jobs.close()


def test_a_forked_child_can_dispatch(tmp_path):
    program = """
        import asyncio, os
        from batchsender.jobs import Jobs

        jobs = Jobs()
        job = jobs.job(lambda: None, name="job")
        job.dispatch_blocking()
        if os.fork() == 0:
            asyncio.run(job.dispatch())
            os._exit(0)
        os.wait()
        job.dispatch_blocking()
        print(asyncio.run(jobs.queue.length("default")).pending)
    """
    assert run_program(program, cwd=tmp_path).stdout == "3\n"


async def test_with_sync_a_job_runs_at_dispatch_and_its_error_reaches_the_caller():
    jobs, ran = Jobs("sync://"), []

    @jobs.job(delay=3600, tries=5)
    def divide(by: int):
        ran.append(6 // by)

    await divide.dispatch(2)
    divide.dispatch_blocking(3)
    for dispatch in (divide.dispatch, divide.dispatch_blocking):
        with pytest.raises(ZeroDivisionError):
            await dispatch(0)
    assert ran == [3, 2]
    with pytest.raises(Unsupported, match="there is no stored queue"):
        jobs.worker()


def test_importing_batchsender_loads_nothing_of_queues_jobs_or_the_spool():
    loaded = run_program("import sys, batchsender; print(*sys.modules)").stdout.split()
    unwanted = ("batchsender.queues", "batchsender.jobs", "batchsender.cli", "sqlite3", "click")
    assert [name for name in loaded if name.startswith(unwanted)] == []


def test_with_sync_a_job_can_dispatch_another_in_the_blocking_form():
    jobs, seen = Jobs("sync://"), []

    @jobs.job
    async def count_down(number: int):
        seen.append(current_job().transaction_id)
        if number:
            count_down.dispatch_blocking(number - 1)

    count_down.bind(2).dispatch_blocking(transaction_id="t")
    assert seen == ["t"] * 3


async def test_a_worker_serves_the_channel_of_a_job_that_is_registered_later(jobs):
    worker, ran = jobs.worker(WorkerSettings(max_idle=0)), []
    await jobs.job(lambda: ran.append(1), name="late", channel="new").dispatch()
    await worker.run()
    assert ran == [1]


async def test_one_dispatch_can_lift_the_timeout():
    jobs = Jobs("sync://", timeout=0.001)

    @jobs.job
    async def slow():
        await anyio.sleep(0.02)

    with pytest.raises(TimeoutError):
        await slow.dispatch()
    await slow.options(timeout=float("inf")).dispatch()


@real_time
async def test_a_job_never_sees_the_context_variables_of_another(jobs):
    tenant, seen = ContextVar("tenant", default=None), []

    @jobs.job
    async def serve(name: int):
        before = tenant.get()
        tenant.set(name)
        await anyio.lowlevel.checkpoint()
        seen.append((before, tenant.get() == name))

    for number in range(100):
        await serve.dispatch(number)
    await work(jobs)
    assert seen == [(None, True)] * 100
