"""Every built-in handler keeps the handlers' contract."""

import os

import anyio
import pytest
from aiobotocore.session import AioSession
from opentelemetry.sdk.trace import TracerProvider

from batchsender import (
    ChannelSpecificMessageHandler,
    CustomMessageHandler,
    Failover,
    GlobalMessageHandler,
    HandlerWrapper,
)
from batchsender.handlers.http import HttpHandler
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.handlers.rabbitmq import RabbitMQHandler, connector
from batchsender.jobs.routes import MessageRoute, Router
from batchsender.opentelemetry import TracedHandler
from batchsender.queues import delivery, open_queue
from batchsender.testing import FakeHandler, FaultyProxy, HandlerContract, Received

from ..support.helpers import make_sender
from ..support.kinesis import client_options
from ..support.rabbitmq import unique_name
from ..support.redis import RedisServer
from ..support.simulated_kinesis import unpack

PASSWORD = "s3cret-password"


class Contract(HandlerContract):
    moment = 0.02

    @pytest.fixture
    def faults(self, port):
        with FaultyProxy(port) as proxy:
            yield proxy

    @pytest.fixture
    def credentials(self):
        return [PASSWORD]


class BuiltInContract(Contract):
    async def test_it_clears_the_marks_that_another_handler_left(self, rig):
        [message] = await rig.messages(["second try"])
        async with rig.connected():
            assert await rig.handler.send_batch([message.fail("elsewhere")], rig.channel) == []
        assert message.verdict is None


# Services


class TestKinesis(BuiltInContract):
    lacks = frozenset({"headers"})
    aggregate = False

    @pytest.fixture
    def port(self, kinesalite):
        return kinesalite.port

    @pytest.fixture
    def channel(self, kinesalite):
        return kinesalite.create_stream()

    @pytest.fixture(scope="class")
    @classmethod
    def session(cls):
        """It is shared, since a new one takes a tenth of a second to load botocore's models."""
        return AioSession()

    @pytest.fixture
    def handler(self, faults, session):
        options = client_options(faults.port) | {"aws_secret_access_key": PASSWORD}
        return KinesisHandler(aggregate=self.aggregate, session=session, **options)

    @pytest.fixture
    def received(self, kinesalite, channel):
        return lambda: [
            Received(data, key)
            for record in kinesalite.read_shard(channel, "shardId-000000000000")
            for key, data in unpack(record)
        ]

    @pytest.fixture
    def invalid_messages(self):
        keys = [{"key": key} for key in ("", "k" * 257, "\ud800")]
        return [*keys, {"headers": delivery(delay=5)}, {"channel": "two words"}]


class TestKinesisAggregated(TestKinesis):
    aggregate = True


class TestRabbitMQ(BuiltInContract):
    lacks = frozenset({"keys"})

    @pytest.fixture
    def port(self, rabbitmq):
        return rabbitmq.port

    @pytest.fixture
    def channel(self, rabbitmq):
        return rabbitmq.declare()

    @pytest.fixture
    def credentials(self):
        return ["guest"]

    @pytest.fixture
    def handler(self, faults):
        url = f"amqp://guest:guest@127.0.0.1:{faults.port}/"
        return RabbitMQHandler(url, max_message_bytes=2**20)

    @pytest.fixture
    def received(self, rabbitmq, channel):
        arrived = []

        def read():
            for properties, body in rabbitmq.drain(channel):
                arrived.append(Received(body, None, properties.headers))
            return arrived

        return read

    @pytest.fixture
    def invalid_messages(self):
        return [{"headers": {"a": object()}}, {"headers": delivery(delay=5)}]

    async def test_an_open_that_gets_no_answer_can_be_cancelled_and_tried_again(
        self, rig, monkeypatch
    ):
        """The attempt to connect outlives its caller, so the test would wait 10 s for it."""
        monkeypatch.setattr(connector, "CONNECT_SECONDS", 0.3)
        await super().test_an_open_that_gets_no_answer_can_be_cancelled_and_tried_again(rig)


class TestQueue(BuiltInContract):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with RedisServer(tmp_path_factory.mktemp("redis"), requirepass=PASSWORD) as server:
            yield server

    @pytest.fixture
    def port(self, server):
        return server.port

    @pytest.fixture
    def channel(self):
        return unique_name()

    @pytest.fixture
    def handler(self, faults):
        queue = open_queue(f"redis://:{PASSWORD}@127.0.0.1:{faults.port}")
        queue.max_batch_bytes = 2**18  # One `peek` then shows all of a full batch.
        return queue

    @pytest.fixture
    def received(self, port, channel):
        async def read():
            async with open_queue(f"redis://:{PASSWORD}@127.0.0.1:{port}") as queue:
                found = await queue.peek(channel, "pending", stop=10_000)
                found += await queue.peek(channel, "failed", stop=10_000)
            return [Received(each.payload, each.key, each.headers) for each in found]

        return read

    @pytest.fixture
    def invalid_messages(self):
        return [{"channel": "c" * 201}, {"headers": {"a": object()}}]


class OverHttp:
    """The fixtures for a handler that delivers by way of `http_handler`."""

    @pytest.fixture
    def port(self, endpoint):
        return endpoint.runner.addresses[0][1]

    def http_handler(self, port, envelope=True):
        url = f"http://user:{PASSWORD}@127.0.0.1:{port}/{{channel}}?token={PASSWORD}"
        limits = {"max_batch_bytes": 20_000, "max_message_bytes": 50_000}
        return HttpHandler(url, envelope=envelope, **limits)

    @pytest.fixture
    def received(self, endpoint):
        return lambda: [
            Received(each["payload"], each.get("key"), each.get("headers"))
            for each in endpoint.accepted
        ]

    @pytest.fixture
    def refuse_once(self, endpoint):
        refused = set()

        def answer(request):
            found = refused.intersection(each["payload"] for each in request.values)
            refused.difference_update(found)
            return 409 if found else None

        endpoint.answer = answer
        return refused.add

    @pytest.fixture
    def invalid_messages(self):
        return [{"channel": ".."}, {"headers": delivery(delay=5)}]


class TestHttp(OverHttp, BuiltInContract):
    @pytest.fixture
    def handler(self, faults):
        return self.http_handler(faults.port)


class TestHttpWithNoEnvelope(TestHttp):
    lacks = frozenset({"keys", "headers"})

    @pytest.fixture
    def handler(self, faults):
        return self.http_handler(faults.port, envelope=False)

    @pytest.fixture
    def received(self, endpoint):
        return lambda: map(Received, endpoint.accepted)

    @pytest.fixture
    def refuse_once(self):
        return None


# Handlers around another one


class MustBeOpened(HandlerWrapper):
    """As a handler that connects in `open`, it works only in a process that has opened it."""

    opened_in = None

    async def open(self):
        self.opened_in = os.getpid()

    async def aclose(self):
        self.opened_in = None
        await super().aclose()

    async def send_batch(self, messages, channel):
        assert self.opened_in == os.getpid(), "the inner handler is not open"
        return await super().send_batch(messages, channel)


class AroundHttp(OverHttp, BuiltInContract):
    def inner(self, proxy):
        return MustBeOpened(self.http_handler(proxy.port))


class TestTraced(AroundHttp):
    @pytest.fixture
    def handler(self, faults):
        provider = TracerProvider(shutdown_on_exit=False)
        return TracedHandler(self.inner(faults), tracer_provider=provider)


class TestFailoverOnItsPrimary(AroundHttp):
    @pytest.fixture
    def handler(self, faults):
        return Failover(self.inner(faults), self.inner(faults))


class TestFailoverOnItsSecondary(AroundHttp):
    @pytest.fixture
    def handler(self, faults, port):
        with FaultyProxy(port) as primary:
            primary.go_down()
            yield Failover(self.inner(primary), self.inner(faults), after=0)


class TestRouter(AroundHttp):
    lacks = frozenset({"checks"})

    @pytest.fixture
    def handler(self, faults):
        return Router([MessageRoute("all", "events", to=self.inner(faults))])

    async def test_keyless_messages_stay_in_order_at_a_target_that_partitions(self, kinesalite):
        stream = kinesalite.create_stream(shards=4)
        router = Router(
            [MessageRoute("all", "events", KinesisHandler(stream, **kinesalite.options))]
        )
        async with make_sender(router, ordered=True) as sender:
            sender.enqueue_many(range(10), "events")
        assert list(map(int, kinesalite.bodies(stream))) == list(range(10))


# Handlers with no server


class Memory:
    """A destination in this process, with its faults."""

    def __init__(self):
        self.arrived, self.refused = [], set()
        self.state = "up"

    def go_down(self):
        self.state = "down"

    def go_silent(self):
        self.state = "silent"

    def recover(self):
        self.state = "up"

    async def store(self, messages, channel=None):
        while self.state == "silent":
            await anyio.sleep(0.001)
        if self.state == "down":
            raise ConnectionError("it is down")
        for position, message in enumerate(messages):
            if message.payload in self.refused:
                self.refused.remove(message.payload)
                return messages[position:]  # Order within a batch is the function's part.
            self.arrived.append(Received(message.payload, message.key, message.headers))
        return []


class InMemoryContract(BuiltInContract):
    lacks = frozenset({"connections", "processes"})
    moment = 0.003

    @pytest.fixture
    def faults(self):
        return Memory()

    @pytest.fixture
    def received(self, faults):
        return lambda: faults.arrived

    @pytest.fixture
    def refuse_once(self, faults):
        return faults.refused.add


class TestGlobalFunction(InMemoryContract):
    @pytest.fixture
    def handler(self, faults):
        return GlobalMessageHandler(faults.store)


class TestChannelFunction(InMemoryContract):
    @pytest.fixture
    def anyio_backend(self):
        return "trio"

    @pytest.fixture
    def handler(self, faults):
        return ChannelSpecificMessageHandler(faults.store)


class TestCustomFunction(InMemoryContract):
    @pytest.fixture
    def handler(self, faults):
        return CustomMessageHandler(faults.store)


class FakesFaults:
    def __init__(self, fake):
        self.fake = fake
        self.recover = fake.recover

    def go_down(self):
        self.fake.raise_error(times=None)

    def go_silent(self):
        self.fake.hang(times=None)


class TestFake(InMemoryContract):
    # Its calls share no connection, so `raise_error` does not reach one that hangs.
    test_a_call_whose_connection_is_cut_returns_its_messages = None

    @pytest.fixture
    def handler(self):
        fake = FakeHandler()
        fake.ordering = "resend_after_failure"  # It fails only the messages that it is told to.
        return fake

    @pytest.fixture
    def faults(self, handler):
        return FakesFaults(handler)

    @pytest.fixture
    def received(self, handler):
        return lambda: [Received(each.payload, each.key, each.headers) for each in handler.messages]

    @pytest.fixture
    def refuse_once(self, handler):
        return handler.fail
