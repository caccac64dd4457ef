"""A mark goes to an exchange, and from there to a small queue of each driver that has asked."""

import asyncio
import os

from aiormq.exceptions import ChannelNotFoundEntity

from ....handlers.rabbitmq.connection import BrokerConnection
from ....handlers.rabbitmq.declaring import declare_exchange
from .layout import INFIX
from .reader import Reader, ReadingLink

EXCHANGE = f"{INFIX}mark"
HOLD_SECONDS = 30
ANSWER_SECONDS = 5

_ARGUMENTS = {"x-queue-type": "classic", "x-max-length": 1, "x-expires": 10 * 60 * 1000}


async def has_an_exchange(link: BrokerConnection, name: str) -> bool:
    """Whether anyone has ever set this mark, or asked for it."""
    async with link.borrow_channel() as publisher:
        try:
            await publisher.channel.exchange_declare(name + EXCHANGE, passive=True)
        except ChannelNotFoundEntity:
            return False
    return True


class Inbox:
    """Its queue is durable, so that a mark set while its worker reconnects still arrives."""

    def __init__(self, name: str) -> None:
        self._exchange = name + EXCHANGE
        self._queue = self._new_name()
        self._reader: Reader | None = None
        self._mark: str | None = None

    def _new_name(self) -> str:
        return f"{self._exchange}.{os.urandom(8).hex()}"

    async def latest(self, link: ReadingLink) -> str | None:
        reader = self._reader
        if reader is None or reader.link is not link or reader.why_closed:
            reader = self._reader = await self._open(link)
        for envelope in await reader.take(1, 1, HOLD_SECONDS):
            self._mark = envelope.id
            await reader.acknowledge([envelope.receipt.tag])
        return self._mark

    async def _open(self, link: ReadingLink) -> Reader:
        await declare_exchange(link, self._exchange)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._declare(link)
        except (TimeoutError, ChannelNotFoundEntity):  # The queue is on a node that is down.
            self._queue = self._new_name()
            await self._declare(link)
        return await link.new_reader(self._queue)

    async def _declare(self, link: ReadingLink) -> None:
        async with link.borrow_channel() as publisher:
            await publisher.channel.queue_declare(self._queue, durable=True, arguments=_ARGUMENTS)
            await publisher.channel.queue_bind(self._queue, self._exchange, "#")

    async def remove(self) -> None:
        if self._reader and not self._reader.why_closed:
            async with self._reader.link.borrow_channel() as publisher:
                await publisher.channel.queue_delete(self._queue)
