"""What a Kafka consumer sees, and what the handler refuses."""

import gzip
import json

import pytest
from aiokafka.partitioner import DefaultPartitioner

from batchsender import ConfigurationError, GzipCodec, InvalidMessage, MessageTooLarge
from batchsender.handlers.kafka import KafkaHandler
from batchsender.handlers.rabbitmq import properties
from batchsender.jobs.routes import MessageRoute
from batchsender.queues import delivery, open_queue

from ..jobs.relay import relay, send
from ..support.helpers import backends, make_sender
from ..support.kafka import CheckingProxy

pytestmark = pytest.mark.anyio


@backends("asyncio", "uvloop")
async def test_a_record_has_the_payload_key_headers_and_content_type(kafka):
    topic = kafka.create_topic()
    headers = {"text": "é", "bytes": b"\xff", "none": None, "number": 7, "list": ["a"]}
    async with make_sender(KafkaHandler(kafka.servers)) as sender:
        sender.enqueue({"n": 1}, topic, key="clé", headers=properties(type="x", headers=headers))
        sender.enqueue("text", topic, key="")
        sender.enqueue(b"", topic)
    first, second, third = [(r.value(), r.key(), r.headers()) for r in kafka.records(topic)]
    assert first[:2] == (b'{"n":1}', "clé".encode())
    assert dict(first[2]) == {
        "content-type": b"application/json",
        "text": "é".encode(),
        "bytes": b"\xff",
        "none": None,
        "number": b"7",
        "list": b'["a"]',
    }
    assert second == (b"text", b"", [("content-type", b"text/plain; charset=utf-8")])
    assert third == (b"", None, None)


async def test_a_named_topic_takes_every_channel_and_a_codec_names_its_encoding(kafka):
    topic = kafka.create_topic()
    async with make_sender(KafkaHandler([kafka.servers], topic, codec=GzipCodec())) as sender:
        sender.enqueue({"n": 1}, "no topic's name")
    [record] = kafka.records(topic)
    assert gzip.decompress(record.value()) == b'{"n":1}'
    assert dict(record.headers())["content-encoding"] == b"gzip"


async def test_keys_go_to_the_partitions_that_the_java_client_would_choose(kafka):
    topic, partitions = kafka.create_topic(7), list(range(7))
    keys = ["", "日本語", "a\0b", *("k" * (n % 9) + str(n) for n in range(200))]
    async with make_sender(KafkaHandler(kafka.servers)) as sender:
        for key in keys:
            sender.enqueue(b"", topic, key=key)
    as_in_java = DefaultPartitioner()
    expected = {key: as_in_java(key.encode(), partitions, partitions) for key in keys}
    assert {r.key().decode(): r.partition() for r in kafka.records(topic)} == expected


async def test_a_request_asks_for_all_replicas_and_is_repeated_with_the_same_sequence(kafka):
    """The broker knows a repeat by its producer id and sequence, which the mock does not check."""
    topic = kafka.create_topic()
    kafka.call("set_apiversion", 0, 3, 7)  # Later versions of Produce have other offsets.
    with CheckingProxy(kafka) as proxy:
        proxy.answers_to_lose = 1
        handler = KafkaHandler(proxy.servers, client_id="c", reconnect_backoff_ms=1)
        async with make_sender(handler) as sender:
            sender.enqueue(b"once", topic)
    first, repeat = proxy.produce_requests
    assert first[17:19] == b"\xff\xff"  # acks = -1
    batch = first[first.index(topic.encode()) + len(topic) + 12 :]
    assert int.from_bytes(batch[43:51], signed=True) >= 0  # the producer id
    assert repeat.endswith(batch)
    assert sender.sent_message_count == 1


async def test_a_dead_letter_keeps_its_channel_key_and_last_error(kafka):
    topic = kafka.create_topic()

    async def reject(messages, *_):
        return [message.reject("no such customer") for message in messages]

    headers = {**delivery(ttl=5), "tenant": "acme", "odd": object()}
    async with make_sender(reject, on_failure=KafkaHandler(kafka.servers, topic)) as sender:
        sender.enqueue(b"first", "orders", key="k\ud800", headers=headers)
        sender.enqueue(b"x" * 1_000_000, "orders")
    first, largest = kafka.records(topic)
    assert (first.value(), first.key()) == (b"first", rb"k\ud800")
    notes = {"batchsender-channel": b"orders", "batchsender-last-error": b"no such customer"}
    assert dict(first.headers()) == {**notes, "batchsender-key": rb"k\ud800", "tenant": b"acme"}
    assert dict(largest.headers()) == notes


async def test_a_route_takes_a_url_and_options(kafka):
    queue, topic = open_queue("memory://"), kafka.create_topic()
    await send(queue, f"to/{topic}", {"n": 1}, key="k", tenant="acme")
    url, options = f"kafka://{kafka.servers}", {"compression_type": "zstd"}
    await relay(queue, [MessageRoute("r", "to/{name}", url, channel="{name}", options=options)])
    [record] = kafka.records(topic)
    assert (json.loads(record.value()), record.key()) == ({"n": 1}, b"k")
    assert dict(record.headers())["tenant"] == b"acme"


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"channel": "a b"}, InvalidMessage, "names no topic"),
        ({"channel": "t" * 250}, InvalidMessage, "names no topic"),
        ({"channel": ".."}, InvalidMessage, "names no topic"),
        ({"key": "\ud800"}, InvalidMessage, "surrogate"),
        ({"headers": {"a\0b": "x"}}, InvalidMessage, "NUL"),
        ({"headers": {"a": object()}}, InvalidMessage, "header 'a'"),
        ({"headers": delivery(delay=1)}, InvalidMessage, "cannot honour"),
        ({"headers": delivery(ttl=1)}, InvalidMessage, "cannot honour"),
        ({"headers": delivery(priority=1)}, InvalidMessage, "cannot honour"),
        ({"payload": b"x" * 101}, MessageTooLarge, "at most 100"),
        ({"key": "é" * 50}, MessageTooLarge, "at most 100"),
        ({"headers": {"a": "x" * 99}}, MessageTooLarge, "at most 100"),
    ],
)
def test_enqueue_refuses_what_kafka_cannot_take(kafka, arguments, error, words):
    sender = make_sender(KafkaHandler(kafka.servers, max_message_bytes=100))
    with pytest.raises(error, match=words):
        sender.enqueue(**{"payload": b"x", "channel": "events", **arguments})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bootstrap_servers": ""}, "host:9092"),
        ({"bootstrap_servers": None}, "host:9092"),
        ({"bootstrap_servers": "user:hunter2@127.0.0.1:1"}, "no scheme or password"),
        ({"bootstrap_servers": "127.0.0.1:99999"}, "host:9092"),
        ({"topic": "a?password=hunter2"}, "a topic's name"),
        ({"max_message_bytes": 0}, "max_message_bytes"),
        ({"acks": 1}, "could lose"),
        ({"topic.request.required.acks": 0}, "could lose"),
        ({"enable_idempotence": False}, "could lose"),
        ({"delivery_report_only_error": True}, "every report"),
        ({"transactional_id": "t"}, "no transactions"),
        ({"lingerr_ms": 1}, "lingerr.ms"),
        ({"compression_type": "rar"}, "rar"),
        ({"max_in_flight": 6}, "max.in.flight"),
        ({"sasl_password": "hunter2"}, "security_protocol"),
        ({"ssl_ca_location": "ca.pem", "security_protocol": "SASL_PLAINTEXT"}, "no effect"),
        ({"ssl_ca_location": "missing.pem", "security_protocol": "SSL"}, "ssl.ca.location"),
    ],
)
def test_a_bad_option_is_refused_at_once(kafka, options, words):
    with pytest.raises(ConfigurationError, match=words) as refusal:
        KafkaHandler(**{"bootstrap_servers": kafka.servers, **options})
    assert "hunter2" not in str(refusal.value)
