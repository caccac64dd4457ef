"""Dicts to Kinesis: the client's CPU against a canned server, and the pace against a full one."""

import asyncio
import json
import logging
import os
from functools import partial

from aiobotocore.session import AioSession
from aws_kinesis_agg.aggregator import RecordAggregator

from batchsender.handlers.kinesis import KinesisHandler
from tests.support.simulated_kinesis import SimulatedKinesis
from tests.support.virtual_time import VirtualTimeLoop

from .canned_kinesis import canned_kinesis
from .harness import (
    CHANNEL,
    batches,
    compare,
    enqueue_all,
    in_a_new_process,
    medians,
    numbered_dicts,
    print_table,
    sender_to,
    timing,
)

COUNT, WARM_UP = 100_000, 1000

dumps = json.JSONEncoder(separators=(",", ":")).encode  # json.dumps at its fastest


async def timed(send):
    events = numbered_dicts(WARM_UP + COUNT)
    await send(batches(events[:WARM_UP]))
    chunks = batches(events[WARM_UP:])
    with timing(COUNT) as figures:
        await send(chunks)
    return figures


async def ours(options, aggregate=False, **settings):
    handler = KinesisHandler("stream", aggregate=aggregate, **options)
    async with sender_to(handler, **settings) as sender:
        return await timed(lambda chunks: enqueue_all(sender, chunks))


async def ours_with_keys(options):
    async def send(chunks):
        for chunk in chunks:
            for event in chunk:
                sender.enqueue(event, CHANNEL, key=str(event["n"]))
            await asyncio.sleep(0)
        await sender.flush()

    async with sender_to(KinesisHandler("stream", aggregate=True, **options)) as sender:
        return await timed(send)


def as_records(events):
    return [{"Data": dumps(event).encode(), "PartitionKey": str(event["n"])} for event in events]


async def put(client, records):
    reply = await client.put_records(StreamName="stream", Records=records)
    assert reply["FailedRecordCount"] == 0


async def put_records(options):
    async def send(chunks):
        for chunk in chunks:
            await put(client, as_records(chunk))

    async with AioSession().create_client("kinesis", **options) as client:
        return await timed(send)


async def aws_kinesis_agg(options):
    async def put_aggregate(aggregate):
        key, hash_key, data = aggregate.get_contents()
        extra = {"ExplicitHashKey": hash_key} if hash_key else {}
        await put(client, [{"Data": data, "PartitionKey": key, **extra}])

    async def send(chunks):
        aggregator, key = RecordAggregator(), "0"
        for chunk in chunks:
            for event in chunk:
                if full := aggregator.add_user_record(key, dumps(event).encode()):
                    await put_aggregate(full)
                    key = str(event["n"])  # one key for each aggregate is its cheapest
        await put_aggregate(aggregator.clear_and_get())

    async with AioSession().create_client("kinesis", **options) as client:
        return await timed(send)


async def async_kinesis(options):
    from kinesis import Producer
    from kinesis.processors import KPLJsonProcessor

    async def send(chunks):
        for chunk in chunks:
            for event in chunk:
                await producer.put(event)
        await producer.flush()

    logging.disable(logging.WARNING)  # it warns of the lifted limits
    os.environ.update({name.upper(): options[name] for name in options if name.startswith("aws")})
    async with Producer(
        "stream",
        endpoint_url=options["endpoint_url"],
        region_name=options["region_name"],
        processor=KPLJsonProcessor(),
        put_rate_limit_per_shard=10**9,
        put_bandwidth_limit_per_shard=10**9,
    ) as producer:
        return await timed(send)


def kinesis(rounds):
    def run(contestant):
        figures = in_a_new_process(contestant, server.options)
        assert sorted(server.take_events(), key=lambda event: event["n"]) == expected
        return figures

    expected = numbered_dicts(WARM_UP + COUNT)
    assert len(dumps(expected[0])) == 200
    plain = {"batchsender": ours, "json.dumps, put_records": put_records}
    aggregated = {
        "batchsender": partial(ours, aggregate=True),
        "aws-kinesis-agg": aws_kinesis_agg,
        "async-kinesis": async_kinesis,
        "batchsender, 4,000 a call": partial(ours, aggregate=True, requests_per_worker=4000),
        "batchsender, a key each": ours_with_keys,
    }
    with canned_kinesis() as server:
        results = compare("Kinesis", plain, rounds, run)
        return results | compare("Kinesis, aggregated", aggregated, rounds, run)


async def fill_a_stream(limit, shards, size, aggregate, seconds=30):
    server = SimulatedKinesis(shards, limit=limit)
    by_bytes = 1e6 / (size + (20 if aggregate else 6))  # with its key, and an aggregate's framing
    count = int(seconds * shards * (by_bytes if aggregate else min(1000, by_bytes)))
    clock = asyncio.get_running_loop().time
    async with sender_to(KinesisHandler("stream", aggregate=aggregate, **server.options)) as sender:
        await asyncio.sleep(int.from_bytes(os.urandom(1)) / 256)  # anywhere in the server's second
        start = clock()
        for number in range(count):
            await sender.put(b"%-*d" % (size, number), CHANNEL, key=f"{number:06}")
        await sender.flush()
        figures = {
            "used": seconds / (clock() - start),
            "throttled": server.throttled / server.offered,
        }
    assert sorted(server.numbers()) == list(range(count))
    return figures


def throttling(rounds):
    def run(arguments):
        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            return runner.run(fill_a_stream(*arguments))

    logging.getLogger("batchsender").setLevel(logging.ERROR)
    loads = {
        "1 shard, 200 B": (1, 200, False),
        "4 shards, 200 B": (4, 200, False),
        "1 shard, 10 kB": (1, 10_000, False),
        "1 shard, 200 B, aggregated": (1, 200, True),
    }
    limits, rows = ("bucket", "fixed", "sliding"), []
    for name, load in loads.items():
        results = medians({limit: (limit, *load) for limit in limits}, min(rounds, 3), run)
        rows.append((name, *(f"{r['used']:.0%}, {r['throttled']:.1%}" for r in results.values())))
    heads = ("", "Token bucket", "Fixed window", "Sliding window")
    print_table("Capacity used, and records throttled", heads, rows)
