"""A job, its hooks and its timeout, in threads and on the loop."""

import asyncio
import sys
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import anyio
import pytest

from batchsender import ConfigurationError
from batchsender.jobs import Jobs, chain, group
from batchsender.queues import Length, WorkerSettings

from ..support.helpers import until
from .support import errors, work

pytestmark = pytest.mark.anyio

marks = ContextVar("marks", default=())


def leave(mark):
    marks.set((*marks.get(), mark))


async def test_a_plain_job_and_its_hooks_share_one_thread(jobs):
    threads = {}

    def note(job):
        threads.setdefault(job.id, []).append(threading.get_ident())

    @jobs.around
    def around(job):
        note(job)
        yield
        note(job)

    @jobs.job(before=[note], after=[note])
    def nap(number: int):
        time.sleep(0.001 * (number % 3))
        return threading.get_ident()

    jobs.after(lambda job: threads[job.id].append(job.result))
    for number in range(30):
        await nap.dispatch(number)
    await work(jobs)
    assert [(len(each), len(set(each))) for each in threads.values()] == [(5, 1)] * 30


@pytest.mark.parametrize("url", ["memory://", "sync://", "sync:// blocking"])
@pytest.mark.parametrize("is_plain", [True, False])
async def test_what_hooks_of_either_kind_set_reaches_the_job_and_no_other(url, is_plain):
    jobs, seen = Jobs(url.split()[0]), []
    jobs.before(lambda job: leave("plain"))

    @jobs.before
    async def before(job):
        leave("async")

    @jobs.around
    @contextmanager
    def plain_around(job):
        leave("plain around")
        yield

    @jobs.around
    @asynccontextmanager
    async def async_around(job):
        with anyio.CancelScope():  # This must be left in the task that entered it.
            leave("async around")
            yield

    def plain():
        seen.append(marks.get())

    async def asynchronous():
        plain()

    job = jobs.job(plain if is_plain else asynchronous)
    for _ in range(2):
        if url.endswith("blocking"):
            await anyio.to_thread.run_sync(job.dispatch_blocking)
        else:
            await anyio.to_thread.run_sync(anyio.run, job.dispatch)
    if not jobs.is_sync:
        await work(jobs)
    jobs.close()
    assert seen == [("plain", "async", "plain around", "async around")] * 2


async def test_an_around_hook_sees_the_jobs_error_and_can_fail_the_job(jobs):
    seen = []

    @jobs.around
    def transaction(job):
        try:
            yield
        except KeyError:
            seen.append("rolled back")
            raise
        raise OSError("the commit failed")

    jobs.after(lambda job: seen.append(type(job.error).__name__))
    await jobs.job(lambda: {}["a"], name="raises", tries=1).dispatch()
    await jobs.job(lambda: None, name="returns", tries=1).dispatch()
    await work(jobs, concurrency=1)
    assert seen == ["rolled back", "KeyError", "OSError"]
    assert len(await errors(jobs)) == 2


async def test_an_around_hook_that_does_not_yield_is_refused(jobs):
    async def forgets(job):
        pass

    with pytest.raises(ConfigurationError, match="must yield once"):
        jobs.around(forgets)


async def test_a_dispatch_chooses_hooks_by_name(jobs):
    calls = []
    jobs.before(lambda job: calls.append("before"), name="audit")

    @jobs.after(name="audit")
    def after(job):
        calls.append("after")

    job = jobs.job(lambda: calls.append("job"), name="job")
    await job.dispatch()
    await job.options(hooks=["audit"]).dispatch()
    await work(jobs, concurrency=1)
    assert calls == ["job", "before", "job", "after"]
    with pytest.raises(ConfigurationError, match="no hook is named 'audits'"):
        job.options(hooks=["audits"])


def test_a_blocking_dispatch_with_no_queue_runs_a_whole_chain_in_the_callers_thread():
    jobs, threads = Jobs("sync://"), []
    plain = jobs.job(lambda: threads.append(threading.get_ident()), name="plain")

    @jobs.job
    async def asynchronous():
        await anyio.sleep(0)
        plain.dispatch_blocking()
        threads.append(threading.get_ident())

    chain(group(plain.bind(), asynchronous.bind()), plain.bind()).dispatch_blocking()
    assert threads == [threading.get_ident()] * 4


async def test_an_async_job_is_cancelled_at_its_timeout_and_says_where_it_waited(jobs):
    @jobs.job(timeout=0.05, tries=1)
    async def slow():
        await anyio.sleep_forever()

    await slow.dispatch()
    await work(jobs)
    [error] = await errors(jobs)
    assert "it did not end within 0.05 s" in error and error.endswith(" in slow")


async def test_a_plain_job_past_its_timeout_keeps_its_slot_and_its_lease(jobs, caplog):
    let_go, runs = threading.Event(), []

    @jobs.job(timeout=0.01, name="slow")
    def slow(number: int):
        runs.append(number)
        let_go.wait(30)

    for number in range(3):
        await slow.dispatch(number)
    worker = jobs.worker(WorkerSettings(concurrency=2, lease=1, max_idle=0))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(worker.run)
        await until(lambda: "job slow" in caplog.text and "keeps its slot" in caplog.text)
        await anyio.sleep(1)
        held, length = sorted(runs), await jobs.queue.length("default")
        let_go.set()
    assert (held, length) == ([0, 1], Length(1, 2, 0))
    assert (sorted(runs), await errors(jobs)) == ([0, 1, 2], [])
    assert "past its timeout of 0.01 s" in caplog.text


async def test_plain_and_async_jobs_that_share_a_lease_each_run_once(jobs):
    runs = []
    plain = jobs.job(lambda number: runs.append(number), name="plain")

    @jobs.job
    async def asynchronous(number):
        runs.append(number)

    await group(*((plain if n % 7 else asynchronous).bind(n) for n in range(500))).dispatch()
    await work(jobs)
    assert sorted(runs) == list(range(500))


async def test_the_built_in_job_that_does_nothing_succeeds(jobs):
    await jobs.find("noop").dispatch()
    worker = jobs.worker(WorkerSettings(max_idle=0))
    await worker.run()
    assert (worker.stats().sent, await jobs.queue.length("default")) == (1, Length(0, 0, 0))


async def test_a_plain_hook_of_an_async_job_may_run_a_loop_of_its_own(jobs):
    ran = []
    jobs.before(lambda job: ran.append(anyio.run(anyio.sleep, 0)))
    await jobs.noop.dispatch()
    await work(jobs)
    assert ran == [None]


@pytest.mark.parametrize("error", [GeneratorExit, asyncio.CancelledError, BaseException])
async def test_whatever_a_job_raises_only_fails_its_attempt(jobs, error):
    def job():
        raise error

    seen = []
    jobs.after(lambda job: seen.append(str(job.error)))
    await jobs.job(job, tries=1).dispatch()
    await work(jobs)
    assert seen == [f"it raised {error.__name__}"]


async def test_an_async_around_hook_that_exits_only_fails_its_plain_job(jobs):
    @jobs.around
    async def exits(job):
        yield
        sys.exit(3)

    await jobs.job(lambda: None, name="job", tries=1).dispatch()
    await work(jobs)
    assert "it called sys.exit(3)" in (await errors(jobs))[0]
