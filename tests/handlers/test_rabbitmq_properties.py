"""AMQP properties, the options of `delivery()`, and what a dead letter keeps."""

from datetime import timedelta

import anyio
import pika
import pytest

from batchsender import GzipCodec, InvalidMessage, JsonCodec, MessageTooLarge
from batchsender.handlers.rabbitmq import RabbitMQHandler, properties
from batchsender.queues import Worker, WorkerSettings, delivery, open_queue

from ..support.helpers import make_sender, until
from ..support.proxy import Proxy
from ..support.rabbitmq import unique_name

pytestmark = pytest.mark.anyio

ASKED = {"priority": 255, "correlation_id": "é", "reply_to": "r", "type": "t", "message_id": "m"}
HEADERS = properties(**ASKED, expiration=60.07, headers={"tenant": "acme"})


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def queue(rabbitmq):
    return rabbitmq.declare()


def assert_has_all_that_was_asked(rabbitmq, queue):
    [(got, body)] = rabbitmq.drain(queue)
    assert {name: getattr(got, name) for name in ASKED} == ASKED
    assert (got.expiration, got.headers, got.delivery_mode) == ("60070", {"tenant": "acme"}, 2)
    assert (body, got.content_type) == (b"1", "application/json")


async def relay_one(source, channel, handler):
    worker = Worker(source, WorkerSettings(max_messages=1))
    worker.add_message_handler(handler, channel)
    await worker.run()


async def test_properties_are_set_and_leave_no_header(rabbitmq, queue):
    async with make_sender(RabbitMQHandler(rabbitmq.url)) as sender:
        sender.enqueue(1, queue, headers=HEADERS)
    assert_has_all_that_was_asked(rabbitmq, queue)


async def test_properties_survive_a_spool(rabbitmq, queue, tmp_path):
    async with Proxy(rabbitmq.port) as proxy:
        proxy.refusals = 10**6
        handler = RabbitMQHandler(f"amqp://127.0.0.1:{proxy.port}/")
        async with make_sender(handler, spool=tmp_path / "spool", shutdown_timeout=0.1) as sender:
            sender.enqueue(1, queue, headers=HEADERS)
    async with make_sender(RabbitMQHandler(rabbitmq.url), spool=tmp_path / "spool") as sender:
        await until(lambda: sender.sent_message_count)
    assert_has_all_that_was_asked(rabbitmq, queue)


@pytest.mark.parametrize("kind", ["sqlite", "amqp"])
async def test_properties_survive_a_relay(rabbitmq, queue, tmp_path, kind):
    channel = unique_name()
    url = rabbitmq.url if kind == "amqp" else f"sqlite:///{tmp_path}/queue.db"
    async with open_queue(url) as source:
        await source.publish([1], channel, headers=HEADERS)
        await relay_one(source, channel, RabbitMQHandler(rabbitmq.url, routing_key=queue))
    assert_has_all_that_was_asked(rabbitmq, queue)


@pytest.mark.parametrize("codec", [JsonCodec(), GzipCodec()])
async def test_a_relay_keeps_the_properties_that_another_program_set(rabbitmq, queue, codec):
    inbox, theirs = rabbitmq.declare(), {**ASKED, "correlation_id": b"\xff", "app_id": "shop"}
    with rabbitmq.channel() as channel:
        channel.basic_publish("", inbox, b"1", pika.BasicProperties(**theirs))
    async with open_queue(rabbitmq.url) as source:
        await relay_one(
            source, inbox, RabbitMQHandler(rabbitmq.url, routing_key=queue, codec=codec)
        )
    [(got, _)] = rabbitmq.drain(queue)
    assert {name: getattr(got, name) for name in theirs} == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"priority": 256},
        {"priority": -1},
        {"priority": True},
        {"expiration": "60000"},
        {"expiration": float("nan")},
        {"expiration": timedelta(days=3651)},
        {"correlation_id": 7},
        {"message_id": "é" * 128},
        {"type": "\ud800"},
    ],
)
def test_a_value_that_the_broker_would_refuse_is_named(options):
    with pytest.raises(InvalidMessage, match=next(iter(options))):
        properties(**options)


def test_direct_reply_to_is_refused_since_nothing_would_read_the_reply():
    with pytest.raises(InvalidMessage, match="name a queue"):
        properties(reply_to="amq.rabbitmq.reply-to")


def test_properties_count_toward_the_size_of_a_frame(rabbitmq):
    sender, large = make_sender(RabbitMQHandler(rabbitmq.url)), {"h": "x" * 130_000}
    sender.enqueue(1, "orders", headers=large)
    with pytest.raises(MessageTooLarge):
        sender.enqueue(1, "orders", headers=properties(type="t" * 255, headers=large))


async def test_delivery_sets_the_priority_and_the_time_that_is_left(rabbitmq, queue):
    sender = make_sender(RabbitMQHandler(rabbitmq.url))
    sender.enqueue(1, queue, headers=delivery(priority=9, ttl=60, delay=0))
    sender.enqueue(2, queue, headers=delivery(ttl=60, headers=properties(expiration=30)))
    await anyio.sleep(0.11)
    async with sender:
        pass
    (first, _), (second, _) = rabbitmq.drain(queue)
    assert (first.priority, first.headers) == (9, None)
    assert 30_000 < int(first.expiration) <= 59_900
    assert second.expiration == "30000"


async def test_a_message_whose_time_ran_out_in_the_buffer_is_given_up(
    rabbitmq, queue, dead_letters
):
    sender = make_sender(RabbitMQHandler(rabbitmq.url), on_failure=dead_letters)
    sender.enqueue(1, queue, headers=delivery(ttl=0.2))
    sender.enqueue(2, queue)
    await anyio.sleep(0.21)
    async with sender:
        pass
    assert rabbitmq.bodies(queue) == [b"2"]
    assert [each.last_error for each in dead_letters.messages] == ["its time to live ran out"]


@pytest.mark.parametrize(
    ("headers", "reason"),
    [
        (delivery(delay=5), "cannot delay"),
        (delivery(priority=-1), "0 to 255"),
        (delivery(priority=1, headers=properties(priority=2)), "different priorities"),
    ],
)
def test_what_rabbitmq_cannot_honour_is_refused_at_enqueue(rabbitmq, headers, reason):
    with pytest.raises(InvalidMessage, match=reason):
        make_sender(RabbitMQHandler(rabbitmq.url)).enqueue(1, "orders", headers=headers)


async def give_up_to(handler, **options):
    def reject(messages, channel):
        return [message.reject("no such product") for message in messages]

    async with make_sender(reject, on_failure=handler) as sender:
        sender.enqueue(1, "orders", **options)


async def test_a_dead_letter_says_where_it_came_from_and_why(rabbitmq, queue):
    await give_up_to(RabbitMQHandler(rabbitmq.url, routing_key=queue), key="user-7")
    [(got, _)] = rabbitmq.drain(queue)
    assert got.headers == {
        "batchsender-channel": "orders",
        "batchsender-key": "user-7",
        "batchsender-last-error": "no such product",
    }


async def test_a_dead_letter_never_expires_and_no_option_gets_it_refused(rabbitmq, queue):
    headers = delivery(delay=5, ttl=9, priority=-1, headers=properties(expiration=0, type="t"))
    await give_up_to(RabbitMQHandler(rabbitmq.url, routing_key=queue), headers=headers)
    [(got, _)] = rabbitmq.drain(queue)
    assert (got.expiration, got.priority, got.type) == (None, None, "t")
    assert set(got.headers) == {"batchsender-channel", "batchsender-last-error"}


async def test_the_queue_driver_reads_a_dead_letters_key_and_error(rabbitmq, queue):
    await give_up_to(RabbitMQHandler(rabbitmq.url, routing_key=queue), key="user-7")
    async with open_queue(rabbitmq.url) as source:
        [each] = await source.lease(queue)
    assert (each.key, each.last_error) == ("user-7", "no such product")
    assert each.headers == {"batchsender-channel": "orders"}
