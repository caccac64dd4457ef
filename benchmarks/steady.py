"""Events that arrive one at a time at a fixed rate, as they do in a service.

Batches are small at these rates, so the fixed cost of one call decides the result.
"""

import asyncio
import json
import statistics
import time
from contextlib import asynccontextmanager
from functools import partial

import aio_pika
from aiobotocore.session import AioSession

from batchsender import BufferFull
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.handlers.rabbitmq import RabbitMQHandler

from .canned_kinesis import canned_kinesis
from .harness import (
    BATCH,
    in_a_new_process,
    medians,
    numbered_bytes,
    numbered_dicts,
    print_table,
    sender_to,
    timing,
)
from .kinesis import as_records, put
from .rabbitmq import private_broker

RATES = (200, 2000, 20_000)
SECONDS = 3
WARM_UP = 200
PAUSE_SECONDS = 0.01
#: A contestant keeps up if it confirms events at this share of their rate, or more.
KEEPING_UP = 0.95
PRODUCER = "The producer alone"


class Confirmations:
    """Owns the time at which each batch was confirmed. Its payloads are read after the timing."""

    def __init__(self):
        self.batches = []
        self._missing = 0
        self._complete = asyncio.Event()

    def expect(self, count):
        self.batches.clear()
        self._missing = count
        self._complete.clear()

    def add(self, payloads):
        self.batches.append((time.perf_counter(), payloads))
        self._missing -= len(payloads)
        if not self._missing:
            self._complete.set()

    async def wait(self):
        await self._complete.wait()


async def produce(events, rate, accept, wait_for_room):
    """Hand over each event when it is due, with a turn of the loop after every one.

    asyncio's timers fire about once a millisecond, so at high rates several events are due at each
    wake. They still go one to a turn. Spinning until the exact time would cost more CPU than the
    work that is measured. Returns the time at which the first event was due.
    """
    start = time.perf_counter()
    for number, event in enumerate(events):
        await asyncio.sleep(start + number / rate - time.perf_counter())
        try:
            accept(event)
        except BufferFull:
            await wait_for_room(event)
    return start


async def producer_alone(make_events, rate):
    events = make_events(rate * SECONDS)
    with timing(len(events)) as figures:
        await produce(events, rate, [].append, None)
    return figures


async def measure(contestant, make_events, rate):
    """Delays count from when an event was due, so holding up the producer hides nothing."""
    events, confirmations = make_events(WARM_UP + rate * SECONDS), Confirmations()
    async with contestant(confirmations) as entrance:
        for part in (events[:WARM_UP], events[WARM_UP:]):
            confirmations.expect(len(part))
            with timing(len(part)) as figures:
                start = await produce(part, rate, *entrance)
                await confirmations.wait()
    delays = [
        confirmed_at - start - (number_of(payload) - WARM_UP) / rate
        for confirmed_at, payloads in confirmations.batches
        for payload in payloads
    ]
    percentiles = statistics.quantiles(delays, n=100)
    return figures | {
        "median": percentiles[49] * 1000,
        "p99": percentiles[98] * 1000,
        "batch": len(delays) / len(confirmations.batches),
    }


def number_of(payload):
    """The position of an event among those of `numbered_bytes` or `numbered_dicts`."""
    event = json.loads(payload) if isinstance(payload, bytes) else payload
    return event["n"] % 10**8 if isinstance(event, dict) else event


@asynccontextmanager
async def ours(make_handler, channel, confirmations):
    async def send_and_note(messages, channel):
        unsent = await send_batch(messages, channel)
        confirmations.add([message.payload for message in messages if message not in unsent])
        return unsent

    handler = make_handler()
    send_batch, handler.send_batch = handler.send_batch, send_and_note
    async with sender_to(handler) as sender:
        yield (
            lambda event: sender.enqueue(event, channel),
            lambda event: sender.put(event, channel),
        )


@asynccontextmanager
async def queue_loop(connect, pause, confirmations):
    """The peer: wait for one event, take what else has come, and send it all."""

    async def forward():
        while True:
            batch = [await queue.get()]
            if pause and queue.qsize() < BATCH - 1:
                await asyncio.sleep(pause)
            batch += [queue.get_nowait() for _ in range(min(queue.qsize(), BATCH - 1))]
            await send(batch)
            confirmations.add(batch)

    queue = asyncio.Queue()
    async with connect() as send, asyncio.TaskGroup() as tasks:
        forwarding = tasks.create_task(forward())
        yield queue.put_nowait, queue.put
        forwarding.cancel()


@asynccontextmanager
async def with_aio_pika(url, queue):
    def publish(body):
        return exchange.publish(aio_pika.Message(body, delivery_mode=2), queue)

    async with await aio_pika.connect(url) as connection:
        exchange = (await connection.channel(on_return_raises=True)).default_exchange
        yield lambda batch: asyncio.gather(*map(publish, batch))


@asynccontextmanager
async def with_aiobotocore(options):
    async with AioSession().create_client("kinesis", **options) as client:
        yield lambda batch: put(client, as_records(batch))


def compare_at_each_rate(title, make_handler, channel, connect, make_events, read_back, rounds):
    def run(rate, contestant):
        if contestant is None:
            return in_a_new_process(producer_alone, make_events, rate)
        figures = in_a_new_process(measure, contestant, make_events, rate)
        assert sorted(read_back(), key=number_of) == make_events(WARM_UP + rate * SECONDS)
        return figures

    contestants = {
        "batchsender": partial(ours, make_handler, channel),
        "Queue loop": partial(queue_loop, connect, 0),
        "Queue loop, 10 ms pause": partial(queue_loop, connect, PAUSE_SECONDS),
        PRODUCER: None,
    }
    rows = []
    for rate in RATES:
        rows += rows_for(rate, medians(contestants, rounds, partial(run, rate)))
    heads = ("Events/s", "", "CPU µs", "Our CPU", "Median ms", "p99 ms", "Batch", "Keeps up")
    print_table(f"{title}, at a steady rate; CPU is net of the producer's", heads, rows)


def rows_for(rate, results):
    producer_cpu = results.pop(PRODUCER)["cpu"]
    our_cpu = results["batchsender"]["cpu"] - producer_cpu
    for name, figures in results.items():
        cpu, reached = figures["cpu"] - producer_cpu, 1e6 / figures["wall"]
        yield (
            f"{rate:,}",
            name,
            f"{cpu:.1f}",
            f"1/{cpu / our_cpu:.2f}" if our_cpu > 0 else "Lost in noise",
            *(f"{figures[figure]:,.1f}" for figure in ("median", "p99", "batch")),
            "Yes" if reached >= KEEPING_UP * rate else f"No: {reached:,.0f} a second",
        )
    yield (f"{rate:,}", PRODUCER, f"{producer_cpu:.1f}", *[""] * 5)


def steady_rabbitmq(rounds):
    with private_broker() as broker:
        queue = broker.declare()
        compare_at_each_rate(
            "RabbitMQ",
            partial(RabbitMQHandler, broker.url),
            queue,
            partial(with_aio_pika, broker.url, queue),
            numbered_bytes,
            partial(broker.bodies, queue),
            rounds,
        )


def steady_kinesis(rounds):
    with canned_kinesis() as server:
        compare_at_each_rate(
            "Kinesis",
            partial(KinesisHandler, **server.options),
            "stream",
            partial(with_aiobotocore, server.options),
            numbered_dicts,
            server.take_events,
            rounds,
        )


def steady(rounds):
    steady_rabbitmq(rounds)
    steady_kinesis(rounds)
