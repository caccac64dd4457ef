"""When a job is tried again, also across a deploy. In virtual time."""

import anyio
import pytest

from batchsender import ConfigurationError, DestinationError, RetryPolicy
from batchsender.jobs import Jobs, RetryLater, current_job
from batchsender.queues import Length, WorkerSettings, open_queue

from ..queues.workers import running, seldom_looking
from ..support.helpers import Stopwatch, backend_options
from ..support.virtual_time import unix_time_following_the_loop
from .support import errors, stored

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return backend_options("virtual-asyncio")


@pytest.fixture
async def jobs(monkeypatch):
    with unix_time_following_the_loop(monkeypatch):
        yield Jobs("memory://")


async def run_for(seconds, jobs, *payloads, **settings):
    await jobs.queue.publish(payloads, "default")
    async with running(jobs.worker(WorkerSettings(**settings))):
        await anyio.sleep(seconds)


async def test_a_job_has_a_retry_policy_of_its_own(jobs):
    times, stopwatch = [], Stopwatch()

    @jobs.job(name="job", retry=RetryPolicy(initial_delay=20, max_attempts=3))
    async def job():
        times.append(stopwatch.seconds)
        raise ValueError

    await run_for(60, jobs, stored("job"))
    assert len(times) == 3 and times[1] >= 10 and times[2] >= times[1] + 10
    assert len(await errors(jobs)) == 1


async def test_retry_later_waits_as_asked_and_uses_a_try(jobs):
    runs, stopwatch = [], Stopwatch()

    @jobs.job(name="job", tries=3)
    async def job():
        runs.append((current_job().attempt, round(stopwatch.seconds)))
        raise RetryLater(20)

    await run_for(70, jobs, stored("job"))
    assert runs == [(1, 0), (2, 20), (3, 40)]
    assert await errors(jobs) == ["failed 3 attempt(s); last error: it asked to run again in 20 s"]


async def test_many_jobs_that_retry_later_are_no_outage(jobs):
    runs = []

    @jobs.job(name="job")
    async def job():
        runs.append(1)
        raise RetryLater(60)

    await run_for(1, jobs, *[stored("job")] * 200)
    assert len(runs) == 200


@pytest.mark.parametrize("retry_after", [None, 3])
async def test_a_destination_error_uses_no_try_and_pauses_only_its_job(jobs, retry_after):
    calls, others, stopwatch = [], [], Stopwatch()

    @jobs.job(name="partner", tries=1)
    async def partner():
        calls.append(stopwatch.seconds < 30)
        if calls[-1]:
            raise DestinationError("it is down", retry_after=retry_after)

    @jobs.job(name="other")
    async def other():
        others.append(stopwatch.seconds)

    await jobs.queue.publish([stored("other")], "default", delay=20)
    await run_for(100, jobs, *[stored("partner")] * 200)
    assert calls.count(False) == 200 and calls.count(True) < 60
    assert others == [pytest.approx(20, abs=0.3)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"retry": 5}, "must be a RetryPolicy"),
        ({"retry": RetryPolicy(max_age=5)}, "use ttl"),
        ({"retry": RetryPolicy(max_attempts=2), "tries": 3}, "give only one"),
    ],
)
async def test_a_wrong_retry_policy_is_refused(jobs, options, words):
    with pytest.raises(ConfigurationError, match=words):
        jobs.job(lambda: None, name="job", **options)


async def test_a_decorators_options_are_not_stored_but_a_dispatchs_are(jobs):
    job = jobs.job(lambda: None, name="job", timeout=1, tries=2)
    assert job.bind().to_json() == '{"job":"job","options":{}}'
    assert job.options(tries=2).bind().to_json() == '{"job":"job","options":{"tries":2}}'


NEWER = [stored("new"), stored("job", extra=1), {**stored("job"), "hooks": ["new"]}]


async def test_what_an_old_worker_does_not_know_waits_for_a_new_one(jobs):
    attempts = []

    async def old():
        attempts.append("old")

    async def new(extra: int = 0):
        attempts.append(current_job().attempt)

    jobs.job(old, name="job")
    await run_for(30, jobs, *NEWER, stored("job"), tries=1)
    deployed = Jobs(jobs.queue)
    deployed.job(new, name="job", tries=1)
    deployed.job(new, name="new", tries=1)
    deployed.before(new_hook, name="new")
    await run_for(10, deployed)
    assert attempts == ["old", 1, 1, 1]


async def new_hook(job):
    pass


@pytest.mark.parametrize(
    "payload", [stored("os.system"), stored("\U000e0001" * 100), {"version": 2, "job": []}]
)
async def test_a_job_that_no_worker_knows_is_set_aside_after_a_day(jobs, payload):
    jobs = Jobs(seldom_looking(open_queue("memory://")))
    await run_for(1, jobs, payload)
    await anyio.sleep(86_000)
    await run_for(10, jobs)
    assert await jobs.queue.length("default") == Length(1, 0, 0)
    await anyio.sleep(1000)
    await run_for(10, jobs)
    [error] = await errors(jobs)
    assert error.endswith(", nor in any other for a day; deploy it, and retry")
