"""What is particular to IronMQ. Here the stand-in keeps to the service's real limits."""

import asyncio
import json

import pytest
from aiohttp import web

from batchsender import ConfigurationError, MessageTooLarge
from batchsender.queues import QueueError, Unsupported, open_queue
from batchsender_ironmq import IronDriver
from batchsender_ironmq.stand_in import StandIn

pytestmark = pytest.mark.anyio

DAY = 86400


class Faulty(StandIn):
    reply = None  # A status and a text, to answer with instead.
    touch_seconds = 0

    async def handle(self, request):
        if self.reply:
            return web.Response(status=self.reply[0], text=self.reply[1])
        response = await super().handle(request)
        if request.path.endswith("/touch"):
            await asyncio.sleep(self.touch_seconds)
        return response


@pytest.fixture
def server(clock):
    with Faulty(clock=clock) as server:
        yield server


@pytest.fixture
async def queue(server):
    async with open_queue(server.url) as queue:
        yield queue


async def test_deleting_nothing_does_not_clear_the_queue(queue, server, vendor):
    await queue.publish(["a"], "orders")
    await queue.acknowledge("orders", [])
    driver = IronDriver(server.url).for_a_loop()
    await driver.delete_messages("orders", [])
    await driver.aclose()
    assert vendor.queue("orders").size() == 1


async def test_one_lost_lease_does_not_keep_the_others_from_being_acknowledged(queue, clock):
    await queue.publish(["lost", "a", "b"], "orders")
    leased = await queue.lease("orders", 1, seconds=30) + await queue.lease("orders", 2, seconds=60)
    clock.now += 30
    await queue.acknowledge("orders", leased)
    clock.now += 60
    assert [each.payload for each in await queue.lease("orders", 10)] == ["lost"]


async def test_a_short_lease_is_rounded_up_to_the_shortest_that_ironmq_allows(queue, clock):
    await queue.publish(["a"], "orders")
    assert await queue.extend("orders", await queue.lease("orders", seconds=1), seconds=1) == []
    clock.now += 29
    assert await queue.lease("orders") == []
    clock.now += 1
    assert len(await queue.lease("orders")) == 1


async def test_a_message_can_be_acknowledged_after_a_touch_that_timed_out(queue, server, vendor):
    await queue.publish(["a"], "orders")
    [leased] = await queue.lease("orders")
    server.touch_seconds, first = 0.1, leased.receipt.token
    with pytest.raises(QueueError, match="no answer"):
        await queue.extend("orders", [leased], timeout=0.05)
    async with asyncio.timeout(10):
        while leased.receipt.token == first:
            await asyncio.sleep(0.01)
    await queue.acknowledge("orders", [leased])
    assert vendor.queue("orders").size() == 0


async def test_pending_and_failed_messages_are_kept_for_30_days(queue, clock):
    await queue.publish(["failed", "pending"], "orders")
    await queue.set_aside("orders", await queue.lease("orders"))
    clock.now += 30 * DAY - 1
    length = await queue.length("orders")
    assert (length.pending, length.failed) == (1, 1)


async def test_a_long_delay_outlasts_the_expiry_of_a_queue_that_another_program_made(
    queue, vendor, clock
):
    vendor.create_queue("orders")
    await queue.publish(["a"], "orders", delay=20 * DAY)
    for _ in range(3):
        clock.now += 6 * DAY
        assert await queue.lease("orders") == []
    assert vendor.queue("orders").size() == 1


async def test_publishers_can_race_to_create_a_queue(queue):
    await asyncio.gather(*(queue.publish([number], "orders") for number in range(4)))
    assert (await queue.length("orders")).pending == 4


async def test_a_mark_outlives_any_message(queue, clock):
    await queue.request_restart()
    mark = await queue.restart_mark()
    clock.now += 365 * DAY
    assert await queue.restart_mark() == mark is not None


async def test_sizes_count_the_escapes_in_the_whole_request(queue):
    with pytest.raises(MessageTooLarge, match="once it is escaped"):
        await queue.publish(['"' * 15_000], "orders")
    payloads = ['"' * 9_000] * 3
    await queue.publish(payloads, "orders")
    assert [each.payload for each in await queue.lease("orders", 3)] == payloads


async def test_channels_are_listed_past_one_page_and_are_only_ours(queue, vendor):
    vendor.queue("theirs").post("a")
    channels = [f"c{number:03}" for number in range(101)]
    await asyncio.gather(*(queue.lease(each) for each in channels))
    assert await queue.channels() == channels


async def test_what_a_peek_cannot_reach_is_not_called_missing(queue):
    ids = await queue.publish(range(101), "orders")
    assert len(await queue.peek("orders", stop=100)) == 100
    with pytest.raises(Unsupported, match="first 100"):
        await queue.peek("orders", stop=101)
    with pytest.raises(Unsupported, match="first 100"):
        await queue.find("orders", "pending", ids[100])


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (200, "<html>Welcome</html>"),
        (200, json.dumps({"ids": []})),
        (302, ""),
        (400, json.dumps({"msg": "bad message: private"})),
        (403, json.dumps({"msg": "Forbidden"})),
        (404, "<html>No such message</html>"),
        (503, ""),
    ],
)
async def test_a_reply_that_confirms_nothing_is_an_error(queue, server, status, text):
    await queue.publish(["a"], "orders")
    leased = await queue.lease("orders")
    server.reply = (status, text)
    for call in (
        lambda: queue.publish(["private"], "orders"),
        lambda: queue.lease("orders"),
        lambda: queue.extend("orders", leased),
        lambda: queue.acknowledge("orders", leased),
        lambda: queue.length("orders"),
    ):
        with pytest.raises(QueueError, match="IronMQ") as caught:
            await call()
        assert "private" not in str(caught.value)


@pytest.mark.parametrize("part", [StandIn.token, StandIn.project_id])
async def test_a_wrong_token_or_project_is_an_error_and_not_an_empty_queue(server, part):
    async with open_queue(server.url.replace(part, "mistaken")) as queue:
        with pytest.raises(QueueError, match="check the host, project id and token"):
            await queue.length("orders")


async def test_the_token_can_come_from_the_environment(server, vendor, monkeypatch):
    monkeypatch.setenv("IRON_TOKEN", server.token)
    async with open_queue(server.url.replace(f":{server.token}", "")) as queue:
        await queue.publish(["a"], "orders")
    assert vendor.queue("orders").size() == 1


async def test_the_token_travels_by_tls_unless_the_url_says_otherwise(server):
    async with open_queue(server.url.removesuffix("?protocol=http")) as queue:
        with pytest.raises(QueueError, match="SSL"):
            await queue.length("orders")


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "demo:hunter2",
        "demo@127.0.0.1",
        "demo:hunter2%0D%0A@127.0.0.1",
        "demo:hunter2@127.0.0.1/orders",
        "demo:hunter2@127.0.0.1?protocol=ftp",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(rest):
    with pytest.raises(ConfigurationError, match="IronMQ") as caught:
        open_queue(f"ironmq://{rest}")
    assert "hunter2" not in str(caught.value)
