"""A worker in a process of its own. It prints each payload, and dies of the one that says so."""

import json
import os
import signal
import sys

import anyio

from ... import GlobalMessageHandler, Message
from ...queues import Worker, WorkerSettings, open_queue


async def handle(messages: list[Message]) -> None:
    if any(message.payload == "die" for message in messages):
        os.kill(os.getpid(), signal.SIGKILL)
    await anyio.sleep(0.02)
    print(*(message.payload for message in messages), flush=True)


if __name__ == "__main__":
    url, options, settings = json.loads(sys.argv[1])
    worker = Worker(open_queue(url, **options), WorkerSettings(**settings))
    worker.add_message_handler(GlobalMessageHandler(handle), "events")
    anyio.run(worker.run)
