"""The spool against bare SQLite, and how soon what `enqueue` accepts is committed."""

import asyncio
import logging
import sqlite3
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from multiprocessing import get_context
from pathlib import Path

from batchsender import GlobalMessageHandler, QueueMessageSender, SenderSettings

from .harness import (
    CHANNEL,
    Sink,
    batches,
    compare,
    enqueue_all,
    in_a_new_process,
    numbered_bytes,
    print_table,
    timing,
)

COUNT = 300_000


@contextmanager
def new_file():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "events.db")


def spooled(path, action, **settings):
    sender = QueueMessageSender(SenderSettings(**settings), spool=path)
    sender.add_message_handler(GlobalMessageHandler(action))
    return sender


async def bare_sqlite():
    chunks = batches(list(enumerate(numbered_bytes(COUNT))))
    with new_file() as path, closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("CREATE TABLE messages (id INTEGER PRIMARY KEY, body BLOB)")
        with timing(COUNT) as figures:
            for chunk in chunks:
                with connection:
                    connection.executemany("INSERT INTO messages VALUES (?, ?)", chunk)
                with connection:
                    ids = [(number,) for number, _ in chunk]
                    connection.executemany("DELETE FROM messages WHERE id = ?", ids)
    return figures


async def through(mode):
    """Timed up to the end of the close, so that every row is also deleted."""
    sink, chunks, written = Sink(), batches(numbered_bytes(COUNT)), asyncio.Event()

    async def confirm(batch):
        if mode == "backlog":
            await written.wait()
        elif mode == "written":
            while batch[-1]._row == 0:  # no public name tells when a row is committed
                await asyncio.sleep(0.001)
        sink.take(batch)

    with new_file() as path:
        sender = spooled(path, confirm, max_pending=5000 if mode == "backlog" else 100_000)
        await sender.start()
        with timing(COUNT) as figures:
            if mode == "backlog":
                for chunk in chunks:
                    for payload in chunk:
                        sender.enqueue(payload, CHANNEL)
                    await asyncio.sleep(0)
                await sender.put(b"commits are in order", CHANNEL)
                written.set()
                await sender.flush()
            else:
                await enqueue_all(sender, chunks)
            await sender.aclose()
    assert sink.count == COUNT + (mode == "backlog")
    return figures


def watch_for_rows(path, count):
    """In a process of its own, as one that takes over would see them."""
    delays, last = [], 0
    with closing(sqlite3.connect(path)) as connection:
        while len(delays) < count:
            rows = connection.execute("SELECT seq, body FROM messages WHERE seq > ?", [last])
            for last, body in rows.fetchall():  # noqa: B007
                delays.append(time.time() - float(body))
            time.sleep(0.0005)
    return delays


async def commit_delays(is_busy):
    async def hang(batch):
        await asyncio.Event().wait()

    logging.disable()
    count = 20_000
    with new_file() as path, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        async with spooled(path, hang, shutdown_timeout=0) as sender:
            pool.submit(time.sleep, 0).result()
            watching = pool.submit(watch_for_rows, path, count)
            await asyncio.sleep(1)
            for _ in range(count // 10):
                for _ in range(10):
                    sender.enqueue(b"%-200f" % time.time(), CHANNEL)
                until = time.monotonic() + 0.002
                while is_busy and time.monotonic() < until:
                    pass
                if not is_busy:
                    await asyncio.sleep(0.002)
            delays = await asyncio.wrap_future(watching)
    return statistics.median(delays), statistics.quantiles(delays, n=100)[-1], max(delays)


def spool(rounds):
    contestants = {
        "batchsender, every message written, then deleted": (through, "written"),
        "batchsender, written, read back after an outage, deleted": (through, "backlog"),
        "batchsender, confirmed at once, mostly before the commit": (through, "instant"),
        "sqlite3, 500 inserts or deletes a commit": (bare_sqlite,),
    }
    compare("Spool", contestants, rounds, lambda contestant: in_a_new_process(*contestant))
    rows = [
        (name, *(f"{1000 * each:.0f}" for each in in_a_new_process(commit_delays, is_busy)))
        for name, is_busy in (("mostly idle", False), ("never yields", True))
    ]
    print_table("From enqueue to commit, ms", ("The program", "Median", "p99", "Longest"), rows)
