from contextlib import asynccontextmanager

import anyio

from batchsender import (
    GlobalMessageHandler,
)
from batchsender.queues import Worker, WorkerSettings
from batchsender.testing import FakeHandler


def make_worker(queue, handler, **settings):
    worker = Worker(queue, WorkerSettings(**settings))
    if not hasattr(handler, "send_batch"):
        handler = GlobalMessageHandler(handler)
    worker.add_message_handler(handler)
    return worker


@asynccontextmanager
async def running(worker):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(worker.run)
        yield worker
        worker.stop(release=True)


async def drain(queue, handler, **settings):
    worker = make_worker(queue, handler, max_idle=10, **settings)
    assert await worker.run() == "max_idle"
    return worker


async def failures(queue, channel="events"):
    return [(each.payload, each.last_error) for each in await queue.peek(channel, "failed", 0, 500)]


class OneByOne(FakeHandler):
    max_batch_messages = 1

    async def send_batch(self, messages, channel):
        await anyio.sleep(100 if messages[0].payload == "slow" else 0)
        return await super().send_batch(messages, channel)


def seldom_looking(queue):
    """For a test that lasts for hours of virtual time."""
    queue.poll_seconds = queue.glance_seconds = 5
    return queue
