import asyncio
import base64
import json
import logging
import ssl
from email.utils import formatdate
from itertools import pairwise
from urllib.parse import quote

import anyio
import msgspec
import pytest
import trustme
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

from batchsender import (
    Codec,
    ConfigurationError,
    DeliveryFailed,
    EncodeError,
    Format,
    GzipCodec,
    InvalidMessage,
    Message,
    MessageTooLarge,
    RetryPolicy,
    UndeliveredError,
    ZstdCodec,
)
from batchsender.handlers.http import HttpHandler
from batchsender.opentelemetry import TracedHandler
from batchsender.queues import Worker, WorkerSettings, delivery, open_queue
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, backends, make_sender, payloads, until
from ..support.http_endpoint import ONCE, QUICK, UNUSED_URL, deliver

pytestmark = pytest.mark.anyio


def retry_after(value, status=429, **headers):
    return web.Response(status=status, headers={"Retry-After": str(value), **headers})


async def dead_letter(handler, values, codec):
    """Have them encoded by `codec`, given up, and passed to `handler`."""

    async def reject(messages, channel):
        return [message.reject("no") for message in messages]

    first = FakeHandler()
    first.codec, first.send_batch = codec, reject
    await deliver(first, values, on_failure=handler)


class MessagePack(Codec):
    def encode(self, payload, headers):
        return msgspec.msgpack.encode(payload), Format("application/msgpack")


# What is sent


@backends("asyncio", "uvloop")
@pytest.mark.parametrize(
    ("form", "content_type", "body"),
    [
        ("json", "application/json", b'[{"n":1},"say \\"hi\\"\\n","2",[3]]'),
        ("jsonl", "application/x-ndjson", b'{"n":1}\n"say \\"hi\\"\\n"\n"2"\n[3]\n'),
    ],
    ids=["json", "jsonl"],
)
async def test_a_batch_is_one_post(endpoint, form, content_type, body):
    await deliver(HttpHandler(endpoint.url, format=form), [{"n": 1}, 'say "hi"\n', "2", b"[3]"])
    [request] = endpoint.requests
    assert (request.raw.method, request.raw.content_type) == ("POST", content_type)
    assert request.body == body


async def test_no_payload_spans_lines(endpoint):
    pretty = b'{\r\n  "a": [\n    1\n  ]\n}\n'
    values = [pretty, {"raw": msgspec.Raw(pretty)}, "a\u2028b\u2029c\x85d"]
    await deliver(HttpHandler(endpoint.url, format="jsonl"), values)
    assert endpoint.accepted == [{"a": [1]}, {"raw": {"a": [1]}}, values[2]]


@pytest.mark.parametrize("form", ["json", "jsonl"])
async def test_bytes_of_text_that_are_not_one_json_value_arrive_as_a_string(endpoint, form):
    texts = ["héllo", "", "1,2", "1\n2", "1]", "NaN", "[" * 100_000]
    await deliver(HttpHandler(endpoint.url, format=form), [text.encode() for text in texts])
    assert endpoint.accepted == texts


@pytest.mark.parametrize("payload", [b'"\xff"', msgspec.Raw(b"1,2")], ids=["binary", "raw"])
def test_a_payload_that_is_neither_text_nor_json_is_refused(payload):
    with pytest.raises(EncodeError, match="envelope=True"):
        make_sender(HttpHandler(UNUSED_URL)).enqueue(payload, "events")


@given(st.lists(st.sampled_from([*'[]{}",:\\\n 01e-.u', '"a"', "null"]), max_size=8))
def test_raw_json_that_is_accepted_is_json_to_another_parser(pieces):
    payload = "".join(pieces).encode()
    try:
        HttpHandler(UNUSED_URL).check(Message(payload, "events", format=Format("application/json")))
    except EncodeError:
        return
    assert json.loads(b"[%b,7]" % payload) == [json.loads(payload), 7]


async def test_a_stored_message_that_passed_no_check_cannot_corrupt_its_batch(endpoint):
    handler = HttpHandler(endpoint.url)
    messages = [Message(data, "events") for data in (b"1", b"2,\xff", b"4")]
    await handler.send_batch(messages, "events")
    await handler.aclose()
    assert endpoint.accepted == [1, 4]
    assert "JSON value" in messages[1].last_error


def test_headers_that_could_not_travel_are_refused():
    with pytest.raises(EncodeError, match="envelope=True"):
        make_sender(HttpHandler(UNUSED_URL)).enqueue(1, "events", headers={"tenant": "a"})


@pytest.mark.parametrize("envelope", [False, True])
@pytest.mark.parametrize("option", ["delay", "priority", "ttl"])
def test_delivery_options_are_refused(option, envelope):
    sender = make_sender(HttpHandler(UNUSED_URL, envelope=envelope))
    with pytest.raises(InvalidMessage, match=r"cannot honour.*to a queue"):
        sender.enqueue(1, "events", headers=delivery(**{option: 5}))


async def test_a_worker_relays_what_a_queue_took_with_delivery_options(endpoint, tmp_path):
    async with open_queue(f"sqlite:///{tmp_path}/queue.db") as queue:
        async with make_sender(queue) as sender:
            sender.enqueue(1, "events", headers=delivery(priority=5, ttl=60))
        worker = Worker(queue, WorkerSettings(max_messages=1))
        worker.add_message_handler(HttpHandler(endpoint.url), "events")
        await worker.run()
    assert endpoint.accepted == [1]


async def give_up_one_with_headers(on_failure):
    def reject(messages, channel):
        return [message.reject("no such user") for message in messages]

    async with make_sender(reject, on_failure=on_failure) as sender:
        sender.enqueue(1, "mail", key="k", headers=delivery(ttl=5, headers={"tenant": "a"}))


async def test_a_dead_letter_in_an_envelope_keeps_its_own_last_error(endpoint):
    endpoint.script = [503]
    await give_up_one_with_headers(HttpHandler(endpoint.url, envelope=True))
    [value] = endpoint.accepted
    assert (value["channel"], value["key"], value["last_error"]) == ("mail", "k", "no such user")
    assert value["headers"] == {"tenant": "a", "batchsender-ttl": 5}


async def test_a_key_and_trace_context_are_left_out(endpoint):
    async with make_sender(TracedHandler(HttpHandler(endpoint.url))) as sender:
        with TracerProvider().get_tracer("shop").start_as_current_span("checkout"):
            await sender.send(1, "events", key="user-7")
    assert endpoint.accepted == [1]


async def test_an_envelope_has_everything_and_the_same_id_on_each_attempt(endpoint):
    endpoint.script = [503]
    sender = make_sender(HttpHandler(endpoint.url, envelope=True), retry=QUICK)
    sender.enqueue({"n": 1}, "events", key="k", headers={"tenant": "a"})
    sender.enqueue(b"\xff]", "events")
    async with sender:
        pass
    first, second = endpoint.requests
    assert first.body == second.body
    assert len({value.pop("id") for value in second.values}) == 2
    assert second.values[0] == {
        "channel": "events",
        "key": "k",
        "headers": {"tenant": "a"},
        "payload": {"n": 1},
    }
    assert base64.b64decode(second.values[1]["payload_base64"]) == b"\xff]"


@pytest.mark.parametrize(
    "extra",
    [{"key": "\ud800"}, {"headers": {"a": object()}}, {"headers": {"a": msgspec.Raw(b"1}")}}],
)
def test_what_an_envelope_cannot_hold_is_refused(extra):
    with pytest.raises(EncodeError, match="no JSON form"):
        make_sender(HttpHandler(UNUSED_URL, envelope=True)).enqueue(1, "events", **extra)


@pytest.mark.parametrize("codec", [None, GzipCodec(), ZstdCodec(GzipCodec())])
async def test_messages_of_another_codec_arrive_as_json(endpoint, codec):
    await dead_letter(HttpHandler(endpoint.url), [{"n": 1}, "text"], codec)
    assert endpoint.accepted == [{"n": 1}, "text"]


async def test_a_foreign_format_travels_in_base64_even_if_it_looks_like_json(endpoint):
    await dead_letter(HttpHandler(endpoint.url, envelope=True), [ord("1")], MessagePack())
    [value] = endpoint.accepted
    assert (value["payload_base64"], value["content_type"]) == ("MQ==", "application/msgpack")


@pytest.mark.parametrize("codec", [GzipCodec(), ZstdCodec()], ids=["gzip", "zstd"])
def test_a_payload_that_expands_too_far_or_is_cut_short_is_refused(codec):
    data, data_format = codec.encode(" " * 10**6, None)
    with pytest.raises(MessageTooLarge, match="decompressed"):
        HttpHandler(UNUSED_URL, max_message_bytes=999).check(Message(data, "c", format=data_format))
    with pytest.raises(EncodeError):
        HttpHandler(UNUSED_URL).check(Message(data[:-3], "c", format=data_format))


async def test_the_byte_limit_holds_for_the_body_and_a_larger_message_goes_alone(endpoint):
    values = [*(f'"{n}"' for n in range(40)), "x" * 2**21]
    await deliver(HttpHandler(endpoint.url, max_batch_bytes=100), values, ordered=True)
    assert endpoint.accepted == values
    assert max(len(request.body) for request in endpoint.requests[:-1]) <= 100


async def test_a_request_may_be_compressed(endpoint):
    await deliver(HttpHandler(endpoint.url, compression="gzip"), ["again"] * 500)
    assert endpoint.accepted == ["again"] * 500
    assert endpoint.requests[0].raw.content_length < 200


async def test_the_channel_is_escaped_and_the_rest_of_the_url_is_untouched(endpoint):
    handler = HttpHandler(endpoint.url + "/{channel}?sig=a%2Fb%7E&c={channel}")
    await deliver(handler, [1], channel="../a?b&é")
    name = "..%2Fa%3Fb%26%C3%A9"
    assert endpoint.requests[0].raw.raw_path == f"/in/{name}?sig=a%2Fb%7E&c={name}"
    with pytest.raises(InvalidMessage, match="cannot stand in a URL"):
        make_sender(handler).enqueue(1, "..")


async def test_headers_and_credentials_are_sent_and_cookies_are_not(endpoint):
    endpoint.script = [web.Response(headers={"Set-Cookie": "a=b"})]
    url = f"http://me:p%40ss@{endpoint.host.replace('127.0.0.1', 'localhost')}/"
    headers = {"x-api-key": "k", "content-type": "text/x"}
    handler = HttpHandler(url, headers=headers, max_batch_messages=1)
    await deliver(handler, [1, 2], ordered=True)
    first, second = endpoint.requests
    assert second.raw.headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert (second.raw.headers["X-Api-Key"], second.raw.content_type) == ("k", "text/x")
    assert "Cookie" not in second.raw.headers
    assert first.transport is second.transport


async def test_tls_is_verified(endpoint, dead_letters):
    authority = trustme.CA()
    server, client = (ssl.SSLContext(p) for p in (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    await endpoint.runner.cleanup()
    await endpoint.start(server)
    await deliver(HttpHandler(endpoint.url), [1], retry=ONCE, on_failure=dead_letters)
    await deliver(HttpHandler(endpoint.url, ssl_context=client), [2])
    assert endpoint.accepted == [2]
    assert "CERTIFICATE_VERIFY_FAILED" in dead_letters.messages[0].last_error


@pytest.mark.parametrize(
    "options",
    [
        {"url": "ftp://me:SECRET@host/"},
        {"url": "http:///SECRET"},
        {"url": "http://me:SECRET/x@host/"},
        {"url": "http://me:123/SECRET@host/"},
        {"url": "http://host/?token=SECRET\n"},
        {"url": "http://{channel}.host/SECRET"},
        {"url": "http://host/{chanel}?SECRET"},
        {"url": None},
        {"url": "http://me:SECRET@host/", "headers": {"authorization": "SECRET"}},
        {"headers": {"Authorization": "SECRET\r\nX: y"}},
        {"headers": {"Authorization": None}},
        {"headers": {"Authorization: SECRET": ""}},
        {"headers": {"Content-Length": "1"}},
        {"format": "xml"},
        {"compression": True},
        {"max_retry_after": float("nan")},
        {"max_batch_bytes": 0},
        {"max_reply_bytes": 0},
        {"auth": ("me", "SECRET")},
        {"read_reply": True},
        {"action_line": str},
        {"proxy": True},
        {"proxy": ""},
        {"proxy": "socks5://me:SECRET@host"},
        {"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)},
    ],
)
def test_a_wrong_option_is_refused_without_quoting_a_secret(options):
    with pytest.raises(ConfigurationError) as caught:
        make_sender(HttpHandler(**{"url": UNUSED_URL, **options}))
    assert "SECRET" not in str(caught.value)


# What replies mean


@pytest.mark.parametrize("status", [301, 307, 401, 404, 405, 429, 503])
async def test_the_destinations_trouble_is_retried_whole_and_at_the_same_url(endpoint, status):
    endpoint.script = [web.Response(status=status, headers={"Location": "/x"}) for _ in range(3)]
    await deliver(HttpHandler(endpoint.url), [1, 2])
    assert [(r.raw.path, r.values) for r in endpoint.requests] == [("/in", [1, 2])] * 4


@pytest.mark.parametrize(("status", "given_up"), [(409, 1), (403, 1), (500, 1), (503, 0)])
async def test_only_what_a_message_can_cause_counts_toward_stuck_after(endpoint, status, given_up):
    endpoint.answer = lambda request: status if "bad" in request.values else None
    retry = RetryPolicy(initial_delay=0.002, max_delay=0.002, stuck_after=0.005)
    async with make_sender(HttpHandler(endpoint.url), retry=retry) as sender:
        sender.enqueue("bad", "events")
        await until(lambda: endpoint.requests)
        while sender.pending_message_count and len(endpoint.accepted) < (1000 if given_up else 20):
            await sender.send("good", "events")
            await anyio.sleep(0.002)
        endpoint.answer = lambda request: None
    assert sender.failed_message_count == given_up


@pytest.mark.parametrize("is_rate_limited", [False, True])
@pytest.mark.parametrize("status", [400, 403, 409, 500])
async def test_one_refused_message_holds_back_no_others(endpoint, status, is_rate_limited):
    def answer(request):
        if is_rate_limited and len(endpoint.requests) % 2 == 0:
            return retry_after(0.01)
        return status if 2 in request.values else None

    endpoint.answer = answer
    async with make_sender(HttpHandler(endpoint.url), retry=QUICK) as sender:
        sender.enqueue_many(range(4), "events")
        await until(lambda: sender.sent_message_count == 3)
        assert sorted(endpoint.accepted) == [0, 1, 3]
        endpoint.answer = lambda request: None


@pytest.mark.parametrize("status", [400, 422])
async def test_invalid_messages_are_given_up_with_no_later_traffic(endpoint, dead_letters, status):
    endpoint.answer = lambda request: status if {40, 41, 299} & set(request.values) else None
    await deliver(HttpHandler(endpoint.url), range(300), on_failure=dead_letters)
    assert sorted(map(int, dead_letters.payloads)) == [40, 41, 299]
    assert len(endpoint.accepted) == 297


async def test_an_invalid_message_frees_its_key_once_other_keys_are_accepted(endpoint):
    endpoint.answer = lambda request: 400 if "bad" in request.values else None
    async with make_sender(HttpHandler(endpoint.url), retry=QUICK, ordered=True) as sender:
        sender.enqueue("bad", "events", key="a")
        sender.enqueue("behind it", "events", key="a")
        while "behind it" not in endpoint.accepted and len(endpoint.accepted) < 1000:
            await sender.send("other", "events", key="b")
    assert (sender.failed_message_count, "behind it" in endpoint.accepted) == (1, True)


@pytest.mark.parametrize("ordered", [False, True])
async def test_the_search_for_an_invalid_message_waits_for_no_backoff(endpoint, ordered):
    endpoint.answer = lambda request: 400 if 499 in request.values else None
    options = {"retry": RetryPolicy(initial_delay=100, max_delay=100), "ordered": ordered}
    async with make_sender(HttpHandler(endpoint.url), **options) as sender:
        sender.enqueue_many(range(500), "events")
        await until(lambda: len(endpoint.accepted) == 499)
        endpoint.answer = lambda request: None
    assert len(endpoint.requests) < 40


async def test_a_send_of_an_invalid_message_raises_once_another_is_accepted(endpoint):
    endpoint.answer = lambda request: 400 if "bad" in request.values else None
    async with make_sender(HttpHandler(endpoint.url), retry=QUICK) as sender:
        sending = asyncio.create_task(sender.send("bad", "events"))
        await until(lambda: len(endpoint.requests) > 20)
        assert not sending.done()
        await sender.send("good", "events")
        with pytest.raises(DeliveryFailed, match=r"refused alone.*400 Bad Request"):
            await sending


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("status", [400, 409, 413, 422])
async def test_refusing_everything_is_taken_for_an_outage(endpoint, status, ordered):
    endpoint.script = [200] * 3 + [status] * 60
    retry = RetryPolicy(initial_delay=0.001, max_delay=0.002, stuck_after=0.001)
    handler = HttpHandler(endpoint.url, max_batch_messages=4)
    sender = await deliver(handler, range(32), retry=retry, max_concurrency=1, ordered=ordered)
    assert (sender.failed_message_count, len(endpoint.accepted)) == (0, 32)


async def test_a_lost_connection_is_retried_by_the_sender_alone(endpoint):
    endpoint.answer = lambda request: request.transport.abort() if request.values == [2] else None
    handler = HttpHandler(endpoint.url, max_batch_messages=1)
    sender = await deliver(handler, [1, 2], retry=ONCE, ordered=True)
    assert (len(endpoint.requests), sender.failed_message_count) == (2, 1)


@pytest.mark.parametrize("body", ["endless", "stalled", "cut short"])
async def test_a_2xx_is_final_whatever_its_body_does(endpoint, body):
    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request.raw)
        while body == "endless":
            await response.write(b"x" * 2**16)
        if body == "cut short":
            request.transport.close()
        await anyio.sleep_forever()

    endpoint.answer = answer
    sender = await deliver(HttpHandler(endpoint.url), [1])
    assert (len(endpoint.requests), sender.sent_message_count) == (1, 1)


@pytest.mark.parametrize("trouble", ["400", "401", "garbage", "down"])
async def test_errors_quote_no_secret_and_no_reply(endpoint, dead_letters, caplog, trouble):
    def answer(request):
        if trouble == "garbage":
            return request.transport.write(b"SECRET\r\n\r\n")
        return web.Response(status=int(trouble), reason="SECRET", text="SECRET")

    caplog.set_level(logging.DEBUG, "batchsender")
    endpoint.answer = answer
    if trouble == "down":
        await endpoint.runner.sites.pop().stop()
    secret = "SECRET"
    url = f"http://{secret}:{secret}@{endpoint.host}/{secret}?{secret}"
    handler = HttpHandler(url, headers={"X-Key": secret})
    await deliver(handler, [secret], retry=ONCE, on_failure=dead_letters)
    for text in (caplog.text, dead_letters.messages[0].last_error, repr(handler)):
        assert endpoint.host in text
        assert secret not in text


async def quoted_error(endpoint, response, url=None, **options):
    endpoint.answer = lambda request: response(request.raw)
    dead = []
    handler = HttpHandler(url or endpoint.url, quote_replies=True, **options)
    await deliver(handler, [1], retry=ONCE, on_failure=dead.extend)
    return dead[0].last_error


@pytest.mark.parametrize("status", [400, 403, 500, 503])
async def test_the_receivers_reason_is_quoted_on_request_as_one_short_line(endpoint, status):
    text = "no field\n'total' \x1b[2J" + " and so on" * 10_000
    error = await quoted_error(endpoint, lambda _: web.Response(status=status, text=text))
    assert ": no field 'total' ?[2J and so on" in error
    assert len(error) < 450


@pytest.mark.parametrize("status", [401, 403])
async def test_a_quoted_reply_repeats_no_secret(endpoint, status):
    def echo(raw):
        token = raw.headers["X-Token"]
        words = [
            raw.raw_path,
            token,
            quote(token, safe=""),
            raw.headers["Authorization"],
            "p.SECRET",
        ]
        return web.Response(status=status, text=f"refused {words}")

    url = f"http://me:p.SECRET@{endpoint.host}/hook-SECRET?key=SECRET"
    token = {"X-Token": "SECRET-one/SECRET-two"}
    error = await quoted_error(endpoint, echo, url, auth=lambda: token)
    assert ("refused ['/***" in error) == (status == 403)
    assert "SECRET" not in error
    assert endpoint.requests[0].raw.headers["Authorization"].split()[1] not in error


# Retry-After


@backends("asyncio", "uvloop")
@pytest.mark.parametrize("ordered", [False, True])
async def test_retry_after_stops_the_whole_channel(endpoint, ordered):
    endpoint.script = [retry_after(0.15)]
    handler = HttpHandler(endpoint.url, max_batch_messages=3)
    async with make_sender(handler, retry=QUICK, ordered=ordered) as sender:
        sender.enqueue(0, "events")
        await until(lambda: sender.health().channels["events"].last_error)
        for number in range(1, 10):
            sender.enqueue(number, "events")
            await anyio.sleep(0.002)
    assert endpoint.requests[1].at - endpoint.requests[0].at >= 0.148  # uvloop counts whole ms
    assert (endpoint.accepted if ordered else sorted(endpoint.accepted)) == list(range(10))
    assert sender.stats().retried == 1


@pytest.mark.parametrize(
    ("value", "headers", "seconds"),
    [
        ("30", {}, "30"),
        ("9" * 400, {}, "600"),
        (formatdate(1045, usegmt=True), {"Date": formatdate(1000, usegmt=True)}, "45"),
        ("Sun Nov  6 08:49:37 2994", {"Date": "never"}, "600"),
    ],
    ids=["seconds", "absurd", "by the server's clock", "by ours"],
)
async def test_a_pause_holds_no_worker_and_no_close(endpoint, value, headers, seconds):
    endpoint.script = [retry_after(value, 503, **headers)]
    sender = make_sender(HttpHandler(endpoint.url + "/{channel}"), max_concurrency=1)
    await sender.start()
    sender.enqueue(1, "paused")
    await until(lambda: endpoint.requests)
    sender.enqueue(2, "paused")
    await sender.send(3, "free")
    stopwatch = Stopwatch()
    with pytest.raises(UndeliveredError, match=f"waiting {seconds} s") as caught:
        await sender.aclose(timeout=0.03)
    assert stopwatch.seconds < 10
    assert payloads(caught.value.messages) == [b"1", b"2"]
    assert [request.values for request in endpoint.requests] == [[1], [3]]


@pytest.mark.parametrize("value", ["0", "-5", "soon", "inf", formatdate(0, usegmt=True)])
async def test_a_retry_after_that_asks_for_no_wait_leaves_the_usual_backoff(endpoint, value):
    endpoint.script = [retry_after(value)]
    await deliver(HttpHandler(endpoint.url), [1], retry=RetryPolicy(initial_delay=0.03))
    assert endpoint.requests[1].at - endpoint.requests[0].at >= 0.015


async def test_a_pause_in_the_search_for_a_bad_message_is_kept_and_uses_no_attempt(endpoint):
    endpoint.script = [409, retry_after(0.1)]
    endpoint.answer = lambda request: 409 if 0 in request.values else None
    retry = RetryPolicy(initial_delay=0.002, max_attempts=2)
    sender = await deliver(HttpHandler(endpoint.url), range(4), retry=retry, max_concurrency=1)
    assert endpoint.requests[2].at - endpoint.requests[1].at >= 0.1
    assert (sorted(endpoint.accepted), sender.failed_message_count) == ([1, 2, 3], 1)


async def test_as_on_failure_it_waits_and_splits_too(endpoint):
    endpoint.script = [retry_after(0.12)]
    endpoint.answer = lambda request: 413 if len(request.values) > 2 else None
    await dead_letter(HttpHandler(endpoint.url), range(4), None)
    assert endpoint.requests[1].at - endpoint.requests[0].at >= 0.12
    assert sorted(endpoint.accepted) == [0, 1, 2, 3]


# 413


@pytest.mark.parametrize("ordered", [False, True])
async def test_413_splits_with_no_wait_attempt_or_duplicate(endpoint, ordered):
    endpoint.answer = lambda request: 413 if len(request.body) > 500 else None
    retry = RetryPolicy(max_attempts=1, initial_delay=100, max_delay=100)
    values = list(range(1000, 3000))
    handler = HttpHandler(endpoint.url)
    await deliver(handler, values, retry=retry, ordered=ordered, max_concurrency=1)
    assert (endpoint.accepted if ordered else sorted(endpoint.accepted)) == values
    assert sum(len(request.body) > 500 for request in endpoint.requests) == 3  # the size is kept


async def test_a_message_too_large_by_itself_is_given_up(endpoint, dead_letters):
    endpoint.answer = lambda request: 413 if len(request.body) > 5000 else None
    values = [0, "x" * 6000, *range(1, 300)]
    await deliver(HttpHandler(endpoint.url), values, on_failure=dead_letters)
    assert sorted(endpoint.accepted) == list(range(300))
    [message] = dead_letters.messages
    assert "413" in message.last_error and "6,004 bytes" in message.last_error
    assert len(endpoint.requests) < 40


async def test_keys_keep_their_order_through_every_kind_of_trouble(endpoint):
    def answer(request):
        if len(request.values) > 6:
            return 413
        return {2: 503, 5: retry_after(0.01), 6: 400, 7: 409}.get(len(endpoint.requests) % 16)

    endpoint.answer = answer
    handler = HttpHandler(endpoint.url, max_batch_messages=25)
    async with make_sender(handler, retry=QUICK, ordered=True) as sender:
        for number in range(100):
            sender.enqueue(number, "events", key=str(number % 3))
    assert len(endpoint.accepted) == 100
    for key in range(3):
        assert all(a < b for a, b in pairwise(n for n in endpoint.accepted if n % 3 == key))
