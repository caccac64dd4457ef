"""Kafka when brokers die, refuse records or lack a topic, and the contract of every handler."""

import asyncio
import socket

import anyio
import pytest
from confluent_kafka import KafkaError

from batchsender import DestinationError, Message, RetryPolicy, UndeliveredError
from batchsender.handlers.kafka import KafkaHandler
from batchsender.testing import FaultyProxy, HandlerContract, Received

from ..support.helpers import Stopwatch, make_sender, payloads, until
from ..support.kafka import CheckingProxy, MockKafka
from ..support.scripts import Script

pytestmark = pytest.mark.anyio

QUICKLY = RetryPolicy(initial_delay=0.005, max_delay=0.02)
NO_BACKOFF = {"retry_backoff_ms": 1, "retry_backoff_max_ms": 5, "reconnect_backoff_ms": 1}


class TestContract(HandlerContract):
    # Within one call librdkafka reconnects and repeats a request, which the broker deduplicates.
    lacks = frozenset({"prompt failure"})
    connections_per_call = 4
    moment = 0.02

    @pytest.fixture
    def faults(self, kafka):
        with FaultyProxy(kafka.port) as proxy:
            kafka.advertise(proxy.port)
            yield proxy

    @pytest.fixture
    def channel(self, kafka):
        return kafka.create_topic()

    @pytest.fixture
    def handler(self, faults):
        return KafkaHandler(f"127.0.0.1:{faults.port}")

    @pytest.fixture
    def received(self, kafka, channel):
        def as_received(record):
            headers = {name: value and value.decode() for name, value in record.headers() or ()}
            return Received(record.value(), record.key() and record.key().decode(), headers)

        return lambda: [as_received(record) for record in kafka.records(channel)]

    @pytest.fixture
    def invalid_messages(self):
        return [{"channel": "no topic"}, {"key": "\ud800"}, {"headers": {"a": object()}}]

    @pytest.fixture
    def refuse_once(self, kafka):
        return lambda text: kafka.fail_next_produce(KafkaError.INVALID_RECORD)


async def test_keys_stay_in_order_while_leaders_move():
    with MockKafka(brokers=3) as kafka:
        topic = kafka.create_topic(3)
        handler = KafkaHandler(kafka.servers, **NO_BACKOFF)
        async with make_sender(handler, requests_per_worker=20) as sender:
            for number in range(600):
                sender.enqueue(number, topic, key=str(number % 6))
                if number % 100 == 50:
                    kafka.call("partition_set_leader", topic, number % 3, number // 100 % 3 + 1)
                    kafka.fail_next_produce(KafkaError.NOT_ENOUGH_REPLICAS)
                    await anyio.sleep(0.02)
        records = kafka.records(topic)
    for key in range(6):
        numbers = [int(record.value()) for record in records if int(record.key()) == key]
        assert numbers == list(range(key, 600, 6))


async def test_a_partition_with_a_dead_broker_holds_up_no_other_and_catches_up():
    with MockKafka(brokers=2) as kafka:
        topic = kafka.create_topic(2)
        kafka.call("partition_set_leader", topic, 0, 1)
        kafka.call("partition_set_leader", topic, 1, 2)
        kafka.call("broker_set_down", 2)
        handler = KafkaHandler(kafka.servers, message_timeout_ms=300, **NO_BACKOFF)
        async with make_sender(handler, retry=QUICKLY) as sender:
            for number in range(20):
                sender.enqueue(number, topic, key=str(number))
            await until(lambda: sender.sent_message_count)
            # In this batch, nothing is tried on the dead broker, so nothing waits for it.
            batch = [Message(b"%d" % n, topic, str(n) if n < 40 else None) for n in range(20, 50)]
            with anyio.fail_after(0.29):
                unsent = await handler.send_batch(batch, topic)
            kafka.call("partition_set_leader", topic, 1, 1)
            for message in unsent:
                sender.enqueue(message.payload, topic, key=message.key)
        partitions = [(int(r.value()), r.partition()) for r in kafka.records(topic)]
    assert sorted(number for number, _ in partitions) == list(range(50))
    waited = {number for number, partition in partitions if partition == 1 and number >= 20}
    assert {int(message.payload) for message in unsent} == waited != set()


async def test_after_a_refusal_a_bad_record_fails_no_other_batch(kafka):
    topic = kafka.create_topic()
    bad, good = Message(b"poison", topic), Message(b"good", topic)
    with CheckingProxy(
        kafka, lambda sent: b"poison" in sent and KafkaError.INVALID_RECORD
    ) as proxy:
        handler = KafkaHandler(proxy.servers, **NO_BACKOFF)
        assert await handler.send_batch([bad], topic) == [bad]
        unsent = await asyncio.gather(*(handler.send_batch([each], topic) for each in (bad, good)))
        await handler.aclose()
    assert unsent == [[bad], []]


@pytest.mark.parametrize("code", [KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.INVALID_RECORD])
async def test_only_the_record_that_a_broker_refuses_is_given_up(kafka, dead_letters, code):
    topic = kafka.create_topic()
    with CheckingProxy(kafka, lambda request: b"poison" in request and code) as proxy:
        handler = KafkaHandler(proxy.servers, **NO_BACKOFF)
        good = []
        async with make_sender(handler, on_failure=dead_letters, retry=QUICKLY) as sender:
            sender.enqueue(b"poison", topic)
            with anyio.fail_after(20):
                while not dead_letters.messages:
                    good.append(b"%d" % len(good))
                    sender.enqueue(good[-1], topic)
                    await anyio.sleep(0.002)
    assert dead_letters.payloads == [b"poison"]
    assert KafkaError(code).name() in dead_letters.messages[0].last_error
    assert sorted(kafka.values(topic)) == sorted(good)


@pytest.mark.parametrize(
    "code",
    [
        KafkaError.CLUSTER_AUTHORIZATION_FAILED,
        KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER,  # This one is fatal to the producer.
    ],
)
async def test_an_error_that_librdkafka_does_not_retry_loses_nothing(kafka, code):
    topic = kafka.create_topic()
    async with make_sender(KafkaHandler(kafka.servers, **NO_BACKOFF), retry=QUICKLY) as sender:
        await sender.send(b"before", topic)
        kafka.fail_next_produce(code)
        await sender.send(b"after", topic)
    assert kafka.values(topic) == [b"before", b"after"]


async def test_a_missing_topic_is_named_and_gets_its_messages_once_it_exists(kafka):
    missing, present = kafka.create_topic(), kafka.create_topic()
    kafka.call("topic_set_error", missing, KafkaError.UNKNOWN_TOPIC_OR_PART)
    handler = KafkaHandler(kafka.servers, topic_metadata_propagation_max_ms=0)
    async with make_sender(handler, retry=QUICKLY) as sender:
        sender.enqueue(b"waits", missing)
        await sender.send(b"passes", present)
        await until(lambda: "create the topic" in str(sender.health().channels[missing].last_error))
        kafka.call("topic_set_error", missing, 0)
    assert kafka.values(missing) == [b"waits"]


async def test_calls_that_time_out_leave_no_copies_behind(kafka):
    topic = kafka.create_topic()
    kafka.call("partition_set_leader", topic, 0, -1)
    handler = KafkaHandler(kafka.servers, **NO_BACKOFF)
    async with make_sender(handler, handler_timeout=0.1, retry=QUICKLY) as sender:
        sender.enqueue(b"once", topic)
        await anyio.sleep(0.35)
        assert sender.sent_message_count == 0
        kafka.call("partition_set_leader", topic, 0, 1)
    assert kafka.values(topic) == [b"once"]


async def test_open_says_why_no_broker_can_be_reached():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        handler = KafkaHandler(f"127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(DestinationError, match="Connection refused"):
            await handler.open()
        await handler.aclose()


async def test_the_close_is_on_time_with_the_broker_dead(kafka):
    topic = kafka.create_topic()
    sender = make_sender(KafkaHandler(kafka.servers))
    await sender.start()
    await sender.send(b"sent", topic)
    kafka.call("broker_set_down", 1)
    sender.enqueue(b"unsent", topic)
    stopwatch = Stopwatch()
    with pytest.raises(UndeliveredError) as undelivered:
        await sender.aclose(timeout=0.1)
    assert stopwatch.seconds < 1
    assert payloads(undelivered.value.messages) == [b"unsent"]


def test_a_child_that_is_forked_during_a_batch_sends_its_own_and_exits(kafka, tmp_path):
    topic = kafka.create_topic()
    source = """
        from batchsender.handlers.kafka import KafkaHandler

        sender = make(KafkaHandler(*sys.argv[1:], linger_ms=200), linger=0)
        enqueue(sender, [0])
        sender.flush()
        enqueue(sender, [1])
        time.sleep(0.05)  # librdkafka now holds it.
        if (child := os.fork()) == 0:
            signal.alarm(20)
            enqueue(sender, [2])
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    """
    script = Script(tmp_path, source, kafka.servers, topic)
    assert (script.errors, script.status) == ("", 0)
    assert sorted(kafka.values(topic)) == [b"0", b"1", b"2"]


def test_a_child_that_is_forked_inside_the_loop_can_exit(kafka, tmp_path):
    topic = kafka.create_topic()
    source = """
        from batchsender.handlers.kafka import KafkaHandler

        async def main():
            handler = KafkaHandler(*sys.argv[1:], linger_ms=100)
            await handler.open()
            call = asyncio.create_task(handler.send_batch([Message(b"1", "events")], "events"))
            await asyncio.sleep(0.02)
            if (child := os.fork()) == 0:
                signal.alarm(5)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            assert await call == []
            os._exit(0)  # asyncio shares its selector with the child, which has dismantled it.

        asyncio.run(main())
    """
    script = Script(tmp_path, source, kafka.servers, topic)
    assert script.status == 0, script.errors
    assert kafka.values(topic) == [b"1"]
