"""A mark goes to an exchange, and from there to a small queue of each driver that has asked."""

import os

from ....handlers.rabbitmq.declaring import declare_exchange
from .layout import INFIX
from .reader import Reader, ReadingLink

EXCHANGE = f"{INFIX}mark"
HOLD_SECONDS = 30

_ARGUMENTS = {"x-queue-type": "classic", "x-max-length": 1, "x-expires": 10 * 60 * 1000}


class Inbox:
    """Its queue is durable, so that a mark set while its worker reconnects still arrives."""

    def __init__(self, name: str) -> None:
        self._exchange = name + EXCHANGE
        self._queue = f"{self._exchange}.{os.urandom(8).hex()}"
        self._reading: tuple[ReadingLink, Reader] | None = None
        self._mark: str | None = None

    async def latest(self, link: ReadingLink) -> str | None:
        if self._reading is None or self._reading[0] is not link or self._reading[1].why_closed:
            await declare_exchange(link, self._exchange)
            async with link.borrow_channel() as publisher:
                channel = publisher.channel
                await channel.queue_declare(self._queue, durable=True, arguments=_ARGUMENTS)
                await channel.queue_bind(self._queue, self._exchange, "#")
            self._reading = link, await link.new_reader()
        reader = self._reading[1]
        for envelope in await reader.take(self._queue, 1, HOLD_SECONDS):
            self._mark = envelope.id
            await reader.acknowledge([envelope.receipt.tag])
        return self._mark

    async def remove(self) -> None:
        if self._reading and not self._reading[1].why_closed:
            async with self._reading[0].borrow_channel() as publisher:
                await publisher.channel.queue_delete(self._queue)
