import json

import pytest

from batchsender.jobs.routes import MessageRoute
from batchsender.queues import open_queue

from .relay import relay, rest_service, send, set_aside

pytestmark = pytest.mark.anyio


@pytest.fixture
def queue():
    return open_queue("memory://")


@pytest.fixture
def service():
    with rest_service() as service:
        yield service


async def test_each_message_is_a_request_with_its_bare_payload(queue, service):
    ids = await send(queue, "api/a", {"n": 1}, "café")
    ids += await send(queue, "api/b", b"\xff")
    await relay(queue, [MessageRoute("r", "api/{method}", service.url + "/v1/{method}")])
    assert [(r.path, r.headers["Content-Type"], r.body) for r in service.requests] == [
        ("/v1/a", "application/json", b'{"n":1}'),
        ("/v1/a", "text/plain; charset=utf-8", "café".encode()),
        ("/v1/b", "application/octet-stream", b"\xff"),
    ]
    assert [r.headers["Idempotency-Key"] for r in service.requests] == ids


async def test_a_message_cannot_set_a_requests_own_headers(queue, service):
    theirs = {"Authorization": "mine", "Host": "other", "note": "é\r\nX: 1", "traceparent": "00-1"}
    await send(queue, "a", b"{}", key="é\n", **theirs)
    options = {"headers": {"Authorization": "Bearer abc", "content-type": "application/json"}}
    await relay(queue, [MessageRoute("r", "a", service.url, options=options)])
    [headers] = [request.headers for request in service.requests]
    assert headers.get_all("Authorization") == ["Bearer abc"]
    assert headers.get_all("Content-Type") == ["application/json"]
    assert f"http://{headers['Host']}" == service.url
    assert json.loads(headers["Message-Headers"]) == theirs
    assert (headers["Message-Key"], headers["traceparent"]) == ("%C3%A9%0A", "00-1")


@pytest.mark.parametrize("headers", [{"note": "x" * 5000}, {"traceparent": "a\nb", "note": ""}])
async def test_headers_that_no_request_can_hold_set_it_aside(queue, service, headers):
    await send(queue, "a", 1, **headers)
    await relay(queue, [MessageRoute("r", "a", service.url)])
    assert (len(await set_aside(queue)), service.requests) == (1, [])


async def test_captured_text_is_escaped_and_cannot_climb(queue, service):
    climbers = ["..", ".", "a/../b", "..\\b", "..;", "/a", "a//b"]
    for text in ["a b?c#d&e=@:", "%2e%2e", "é/{x}", "a..b", *climbers]:
        await send(queue, f"to/{text}", 1)
    await relay(queue, [MessageRoute("r", "to/{rest*}", service.url + "/in/{rest}?q={rest}")])
    escaped = ["a%20b%3Fc%23d%26e%3D%40%3A", "%252e%252e", "%C3%A9/%7Bx%7D", "a..b"]
    assert [r.path for r in service.requests] == [f"/in/{text}?q={text}" for text in escaped]
    errors = await set_aside(queue)
    assert ["cannot stand in a URL" in error for error in errors] == [True] * len(climbers)


async def test_a_batch_format_makes_one_request_for_each_url(queue, service):
    ids = [(await send(queue, f"to/{number % 2}", number))[0] for number in range(4)]
    options = {"format": "json", "envelope": True}
    await relay(queue, [MessageRoute("r", "to/{n}", service.url + "/{n}", options=options)])
    got = {r.path: [(v["id"], v["payload"]) for v in json.loads(r.body)] for r in service.requests}
    assert got == {"/0": [(ids[0], 0), (ids[2], 2)], "/1": [(ids[1], 1), (ids[3], 3)]}


@pytest.mark.parametrize(("status", "requests"), [(400, 6), (404, 3), (413, 6), (415, 3)])
async def test_a_refused_message_is_set_aside_and_no_other_repeats(
    queue, service, status, requests
):
    service.status = lambda request: status if request.path == "/bad" else 200
    for name in ("a", "bad", "b"):
        await send(queue, name, 1)
    await relay(queue, [MessageRoute("r", "{name}", service.url + "/{name}")], tries=3)
    assert sorted(r.path for r in service.requests) == ["/a", "/b", *["/bad"] * requests]
    [error] = await set_aside(queue)
    assert f"answered {status}" in error


@pytest.mark.parametrize(
    ("status", "headers"), [(503, {}), (404, {}), (429, {"Retry-After": "0.05"})]
)
async def test_a_services_outage_uses_no_try(queue, service, status, headers):
    service.status = lambda request: status if len(service.requests) <= 5 else 200
    service.reply_headers = headers
    await send(queue, "a", 1, 2)
    await relay(queue, [MessageRoute("r", "a", service.url)], tries=1)
    assert sorted(r.body for r in service.requests if r.status == 200) == [b"1", b"2"]


async def test_kinesis_takes_other_headers_only_to_drop_them(queue, kinesalite):
    stream = kinesalite.create_stream()
    [plain] = await send(queue, "keep", 1, traceparent="00-1")
    await send(queue, "keep", 2, tenant="acme")
    await send(queue, "drop", 3, key="k", tenant="acme")
    to, options = f"kinesis://{stream}", kinesalite.options
    await relay(
        queue,
        [
            MessageRoute("keep", "keep", to, options=options),
            MessageRoute("drop", "drop", to, options=options, drop_headers=True),
        ],
    )
    records = {each["Data"]: each["PartitionKey"] for each in kinesalite.records(stream)}
    assert records == {b"1": plain, b"3": "k"}
    [error] = await set_aside(queue)
    assert "drop_headers" in error


async def test_a_part_may_name_a_stream_but_no_arn(queue, kinesalite):
    stream = kinesalite.create_stream()
    await send(queue, stream, 1)
    await send(queue, f"arn:aws:kinesis:us-east-1:{'0' * 12}:stream/{stream}", 2)
    route = MessageRoute("r", "{s*}", "kinesis://", channel="{s}", options=kinesalite.options)
    await relay(queue, [route])
    assert kinesalite.bodies(stream) == [b"1"]
    [error] = await set_aside(queue)
    assert "no ARN" in error
