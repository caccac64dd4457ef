import asyncio
import gzip
import logging
import ssl
from importlib.metadata import version

import anyio
import anyio.to_thread
import pytest

from batchsender import (
    ConfigurationError,
    GzipCodec,
    InvalidMessage,
    MessageTooLarge,
    UndeliveredError,
)
from batchsender.handlers.rabbitmq import RabbitMQHandler

from ..support.helpers import backends, make_sender, until
from ..support.rabbitmq import QUICK, numbers, unique_name

pytestmark = pytest.mark.anyio


@pytest.fixture
def queue(rabbitmq):
    return rabbitmq.declare()


def unstarted(**options):
    return make_sender(RabbitMQHandler("amqp://127.0.0.1:1/", **options))


@backends("asyncio", "uvloop")
@pytest.mark.parametrize("kind", ["classic", "quorum"])
async def test_every_message_arrives_once(rabbitmq, caplog, kind):
    queue, tasks = rabbitmq.declare(x_queue_type=kind), asyncio.all_tasks()
    async with make_sender(RabbitMQHandler(rabbitmq.url), shutdown_timeout=60) as sender:
        sender.enqueue_many(range(5000), queue)
    assert numbers(rabbitmq.bodies(queue)) == list(range(5000))
    assert caplog.records == []
    assert asyncio.all_tasks() == tasks


async def test_the_body_is_bare_and_the_rest_travels_as_properties(rabbitmq, queue):
    headers = {"text": "é", "count": 2**40, "list": [1, None], "flag": True, "raw": b"\xff"}
    async with make_sender(RabbitMQHandler(rabbitmq.url, codec=GzipCodec())) as sender:
        sender.enqueue({"n": 1}, queue, headers=headers)
        sender.enqueue("text", queue)
    (first, body), (second, _) = rabbitmq.drain(queue)
    assert gzip.decompress(body) == b'{"n":1}'
    assert (first.content_type, first.content_encoding) == ("application/json", "gzip")
    assert (first.delivery_mode, first.headers, second.headers) == (2, headers, None)
    assert first.message_id and first.message_id != second.message_id


async def test_an_integer_header_keeps_its_sign(rabbitmq, queue):
    headers = {"numbers": [-129, -128, -1, 0, 127, 128]}
    async with make_sender(RabbitMQHandler(rabbitmq.url)) as sender:
        sender.enqueue(1, queue, headers=headers)
    assert rabbitmq.drain(queue)[0][0].headers == headers


async def test_a_float_header_keeps_every_digit(rabbitmq, queue):
    async with make_sender(RabbitMQHandler(rabbitmq.url)) as sender:
        sender.enqueue(1, queue, headers={"at": 1517966773.84})
    assert rabbitmq.drain(queue)[0][0].headers == {"at": 1517966773.84}


async def test_empty_bodies_and_those_of_many_frames_arrive_whole(rabbitmq, queue):
    bodies = [b"", bytes(131_064), bytes(131_065), bytes(range(256)) * 4000]
    async with make_sender(RabbitMQHandler(rabbitmq.url)) as sender:
        sender.enqueue_many(bodies, queue)
    assert rabbitmq.bodies(queue) == bodies


def test_a_queue_name_that_cannot_be_declared_is_refused_at_enqueue():
    with pytest.raises(InvalidMessage, match="queue that is declared"):
        unstarted(declare=True).enqueue(1, "café")


async def test_declare_makes_the_durable_queue(rabbitmq):
    queue = unique_name() + " -_.:@#,/"
    async with make_sender(RabbitMQHandler(rabbitmq.url, declare=True)) as sender:
        sender.enqueue(1, queue)
    assert rabbitmq.bodies(rabbitmq.declare(queue)) == [b"1"]  # refused unless it is durable


async def test_a_plus_in_a_name_works_or_is_refused_at_once_as_pamqp_decides(rabbitmq):
    queue = unique_name() + "+"
    async with make_sender(RabbitMQHandler(rabbitmq.url, declare=True)) as sender:
        if version("pamqp").startswith("3."):
            with pytest.raises(InvalidMessage, match=r"any of -_\.:@#,/$"):
                sender.enqueue(1, queue)
        else:
            await sender.send(1, queue)
            assert rabbitmq.bodies(queue) == [b"1"]


async def test_declare_makes_a_queue_again_after_it_is_deleted(rabbitmq, queue):
    async with make_sender(RabbitMQHandler(rabbitmq.url, declare=True)) as sender:
        await sender.send(1, queue)
        with rabbitmq.channel() as channel:
            channel.queue_delete(queue)
        sender.enqueue(2, queue)
    assert rabbitmq.bodies(queue) == [b"2"]


async def test_declare_accepts_a_queue_that_exists_with_other_arguments(rabbitmq):
    queue = rabbitmq.declare(x_queue_type="quorum")
    async with make_sender(RabbitMQHandler(rabbitmq.url, declare=True)) as sender:
        sender.enqueue(1, queue)
    assert rabbitmq.bodies(queue) == [b"1"]


async def test_declare_makes_the_durable_topic_exchange(rabbitmq, queue, caplog):
    exchange = unique_name()
    handler = RabbitMQHandler(rabbitmq.url, exchange=exchange, routing_key="a.b", declare=True)
    async with make_sender(handler, retry=QUICK) as sender:
        sender.enqueue(1, "orders")
        await until(lambda: "unroutable" in caplog.text)
        with rabbitmq.channel() as channel:
            channel.exchange_declare(exchange, passive=True)
            channel.exchange_declare(exchange, "topic", durable=True)
            channel.queue_bind(queue, exchange, "a.*")
    assert rabbitmq.bodies(queue) == [b"1"]


async def test_unroutable_messages_are_not_sent_until_a_queue_exists(rabbitmq):
    queue = unique_name()
    async with make_sender(RabbitMQHandler(rabbitmq.url), retry=QUICK) as sender:
        sender.enqueue_many(range(200), queue)
        await until(lambda: sender.stats().retried >= 400)
        assert sender.sent_message_count == 0
        rabbitmq.declare(queue)
    assert numbers(rabbitmq.bodies(queue)) == list(range(200))


async def test_messages_wait_for_a_missing_exchange_which_is_named(rabbitmq, queue, caplog):
    exchange = unique_name()
    async with make_sender(RabbitMQHandler(rabbitmq.url, exchange=exchange), retry=QUICK) as sender:
        sender.enqueue_many(range(200), "orders")
        await until(lambda: sender.stats().retried >= 400)
        assert f"no exchange '{exchange}'" in caplog.text
        with rabbitmq.channel() as channel:
            channel.exchange_declare(exchange, "fanout")
            channel.queue_bind(queue, exchange)
    assert numbers(rabbitmq.bodies(queue)) == list(range(200))


@pytest.mark.parametrize("ordered", [False, True])
async def test_nacked_messages_are_retried_until_the_queue_has_room(rabbitmq, ordered):
    queue = rabbitmq.declare(x_max_length=30, x_overflow="reject-publish")
    arrived = []
    async with make_sender(RabbitMQHandler(rabbitmq.url), retry=QUICK, ordered=ordered) as sender:
        sender.enqueue_many(range(100), queue)
        await until(lambda: sender.stats().retried)
        assert sender.sent_message_count == 30
        while not await sender.wait_for_idle(0.05):
            arrived += await anyio.to_thread.run_sync(rabbitmq.bodies, queue)
    arrived = list(map(int, arrived + rabbitmq.bodies(queue)))
    if ordered:  # a message may come early as well, but its last copy is in its place
        assert list(dict.fromkeys(reversed(arrived))) == list(reversed(range(100)))
    else:
        assert sorted(arrived) == list(range(100))


@pytest.mark.parametrize("trust_by", ["url", "context"])
async def test_tls(rabbitmq, queue, trust_by):
    url = f"amqps://guest:guest@127.0.0.1:{rabbitmq.tls_port}/"
    if trust_by == "url":
        handler = RabbitMQHandler(f"{url}?cafile={rabbitmq.ca_file}")
    else:
        context = ssl.create_default_context(cafile=rabbitmq.ca_file)
        handler = RabbitMQHandler(url, ssl_context=context)
    async with make_sender(handler) as sender:
        sender.enqueue(1, queue)
    assert rabbitmq.bodies(queue) == [b"1"]


async def refused_for(url, reason, caplog):
    caplog.set_level(logging.DEBUG, "batchsender")
    handler = RabbitMQHandler(url)
    async with make_sender(handler) as sender:
        sender.enqueue(1, "orders")
        await until(lambda: reason in caplog.text and sender.stats().retried)
        with pytest.raises(UndeliveredError) as raised:
            await sender.aclose(0)
    return f"{caplog.text} {raised.value} {handler!r}"


async def test_a_certificate_that_is_not_trusted_is_refused(rabbitmq, caplog):
    url = f"amqps://127.0.0.1:{rabbitmq.tls_port}/"
    assert "CERTIFICATE_VERIFY_FAILED" in await refused_for(url, "CERTIFICATE", caplog)


async def test_a_wrong_password_is_reported_and_not_shown(rabbitmq, caplog):
    url = f"amqp://guest:s3cret@127.0.0.1:{rabbitmq.port}/"
    assert "s3cret" not in await refused_for(url, "ACCESS_REFUSED", caplog)


@pytest.mark.parametrize(
    "url",
    ["s3cret", "http://u:s3cret@host/", "amqp://u:s3cret/x@host/", "amqp://u:1/s3cret@host/", None],
)
def test_a_bad_url_is_refused_and_not_shown(url):
    with pytest.raises(ConfigurationError, match="amqp://user") as raised:
        RabbitMQHandler(url)
    assert "s3cret" not in str(raised.value)
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    "options",
    [
        {"exchange": "x" * 256},
        {"routing_key": "é" * 128},
        {"routing_key": ""},
        {"ssl_context": ssl.create_default_context()},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        unstarted(**options)


@pytest.mark.parametrize(
    ("channel", "headers", "reason"),
    [
        ("é" * 128, None, "routing key"),
        ("orders", {"a": object()}, "no AMQP form"),
        ("orders", {"a": 2**64}, "no AMQP form"),
        ("orders", {"a": [float("nan")]}, "no AMQP form"),
        ("orders", {"a" * 256: 1}, "no AMQP form"),
        ("orders", {"a": "x" * 131_072}, "move them to the payload"),
        ("orders", {"BCC": ["another-queue"]}, "routes by"),
    ],
    ids=range(7),
)
def test_what_the_broker_would_choke_on_is_refused_at_enqueue(channel, headers, reason):
    with pytest.raises(InvalidMessage, match=reason):
        unstarted().enqueue(1, channel, headers=headers)


def test_a_message_over_16_mib_is_refused_unless_the_limit_is_raised():
    with pytest.raises(MessageTooLarge):
        unstarted().enqueue(bytes(2**24 + 1), "orders")
    unstarted(max_message_bytes=2**25).enqueue(bytes(2**24 + 1), "orders")
