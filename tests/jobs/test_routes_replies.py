"""An HTTP route that passes its replies to a job."""

import asyncio
import gzip
from contextlib import asynccontextmanager

import anyio
import pytest
from aiohttp import web

from batchsender import ConfigurationError
from batchsender.jobs import Jobs, current_job
from batchsender.jobs.routes import MessageRoute, Router, RouteReply
from batchsender.queues import Refusal, Worker, WorkerSettings, open_queue
from batchsender.queues.drivers.memory import MemoryDriver

from ..support.http_endpoint import UNUSED_URL, Endpoint
from .relay import QUICK, relay, send, set_aside
from .support import work

pytestmark = pytest.mark.anyio


class Shop:
    """A service, the queue that a route reads, and a job for the replies on a queue of its own."""

    def __init__(self):
        self.service, self.inbox, self.replies = Endpoint(), open_queue("memory://"), []
        self.jobs = Jobs("memory://", dispatch_timeout=0.05)

        @self.jobs.job
        async def record(order: int, reply: RouteReply):
            self.replies.append(reply)
            self.last = order, current_job()

        self.record = record

    def route(self, **fields):
        fields = {"to": self.service.url, "reply_job": self.record, **fields}
        return MessageRoute("r", "ship/{order}", **fields)

    async def run(self, **fields):
        await relay(self.inbox, [self.route(**fields)], tries=2)
        await work(self.jobs)
        return self.replies

    @asynccontextmanager
    async def relaying(self, **fields):
        worker = Worker(self.inbox, WorkerSettings(retry=QUICK, tries=1, concurrency=1))
        worker.add_message_handler(Router([self.route(**fields)]), "inbox")
        with anyio.fail_after(30):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(worker.run)
                yield worker
                worker.stop(release=True)

    def on_storing_a_job(self, monkeypatch, instead):
        put = MemoryDriver.put

        async def faulty(driver, channel, envelopes, *, failed):
            answer = await instead(envelopes) if channel == "default" else None
            return answer or await put(driver, channel, envelopes, failed=failed)

        monkeypatch.setattr(MemoryDriver, "put", faulty)


@pytest.fixture
async def shop():
    shop = Shop()
    await shop.service.start()
    yield shop
    shop.jobs.close()
    await shop.service.runner.cleanup()


async def until(condition):
    while not condition():
        await anyio.sleep(0.005)


async def test_the_job_gets_the_reply_and_the_message_that_caused_it(shop):
    headers = [("Location", "/labels/9"), ("Via", "a"), ("Via", "b"), ("Set-Cookie", "s=secret")]
    shop.service.script = [web.json_response({"label": 9}, status=201, headers=headers)]
    [message_id] = await send(shop.inbox, "ship/7", {"to": "Oslo"}, key="k", tenant="acme")
    [reply] = await shop.run()
    assert (reply.status, reply.json(), reply.is_truncated) == (201, {"label": 9}, False)
    kept = [reply.headers.get(name) for name in ("location", "via", "set-cookie")]
    assert kept == ["/labels/9", "a, b", None]
    message, (order, job) = reply.message, shop.last
    assert (message.id, message.channel, message.key) == (message_id, "inbox", "k")
    assert (message.json(), message.headers) == ({"to": "Oslo"}, {"tenant": "acme"})
    assert (order, job.id, job.transaction_id) == (7, f"{message_id}-reply", message_id)


async def test_only_successes_and_the_chosen_statuses_reach_the_job(shop):
    shop.service.script = [503, web.Response(status=429, headers={"Retry-After": "0.05"})]
    shop.service.answer = lambda request: request.values[0]
    await send(shop.inbox, "ship/7", [200], [422], [400], [207])
    replies = await shop.run(reply_statuses=[422])
    assert sorted((each.status, each.body) for each in replies) == [
        (200, b"you said b'[200]'"),
        (422, b"you said b'[422]'"),
    ]
    assert len(await set_aside(shop.inbox)) == 2


async def test_neither_a_message_nor_a_reply_chooses_the_job(shop):
    choice = {"job": "batchsender.echo", "reply_job": "batchsender.echo"}
    shop.service.script = [web.json_response(choice, headers=choice)]
    await send(shop.inbox, "ship/7", choice, **choice)
    await relay(shop.inbox, [shop.route()])
    assert [each.payload["job"] for each in await shop.jobs.queue.peek("default")] == [
        shop.record.name
    ]


async def stream(request, *, breaks_off):
    response = web.StreamResponse()
    await response.prepare(request.raw)
    await response.write(b"start")
    await asyncio.sleep(0.05 if breaks_off else 5)
    request.transport.abort()
    return response


def zipped(body):
    return web.Response(body=gzip.compress(body), headers={"Content-Encoding": "gzip"})


@pytest.mark.parametrize(
    ("answer", "body", "is_truncated"),
    [
        (lambda _: web.Response(body=b"\xff" * 100), b"\xff" * 100, False),
        (lambda _: web.Response(body=b"x" * 101), b"x" * 100, True),
        (lambda _: zipped(b"x" * 100), b"x" * 100, False),
        (lambda _: zipped(b"x" * 10_000), b"", True),
        (lambda _: web.Response(headers=dict.fromkeys("ab", "x" * 5000)), b"", True),
        (lambda request: stream(request, breaks_off=True), b"start", True),
        (lambda request: stream(request, breaks_off=False), b"start", True),
    ],
    ids=["fits", "long", "gzip", "bomb", "headers", "broken", "slow"],
)
async def test_a_reply_is_bounded_and_its_request_is_not_repeated(shop, answer, body, is_truncated):
    shop.service.answer = answer
    await send(shop.inbox, "ship/7", [1])
    [reply] = await shop.run(options={"max_reply_bytes": 100}, timeout=1)
    assert (reply.body, reply.is_truncated, len(shop.service.requests)) == (body, is_truncated, 1)
    with pytest.raises(ValueError, match="truncated" if is_truncated else "JSON"):
        reply.json()


async def test_a_body_is_cut_to_fit_the_jobs_queue(shop, monkeypatch):
    monkeypatch.setattr(MemoryDriver, "max_envelope_bytes", 64_000)
    shop.service.script = [web.Response(body=b"x" * 200_000)]
    await send(shop.inbox, "ship/7", [1])
    [reply] = await shop.run()
    assert reply.is_truncated and 30_000 < len(reply.body) < 48_000


async def test_a_message_that_could_make_no_job_makes_no_request(shop, monkeypatch):
    monkeypatch.setattr(MemoryDriver, "max_envelope_bytes", 64_000)
    await send(shop.inbox, "ship/7", "x" * 50_000)
    await send(shop.inbox, "ship/seven", [1])
    assert (await shop.run(), shop.service.requests) == ([], [])
    too_large, wrong = await set_aside(shop.inbox)
    assert "would not fit in its reply's job" in too_large and "argument 'order'" in wrong


@pytest.mark.parametrize("hangs", [False, True])
async def test_while_the_jobs_queue_is_down_no_request_is_repeated_or_begun(
    shop, monkeypatch, caplog, hangs
):
    outage = [True]

    async def be_down(envelopes):
        while outage and hangs:
            await anyio.sleep(0.01)
        if outage:
            raise ConnectionError("down")

    shop.on_storing_a_job(monkeypatch, be_down)
    await send(shop.inbox, "ship/7", [1], [2], [3])
    async with shop.relaying(timeout=0.2) as worker:
        await until(lambda: worker.stats().retried >= 3)
        assert len(shop.service.requests) == 1
        outage.clear()
        await until(lambda: worker.stats().sent == 3)
    await work(shop.jobs)
    assert sorted(each.values for each in shop.service.requests) == [[1], [2], [3]]
    assert {each.message.json()[0] for each in shop.replies} == {1, 2, 3}
    assert "its request was answered 200" in caplog.text


async def test_a_worker_that_ends_before_the_job_is_stored_loses_nothing(shop, monkeypatch, caplog):
    async def be_down(envelopes):
        raise ConnectionError("down")

    [message_id] = await send(shop.inbox, "ship/7", [1])
    with monkeypatch.context() as patch:
        shop.on_storing_a_job(patch, be_down)
        async with shop.relaying() as worker:
            await until(lambda: worker.stats().retried)
    assert "up to 1 request(s) will be repeated" in caplog.text
    assert {each.message.id for each in await shop.run()} == {message_id}
    keys = [each.raw.headers["Idempotency-Key"] for each in shop.service.requests]
    assert keys == [message_id] * 2


async def test_a_job_that_is_refused_for_good_sets_only_its_message_aside(shop, monkeypatch):
    async def refuse_the_first(envelopes):
        if len(shop.service.requests) == 1:
            return [Refusal(each, "never", is_final=True) for each in envelopes]
        return None

    shop.on_storing_a_job(monkeypatch, refuse_the_first)
    await send(shop.inbox, "ship/7", [1], [2])
    assert [each.message.json() for each in await shop.run()] == [[2]]
    [error] = await set_aside(shop.inbox)
    assert "answered 200, and a retry would repeat it" in error and "never" in error
    assert len(shop.service.requests) == 2


def takes_none(order: int): ...
def takes_more(reply: RouteReply, other: int): ...
def takes_text(reply: str): ...
def fits(reply: RouteReply): ...


@pytest.mark.parametrize(
    ("function", "fields", "reason"),
    [
        (takes_none, {}, "must have a parameter `reply: RouteReply`"),
        (takes_more, {}, "'other' is missing"),
        (takes_text, {}, "argument 'reply'"),
        (fits, {"pattern": "{reply}"}, "no part of that name"),
        (fits, {"to": "memory://"}, "only an HTTP URL"),
        (fits, {"options": {"format": "json"}}, "leave format"),
        (fits, {"options": {"max_reply_bytes": 0}}, "max_reply_bytes=0"),
        (fits, {"reply_statuses": ["404"]}, "list of statuses"),
        (fits, {"reply_job": "fits"}, "has registered"),
        (fits, {"reply_job": None, "reply_statuses": [404]}, "are for a reply_job"),
    ],
)
def test_a_route_whose_replies_could_reach_no_job_is_refused(jobs, function, fields, reason):
    fields = {"pattern": "a", "to": UNUSED_URL, "reply_job": jobs.job(function), **fields}
    with pytest.raises(ConfigurationError, match=f"route 'r': .*{reason}"):
        Router([MessageRoute("r", **fields)])
