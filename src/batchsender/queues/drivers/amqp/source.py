"""One of the queues that a channel's leases come from."""

import asyncio
from collections import deque
from functools import partial

from aiormq.exceptions import ChannelNotFoundEntity

from ...._core.errors import DestinationError
from ....handlers.rabbitmq.connection import BrokerConnection
from ....handlers.rabbitmq.connector import Connector
from ...connection import CALL_SECONDS
from ...envelope import Envelope
from .background import BackgroundRequest
from .reader import FLUSHING_GETS, Reader, ReadingLink
from .topology import ensure, size_of, type_of

ANSWER_SECONDS = 2
#: To open a queue can mean to make it, and to wait until the broker has saved it.
OPEN_SECONDS = 10
#: For either, just after another queue of the channel gave no answer. They may share its node.
HURRIED_SECONDS = 0.25


class QueueDown(DestinationError):
    """The queue gives no answer, or the broker says that its node is down."""


class Source:
    """Owns the queue's reader, and the messages that have arrived and are not leased yet.

    Each queue has an AMQP channel of its own, because one that is down blocks its channel.
    """

    def __init__(self, channel: str, role: str, declaring: Connector[BrokerConnection]) -> None:
        self._role = role
        self.queue = channel + role
        self._channel = channel
        self._declaring = declaring
        self._reader: Reader | None = None
        self._opening = BackgroundRequest[None]()
        self._reading = BackgroundRequest[int]()
        self._lock = asyncio.Lock()
        self._arrived: deque[Envelope] = deque()
        #: True once nothing can be left in it from before the broker's last start.
        self.is_past_the_restart = False

    def is_open_on(self, link: ReadingLink) -> bool:
        reader = self._reader
        return reader is not None and reader.link is link and not reader.why_closed

    @property
    def has_broken_its_connection(self) -> bool:
        """The broker closes the whole connection for a get from a quorum queue with no leader."""
        why = (self._reader and self._reader.why_closed) or ""
        return "INTERNAL_ERROR" in why and f"'{self.queue}'" in why

    @property
    def has_settled_all(self) -> bool:
        reader = self._reader
        return not (reader and (reader.deadlines or reader.has_let_a_lease_lapse))

    async def open(self, link: ReadingLink, *, in_a_hurry: bool) -> None:
        self.is_past_the_restart = False
        patience = HURRIED_SECONDS if in_a_hurry else OPEN_SECONDS
        try:
            await self._opening.result(partial(self._open, link), patience)
        except TimeoutError:
            raise self._silent() from None
        except ChannelNotFoundEntity as error:
            raise QueueDown(str(error)) from None

    async def _open(self, link: ReadingLink) -> None:
        declaring = await self._declaring.connection()
        declaring.declared.discard(self.queue)  # Someone may have deleted it.
        await ensure(declaring, self._channel, self._role)
        is_empty = await size_of(declaring, self.queue) == 0
        self._reader = await link.new_reader(self.queue)
        self._reading = BackgroundRequest[int]()
        self.is_past_the_restart = is_empty

    async def take(
        self, count: int, max_bytes: int, seconds: float, *, in_a_hurry: bool
    ) -> list[Envelope]:
        """Up to `count`, and no more once their bodies have reached `max_bytes`."""
        async with self._lock:
            try:
                await self._fetch(
                    count, max_bytes, HURRIED_SECONDS if in_a_hurry else ANSWER_SECONDS
                )
            except TimeoutError:
                self.is_past_the_restart = False
                raise self._silent() from None
            taken: list[Envelope] = []
            while self._arrived and len(taken) < count and max_bytes > 0:
                if (envelope := self._arrived.popleft()).receipt.is_held:
                    envelope.receipt.reader.end_after(envelope.receipt.tag, seconds)
                    taken.append(envelope)
                    max_bytes -= len(envelope.body)
            return taken

    async def _fetch(self, count: int, max_bytes: int, patience: float) -> None:
        assert self._reader is not None
        reader = self._reader
        room = max_bytes - sum(len(each.body) for each in self._arrived)
        while len(self._arrived) < count and room > 0:
            room -= await self._reading.result(partial(self._read, reader, count, room), patience)
            if not reader.backlog:
                return

    async def _read(self, reader: Reader, count: int, room: int) -> int:
        """Fetch one page, and return its bytes."""
        page = await reader.take_a_page(count - len(self._arrived), room, CALL_SECONDS)
        self._arrived += page
        # A restart flags all that it finds, and only a priority lets a newer message pass those.
        if not reader.backlog or any(each.receipt.is_newer_than_all_before for each in page):
            self.is_past_the_restart = True
        return sum(len(each.body) for each in page)

    def _silent(self) -> QueueDown:
        if self._reader:
            self._reader.link.note_failure()
        return QueueDown(f"RabbitMQ gives no answer for queue {self.queue!r}; its node may be down")

    async def finish(self) -> list[Envelope]:
        """See the acknowledgements through, and return the messages that nobody has leased."""
        self._opening.cancel()
        reader = self._reader
        if reader and reader.may_hold_back_acknowledgements:
            is_classic = await type_of(await self._declaring.connection(), self.queue) == "classic"
            for _ in range(0 if is_classic else FLUSHING_GETS):
                self._arrived += await reader.take_a_page(1, 1, CALL_SECONDS)
        return list(self._arrived)
