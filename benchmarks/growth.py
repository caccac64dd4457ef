"""How cost grows with messages and channels, what a message takes, and how long the loop stalls."""

import asyncio
import gc
import itertools
import time
import tracemalloc
from functools import partial

from batchsender import GlobalMessageHandler, JsonCodec, QueueMessageSender, SenderSettings
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.handlers.rabbitmq import RabbitMQHandler

from .canned_kinesis import canned_kinesis
from .harness import (
    BATCH,
    CHANNEL,
    Sink,
    batches,
    enqueue_all,
    in_a_new_process,
    medians,
    numbered_dicts,
    print_table,
    sender_to,
    timing,
)
from .rabbitmq import private_broker


async def spread(count, channels, run_length, turn):
    """Channels take turns to get `run_length` messages, and the loop runs after every `turn`."""
    sink, payload = Sink(), bytes(200)
    names = itertools.cycle([f"channel-{number}" for number in range(channels)])
    targets = [
        name for name in itertools.islice(names, count // run_length) for _ in range(run_length)
    ]
    chunks = batches(targets, turn)
    sender = QueueMessageSender(SenderSettings(max_pending=10**6, max_pending_bytes=2**28))
    sender.add_message_handler(GlobalMessageHandler(sink))
    async with sender:
        with timing(count) as figures:
            for chunk in chunks:
                for name in chunk:
                    sender.enqueue(payload, name)
                await asyncio.sleep(0)
            await sender.flush()
    assert sink.count == count
    return figures


def growth(rounds):
    small, large, many = 100_000, 1_000_000, 5_000_000
    cases = {
        "100,000 to a million messages, flowing": ((small, 1, 1, BATCH), (large, 1, 1, BATCH)),
        "The same, all buffered first": ((small, 1, 1, small), (large, 1, 1, large)),
        "10 to 5,000 channels, full batches": (
            (many, 10, BATCH, BATCH),
            (many, 5000, BATCH, BATCH),
        ),
        "The same, a million dealt one by one": ((large, 10, 1, large), (large, 5000, 1, large)),
    }
    rows = []
    for name, (first, second) in cases.items():
        results = medians(
            {0: first, 1: second}, rounds, lambda case: in_a_new_process(spread, *case)
        )
        before, after = results[0]["wall"], results[1]["wall"]
        rows.append((name, f"{before:.2f}", f"{after:.2f}", f"{after / before:.2f}x"))
    print_table("Growth", ("", "From, µs", "To, µs", "Ratio"), rows)


async def bytes_beyond_the_payload(size, codec):
    count = 50_000
    sender = sender_to(GlobalMessageHandler(sink := Sink(), codec=codec))
    payloads = [bytes(size) for _ in range(count)]
    tracemalloc.start()
    for payload in payloads:
        sender.enqueue(payload, CHANNEL)
    assert sender.pending_message_count == count
    used = tracemalloc.get_traced_memory()[0]
    await sender.aclose()
    assert sink.count == count
    return used / count


def memory(rounds):
    cases = {
        "200 bytes": (200, None),
        "200 bytes, with a codec": (200, JsonCodec()),
        "1,000 bytes": (1000, None),
    }
    rows = [
        (name, f"{in_a_new_process(bytes_beyond_the_payload, *case):.0f}")
        for name, case in cases.items()
    ]
    print_table("Memory for a buffered message", ("Payload", "Bytes beyond it"), rows)


async def longest_stall(make_handler, channel, count, freeze):
    async def watch_the_loop(gaps):
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0)
            gaps[0] = max(gaps[0], time.perf_counter() - before)

    async def longest_during(work):
        if freeze:
            gc.freeze()
        gaps = [0]
        watcher = asyncio.create_task(watch_the_loop(gaps))
        await asyncio.sleep(0)
        await work
        watcher.cancel()
        return gaps[0] * 1000

    chunks = batches(numbered_dicts(BATCH)) * (count // BATCH)
    async with sender_to(make_handler()) as sender:
        opening = await longest_during(sender.send({"n": 0}, channel))
        full_load = await longest_during(enqueue_all(sender, chunks, channel))
    assert sender.sent_message_count == count + 1
    return {"opening": opening, "full load": full_load}


def stall(rounds):
    with private_broker() as broker, canned_kinesis() as server:
        queue = broker.declare(x_max_length=1000)
        kinesis = partial(KinesisHandler, "stream", **server.options)
        cases = {
            "A function": (partial(GlobalMessageHandler, Sink()), CHANNEL, 2_000_000),
            "RabbitMQ": (partial(RabbitMQHandler, broker.url), queue, 150_000),
            "Kinesis": (kinesis, CHANNEL, 300_000),
            "Kinesis, aggregated": (partial(kinesis, aggregate=True), CHANNEL, 300_000),
        }
        rows = []
        for name, case in cases.items():
            runs = {False: [], True: []}
            for freeze in [False, True] * rounds:
                runs[freeze].append(in_a_new_process(longest_stall, *case, freeze))
                server.records.clear()
            figures = [
                max(run[phase] for run in runs[freeze])
                for phase in ("full load", "opening")
                for freeze in (False, True)
            ]
            rows.append((name, *(f"{milliseconds:.1f}" for milliseconds in figures)))
    heads = ("", "Full load, ms", "After gc.freeze(), ms", "Opening, ms", "After gc.freeze(), ms")
    print_table("Longest stall of the loop, in any round", heads, rows)
