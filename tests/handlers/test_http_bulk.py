import gzip
import json
import logging

import pytest
from aiohttp import web

from batchsender import EncodeError
from batchsender.handlers.http import HttpHandler

from ..support.helpers import make_sender
from ..support.http_endpoint import QUICK, UNUSED_URL, deliver

pytestmark = pytest.mark.anyio


def read_statuses(reply, messages):
    for message, status in zip(messages, reply.json(), strict=False):
        if status == 429:
            yield message.defer("busy")
        elif status == 400:
            yield message.reject("malformed")
        else:
            yield status == 201


async def read_later(reply, messages):
    return list(read_statuses(reply, messages))


async def yield_later(reply, messages):
    for result in read_statuses(reply, messages):
        yield result


def store_all(request):
    return web.json_response([201] * len(request.values))


@pytest.mark.parametrize("status", [200, 207])
@pytest.mark.parametrize("read_reply", [read_statuses, read_later, yield_later])
async def test_each_item_has_its_own_result(endpoint, dead_letters, read_reply, status):
    endpoint.script = [web.json_response([201, 429, 400, 500], status=status)]
    endpoint.answer = store_all
    handler = HttpHandler(endpoint.url, read_reply=read_reply)
    sender = await deliver(handler, range(4), on_failure=dead_letters)
    assert sorted(n for request in endpoint.requests[1:] for n in request.values) == [1, 3]
    assert [(m.payload, m.last_error) for m in dead_letters.messages] == [(b"2", "malformed")]
    assert sender.sent_message_count == 3


async def test_a_207_that_nothing_reads_is_given_up_with_the_remedy(endpoint, dead_letters):
    endpoint.script = [207]
    await deliver(HttpHandler(endpoint.url), [1], on_failure=dead_letters)
    assert "read_reply" in dead_letters.messages[0].last_error


async def cut_short(request):
    response = web.StreamResponse(headers={"Content-Length": "100"})
    await response.prepare(request.raw)
    await response.write(b"[201, 201]")
    request.transport.close()
    return response


async def endless(request):
    response = web.StreamResponse()
    await response.prepare(request.raw)
    while True:
        await response.write(b" " * 2**16)


def zipped(body):
    return web.Response(body=gzip.compress(body), headers={"Content-Encoding": "gzip"})


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (lambda _: web.Response(text="<html>SECRET"), "no results for a 200 OK: DecodeError"),
        (lambda _: web.Response(status=204), "no results for a 204"),
        (lambda _: web.json_response([400]), "1 results for 2 messages"),
        (lambda _: zipped(b"[201, 201]" + b" " * 5000), "max_reply_bytes"),
        (cut_short, "ClientPayloadError"),
        (endless, "max_reply_bytes"),
    ],
    ids=["html", "empty", "too few", "expands", "cut short", "endless"],
)
async def test_a_reply_that_cannot_be_read_settles_nothing(endpoint, caplog, answer, reason):
    caplog.set_level(logging.DEBUG, "batchsender")
    endpoint.answer = lambda request: (store_all if endpoint.requests[1:] else answer)(request)
    handler = HttpHandler(endpoint.url, read_reply=read_statuses, max_reply_bytes=1000)
    sender = await deliver(handler, [1, 2])
    assert sorted(n for request in endpoint.requests[1:] for n in request.values) == [1, 2]
    assert sender.sent_message_count == 2
    assert reason in caplog.text
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize(
    "mistake",
    [
        lambda messages: None,
        lambda messages: [],
        lambda messages: messages,
        lambda messages: [500, 500],
        lambda messages: [True, messages[0].reject("the wrong one")],
    ],
    ids=["None", "none failed", "unmarked", "statuses", "misplaced"],
)
async def test_results_that_are_not_valid_settle_nothing(endpoint, mistake):
    def read_reply(reply, messages):
        return read_statuses(reply, messages) if endpoint.requests[1:] else mistake(messages)

    endpoint.answer = store_all
    await deliver(HttpHandler(endpoint.url, read_reply=read_reply), [1, 2])
    assert sorted(n for request in endpoint.requests[1:] for n in request.values) == [1, 2]


async def test_a_compressed_reply_is_read(endpoint):
    endpoint.script = [zipped(b"[201]")]
    sender = await deliver(HttpHandler(endpoint.url, read_reply=read_statuses), [1])
    assert (len(endpoint.requests), sender.sent_message_count) == (1, 1)


async def test_a_request_that_fails_whole_is_not_read(endpoint):
    endpoint.script = [web.json_response([201], status=503)]
    endpoint.answer = store_all
    await deliver(HttpHandler(endpoint.url, read_reply=read_statuses), [1])
    assert len(endpoint.requests) == 2


async def test_keys_keep_their_order_when_items_fail(endpoint):
    def store(number):
        if number % 4 == 0 and number not in refused:
            refused.add(number)
            return 429 if number % 8 else 500
        stored.append(number)
        return 201

    stored, refused = [], set()
    endpoint.answer = lambda request: web.json_response(list(map(store, request.values)))
    handler = HttpHandler(endpoint.url, read_reply=read_statuses)
    async with make_sender(handler, retry=QUICK, ordered=True) as sender:
        for number in range(50):
            sender.enqueue(number, "events", key=str(number % 5))
    for key in range(5):
        assert [n for n in stored if n % 5 == key] == list(range(key, 50, 5))
    assert len(endpoint.requests[0].values) == 5


async def test_action_lines_count_toward_the_limit_and_keep_their_ids(endpoint):
    endpoint.script = [503]
    handler = HttpHandler(
        endpoint.url,
        format="jsonl",
        action_line=lambda message: json.dumps({"id": message.id}, indent=1),
        max_batch_bytes=100,
    )
    await deliver(handler, range(6), ordered=True)
    assert endpoint.accepted[1::2] == list(range(6))
    assert len({action["id"] for action in endpoint.accepted[::2]}) == 6
    assert endpoint.requests[0].values[:2] == endpoint.accepted[:2]
    assert max(len(request.body) for request in endpoint.requests) <= 100


@pytest.mark.parametrize("action_line", [lambda m: int(m.payload), lambda m: "two\nlines"])
def test_a_message_with_no_action_line_is_refused(action_line):
    sender = make_sender(HttpHandler(UNUSED_URL, format="jsonl", action_line=action_line))
    with pytest.raises(EncodeError, match="action_line") as caught:
        sender.enqueue("SECRET", "events")
    assert "SECRET" not in str(caught.value)
