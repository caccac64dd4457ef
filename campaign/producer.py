"""The process under test. It sends until SIGTERM, and tells its parent what it did."""

import asyncio
import json
import random
import signal
import sys
from collections import Counter

from batchsender import BufferFull, QueueMessageSender, RetryPolicy, SenderSettings
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.handlers.rabbitmq import RabbitMQHandler

from .channels import CHANNELS
from .pipe import tell

# Short waits let faults come quickly, and a small buffer makes an outage spill to the disk.
SETTINGS = SenderSettings(handler_timeout=2, max_pending=1000, retry=RetryPolicy(max_delay=1))
LONGEST_BURST = 50
STATUS_SECONDS = 0.1


async def tell_given_up(messages):
    for name, count in Counter(message.channel for message in messages).items():
        tell("given_up", name, count)


def is_blocked_by_alarm(health):
    return health.state == "blocked" and "low on memory" in health.last_error


def tell_status(sender):
    channels, health = sender.stats().channels, sender.health().channels
    status = {
        name: (stats.sent, stats.pending, stats.retried, is_blocked_by_alarm(health[name]))
        for name, stats in channels.items()
    }
    tell("status", status)


async def keep_telling_status(sender):
    while True:
        tell_status(sender)
        await asyncio.sleep(STATUS_SECONDS)


async def feed(sender, channel, first, rate, stop):
    """Send bursts. Commits are in order, so the put that ends one vouches for all of it."""
    chance, clock = random.Random(f"{channel.name} {first}"), asyncio.get_running_loop().time

    def put(number, method):
        return method(channel.body(number), channel.name, key=channel.key(number))

    while not stop.is_set():
        began, last = clock(), first + chance.randrange(LONGEST_BURST)
        tell("offered", channel.name, last + 1)
        for number in range(first, last):
            try:
                put(number, sender.enqueue)
            except BufferFull:
                await put(number, sender.put)
        if chance.random() < 0.5:
            await put(last, sender.put)
        else:
            await asyncio.to_thread(put, last, sender.put_blocking)
        tell("accepted", channel.name, first, last + 1)
        await asyncio.sleep(began + (last + 1 - first) / rate - clock())
        first = last + 1


async def main(amqp_url, kinesis_options, spool, rate, first_numbers):
    sender = QueueMessageSender(SETTINGS, on_failure=tell_given_up, spool=spool)
    rabbitmq = RabbitMQHandler(amqp_url)
    for channel in CHANNELS:
        if channel.queue_type:
            handler = rabbitmq
        else:
            handler = KinesisHandler(aggregate=channel.aggregate, **kinesis_options)
        sender.add_message_handler(handler, channel.name, ordered=channel.ordered)

    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with sender, asyncio.TaskGroup() as tasks:
        telling = tasks.create_task(keep_telling_status(sender))
        share = rate / len(CHANNELS)
        await asyncio.gather(
            *(feed(sender, c, first_numbers[c.name], share, stop) for c in CHANNELS)
        )
        await sender.wait_for_idle()
        telling.cancel()
    tell_status(sender)


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
