"""What a thousand idle channels cost a worker that serves every channel."""

import asyncio
import statistics
import time
from contextlib import asynccontextmanager, suppress

from batchsender import GlobalMessageHandler
from batchsender.queues import Worker, WorkerSettings, open_queue
from tests.support.queue_services import new_service

from .harness import CHANNEL, batches, in_a_new_process, numbered_dicts, print_table

IDLE_CHANNELS = 1000
CALL_SECONDS = 0.1
MOST_ROUNDS = 3
# A new worker first looks at every channel. With no glance, that takes a poll of each.
WARM_UP_SECONDS = {"glance": 1, "no glance": 30}
IDLE_SECONDS = 5
LONGEST_WAIT = 5
LONGEST_ROUND = 3

# Each backlog takes about a second. Any driver gives the slow handler 30 messages in that time.
SLOW_BACKLOG = 30
BACKLOGS = {
    "memory": 100_000,
    "sqlite": 50_000,
    "file": 3000,
    "redis": 50_000,
    "postgresql": 60_000,
    "beanstalk": 10_000,
    "sqs": 200,
    "azure": 300,
}


class BusyChannel:
    """Owns the channel's backlog, and a handler that waits while the backlog is refilled."""

    def __init__(self, queue, backlog, call_seconds):
        self._queue = queue
        self._payloads = numbered_dicts(backlog)
        self._call_seconds = call_seconds
        self._waiting = 0
        self._may_run = asyncio.Event()
        self._is_called = asyncio.Event()
        self._is_empty = asyncio.Event()

    async def handle(self, messages):
        self._is_called.set()
        await self._may_run.wait()
        if self._call_seconds:
            await asyncio.sleep(self._call_seconds)
        self._waiting -= len(messages)
        if self._waiting <= 0:
            self._is_empty.set()

    async def refill(self):
        missing = self._payloads[self._waiting :]
        self._waiting += len(missing)
        self._is_empty.clear()
        await self._queue.publish(missing, CHANNEL)

    async def drain(self):
        self._may_run.set()
        await self._is_empty.wait()

    async def rate(self):
        """Messages a second, until the backlog is gone or the round is over."""
        self._may_run.clear()
        self._is_called.clear()
        await self.refill()
        with suppress(TimeoutError):  # The worker's time to notice them is not part of the rate.
            await asyncio.wait_for(self._is_called.wait(), LONGEST_WAIT)
        self._is_empty.clear()
        self._may_run.set()
        began, waiting = time.perf_counter(), self._waiting
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_empty.wait(), LONGEST_ROUND)
        assert self._waiting >= 0, "a message was handled twice"
        return (waiting - self._waiting) / (time.perf_counter() - began)

    async def median_rate(self, rounds):
        return statistics.median([await self.rate() for _ in range(rounds)])


@asynccontextmanager
async def working(queue, backlog, call_seconds, channels=None):
    """The slow handler takes one message a call, so that its rate counts the worker's turns."""
    busy = BusyChannel(queue, backlog, call_seconds)
    worker = Worker(
        queue, WorkerSettings(batch_size=1 if call_seconds else None), channels=channels
    )
    worker.add_message_handler(GlobalMessageHandler(busy.handle))
    await busy.refill()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(worker.run())
        await busy.drain()  # A new worker has to find the channel first.
        yield busy
        worker.stop()
    while left := await queue.lease(CHANNEL, backlog):
        await queue.acknowledge(CHANNEL, left)


async def make_idle_channels(queue):
    """Each holds a message for tomorrow, since some drivers do not list an empty channel."""
    names = [f"idle-{number}" for number in range(IDLE_CHANNELS)]
    for some in batches(names, 10):
        await asyncio.gather(*(queue.publish([0], name, delay=86_400) for name in some))
    assert set(names) <= set(await queue.channels())


async def share_of_a_core():
    wall, cpu = time.perf_counter(), time.process_time()
    await asyncio.sleep(IDLE_SECONDS)
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


async def measure(url, options, backlog, rounds):
    async with open_queue(url, **options) as queue:
        async with working(queue, SLOW_BACKLOG, CALL_SECONDS) as busy:
            slow_alone = await busy.median_rate(rounds)
        async with working(queue, backlog, 0) as busy:
            quick_alone = await busy.median_rate(rounds)

        await make_idle_channels(queue)
        async with working(queue, SLOW_BACKLOG, CALL_SECONDS) as busy:
            slow = await busy.median_rate(rounds)
        async with working(queue, backlog, 0) as busy:
            await asyncio.sleep(WARM_UP_SECONDS["glance" if queue.glance_seconds else "no glance"])
            idle = await share_of_a_core()
            await busy.refill()
            await busy.drain()
            quick = await busy.median_rate(rounds)
        # This one ignores the idle channels, so what it loses is the server's own cost of them.
        async with working(queue, backlog, 0, [CHANNEL]) as busy:
            control = await busy.median_rate(rounds)
    return (
        f"{slow_alone:.1f}",
        f"{slow / slow_alone:.0%}",
        f"{quick_alone:,.0f}",
        f"{quick / quick_alone:.0%}",
        f"{control / quick_alone:.0%}",
        f"{idle:.1%}",
    )


def idle(rounds, drivers):
    rows = []
    for driver in drivers:
        if driver in BACKLOGS:  # RabbitMQ cannot list its channels.
            with new_service(driver) as service:
                case = (service.url, service.options, BACKLOGS[driver], min(rounds, MOST_ROUNDS))
                rows.append((driver, *in_a_new_process(measure, *case)))
    heads = ("", "0.1 s a call: messages/s alone", "Kept", "No-op: messages/s alone", "Kept")
    print_table(
        f"A worker with {IDLE_CHANNELS:,} idle channels",
        (*heads, "If it ignores them", "Idle CPU"),
        rows,
    )
