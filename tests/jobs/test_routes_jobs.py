from dataclasses import dataclass
from datetime import date
from typing import Any

import anyio
import pytest

from batchsender.jobs import current_job
from batchsender.jobs.routes import MessageRoute
from batchsender.queues import open_queue

from .relay import relay, send, set_aside
from .support import errors, work

pytestmark = pytest.mark.anyio


@dataclass
class Order:
    total: int


@pytest.fixture
def queue():
    return open_queue("memory://")


@pytest.fixture
def calls():
    return []


async def test_parts_and_fields_become_typed_arguments(jobs, queue, calls):
    @jobs.job
    async def bill(zip: str, day: date, count: int, order: Order):
        calls.append((zip, day, count, order, current_job().id, current_job().headers["tenant"]))

    [sent] = await send(queue, "v1/007/2030-01-02/3", {"order": {"total": 5}}, tenant="acme")
    await relay(queue, [MessageRoute("r", "{version}/{zip}/{day}/{count}", bill)])
    await work(jobs)
    assert calls == [("007", date(2030, 1, 2), 3, Order(5), sent, "acme")]


@pytest.mark.parametrize(
    ("kind", "sent", "expected"),
    [
        (Order, {"total": 5}, Order(5)),
        (Order, b'{"total": 5}', Order(5)),
        (str, "null", "null"),
        (bytes, b"\xff", b"\xff"),
        (bytes, [1], b"[1]"),
        (Any, b"[1]", [1]),
        (Any, "123", "123"),
    ],
)
async def test_a_parameter_named_payload_gets_all_of_it(jobs, queue, calls, kind, sent, expected):
    @jobs.job
    async def take(payload: kind):
        calls.append(payload)

    await send(queue, "a", sent)
    await relay(queue, [MessageRoute("r", "a", take)])
    await work(jobs)
    assert calls == [expected]


@pytest.mark.parametrize(
    ("destination", "payload", "reason"),
    [
        ("x", {"note": ""}, "argument 'user': Expected `int`"),
        ("1", {}, "'note' is missing"),
        ("1", {"note": "", "other": 1}, "no parameter 'other'"),
        ("1", {"note": "", "user": 2}, "disagree on 'user'"),
        ("1", [1], "a parameter named 'payload'"),
    ],
)
async def test_bad_arguments_set_it_aside_as_it_came(jobs, queue, destination, payload, reason):
    @jobs.job
    def note(user: int, note: str): ...

    await send(queue, destination, payload)
    await send(queue, "1", {"note": "", "user": 1})
    await relay(queue, [MessageRoute("r", "{user}", note)])
    [failed] = await queue.peek("inbox", "failed")
    assert reason in failed.last_error
    assert (failed.payload, failed.headers) == (payload, {"destination": destination})
    assert (await jobs.queue.length("default")).pending == 1


async def test_the_jobs_channel_tries_and_timeout_hold(jobs, queue, calls):
    @jobs.job(channel="slow", tries=2, timeout=0.01)
    async def hang():
        calls.append(current_job().attempt)
        await anyio.sleep_forever()

    await send(queue, "a", b"")
    await relay(queue, [MessageRoute("r", "a", hang)])
    await work(jobs)
    assert calls == [1, 2]
    assert "did not end within 0.01 s" in (await errors(jobs, "slow"))[0]


async def test_a_part_chooses_only_among_the_programs_own_jobs(jobs, queue, calls):
    jobs.job(lambda **more: calls.append(more), name="shop.pay")
    for name in ("pay", "os.getcwd", "exec"):
        await send(queue, name, {"n": 1})
    await relay(queue, [MessageRoute("r", "{name}", jobs, job="{name}")])
    await work(jobs)
    assert calls == [{"n": 1}]
    unknown, built_in = await set_aside(queue)
    assert "no job(s) match 'os.getcwd'" in unknown
    assert "built-in" in built_in


async def test_with_sync_the_job_runs_in_the_relay(jobs, queue, calls):
    job = jobs.job(lambda n: calls.append(1 / n), name="invert")
    jobs.use("sync://")
    await send(queue, "a", {"n": 0}, {"n": 2})
    await relay(queue, [MessageRoute("r", "a", job)], tries=2)
    assert calls == [0.5]
    assert "ZeroDivisionError" in (await set_aside(queue))[0]
