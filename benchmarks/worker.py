"""A worker that drains a full queue: against other task queues, and as the queue grows."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from batchsender import GlobalMessageHandler
from batchsender.queues import Length, Worker, WorkerSettings, open_queue
from tests.support.redis import RedisServer

from . import peers
from .harness import (
    CHANNEL,
    compare,
    in_a_new_process,
    medians,
    numbered_dicts,
    print_table,
    timing,
)
from .spool import new_file

COUNT = 200_000
PEER_COUNT = 20_000  # which takes a peer longer than COUNT takes us
DEPTHS = (10_000, 100_000, 1_000_000)
SIP, SIPS = 5000, 20  # messages timed between two refills, and how often


@contextmanager
def new_redis():
    """With no persistence, whose forks would fall on some contestants and not on others."""
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder), appendonly="no") as server,
    ):
        yield server.url


@contextmanager
def new_sqlite():
    with new_file() as path:
        yield f"sqlite:///{path}"


PLACES = {"Redis": new_redis, "SQLite": new_sqlite}
PEERS = {
    "Redis": {
        "taskiq, stream broker": (new_redis, peers.taskiq_on_redis, PEER_COUNT),
        "saq": (new_redis, peers.saq_on_redis, PEER_COUNT),
    },
    "SQLite": {
        "huey, with no acknowledgements": (new_file, peers.huey_on_sqlite, PEER_COUNT),
        "huey, also with fsync=False": (new_file, peers.huey_on_sqlite, PEER_COUNT, False),
    },
}


async def drain(queue, payloads, **settings):
    """Payloads are decoded, as for a peer's task. Timed up to the last acknowledgement."""

    async def nothing(messages):
        for message in messages:
            roll.note(message.payload)

    worker = Worker(queue, WorkerSettings(**settings))
    worker.add_message_handler(GlobalMessageHandler(nothing), CHANNEL)
    roll = peers.Roll(payloads, worker.stop)
    with timing(len(payloads)) as figures:
        await worker.run()
    roll.check()
    return figures


async def ours(url, count):
    payloads = numbered_dicts(count)
    async with open_queue(url) as queue:
        await queue.publish(payloads, CHANNEL)
        figures = await drain(queue, payloads)
        assert await queue.length(CHANNEL) == Length(0, 0, 0)
    return figures


async def at_depth(url, depth):
    """The queue is refilled after each sip, so that it stays about as deep."""
    sip, sips = numbered_dicts(SIP), []
    async with open_queue(url) as queue:
        for _ in range(depth // SIP):
            await queue.publish(sip, CHANNEL)
        for _ in range(SIPS):
            sips.append(await drain(queue, sip, max_messages=SIP))
            await queue.publish(sip, CHANNEL)
        assert await queue.length(CHANNEL) == Length(depth, 0, 0)
    return {figure: sum(each[figure] for each in sips) / SIPS for figure in sips[0]}


def run(contestant):
    new_place, function, *arguments = contestant
    with new_place() as place:
        return in_a_new_process(function, place, *arguments)


def worker(rounds):
    comparisons = {}
    for name, new_place in PLACES.items():
        contestants = {"batchsender": (new_place, ours, COUNT), **PEERS[name]}
        comparisons |= compare(f"Worker on {name}", contestants, rounds, run)

    rows = []
    for name, new_place in PLACES.items():
        results = medians({depth: (new_place, at_depth, depth) for depth in DEPTHS}, rounds, run)
        for figure, label in ("wall", "elapsed"), ("cpu", "worker's CPU"):
            rows.append((f"{name}, {label}", *(f"{results[each][figure]:.1f}" for each in DEPTHS)))
    heads = ("Waiting", *(f"{depth:,}" for depth in DEPTHS))
    print_table("A worker's cost for each message, µs", heads, rows)
    return comparisons
