"""A worker on default settings that relays a PostgreSQL outbox."""

import asyncio
import logging
import random
import statistics
import time
from collections import defaultdict
from unittest import mock

import asyncpg

from batchsender import GlobalMessageHandler
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.queues import Length, Worker, open_queue
from tests.support.simulated_kinesis import SimulatedKinesis
from tests.support.sql import PostgreSQL
from tests.support.virtual_time import VirtualTimeLoop

from .harness import CHANNEL, in_a_new_process, medians, print_table, timing

COUNT = 150_000
CALL_SECONDS = 0.08
COMMITS = 60
IDLE_SECONDS = 3
KINESIS_COUNT = 30_000

INSERT = (
    "INSERT INTO batchsender_queue (channel, content_type, message_key, body) "
    "SELECT $1, 'application/json', convert_to(key, 'UTF8'), convert_to(body, 'UTF8') "
    "FROM unnest($2::text[], $3::text[]) AS given(key, body)"
)


async def insert(connection, numbers, keys):
    """Each is 200 bytes of JSON, under a random one of that many keys."""
    choose = random.Random(0).randrange
    bodies = [f'{{"n":{number:9},"note":"{"x" * 175}"}}' for number in numbers]
    await connection.execute(INSERT, CHANNEL, [f"user-{choose(keys)}" for _ in bodies], bodies)


def worker_for(queue, handler, ordered):
    worker = Worker(queue)
    worker.add_message_handler(handler, CHANNEL, ordered=ordered)
    return worker


async def backlog(url, ordered, keys, count=COUNT):
    """Timed from the worker's start to its last acknowledgement."""
    by_key, left = defaultdict(list), count

    async def deliver(messages):
        nonlocal left
        await asyncio.sleep(CALL_SECONDS)
        for message in messages:
            by_key[message.key].append(message.payload["n"])
        if (left := left - len(messages)) <= 0:
            worker.stop()

    async with open_queue(url) as queue:
        await queue.migrate()
        connection = await asyncpg.connect(url)
        await insert(connection, range(count), keys)
        await connection.close()
        worker = worker_for(queue, GlobalMessageHandler(deliver), ordered)
        with timing(count) as figures:
            await worker.run()
        assert await queue.length(CHANNEL) == Length(0, 0, 0)
    assert sorted(n for numbers in by_key.values() for n in numbers) == list(range(count))
    assert not ordered or all(numbers == sorted(numbers) for numbers in by_key.values())
    return figures


async def idle(url, ordered):
    """Each commit comes at a random moment, once the worker polls at its slowest."""
    arrivals, waits, chance = asyncio.Queue(), [], random.Random(0)

    async def deliver(messages):
        arrivals.put_nowait(time.perf_counter())

    async with open_queue(url) as queue:
        await queue.migrate()
        connection = await asyncpg.connect(url)
        worker = worker_for(queue, GlobalMessageHandler(deliver), ordered)
        running = asyncio.create_task(worker.run())
        await asyncio.sleep(1)
        with timing(1) as resting:
            await asyncio.sleep(IDLE_SECONDS)
        for number in range(COMMITS):
            await asyncio.sleep(chance.uniform(0.35, 0.6))
            await insert(connection, [number], 1)
            committed_at = time.perf_counter()
            waits.append(await arrivals.get() - committed_at)
        worker.stop()
        await running
        await connection.close()
    return {
        "median": statistics.median(waits),
        "longest": max(waits),
        "cpu": resting["cpu"] / resting["wall"],
    }


async def throttled(limit, ordered, count=KINESIS_COUNT):
    """In virtual time, and so from a queue in memory."""
    kinesis, clock = SimulatedKinesis(limit=limit), asyncio.get_running_loop().time
    queue, chance = open_queue("memory://"), random.Random(0)
    for number in range(count):
        await queue.publish([b"%200d" % number], CHANNEL, key=f"user-{chance.randrange(10_000)}")
    worker = worker_for(queue, KinesisHandler("stream", **kinesis.options), ordered)
    with mock.patch("time.time", clock):
        began_at, running = clock(), asyncio.create_task(worker.run())
        while await queue.length(CHANNEL) != Length(0, 0, 0):
            await asyncio.sleep(0.05)
        seconds = clock() - began_at
        worker.stop()
        await running
    assert sorted(kinesis.numbers()) == list(range(count))
    return {"used": count / 1000 / seconds, "wasted": kinesis.throttled / kinesis.offered}


def on_a_new_server(contestant):
    function, *arguments = contestant
    with PostgreSQL() as server:
        return in_a_new_process(function, server.url, *arguments)


def in_virtual_time(arguments):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(throttled(*arguments))


def relay(rounds):
    loads = {
        "Unordered": (backlog, False, 10_000),
        "Ordered, 10,000 keys": (backlog, True, 10_000),
        "Ordered, 1,000 keys": (backlog, True, 1000),
        "Ordered, 100 keys": (backlog, True, 100),
    }
    rows = [
        (name, f"{1e6 / figures['wall']:,.0f}", f"{figures['cpu']:.1f}")
        for name, figures in medians(loads, min(rounds, 3), on_a_new_server).items()
    ]
    heads = ("", "Messages/s", "Worker's CPU µs")
    print_table("From PostgreSQL to a destination that takes 80 ms", heads, rows)

    modes = {"Unordered": False, "Ordered": True}
    results = medians({name: (idle, each) for name, each in modes.items()}, 1, on_a_new_server)
    rows = [
        (name, f"{r['median'] * 1e3:.0f}", f"{r['longest'] * 1e3:.0f}", f"{r['cpu']:.1%}")
        for name, r in results.items()
    ]
    heads = ("", "Median ms", "Longest ms", "Share of a core while idle")
    print_table("From a commit to the handler of an idle worker", heads, rows)

    logging.getLogger("batchsender").setLevel(logging.ERROR)
    rows = []
    for name, ordered in modes.items():
        results = [in_virtual_time((limit, ordered)) for limit in ("bucket", "fixed", "sliding")]
        rows.append((name, *(f"{r['used']:.0%}, {r['wasted']:.1%}" for r in results)))
    heads = ("", "Token bucket", "Fixed window", "Sliding window")
    print_table("Relaying to one Kinesis shard: capacity used, and records throttled", heads, rows)
