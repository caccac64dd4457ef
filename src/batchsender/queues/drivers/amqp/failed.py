"""Goes through a channel's failed messages, and leaves the rest of them as they were.

To see a message is to have it delivered. A classic queue puts one back in its place at no cost. A
quorum queue deletes one that is delivered too often, so there each goes to the back as a new copy,
and a whole round restores their order.
"""

from collections.abc import Awaitable, Callable

from ...._core.errors import DestinationError
from ....handlers.rabbitmq.connection import BrokerConnection
from ...connection import CALL_SECONDS
from ...envelope import Envelope
from ...errors import Unsupported
from . import settling
from .layout import FAILED
from .reader import FLUSHING_GETS, ReadingLink
from .topology import size_of, type_of
from .writer import AmqpWriter

MOST_VISITED = 20_000  # since a call's time is limited
STEP = 200

#: Is given some messages, may settle any of them, and says whether it wants to see more.
Visitor = Callable[[list[Envelope]], Awaitable[bool]]


class FailedQueue:
    """Owns one pass through a queue of failed messages. It makes no queue."""

    def __init__(
        self,
        channel: str,
        reading: ReadingLink,
        declaring: BrokerConnection,
        writer: AmqpWriter,
        max_bytes: int,
    ) -> None:
        self._channel = channel
        self._queue = channel + FAILED
        self._reading = reading
        self._declaring = declaring
        self._writer = writer
        self._max_bytes = max_bytes

    async def take_the_oldest(self, count: int, visitor: Visitor) -> None:
        """For a visitor that settles every message."""
        size = await size_of(self._declaring, self._queue) or 0
        await self._go_through(min(size, count), visitor, rotates=False)

    async def visit(self, visitor: Visitor, most: int | None = None) -> None:
        """Show the visitor the oldest first. It will want to see no more than `most`."""
        if not (size := await size_of(self._declaring, self._queue)):
            return
        rotates = await type_of(self._declaring, self._queue) != "classic"
        count = size if rotates or most is None else min(size, most)
        if count > MOST_VISITED:
            raise Unsupported(
                f"RabbitMQ would have to deliver {count:,} failed messages for this, and the limit "
                f"is {MOST_VISITED:,}; retry some without ids, or purge them"
            )
        await self._go_through(count, visitor, rotates=rotates)

    async def _go_through(self, count: int, visitor: Visitor, *, rotates: bool) -> None:
        if not count:
            return
        reader = await self._reading.new_reader(self._queue)
        wants_more = True
        try:
            while count and (wants_more or rotates):
                # The last come one by one, so that no acknowledgement is lost at the close.
                step = max(1, min(count - FLUSHING_GETS, STEP))
                found = await reader.take(step, self._max_bytes, CALL_SECONDS)
                if not found:
                    break
                count -= len(found)
                wants_more = wants_more and await visitor(found)
                if rotates:
                    await settling.move(self._writer, found, self._channel, FAILED)
                if reader.why_closed:
                    raise DestinationError(reader.why_closed)
            await reader.give_back_all()
        finally:
            reader.close()
