"""Idempotent, acknowledged records to one topic of librdkafka's mock cluster."""

import asyncio

from aiokafka import AIOKafkaProducer
from confluent_kafka import Producer

from batchsender.handlers.kafka import KafkaHandler
from tests.support.kafka import MockKafka

from .harness import (
    batches,
    compare,
    enqueue_all,
    in_a_new_process,
    numbered_bytes,
    sender_to,
    timing,
)

COUNT = 100_000
PARTITIONS = 64  # The mock keeps only 5 MB of each.
MOST_RUNS = 3  # A run that cannot be read back whole is repeated.


async def ours(servers, topic, chunks):
    async with sender_to(KafkaHandler(servers)) as sender:
        await sender.send(b"warm-up", topic)
        with timing(COUNT) as figures:
            await enqueue_all(sender, chunks, topic)
    return figures


def warm_producer(servers, topic):
    producer = Producer({"bootstrap.servers": servers, "enable.idempotence": True, "log_level": 3})
    producer.produce(topic, b"warm-up")
    producer.flush()
    return producer


async def bare_produce(servers, topic, chunks):
    """It has no delivery callback, so it would not learn of a failure."""
    producer = warm_producer(servers, topic)
    with timing(COUNT) as figures:
        for chunk in chunks:
            for body in chunk:
                producer.produce(topic, body)
            producer.poll(0)
        producer.flush()
    return figures


async def produce_with_reports(servers, topic, chunks):
    def on_delivery(error, record):
        if error:
            failures.append(error)

    failures = []
    producer = warm_producer(servers, topic)
    with timing(COUNT) as figures:
        for chunk in chunks:
            for body in chunk:
                producer.produce(topic, body, on_delivery=on_delivery)
            producer.poll(0)
        producer.flush()
    assert not failures
    return figures


async def aiokafka_send(servers, topic, chunks):
    async with AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True) as producer:
        await producer.send_and_wait(topic, b"warm-up")
        with timing(COUNT) as figures:
            for chunk in chunks:
                for body in chunk:
                    await producer.send(topic, body)
                await asyncio.sleep(0)
            await producer.flush()
    return figures


def has_forgotten_some(records):
    """Sticky partitioning can take a partition past 5 MB, and the mock then drops its start."""
    first_offsets = {record.partition(): record.offset() for record in reversed(records)}
    return any(first_offsets.values())


def kafka(rounds):
    def run(contestant):
        for _ in range(MOST_RUNS):
            with MockKafka() as cluster:
                topic, bodies = cluster.create_topic(PARTITIONS), numbered_bytes(COUNT)
                figures = in_a_new_process(contestant, cluster.servers, topic, batches(bodies))
                records = cluster.records(topic)
            if not has_forgotten_some(records):
                break
        assert sorted(record.value() for record in records) == sorted([b"warm-up", *bodies])
        return figures

    contestants = {
        "batchsender": ours,
        "confluent-kafka, bare produce": bare_produce,
        "confluent-kafka, with a callback": produce_with_reports,
        "aiokafka send": aiokafka_send,
    }
    return compare("Kafka", contestants, rounds, run)
