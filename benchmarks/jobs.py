"""Jobs that do nothing: how fast a default worker runs them, and how fast they are dispatched."""

import asyncio
import logging
import os

from batchsender.cli.work import LOG_FORMAT
from batchsender.jobs import Jobs
from batchsender.queues import Length

from .harness import BATCH, batches, compare, medians, numbered_dicts, print_table, timing
from .peers import Roll
from .worker import PEERS, PLACES, run

COUNT = 50_000
ONE_BY_ONE_COUNT = 5000


async def dispatch_all(job, payloads, at_once):
    for chunk in batches(payloads, at_once):
        if at_once == 1:
            await job.dispatch(*chunk)
        else:
            await asyncio.gather(*map(job.dispatch, chunk))


async def drain(url, count, is_async, is_logged=False):
    """Timed up to the last acknowledgement."""
    if is_logged:
        logging.basicConfig(filename=os.devnull, level=logging.INFO, format=LOG_FORMAT)

    def plain(payload):
        roll.note(payload)

    async def nothing(payload):
        roll.note(payload)

    payloads, jobs = numbered_dicts(count), Jobs(url)
    await dispatch_all(jobs.job(nothing if is_async else plain), payloads, BATCH)
    jobs.close()
    worker, loop = jobs.worker(), asyncio.get_running_loop()
    roll = Roll(payloads, lambda: loop.call_soon_threadsafe(worker.stop))
    with timing(count) as figures:
        await worker.run()
    roll.check()
    async with jobs.queue as queue:
        assert await queue.length(jobs.default_channel) == Length(0, 0, 0)
    return figures


async def dispatch(url, count, at_once):
    """Each call returns only when its job is stored."""
    [first, *payloads], jobs = numbered_dicts(count + 1), Jobs(url)
    job = jobs.job(lambda payload: None, name="nothing")
    await job.dispatch(first)  # which connects
    with timing(count) as figures:
        await dispatch_all(job, payloads, at_once)
    jobs.close()
    async with jobs.queue as queue:
        assert await queue.length(jobs.default_channel) == Length(count + 1, 0, 0)
    return figures


def jobs(rounds):
    comparisons, rows = {}, []
    for name, new_place in PLACES.items():
        ours = {
            "batchsender, async jobs": (new_place, drain, COUNT, True),
            "batchsender, plain jobs": (new_place, drain, COUNT, False),
            "batchsender, async jobs, logged": (new_place, drain, COUNT, True, True),
            "batchsender, plain jobs, logged": (new_place, drain, COUNT, False, True),
        }
        comparisons |= compare(f"Jobs on {name}", ours | PEERS[name], rounds, run)
        ways = {
            f"{name}, one at a time": (new_place, dispatch, ONE_BY_ONE_COUNT, 1),
            f"{name}, {BATCH} at once": (new_place, dispatch, COUNT, BATCH),
        }
        rows += [
            (way, f"{1e6 / figures['wall']:,.0f}", f"{figures['cpu']:.2f}")
            for way, figures in medians(ways, rounds, run).items()
        ]
    print_table("Dispatching jobs", ("", "Jobs/s", "CPU µs"), rows)
    return comparisons
