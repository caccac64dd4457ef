import asyncio

from batchsender import GlobalMessageHandler, QueueMessageSender


async def ship(messages):  # raise, or return the ones that failed, to have them retried
    print(f"shipping {len(messages)} events")


async def main():
    sender = QueueMessageSender()
    sender.add_message_handler(GlobalMessageHandler(ship))
    async with sender:
        for number in range(1200):
            sender.enqueue({"click": number}, "clicks")  # from any task or thread
        await sender.wait_for_idle(timeout=10)
    print(sender.sent_message_count, "sent")


asyncio.run(main())
