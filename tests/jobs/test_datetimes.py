"""A job's `delay` and `ttl` as moments."""

from datetime import UTC, datetime, timedelta

import anyio
import pytest

from batchsender import ConfigurationError
from batchsender.jobs import chain
from batchsender.queues import WorkerSettings

pytestmark = pytest.mark.anyio


def after(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


async def test_the_moments_survive_json_and_reach_the_queue(jobs):
    due, expiry = after(100), after(200)
    bound = jobs.echo.options(delay=5, headers={"a": 1}).bind("x").options(delay=due, ttl=expiry)
    await jobs.from_json(bound.to_json()).dispatch()
    [stored] = await jobs.queue.peek("default")
    assert (stored.due_at, stored.expires_at) == (due.timestamp(), expiry.timestamp())
    assert stored.headers["a"] == 1


@pytest.mark.parametrize("delay", [0, None])
async def test_a_later_delay_replaces_a_moment(jobs, delay):
    await jobs.echo.options(delay=after(100)).options(delay=delay).dispatch("x")
    assert len(await jobs.queue.lease("default")) == 1


async def test_a_step_whose_ttl_passes_during_its_chain_is_the_one_set_aside(jobs):
    @jobs.job(name="first")
    async def first() -> None:
        await anyio.sleep(0.1)

    await chain(first.bind(), jobs.echo.bind("x").options(ttl=after(0.1))).dispatch()
    await jobs.worker(WorkerSettings(max_idle=0.1)).run()
    [failed] = await jobs.queue.peek("default", "failed")
    assert failed.payload["job"] == "batchsender.echo"
    assert "time to live" in failed.last_error


def test_a_datetime_with_no_zone_is_refused(jobs):
    with pytest.raises(ConfigurationError, match="no time zone"):
        jobs.echo.options(delay=datetime(2030, 1, 1))
