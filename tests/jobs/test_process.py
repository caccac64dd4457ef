"""Jobs that run in a child process."""

import os
import subprocess
import sys
from functools import wraps

import psutil
import pytest

from batchsender import ConfigurationError
from batchsender.jobs import chain

from ..support.helpers import until
from . import child_jobs
from .support import errors, work

pytestmark = pytest.mark.anyio


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_child_is_reused_and_serves_hooks_and_chains_and_ends_with_the_worker(jobs):
    seen = []
    jobs.around(child_jobs.around)
    jobs.after(lambda job: seen.append((job.result, job.output)))
    whereabouts = jobs.job(child_jobs.whereabouts, process=True)
    doubled = jobs.job(child_jobs.doubled, process=True)
    await chain(whereabouts.bind(1), doubled.bind(), whereabouts.bind()).dispatch()
    await work(jobs, concurrency=1)
    [pid, _], _ = seen[0]
    assert seen == [([pid, 1], "hello from 1\n"), (2, ""), ([pid, 2], "hello from 2\n")]
    assert pid != os.getpid() and is_gone(pid)


async def test_a_child_is_killed_at_the_timeout_with_what_it_started(jobs, tmp_path):
    stuck = jobs.job(child_jobs.stuck, process=True, timeout=0.5, tries=1)
    await stuck.dispatch(str(tmp_path / "pids"))
    await work(jobs)
    assert "it did not end within 0.5 s" in (await errors(jobs))[0]
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    await until(lambda: all(map(is_gone, pids)))


async def test_each_way_to_fail_in_a_child_fails_only_that_job(jobs, caplog):
    ends = jobs.job(child_jobs.ends, process=True, tries=1)
    for how in ("odd", "reject", "crash", "later"):
        await ends.dispatch(how)
    await work(jobs, concurrency=1)
    odd, rejected, crashed, later = await errors(jobs)
    assert "Odd: 1 and 2\nTraceback" in odd and odd.endswith(" in ends")
    assert 'child_jobs.py", line' in caplog.text
    assert (rejected, "its process died" in crashed, "run again" in later) == ("no", True, True)


async def test_a_function_that_a_child_could_not_import_is_refused(jobs):
    with pytest.raises(ConfigurationError, match="top level of a module"):
        jobs.job(lambda: None, name="job", process=True)


async def test_a_child_ignores_the_workers_signals_and_its_forks_do_not(jobs):
    await jobs.job(child_jobs.forks_and_is_signalled, process=True, timeout=20).dispatch()
    await work(jobs)
    assert await errors(jobs) == ["1 and 2"]


async def test_a_job_whose_name_leads_to_another_function_is_not_run(jobs):
    guarded = wraps(child_jobs.ends)(lambda how: None)
    await jobs.job(guarded, process=True).dispatch("crash")
    await work(jobs)
    assert "would find another function" in (await errors(jobs))[0]


PROGRAM = """
import asyncio, ctypes, os
from batchsender.jobs import Jobs

jobs = Jobs("memory://")

@jobs.job(process=True)
def long():
    print(os.getpid(), flush=True)
    ctypes.PyDLL(None).sleep(60)  # This holds the GIL.

if __name__ == "__main__":
    long.dispatch_blocking()
    asyncio.run(jobs.worker().run())
"""


async def test_a_child_does_not_outlive_a_worker_that_is_killed(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    with subprocess.Popen([sys.executable, tmp_path / "program.py"], stdout=-1) as worker:
        try:
            pid = int(worker.stdout.readline())
        finally:
            worker.kill()
    await until(lambda: is_gone(pid))
