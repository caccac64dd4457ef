"""Five million messages over a million short-lived channel names: memory must stay flat."""

import asyncio
import resource

from batchsender import GlobalMessageHandler, QueueMessageSender

CHANNELS = 1_000_000


async def discard(messages):
    pass


async def main():
    sender = QueueMessageSender()
    sender.add_message_handler(GlobalMessageHandler(discard))
    async with sender:
        for number in range(1, CHANNELS + 1):
            for _ in range(5):
                sender.enqueue(bytes(200), f"channel-{number}")
            if number % 1000 == 0:
                await sender.flush()
            if number % 100_000 == 0:
                stats = sender.stats()
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                print(f"{stats.sent:>9,} sent, {len(stats.series)} labels, peak {peak:.1f} MiB")
    assert sender.sent_message_count == 5 * CHANNELS


asyncio.run(main())
