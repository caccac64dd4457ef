"""Tells a restart of the broker from the death of a worker.

A classic queue flags a message as redelivered after either. After a crash it flags every message,
though most were never delivered. So once a worker has got past all of those, it leaves a transient
message in the channel's witness queue. A restart erases it. While it is there, a flag means that a
lease was never settled.

In a cluster the witness may be on another node than the queue, and outlive its crash. So a worker
erases it when it sees the queue go down, and when it stops and can watch no longer. Workers that
have leases keep putting it back.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from math import inf
from typing import Any

from ....handlers.rabbitmq.connection import BrokerConnection
from ....handlers.rabbitmq.connector import Connector
from .background import BackgroundRequest
from .layout import WITNESS
from .topology import size_of
from .writer import AmqpWriter

PATIENCE_SECONDS = 1.0
REST_SECONDS = 2.0  # after a request has failed
REFRESH_SECONDS = 1.0


class Witness:
    """Owns the requests about one witness queue. None raises: with no answer, no try is charged."""

    def __init__(
        self, channel: str, declaring: Connector[BrokerConnection], writer: AmqpWriter
    ) -> None:
        self._channel = channel
        self._declaring = declaring
        self._writer = writer
        self._asking = BackgroundRequest[bool]()
        self._changing = BackgroundRequest[bool]()
        self._rests_until = -inf
        self._seen_at = -inf
        self._refreshing: asyncio.Task[None] | None = None

    async def is_there(self) -> bool:
        return await self._learn_from(self._asking, self._ask)

    async def leave(self) -> None:
        is_stale = time.monotonic() - self._seen_at > REFRESH_SECONDS
        if is_stale and not self._writer.connector.why_blocked:
            await self._learn_from(self._changing, self._publish)

    def leave_soon(self) -> None:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self.leave())

    async def erase(self) -> None:
        self.cancel()
        self._rests_until = -inf
        await self._learn_from(self._changing, self._purge)

    async def _learn_from(
        self, request: BackgroundRequest[bool], start: Callable[[], Coroutine[Any, Any, bool]]
    ) -> bool:
        is_there = False
        if time.monotonic() >= self._rests_until:
            try:
                is_there = await request.result(start, PATIENCE_SECONDS)
            except Exception:
                self._rests_until = time.monotonic() + REST_SECONDS
        self._seen_at = time.monotonic() if is_there else -inf
        return is_there

    async def _ask(self) -> bool:
        return bool(await size_of(await self._declaring.connection(), self._channel + WITNESS))

    async def _publish(self) -> bool:
        await self._writer.store_a_transient(self._channel, WITNESS)
        return True

    async def _purge(self) -> bool:
        async with (await self._declaring.connection()).borrow_channel() as borrowed:
            await borrowed.channel.queue_purge(self._channel + WITNESS)
        return False

    def cancel(self) -> None:
        for work in self._asking, self._changing, self._refreshing:
            if work:
                work.cancel()
