"""To a handler that does nothing: from one task, from four threads, and one message at a time."""

import asyncio
import statistics
import time
from functools import partial

from batchsender import BufferFull, GlobalMessageHandler

from .harness import (
    BATCH,
    CHANNEL,
    Sink,
    batches,
    compare,
    enqueue_all,
    in_a_new_process,
    medians,
    numbered_bytes,
    print_table,
    sender_to,
    timing,
)

CAPACITY = 100_000  # our default max_pending


async def batching_loop(queue, handler, count):
    get_nowait = queue.get_nowait
    while count:
        batch = [await queue.get()]
        batch += [get_nowait() for _ in range(min(BATCH - 1, queue.qsize()))]
        await handler(batch)
        count -= len(batch)


async def ours_from_a_task(payloads, sink, burst):
    chunks = batches(payloads, burst)
    async with sender_to(GlobalMessageHandler(sink)) as sender:
        with timing(len(payloads)) as figures:
            await enqueue_all(sender, chunks)
    return figures


async def asyncio_queue(payloads, sink, burst):
    queue, chunks = asyncio.Queue(CAPACITY), batches(payloads, burst)
    consumer = asyncio.create_task(batching_loop(queue, sink, len(payloads)))
    put = queue.put_nowait
    with timing(len(payloads)) as figures:
        for chunk in chunks:
            for payload in chunk:
                put(payload)
            await asyncio.sleep(0)
        await consumer
    return figures


async def from_four_threads(payloads, produce, wait):
    parts = batches(payloads, len(payloads) // 4)
    with timing(len(payloads)) as figures:
        await asyncio.gather(*(asyncio.to_thread(produce, part) for part in parts))
        await wait()
    return figures


def call_for_each(function, payloads):
    for payload in payloads:
        function(payload)


async def ours_from_threads(payloads, sink):
    def produce(part):
        enqueue = sender.enqueue
        for payload in part:
            try:
                enqueue(payload, CHANNEL)
            except BufferFull:
                sender.put_blocking(payload, CHANNEL)

    async with sender_to(GlobalMessageHandler(sink)) as sender:
        return await from_four_threads(payloads, produce, sender.flush)


async def two_faced_queue(library, payloads, sink):
    queue = __import__(library).Queue()  # unbounded, which is its fastest
    consumer = asyncio.create_task(batching_loop(queue.async_q, sink, len(payloads)))
    produce = partial(call_for_each, queue.sync_q.put_nowait)
    return await from_four_threads(payloads, produce, lambda: consumer)


async def opentelemetry(payloads, sink):
    from opentelemetry.sdk._shared_internal import BatchProcessor
    from opentelemetry.sdk._shared_internal._processor_metrics import NoOpProcessorMetrics

    class Exporter:
        export = sink.take

    # Room for everything, since it drops what does not fit.
    processor = BatchProcessor(
        Exporter, 5000, BATCH, 30_000, len(payloads), "", NoOpProcessorMetrics()
    )
    produce = partial(call_for_each, processor.emit)
    return await from_four_threads(
        payloads, produce, lambda: asyncio.to_thread(processor.force_flush)
    )


async def verified(contestant, count):
    """Compare every payload in a warm-up. The timed handler must do nothing, so it only counts."""
    payloads, sink = numbered_bytes(min(count, 20_000)), Sink(records=True)
    await contestant(payloads, sink)
    assert sorted(sink.recorded) == sorted(payloads)
    sink = Sink()
    figures = await contestant(payloads * (count // len(payloads)), sink)
    assert sink.count == count
    return figures


def task(rounds):
    results = {}
    for burst, count in ((BATCH, 2_000_000), (100, 500_000), (1, 40_000)):
        contestants = {
            "batchsender": partial(ours_from_a_task, burst=burst),
            "asyncio.Queue": partial(asyncio_queue, burst=burst),
        }
        run = partial(lambda count, each: in_a_new_process(verified, each, count), count)
        results |= compare(f"One task, {burst} a turn", contestants, rounds, run)
    return results


def threads(rounds):
    contestants = {
        "batchsender": (ours_from_threads, 2_000_000),
        "janus": (partial(two_faced_queue, "janus"), 400_000),
        "culsans": (partial(two_faced_queue, "culsans"), 400_000),
        "OpenTelemetry": (opentelemetry, 2_000_000),
    }
    return compare(
        "Four threads", contestants, rounds, lambda each: in_a_new_process(verified, *each)
    )


async def calls_with_room_to_spare(method, count=50_000):
    def produce():
        call, start = getattr(sender, method), time.thread_time()
        for payload in payloads:
            call(payload, CHANNEL)
        return time.thread_time() - start

    payloads, sink, seconds = numbered_bytes(count), Sink(), []
    async with sender_to(GlobalMessageHandler(sink)) as sender:
        for _ in range(10):
            seconds.append(await asyncio.to_thread(produce))
            await sender.flush()
    assert sink.count == 10 * count
    return {"cpu": statistics.median(seconds) / count * 1e6}


def blocking(rounds):
    contestants = {method: method for method in ("enqueue", "put_blocking")}
    results = medians(contestants, rounds, partial(in_a_new_process, calls_with_room_to_spare))
    rows = [
        (name, f"{each['cpu']:.2f}", f"{each['cpu'] / results['enqueue']['cpu']:.2f}x")
        for name, each in results.items()
    ]
    print_table("From a thread, with room to spare", ("", "That thread's CPU µs", "Ratio"), rows)


async def idle_to_handler(is_ours, count=500):
    async def handler(batch):
        waits.append(time.perf_counter() - sent_at)

    waits, queue = [], asyncio.Queue()
    consumer = asyncio.create_task(batching_loop(queue, handler, 0 if is_ours else count))
    async with sender_to(GlobalMessageHandler(handler)) as sender:
        send = partial(sender.enqueue, channel=CHANNEL) if is_ours else queue.put_nowait
        for payload in numbered_bytes(count):
            await asyncio.sleep(0.012)  # This is longer than min_batch_interval, so it is idle.
            sent_at = time.perf_counter()
            send(payload)
    await consumer
    assert len(waits) == count
    percentiles = statistics.quantiles(waits, n=100)
    return {"median": percentiles[49] * 1e6, "p99": percentiles[98] * 1e6}


def latency(rounds):
    contestants = {"batchsender": True, "asyncio.Queue": False}
    results = medians(contestants, rounds, partial(in_a_new_process, idle_to_handler))
    peer = results["asyncio.Queue"]["median"]
    rows = [
        (name, f"{each['median']:.0f}", f"{each['p99']:.0f}", f"{each['median'] / peer:.1f}x")
        for name, each in results.items()
    ]
    print_table("Idle to handler", ("", "Median µs", "p99 µs", "Ratio of medians"), rows)
