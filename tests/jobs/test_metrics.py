"""The counts of attempts, in `stats()` and in Prometheus."""

import asyncio
import os

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from batchsender import DestinationError
from batchsender.jobs import JobRejected, Jobs, RetryLater
from batchsender.prometheus import register
from batchsender.queues import WorkerSettings

from ..queues.workers import running
from ..support.helpers import run_program
from ..support.virtual_time import run_repeatably
from .support import stored


def run(jobs, payloads, **settings):
    """Give each payload one attempt, and return the worker."""
    worker = jobs.worker(WorkerSettings(max_messages=len(payloads), **settings))

    async def main():
        await jobs.queue.publish(payloads, "default")
        await worker.run()

    asyncio.run(main())
    return worker


def sample(registry, metric, job, **labels):
    labels = {"worker": "jobs-worker", "job": job, **labels}
    return registry.get_sample_value(f"batchsender_job_{metric}", labels)


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (None, "succeeded"),
        (ValueError(), "failed"),
        (JobRejected("no"), "rejected"),
        (DestinationError("down"), "deferred"),
        (RetryLater(60), "retry_later"),
    ],
)
def test_an_attempt_counts_under_its_job_and_outcome(jobs, error, outcome):
    @jobs.job(name="mine")
    async def mine():
        await asyncio.sleep(0.011)
        if error:
            raise error

    register(worker := run(jobs, [stored("mine")]), registry := CollectorRegistry())
    [(name, job)] = worker.stats().jobs.items()
    assert (name, {k: v for k, v in job.attempts.items() if v}) == ("mine", {outcome: 1})
    assert sample(registry, "attempts_total", "mine", outcome=outcome) == 1
    assert sample(registry, "duration_seconds_bucket", "mine", le="0.01") == 0
    assert sample(registry, "duration_seconds_bucket", "mine", le="3600.0") == 1


def test_no_attempt_in_a_thread_is_missed(jobs):
    jobs.job(lambda: None, name="plain")
    job = run(jobs, [stored("plain")] * 1000, concurrency=8).stats().jobs["plain"]
    assert job.attempts["succeeded"] == sum(job.seconds.counts) == 1000


def test_a_message_cannot_make_up_a_label(jobs):
    worker = run(jobs, [stored("made-up"), "no job", stored("batchsender.noop")])
    assert list(worker.stats().jobs) == ["batchsender.noop"]


def test_jobs_past_the_first_hundred_share_a_label(jobs):
    names = [jobs.job(lambda: None, name=f"job{number}").name for number in range(105)]
    counted = run(jobs, [stored(name) for name in names] * 2).stats().jobs
    assert sorted(job.attempts["succeeded"] for job in counted.values()) == [2] * 100 + [10]
    assert counted["_other"].attempts["succeeded"] == 10


def test_a_job_shows_as_paused_until_it_works_again():
    jobs, registry, outage = Jobs("memory://"), CollectorRegistry(), [True]

    @jobs.job(name="charge")
    async def charge():
        if outage:
            raise DestinationError("the bank is down")

    def paused():
        return [sample(registry, "paused", name) for name in ("charge", "batchsender.noop")]

    async def main():
        await jobs.queue.publish([stored("batchsender.noop")] + [stored("charge")] * 50, "default")
        register(worker := jobs.worker(), registry)
        async with running(worker):
            await asyncio.sleep(5)
            during = paused()
            outage.clear()
            await asyncio.sleep(70)
            return during, paused()

    assert run_repeatably(main()) == ([1, 0], [0, 0])


def test_several_processes_add_up(tmp_path):
    program = """
        import asyncio, os
        from batchsender.jobs import Jobs
        from batchsender.prometheus import register
        from batchsender.queues import WorkerSettings

        child = os.fork()
        jobs = Jobs("memory://")
        register(worker := jobs.worker(WorkerSettings(max_messages=1)))
        for _ in range(2):  # Each dispatch has a close, at which the figures are copied.
            jobs.noop.dispatch_blocking()
            jobs.close()
            asyncio.run(worker.run())
        if child:
            os.waitpid(child, 0)
    """
    run_program(program, env={**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})
    MultiProcessCollector(registry := CollectorRegistry(), tmp_path)
    assert sample(registry, "attempts_total", "batchsender.noop", outcome="succeeded") == 4
    assert sample(registry, "attempts_total", "batchsender.noop", outcome="failed") == 0
    assert sample(registry, "duration_seconds_count", "batchsender.noop") == 4
