"""What is logged and stored of each attempt."""

import logging

import pytest

from batchsender.jobs import JobRejected, current_job

from .support import errors, work

pytestmark = pytest.mark.anyio


def culprit():
    return {}["total"]


def lines(caplog):
    return [each for each in caplog.records if each.name == "batchsender.jobs"]


async def test_each_attempt_has_one_line(jobs, caplog):
    caplog.set_level(logging.INFO)

    @jobs.job(name="flaky")
    def flaky():
        if current_job().attempt == 1:
            raise ValueError("one\ntwo")

    job_id = await flaky.dispatch()
    await work(jobs)
    assert [(r.job, r.job_id, r.attempt, r.outcome, r.levelname) for r in lines(caplog)] == [
        ("flaky", job_id, 1, "failed", "WARNING"),
        ("flaky", job_id, 2, "succeeded", "INFO"),
    ]
    first = lines(caplog)[0]
    assert first.getMessage() == (
        f"job flaky {job_id!r}, attempt 1: failed in {first.seconds:.3f} s: 'ValueError: one'"
    )


@pytest.mark.parametrize("is_plain", [True, False])
async def test_a_traceback_is_logged_and_stored_without_our_frames(jobs, caplog, is_plain):
    def plain():
        culprit()

    async def asynchronous():
        culprit()

    @jobs.around
    def around(job):
        yield

    for name in ("first", "second"):
        await jobs.job(plain if is_plain else asynchronous, name=name, tries=1).dispatch()
    await work(jobs)
    assert caplog.text.count("in culprit\n    return") == 2
    assert "batchsender/jobs/" not in caplog.text and "anyio" not in caplog.text
    for error in await errors(jobs):
        summary, _, first, second, *_ = error.splitlines()
        assert summary == "failed 1 attempt(s); last error: KeyError: 'total'"
        assert first.startswith("  jobs/test_attempt_logs.py:") and first.endswith(" in culprit")
        assert second.endswith("in plain" if is_plain else "in asynchronous")


async def test_a_deep_traceback_with_a_long_message_keeps_both_of_its_ends(jobs):
    def descend(depth):
        if not depth:
            raise ValueError("x" * 1000)
        descend(depth - 1)

    @jobs.job(tries=1)
    def outermost():
        descend(50)

    await outermost.dispatch()
    await work(jobs)
    [error] = await errors(jobs)
    assert "in descend\n  ...\n" in error and error.endswith("in outermost")


async def test_a_rejection_is_logged_as_an_error(jobs, caplog):
    @jobs.job
    async def refuse():
        raise JobRejected("no such user")

    await refuse.dispatch()
    await work(jobs)
    assert [(each.outcome, each.levelname) for each in lines(caplog)] == [("rejected", "ERROR")]
