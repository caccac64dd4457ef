"""A routing key for each message, and keys that reach no queue."""

import anyio
import pytest

from batchsender import (
    ConfigurationError,
    InvalidMessage,
    Message,
    RetryPolicy,
    UndeliveredError,
)
from batchsender.handlers.rabbitmq import RabbitMQHandler, properties
from batchsender.queues import Worker, WorkerSettings, open_queue

from ..support.helpers import make_sender, payloads, until
from ..support.rabbitmq import numbers, unique_name

pytestmark = pytest.mark.anyio

#: If a channel backs off at all, a test runs into its timeout.
NEVER_AGAIN = RetryPolicy(initial_delay=3600, max_delay=3600)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def exchange(rabbitmq):
    name = unique_name()
    with rabbitmq.channel() as channel:
        channel.exchange_declare(name, "topic")
    return name


def by_key(message):
    return message.key


def routing(rabbitmq, exchange, **options):
    return RabbitMQHandler(rabbitmq.url, exchange=exchange, routing_key=by_key, **options)


async def test_one_channel_carries_a_key_for_each_message(rabbitmq, exchange):
    even, odd = rabbitmq.bind(exchange, "é.0.*"), rabbitmq.bind(exchange, "é.1.*")
    async with make_sender(routing(rabbitmq, exchange)) as sender:
        for number in range(1200):
            sender.enqueue(number, "clicks", key=f"é.{number % 2}.{number}")
    assert numbers(rabbitmq.bodies(even)) == list(range(0, 1200, 2))
    assert numbers(rabbitmq.bodies(odd)) == list(range(1, 1200, 2))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda message: None, "NoneType"),
        (lambda message: message.payload, "bytes"),
        (lambda message: "s3cret" * 43, "255 bytes"),
        (lambda message: "é" * 128, "255 bytes"),
        (lambda message: "\ud800", "UTF-8"),
        (lambda message: {}[message.payload], "raised KeyError"),
    ],
)
def test_a_bad_key_is_refused_at_enqueue_and_not_shown(rabbitmq, function, reason):
    sender = make_sender(RabbitMQHandler(rabbitmq.url, exchange="x", routing_key=function))
    with pytest.raises(InvalidMessage, match=reason) as raised:
        sender.enqueue("s3cret", "clicks")
    assert "s3cret" not in str(raised.value)


def test_an_empty_key_is_refused_where_it_names_a_queue(rabbitmq):
    with pytest.raises(InvalidMessage, match="reaches no queue"):
        make_sender(routing(rabbitmq, "")).enqueue(1, "clicks", key="")


async def test_a_function_that_fails_after_enqueue_harms_no_other(rabbitmq, exchange, dead_letters):
    queue, keys = rabbitmq.bind(exchange, "#"), {b"1": "a", b"2": "b", b"3": "c"}
    handler = RabbitMQHandler(
        rabbitmq.url, exchange=exchange, routing_key=lambda message: keys[message.payload]
    )
    async with make_sender(handler, on_failure=dead_letters) as sender:
        sender.enqueue_many([1, 2, 3], "clicks")
        del keys[b"2"]
    assert rabbitmq.bodies(queue) == [b"1", b"3"]
    assert payloads(dead_letters.messages) == [b"2"]
    assert "raised KeyError" in dead_letters.messages[0].last_error


async def test_without_mandatory_nobody_need_be_listening(rabbitmq, exchange):
    queue = rabbitmq.bind(exchange, "heard")
    async with make_sender(routing(rabbitmq, exchange, mandatory=False)) as sender:
        await sender.send(1, "clicks", key="unheard")
        await sender.send(2, "clicks", key="heard")
    assert rabbitmq.bodies(queue) == [b"2"]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("trouble", ["unbound", "full"])
async def test_a_key_that_is_turned_away_delays_no_other(rabbitmq, exchange, trouble, ordered):
    good = rabbitmq.bind(exchange, "good")
    if trouble == "full":
        rabbitmq.bind(exchange, "bad", x_max_length=0, x_overflow="reject-publish")
    sender = make_sender(routing(rabbitmq, exchange), retry=NEVER_AGAIN, ordered=ordered)
    await sender.start()
    for number in range(3):
        retried = sender.stats().retried
        sender.enqueue(number, "clicks", key="bad")
        await until(lambda: sender.stats().retried > retried)  # noqa: B023
        with anyio.fail_after(10):
            await sender.send(number, "clicks", key="good")
    with pytest.raises(UndeliveredError) as raised:
        await sender.aclose(0)
    assert numbers(payloads(raised.value.messages)) == numbers(rabbitmq.bodies(good)) == [0, 1, 2]


async def test_an_unroutable_message_is_logged_and_sent_once_it_is_bound(
    rabbitmq, exchange, caplog
):
    async with make_sender(routing(rabbitmq, exchange)) as sender:
        sender.enqueue(1, "clicks", key="late")
        await until(lambda: "for routing key 'late'" in caplog.text)
        queue = rabbitmq.bind(exchange, "late")
    assert rabbitmq.bodies(queue) == [b"1"]


@pytest.mark.parametrize("limit", [{"max_attempts": 2}, {"max_age": 0.05}])
async def test_a_limit_gives_an_unroutable_message_up(rabbitmq, exchange, dead_letters, limit):
    handler = routing(rabbitmq, exchange)
    async with make_sender(handler, retry=RetryPolicy(**limit), on_failure=dead_letters) as sender:
        sender.enqueue(1, "clicks", key="unheard")
        await until(lambda: dead_letters.messages)
    assert "unroutable" in dead_letters.messages[0].last_error


async def test_a_worker_relays_past_an_unroutable_key(rabbitmq, exchange, tmp_path):
    good = rabbitmq.bind(exchange, "good")
    async with open_queue(f"sqlite:///{tmp_path}/queue.db") as queue:
        await queue.publish(range(30), "clicks", key="bad")
        await queue.publish(range(30), "clicks", key="good")
        worker = Worker(queue, WorkerSettings(batch_size=5, concurrency=1, retry=NEVER_AGAIN))
        worker.add_message_handler(routing(rabbitmq, exchange), "clicks")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(worker.run)
            await until(lambda: worker.stats().sent == 30)
            worker.stop()
        assert (await queue.length("clicks")).pending == 30
    assert numbers(rabbitmq.bodies(good)) == list(range(30))


async def test_a_key_that_the_user_may_not_write_harms_no_other(rabbitmq, exchange):
    queue = rabbitmq.bind(exchange, "#")
    rabbitmq.control("set_topic_permissions", "guest", exchange, "^good", ".*")
    sender = make_sender(routing(rabbitmq, exchange))
    await sender.start()
    for number, key in enumerate(["bad", "good", "x" * 255, "good"]):
        sender.enqueue(number, "clicks", key=key)
    await until(lambda: sender.sent_message_count == 2)
    with pytest.raises(UndeliveredError) as raised:
        await sender.aclose(0)
    assert numbers(payloads(raised.value.messages)) == [0, 2]
    assert set(rabbitmq.bodies(queue)) == {b"1", b"3"}
    assert any("forbids its routing key" in each.last_error for each in raised.value.messages)


async def test_each_queue_is_declared_and_one_that_cannot_be_harms_no_other(rabbitmq):
    queues = [unique_name(), "amq.reserved", unique_name()]
    messages = [Message(b"1", "clicks", queue) for queue in queues]
    handler = routing(rabbitmq, "", declare=True)
    assert await handler.send_batch(messages, "clicks") == [messages[1]]
    await handler.aclose()
    assert rabbitmq.bodies(queues[0]) == rabbitmq.bodies(queues[2]) == [b"1"]


@pytest.mark.parametrize("routed_by", ["key", "header"])
async def test_a_return_finds_its_message_among_those_with_the_same_id(rabbitmq, routed_by):
    exchange, queue = unique_name(), rabbitmq.declare()
    with rabbitmq.channel() as channel:
        channel.exchange_declare(exchange, "direct" if routed_by == "key" else "headers")
        channel.queue_bind(queue, exchange, "good", {"to": "good"})
    places = ["good", "bad", "bad", "good", "bad", "good"]
    messages = [
        Message(b"same", "clicks", place, properties(message_id="same"))
        if routed_by == "key"
        else Message(b"same", "clicks", "", properties(message_id="same", headers={"to": place}))
        for place in places
    ]
    handler = routing(rabbitmq, exchange)
    unsent = await handler.send_batch(messages, "clicks")
    await handler.aclose()
    assert [messages.index(each) for each in unsent] == [1, 2, 4]
    assert len(rabbitmq.bodies(queue)) == 3


async def test_queue_type_declares_a_quorum_queue(rabbitmq):
    queue = unique_name()
    async with make_sender(RabbitMQHandler(rabbitmq.url, queue_type="quorum")) as sender:
        sender.enqueue(1, queue)
    # The broker refuses this declaration for a queue of any other type.
    assert rabbitmq.bodies(rabbitmq.declare(queue, x_queue_type="quorum")) == [b"1"]


async def test_a_queue_of_another_type_is_used_with_a_warning(rabbitmq, caplog):
    queue = rabbitmq.declare()
    async with make_sender(RabbitMQHandler(rabbitmq.url, queue_type="quorum")) as sender:
        sender.enqueue(1, queue)
    assert rabbitmq.bodies(queue) == [b"1"]
    assert "is no quorum queue" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"routing_key": anyio.sleep},
        {"routing_key": 7},
        {"mandatory": "false"},
        {"queue_type": "lazy"},
        {"queue_type": "quorum", "exchange": "events"},
    ],
)
def test_a_wrong_option_is_named(rabbitmq, options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        RabbitMQHandler(rabbitmq.url, **options)
