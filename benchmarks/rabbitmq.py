"""Persistent, mandatory, confirmed messages to a durable classic queue on a real broker."""

import asyncio
import tempfile
from contextlib import contextmanager
from pathlib import Path

import aio_pika
import pika
from pika.adapters.asyncio_connection import AsyncioConnection

from batchsender.handlers.rabbitmq import RabbitMQHandler
from tests.support.rabbitmq import RabbitMQ

from .harness import (
    batches,
    compare,
    enqueue_all,
    in_a_new_process,
    numbered_bytes,
    sender_to,
    timing,
)

COUNT = 50_000
WINDOW = 4000  # unconfirmed messages for pika: as many as our eight workers have


@contextmanager
def private_broker():
    with tempfile.TemporaryDirectory() as folder, RabbitMQ(Path(folder)) as broker:
        yield broker


async def ours(url, queue, chunks):
    async with sender_to(RabbitMQHandler(url)) as sender:
        await sender.send(b"warm-up", queue)
        with timing(COUNT) as figures:
            await enqueue_all(sender, chunks, queue)
    return figures


async def ours_with_keys(url, queue, chunks):
    """Each message has a routing key of its own, which a fanout exchange takes to the queue."""
    keys = {body: f"clicks.{int(body)}" for chunk in chunks for body in chunk}
    keys[b"warm-up"] = "warm-up"
    handler = RabbitMQHandler(url, exchange=queue, routing_key=lambda each: keys[each.payload])
    async with sender_to(handler) as sender:
        await sender.send(b"warm-up", queue)
        with timing(COUNT) as figures:
            await enqueue_all(sender, chunks, queue)
    return figures


async def gathering(publish, chunks):
    await publish(b"warm-up")
    with timing(COUNT) as figures:
        for chunk in chunks:
            await asyncio.gather(*map(publish, chunk))
    return figures


async def aio_pika_gather(url, queue, chunks):
    async with await aio_pika.connect(url) as connection:
        exchange = (await connection.channel(on_return_raises=True)).default_exchange
        return await gathering(
            lambda body: exchange.publish(aio_pika.Message(body, delivery_mode=2), queue), chunks
        )


async def faststream_gather(url, queue, chunks):
    from faststream.rabbit import RabbitBroker

    async with RabbitBroker(url, logger=None) as broker:
        return await gathering(lambda body: broker.publish(body, queue, persist=True), chunks)


async def pika_confirms(url, queue, chunks):
    def on_confirm(frame):
        assert isinstance(frame.method, pika.spec.Basic.Ack)
        tag = frame.method.delivery_tag
        unconfirmed.difference_update(
            [each for each in unconfirmed if each <= tag] if frame.method.multiple else [tag]
        )
        confirmed.set()

    async def callback_of(start):
        future = asyncio.get_running_loop().create_future()
        start(future.set_result)
        return await future

    async def publish(chunks):
        nonlocal next_tag
        for chunk in chunks:
            for body in chunk:
                channel.basic_publish("", queue, body, properties, mandatory=True)
            unconfirmed.update(range(next_tag, next_tag := next_tag + len(chunk)))
            while len(unconfirmed) > (0 if chunk is chunks[-1] else WINDOW - len(chunk)):
                confirmed.clear()
                await confirmed.wait()

    unconfirmed, confirmed, next_tag = set(), asyncio.Event(), 1
    properties = pika.BasicProperties(delivery_mode=2)
    connection = await callback_of(lambda done: AsyncioConnection(pika.URLParameters(url), done))
    channel = await callback_of(lambda done: connection.channel(on_open_callback=done))
    await callback_of(lambda done: channel.confirm_delivery(on_confirm, done))
    await publish([[b"warm-up"]])
    with timing(COUNT) as figures:
        await publish(chunks)
    return figures


def rabbitmq(rounds):
    def run(contestant):
        queue, bodies = broker.declare(), numbered_bytes(COUNT)
        with broker.channel() as channel:
            channel.exchange_declare(queue, "fanout", auto_delete=True)
            channel.queue_bind(queue, queue)
        figures = in_a_new_process(contestant, broker.url, queue, batches(bodies))
        assert sorted(broker.bodies(queue)) == sorted([b"warm-up", *bodies])
        with broker.channel() as channel:
            channel.queue_delete(queue)
        return figures

    contestants = {
        "batchsender": ours,
        "batchsender, a routing key each": ours_with_keys,
        "aio-pika gather": aio_pika_gather,
        "pika, async confirms": pika_confirms,
        "FastStream gather": faststream_gather,
    }
    with private_broker() as broker:
        return compare("RabbitMQ", contestants, rounds, run)
