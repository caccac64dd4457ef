"""Other task queues. Each fills its queue, then is timed while one worker process drains it.

None stores results or logs, and each runs a task that only notes its message's number.
"""

import asyncio
import logging
import threading

from .harness import batches, numbered_dicts, timing

CONCURRENCY = 30  # tasks at once; both asyncio peers do as well with it as with their defaults


class Roll:
    """Notes what was handled. `on_last` is called when there are as many as were published."""

    def __init__(self, payloads, on_last):
        self._expected = [payload["n"] for payload in payloads]
        self._handled = []
        self._on_last = on_last

    def note(self, payload):
        self._handled.append(payload["n"])
        if len(self._handled) == len(self._expected):
            self._on_last()

    def check(self):
        assert sorted(self._handled) == self._expected, "not every message was handled just once"


async def fill(enqueue, payloads):
    for chunk in batches(payloads, 20):
        await asyncio.gather(*map(enqueue, chunk))


async def taskiq_on_redis(url, count):
    """The stream broker, which is the one that acknowledges."""
    from redis.asyncio import Redis
    from taskiq.receiver import Receiver
    from taskiq_redis import RedisStreamBroker

    payloads, finished = numbered_dicts(count), asyncio.Event()
    broker, roll = RedisStreamBroker(url, xread_block=10), Roll(payloads, finished.set)

    @broker.task("nothing")
    async def nothing(payload):
        roll.note(payload)

    await broker.startup()
    await fill(nothing.kiq, payloads)
    receiver = Receiver(
        broker,
        validate_params=False,
        max_async_tasks=CONCURRENCY,
        max_prefetch=100,
        run_startup=False,
    )
    async with Redis.from_url(url) as client:
        with timing(count) as figures:
            listening = asyncio.create_task(receiver.listen(finished))
            await finished.wait()
            while (await client.xpending("taskiq", "taskiq"))["pending"]:
                await asyncio.sleep(0.001)
    await listening
    await broker.shutdown()
    roll.check()
    return figures


async def saq_on_redis(url, count):
    from saq import Queue, Worker

    payloads, finished = numbered_dicts(count), asyncio.Event()
    queue, roll = Queue.from_url(url), Roll(payloads, finished.set)

    async def nothing(context, *, payload):
        roll.note(payload)

    await fill(lambda payload: queue.enqueue("nothing", payload=payload, ttl=-1), payloads)
    # Taking the lock now spares it a sweep at the start, which aborts jobs that are just taken.
    await queue.sweep(lock=3600)
    logging.getLogger("saq").setLevel(logging.ERROR)  # it warns as it stops its idle tasks
    worker = Worker(queue, [("nothing", nothing)], concurrency=CONCURRENCY)
    with timing(count) as figures:
        working = asyncio.create_task(worker.start())
        await finished.wait()
        while await queue.count("incomplete"):
            await asyncio.sleep(0.001)
    worker.event.set()
    await working
    await queue.disconnect()
    roll.check()
    return figures


async def huey_on_sqlite(path, count, fsync=None):
    """It deletes a task before it runs it, so it has nothing to acknowledge."""
    from huey import SqliteHuey

    payloads, finished = numbered_dicts(count), threading.Event()
    huey = SqliteHuey(filename=str(path), results=False, fsync=fsync)
    roll = Roll(payloads, finished.set)
    nothing = huey.task(name="nothing")(roll.note)
    for payload in payloads:
        nothing(payload)
    consumer = huey.create_consumer(workers=1, periodic=False)  # more threads are slower
    with timing(count) as figures:
        consumer.start()
        finished.wait()
    consumer.stop(graceful=True)
    assert huey.pending_count() == 0
    roll.check()
    return figures
