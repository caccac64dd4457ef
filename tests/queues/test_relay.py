"""A worker in front of the built-in handlers, which postpone what they cannot send yet."""

import anyio
import pytest

from batchsender import RetryPolicy
from batchsender.handlers.http import HttpHandler
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.queues import Length, open_queue

from ..handlers.test_http import retry_after
from ..support.helpers import Stopwatch, asyncio_only, backends
from ..support.http_endpoint import Endpoint
from ..support.simulated_kinesis import SimulatedKinesis
from .workers import failures, make_worker, running

pytestmark = pytest.mark.anyio

QUICK = RetryPolicy(initial_delay=0.002, max_delay=0.05)


@pytest.fixture
async def endpoint():
    await (endpoint := Endpoint()).start()
    yield endpoint
    await endpoint.runner.cleanup()


async def relay(queue, handler, **settings):
    with anyio.fail_after(40):
        async with running(make_worker(queue, handler, retry=QUICK, **settings)):
            while (left := await queue.length("events")).pending or left.in_progress:
                await anyio.sleep(0.02)


@backends("asyncio")
@pytest.mark.parametrize("status", [400, 409, 413])
async def test_only_the_message_that_an_endpoint_refuses_is_set_aside(endpoint, status):
    endpoint.answer = lambda request: status if {7, 250} & set(request.values) else None
    queue = open_queue("memory://")
    await queue.publish(range(300), "events")
    await relay(queue, HttpHandler(endpoint.url))
    assert sorted(payload for payload, _ in await failures(queue)) == [7, 250]
    assert sorted(endpoint.accepted) == sorted(set(range(300)) - {7, 250})


@backends("asyncio")
async def test_a_retry_after_is_waited_out_and_uses_no_try(endpoint):
    endpoint.script = [retry_after(3)]
    queue = open_queue("memory://")
    await queue.publish(range(300), "events")
    await relay(queue, HttpHandler(endpoint.url), tries=1, concurrency=1)
    assert sorted(endpoint.accepted) == list(range(300))
    assert endpoint.requests[1].at - endpoint.requests[0].at > 2.9


@asyncio_only
@pytest.mark.parametrize("aggregate", [False, True])
async def test_a_shard_that_throttles_is_kept_busy_and_not_flooded(queue, aggregate):
    kinesis = SimulatedKinesis(limit="bucket")
    await queue.publish([b"%1000d" % number for number in range(10_000)], "events")
    stopwatch = Stopwatch()
    await relay(queue, KinesisHandler("stream", aggregate=aggregate, **kinesis.options), tries=1)
    assert stopwatch.seconds < 12 and kinesis.throttled / kinesis.offered < 0.1
    assert sorted(kinesis.numbers()) == list(range(10_000))
    assert await queue.length("events") == Length(0, 0, 0)
