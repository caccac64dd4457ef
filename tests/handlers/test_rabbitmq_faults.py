"""A broker that is down, silent, blocked or killed, or that closes the channel."""

import asyncio
import socket
from contextlib import asynccontextmanager

import anyio
import anyio.to_thread
import pytest

from batchsender import ConfigurationError, DestinationError, RetryPolicy
from batchsender.handlers.rabbitmq import RabbitMQHandler

from ..support.helpers import backends, make_sender, run_program, until
from ..support.proxy import Proxy
from ..support.rabbitmq import QUICK, RabbitMQ, numbers, unique_name

pytestmark = pytest.mark.anyio


@pytest.fixture
def queue(rabbitmq):
    return rabbitmq.declare()


@asynccontextmanager
async def memory_alarm(broker):
    await asyncio.to_thread(broker.raise_memory_alarm)
    try:
        yield
    finally:
        await asyncio.to_thread(broker.clear_memory_alarm)


def is_blocked(sender, channel):
    health = sender.health().channels[channel]
    return health.state == "blocked" and "low on memory" in health.last_error


async def test_the_heartbeat_ends_a_silent_stall_though_one_reconnect_fails(rabbitmq, queue):
    async with Proxy(rabbitmq.port) as proxy:
        handler = RabbitMQHandler(f"amqp://127.0.0.1:{proxy.port}/?heartbeat=1")
        async with make_sender(handler, retry=QUICK, handler_timeout=3600) as sender:
            await sender.send(0, queue)
            proxy.stall()
            proxy.refusals = 1
            sender.enqueue_many(range(1, 100), queue)
            assert await sender.wait_for_idle(60)
            assert proxy.connections == 3  # stalled, refused, and good
            assert sender.stats().retried >= 99
            await sender.send(100, queue)
    assert numbers(rabbitmq.bodies(queue)) == list(range(101))


def url_of(port):
    return f"amqp://guest:guest@127.0.0.1:{port}/"


@backends("asyncio")
async def test_nodes_that_refuse_or_are_silent_are_passed_within_one_call(rabbitmq, queue):
    with socket.socket() as refusing, socket.create_server(("127.0.0.1", 0)) as silent:
        refusing.bind(("127.0.0.1", 0))
        urls = [url_of(each.getsockname()[1]) for each in (refusing, silent)]
        handler = RabbitMQHandler([*urls, rabbitmq.url])
        async with make_sender(handler, retry=RetryPolicy(max_attempts=1)) as sender:
            await sender.send(1, queue)
    assert rabbitmq.bodies(queue) == [b"1"]


@backends("asyncio")
@pytest.mark.parametrize("fault", [Proxy.cut, Proxy.stall])
async def test_the_next_node_takes_over_from_one_that_fails_mid_batch(rabbitmq, queue, fault):
    async with Proxy(rabbitmq.port) as first, Proxy(rabbitmq.port) as second:
        handler = RabbitMQHandler([url_of(first.port), url_of(second.port)])
        async with make_sender(handler, retry=QUICK, handler_timeout=0.5) as sender:
            await sender.send(0, queue)
            assert second.connections == 0
            sender.enqueue_many(range(1, 100), queue)
            await first.next_batch()
            fault(first)
            assert await sender.wait_for_idle(20)
        assert second.connections
    assert set(numbers(rabbitmq.bodies(queue))) == set(range(100))


@backends("asyncio")
async def test_each_nodes_reason_is_told_and_a_node_that_is_back_is_used(rabbitmq):
    async with Proxy(rabbitmq.port) as first, Proxy(rabbitmq.port) as second:
        first.refusals = second.refusals = 1
        handler = RabbitMQHandler([url_of(first.port), url_of(second.port)])
        with pytest.raises(DestinationError, match=f":{first.port}: .*:{second.port}: ") as raised:
            await handler.open()
        await handler.open()
        await handler.aclose()
    assert "guest" not in f"{raised.value} {handler!r}"


def test_an_empty_list_of_urls_is_refused():
    with pytest.raises(ConfigurationError, match="one for each node"):
        RabbitMQHandler([])


async def test_a_blocked_broker_shows_in_health_while_enqueue_goes_on(rabbitmq, queue):
    async with make_sender(RabbitMQHandler(rabbitmq.url), handler_timeout=3600) as sender:
        await sender.send(0, queue)
        async with memory_alarm(rabbitmq):
            sender.enqueue(1, queue)
            await until(lambda: is_blocked(sender, queue))
            for number in range(2, 2000):  # the alarm outlasts these, so none can wait for it
                sender.enqueue(number, queue)
            assert (sender.sent_message_count, sender.pending_message_count) == (1, 1999)
        assert await sender.wait_for_idle(60)
        sender.enqueue(2000, queue)
        assert sender.health().channels[queue].state == "flowing"
    assert numbers(rabbitmq.bodies(queue)) == list(range(2001))


async def test_a_blocked_broker_is_not_sent_a_copy_for_each_timeout(rabbitmq):
    queues = [rabbitmq.declare() for _ in range(4)]
    async with Proxy(rabbitmq.port) as proxy:
        handler = RabbitMQHandler(f"amqp://127.0.0.1:{proxy.port}/")
        async with make_sender(handler, retry=QUICK, handler_timeout=1) as sender:
            await sender.send(0, queues[0])
            async with memory_alarm(rabbitmq):
                connections, retried = proxy.connections, sender.stats().retried
                for queue in queues:  # all but the first must open an AMQP channel, in vain
                    sender.enqueue(1, queue)
                await until(lambda: sender.stats().retried >= retried + 4 * len(queues))
                assert proxy.connections == connections
                assert all(is_blocked(sender, queue) for queue in queues)
            assert await sender.wait_for_idle(60)
    assert {rabbitmq.bodies(queue).count(b"1") for queue in queues} <= {1, 2}


async def test_a_block_that_outlasts_the_heartbeat_keeps_its_connection(rabbitmq, queue):
    async with Proxy(rabbitmq.port) as proxy:
        handler = RabbitMQHandler(f"amqp://127.0.0.1:{proxy.port}/?heartbeat=1")
        sender = make_sender(handler, handler_timeout=3600, shutdown_timeout=60)
        async with sender, memory_alarm(rabbitmq):
            sender.enqueue_many([bytes(500_000)] * 40, queue)  # more than the sockets hold
            await until(lambda: is_blocked(sender, queue))
            await anyio.sleep(8)  # the client allows 6 s of silence
            assert proxy.connections == 1


async def test_a_block_is_forgotten_with_its_connection(rabbitmq, queue):
    async with Proxy(rabbitmq.port) as proxy:
        handler = RabbitMQHandler(f"amqp://127.0.0.1:{proxy.port}/")
        async with make_sender(handler, retry=QUICK) as sender:
            async with memory_alarm(rabbitmq):
                sender.enqueue(1, queue)
                await until(lambda: is_blocked(sender, queue))
                proxy.refusals = 10**6
                proxy.cut()
                await until(lambda: sender.health().channels[queue].state == "backing_off")
            proxy.refusals = 0
    assert set(rabbitmq.bodies(queue)) == {b"1"}


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("position", [0, 100, 199])
@pytest.mark.parametrize("kind", ["classic", "quorum"])
async def test_one_of_200_that_is_over_the_brokers_limit_is_given_up_alone(
    rabbitmq, dead_letters, kind, position, ordered
):
    queue, too_large = rabbitmq.declare(x_queue_type=kind), bytes(2**20 + 1)
    handler = RabbitMQHandler(rabbitmq.url)
    async with make_sender(handler, on_failure=dead_letters, ordered=ordered) as sender:
        sender.enqueue_many([*range(position), too_large, *range(position, 199)], queue)
        assert await sender.wait_for_idle(60)
    [message] = dead_letters.messages
    assert message.payload == too_large
    assert "limit of 1048576 bytes" in message.last_error
    assert (sender.sent_message_count, sender.failed_message_count) == (199, 1)
    first_arrivals = list(dict.fromkeys(map(int, rabbitmq.bodies(queue))))
    assert (first_arrivals if ordered else sorted(first_arrivals)) == list(range(199))


async def test_a_stalled_broker_holds_up_neither_the_close_nor_the_exit(rabbitmq, queue, tmp_path):
    program = """
        import asyncio, os, sys
        from batchsender import *
        from batchsender.handlers.rabbitmq import RabbitMQHandler

        async def main(url, queue):
            sender = QueueMessageSender()
            sender.add_message_handler(RabbitMQHandler(url))
            await sender.start()
            await sender.send("first", queue)
            os.mkdir("confirmed")
            while not os.path.exists("stalled"):
                await asyncio.sleep(0.01)
            sender.enqueue_many([bytes(500_000)] * 40, queue)
            try:
                await sender.aclose(0.5)
            except UndeliveredError as error:
                print(len(error.messages))

        asyncio.run(main(*sys.argv[1:]))
    """
    async with Proxy(rabbitmq.port) as proxy:
        url = f"amqp://127.0.0.1:{proxy.port}/"
        running = asyncio.create_task(
            asyncio.to_thread(run_program, program, url, queue, timeout=20, cwd=tmp_path)
        )
        await until((tmp_path / "confirmed").exists)
        proxy.stall()
        (tmp_path / "stalled").touch()
        assert (await running).stdout == "40\n"


async def test_killing_the_broker_mid_stream_loses_nothing(tmp_path):
    with RabbitMQ(tmp_path) as broker:
        queue, just_declared = broker.declare(), unique_name()
        async with make_sender(RabbitMQHandler(broker.url)) as sender:
            sender.add_message_handler(
                RabbitMQHandler(broker.url, queue_type="quorum"), just_declared
            )
            await sender.send(1, just_declared)
            sender.enqueue_many(range(30_000), queue)
            await until(lambda: sender.sent_message_count >= 3000)
            broker.kill()
            assert sender.pending_message_count > 0
            await anyio.to_thread.run_sync(broker.start)
            assert await sender.wait_for_idle(60)
        assert set(numbers(broker.bodies(queue))) == set(range(30_000))
        assert broker.bodies(just_declared) == [b"1"]
