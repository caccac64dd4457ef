"""A worker's peak memory on a backlog of large messages. Its leases are bounded in bytes."""

import asyncio
import os
import re
from pathlib import Path

from batchsender import GlobalMessageHandler
from batchsender.queues import Worker, open_queue
from tests.support.queue_services import new_service

from .harness import CHANNEL, in_a_new_process, print_table

MIB = 2**20
COUNT = 300  # Three leases of 100 would hold them all.
# These services take no larger ones, and moto is too slow for any larger.
SIZES = {"beanstalk": 60_000, "azure": 60_000, "sqs": 100_000}
CALL_SECONDS = 0.1


def peak_memory():
    """Unlike `ru_maxrss`, this is not inherited from the parent."""
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


async def fill(url, options, size):
    payload = os.urandom(size // 2).hex()
    async with open_queue(url, **options) as queue:
        for _ in range(COUNT // 10):
            await queue.publish([payload] * 10, CHANNEL)


async def drain(url, options, size):
    handled, largest = set(), 0

    async def handle(messages):
        nonlocal largest
        assert all(len(message.payload) == size for message in messages)
        await asyncio.sleep(CALL_SECONDS)
        largest = max(largest, len(messages) * size)
        handled.update(message.id for message in messages)
        if len(handled) == COUNT:
            worker.stop()

    async with open_queue(url, **options) as queue:
        await queue.length(CHANNEL)  # This loads the client and connects.
        worker = Worker(queue)
        worker.add_message_handler(GlobalMessageHandler(handle), CHANNEL)
        before = peak_memory()
        await asyncio.wait_for(worker.run(), 120)
    assert len(handled) == COUNT
    return COUNT * size, largest, peak_memory() - before


def large(rounds, drivers):
    rows = []
    for driver in drivers:
        if driver != "memory":  # Its backlog is in the worker's own memory.
            with new_service(driver) as service:
                case = (service.url, service.options, SIZES.get(driver, MIB))
                in_a_new_process(fill, *case)
                figures = in_a_new_process(drain, *case)
            rows.append((driver, *(f"{each / MIB:.0f}" for each in figures)))
    heads = ("", "Backlog", "Largest batch", "Peak memory, above that at its start")
    print_table(f"A worker on {COUNT} large messages, MiB", heads, rows)
