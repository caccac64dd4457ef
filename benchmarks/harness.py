"""Runs contestants in interleaved rounds, each time in a new process, and prints the medians."""

import asyncio
import gc
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

from batchsender import BufferFull, QueueMessageSender, SenderSettings

BATCH = 500
CHANNEL = "events"


def numbered_bytes(count):
    return [b"%-200d" % number for number in range(count)]


def numbered_dicts(count):
    """Each is 200 bytes as compact JSON."""
    fields = {"user": "user-000123", "page": "/products/4711", "ms": 12.5, "ok": True}
    return [{"n": 10**8 + number, **fields, "note": "x" * 110} for number in range(count)]


def batches(items, size=BATCH):
    return [items[start : start + size] for start in range(0, len(items), size)]


def sender_to(handler, **settings):
    sender = QueueMessageSender(SenderSettings(**settings))
    sender.add_message_handler(handler)
    return sender


async def enqueue_all(sender, chunks, channel=CHANNEL):
    """The producer of every benchmark: a burst of enqueue calls, then a turn for the loop."""
    enqueue = sender.enqueue
    for chunk in chunks:
        for payload in chunk:
            try:
                enqueue(payload, channel)
            except BufferFull:
                await sender.put(payload, channel)
        await asyncio.sleep(0)
    await sender.flush()


@contextmanager
def timing(count):
    """Yields a dict that, afterward, has the wall and CPU microseconds for each message."""
    figures = {}
    gc.collect()
    wall, cpu = time.perf_counter(), time.process_time()
    yield figures
    figures["wall"] = (time.perf_counter() - wall) / count * 1e6
    figures["cpu"] = (time.process_time() - cpu) / count * 1e6


def _run(function, arguments):
    return asyncio.run(function(*arguments))


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, function, arguments).result()


def medians(contestants, rounds, run):
    """`run(contestant)` returns a dict of figures. Each round starts with another contestant."""
    names, results = list(contestants), {name: [] for name in contestants}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(run(contestants[name]))
    return {
        name: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
        for name, runs in results.items()
    }


def compare(title, contestants, rounds, run):
    """The first contestant is ours."""
    results = medians(contestants, rounds, run)
    ours = next(iter(results.values()))
    rows = [
        (
            name,
            f"{1e6 / figures['wall']:,.0f}",
            f"{figures['cpu']:.2f}",
            f"{figures['wall'] / ours['wall']:.2f}x",
            f"1/{figures['cpu'] / ours['cpu']:.2f}",
        )
        for name, figures in results.items()
    ]
    print_table(title, ("", "Messages/s", "CPU µs", "Our throughput", "Our CPU"), rows)
    return {title: results}


def print_table(title, heads, rows):
    print(f"\n### {title}\n")
    widths = [max(len(str(row[at])) for row in (heads, *rows)) for at in range(len(heads))]
    for row in (heads, ["-" * width for width in widths], *rows):
        cells = (str(cell).ljust(width) for cell, width in zip(row, widths, strict=True))
        print("| " + " | ".join(cells) + " |", flush=True)


class Sink:
    """A handler that does nothing but count or, in a warm-up, record."""

    def __init__(self, *, records=False):
        self.count = 0
        self.recorded = [] if records else None

    def take(self, batch):
        self.count += len(batch)
        if self.recorded is not None:
            self.recorded += [getattr(item, "payload", item) for item in batch]

    async def __call__(self, batch):
        self.take(batch)
