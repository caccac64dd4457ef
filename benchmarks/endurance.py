"""Memory over a long run: five minutes of faults, and a million short-lived channels."""

import asyncio
import logging
import random
import time
from pathlib import Path

from batchsender import (
    CustomMessageHandler,
    GlobalMessageHandler,
    QueueMessageSender,
    SenderSettings,
)
from batchsender.handlers.rabbitmq import RabbitMQHandler
from tests.support.proxy import Proxy

from .harness import Sink, in_a_new_process, print_table, sender_to
from .rabbitmq import private_broker

MINUTES = 5


def resident_mib():
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


async def five_minutes_of_faults(port, queue):
    async def flaky(messages, channel):
        nonlocal outstanding
        if time.monotonic() % 20 < 2 or chance.random() < 0.02:
            raise chance.choice([ConnectionError, ValueError])
        await asyncio.sleep(5 if chance.random() < 0.005 else 0.002)
        failed = [message for message in messages if chance.random() < 0.02]
        outstanding -= sum(int(message.payload) for message in {*messages} - {*failed})
        return failed

    async def disturb_the_broker():
        while True:
            await asyncio.sleep(10)
            chance.choice([proxy.cut, proxy.cut, proxy.stall])()

    logging.disable(logging.WARNING)
    chance, outstanding, number, rows = random.Random(1), 0, 0, []
    async with (
        Proxy(port) as proxy,
        QueueMessageSender(SenderSettings(handler_timeout=1)) as sender,
    ):
        sender.add_message_handler(CustomMessageHandler(flaky))
        sender.add_message_handler(RabbitMQHandler(f"amqp://127.0.0.1:{proxy.port}/"), queue)
        disturbing = asyncio.create_task(disturb_the_broker())
        for minute in range(1, MINUTES + 1):
            peak, end = 0, time.monotonic() + 60
            while time.monotonic() < end:
                for _ in range(200):
                    number += 1
                    await sender.put(b"%-200d" % number, f"channel-{number % 8}")
                    outstanding += number
                sender.enqueue_many([bytes(200)] * 20, queue)
                await asyncio.sleep(0.005)
                peak = max(peak, resident_mib())
            stats = sender.stats()
            rows.append((minute, f"{stats.sent:,}", f"{stats.retried:,}", f"{peak:.1f}"))
        disturbing.cancel()
        assert await sender.wait_for_idle(60)
    assert outstanding == sender.failed_message_count == 0
    return rows


def soak(rounds):
    with private_broker() as broker:
        rows = in_a_new_process(
            five_minutes_of_faults, broker.port, broker.declare(x_max_length=1000)
        )
    print_table("Soak", ("Minute", "Sent", "Retried", "Peak MiB"), rows)


async def a_million_channels():
    rows = []
    async with sender_to(GlobalMessageHandler(sink := Sink())) as sender:
        for number in range(1, 1_000_001):
            for _ in range(5):
                sender.enqueue(bytes(200), f"channel-{number}")
            if number % 1000 == 0:
                await sender.flush()
            if number % 200_000 == 0:
                labels = len(sender.stats().series)
                rows.append((f"{number:,}", f"{sink.count:,}", labels, f"{resident_mib():.1f}"))
    assert sink.count == 5_000_000
    return rows


def upkeep(rounds):
    rows = in_a_new_process(a_million_channels)
    print_table("Short-lived channels", ("Channels", "Sent", "Labels", "MiB"), rows)
