"""Leases the messages of one channel, and counts the leases that were never settled."""

import asyncio
import logging
import time
from collections.abc import Callable
from math import inf

from aiormq.exceptions import AMQPChannelError

from ....handlers.rabbitmq.connection import BrokerConnection
from ....handlers.rabbitmq.connector import Connector
from ...envelope import Envelope
from . import settling
from .layout import AGAIN, HIGH, LOW
from .reader import ReadingLink
from .source import QueueDown, Source
from .witness import Witness
from .writer import AmqpWriter

PATIENCE_SECONDS = 1.0  # with a broker that may be blocking publishers, for work that can wait
#: How long a helper queue is left alone after an error.
REST_SECONDS = 2.0

_logger = logging.getLogger("batchsender")


class Consumer:
    """Owns a channel's sources, and the redelivered messages that wait to be stored again."""

    def __init__(
        self,
        channel: str,
        reading: Connector[ReadingLink],
        new_connector: Callable[[], Connector[ReadingLink]],
        declaring: Connector[BrokerConnection],
        writer: AmqpWriter,
    ) -> None:
        self._channel = channel
        self._reading = self._shared = reading
        self._new_connector = new_connector
        self._writer = writer
        self._again, high, self._main, low = (
            Source(channel, role, declaring) for role in (AGAIN, HIGH, "", LOW)
        )
        #: Where messages can wait for long, in the order of their priority.
        self._backlogs = [high, self._main, low]
        self._sources = [self._again, *self._backlogs]
        self._witness = Witness(channel, declaring, writer)
        #: The latest error of each source that is failing, and when to try it again.
        self._failing: dict[Source, tuple[Exception, float]] = {}
        self._redelivered: list[Envelope] = []
        self._copying: asyncio.Task[None] | None = None

    async def lease(self, count: int, max_bytes: int, seconds: float) -> list[Envelope]:
        while True:
            link = await self._connector().connection()
            found, flags_are_deaths = await self._take(link, count, max_bytes, seconds)
            leased = await self._count_attempts(found, flags_are_deaths)
            if leased or not found:
                settling.hold(leased, seconds)
                return leased

    def _connector(self) -> Connector[ReadingLink]:
        """A channel that has broken a shared connection gets its own, to end no other's leases."""
        if self._reading is self._shared and any(
            source.has_broken_its_connection for source in self._sources
        ):
            self._reading = self._new_connector()
        return self._reading

    async def _take(
        self, link: ReadingLink, count: int, max_bytes: int, seconds: float
    ) -> tuple[list[Envelope], bool]:
        """From the first source that has any. Also say whether to believe their flags."""
        sources = await self._open_sources(link)
        # This comes first, since another worker may leave the witness as soon as these are taken.
        if not self._is_past_the_restart() and await self._witness.is_there():
            for source in self._backlogs:
                source.is_past_the_restart = source not in self._failing
        found: list[Envelope] = []
        flags_are_deaths = False
        in_a_hurry = False
        for source in sources:
            # A copy in `again` is leased at once, so a crash does not find it waiting.
            flags_are_deaths = source is self._again or source.is_past_the_restart
            try:
                found = await source.take(count, max_bytes, seconds, in_a_hurry=in_a_hurry)
            except Exception as error:
                in_a_hurry |= await self._note_failure(source, error)
                continue
            self._failing.pop(source, None)
            link.note_success()
            if found:
                break
        if not found:
            self._raise_any_failure()
        elif self._is_past_the_restart():
            await self._witness.leave()
        return found, flags_are_deaths

    def note_a_renewal(self) -> None:
        if self._is_past_the_restart():
            self._witness.leave_soon()

    async def _open_sources(self, link: ReadingLink) -> list[Source]:
        """Return those that can be read, in the order to read them."""
        sources = []
        in_a_hurry = False
        for source in self._sources:
            if source in self._failing and time.monotonic() < self._failing[source][1]:
                continue
            try:
                if not source.is_open_on(link):
                    await source.open(link, in_a_hurry=in_a_hurry)
            except Exception as error:
                in_a_hurry |= await self._note_failure(source, error)
                link.note_failure()
                if link.is_broken:
                    raise
            else:
                sources.append(source)
        return sources

    def _is_past_the_restart(self) -> bool:
        return all(source.is_past_the_restart for source in self._backlogs)

    async def _note_failure(self, source: Source, error: Exception) -> bool:
        """Return whether the source has just gone down."""
        is_down = isinstance(error, QueueDown)
        was_down = source in self._failing and isinstance(self._failing[source][0], QueueDown)
        rests = isinstance(error, QueueDown | AMQPChannelError) and source is not self._main
        self._failing[source] = error, time.monotonic() + (REST_SECONDS if rests else 0)
        if is_down and not was_down:
            _logger.warning("leases go on without queue %r: %s", source.queue, error)
            if source is not self._again:
                await self._witness.erase()
        return is_down and not was_down

    def _raise_any_failure(self) -> None:
        """A helper queue that is down is no error, so that a replicated channel stays in use."""
        for source, (error, _) in self._failing.items():
            if source is self._main or not isinstance(error, QueueDown):
                raise error

    async def _count_attempts(
        self, found: list[Envelope], flags_are_deaths: bool
    ) -> list[Envelope]:
        """Return those that may be leased now.

        A redelivered message does not say how often it came before. So it is stored again first,
        with any lost attempt written down, and that copy is leased. Nor can any copy then be
        delivered often enough to reach the delivery limit of a quorum queue.
        """
        copying = self._copying
        error = copying.exception() if copying and copying.done() else None
        # Where nothing can be published, work must go on: it may be what frees the broker's memory.
        cannot_write = error or self._writer.connector.why_blocked
        leased = []
        for envelope in found:
            receipt = envelope.receipt
            if receipt.is_redelivered and not envelope.damage:
                if flags_are_deaths or receipt.is_counted_by_the_broker:
                    envelope.attempts += 1
                    envelope.record_deaths()
                if receipt.is_counted_by_the_broker or not cannot_write:
                    self._redelivered += settling.hold([envelope], inf)
                    continue
            envelope.attempts += 1
            leased.append(envelope)
        if self._redelivered and (copying is None or copying.done()):
            copying = self._copying = asyncio.create_task(self._store_the_redelivered())
            copying.add_done_callback(lambda task: task.cancelled() or task.exception())
        if copying and len(leased) < len(found):
            await asyncio.wait([copying], timeout=PATIENCE_SECONDS)
        if error and not leased and settling.held(self._redelivered):
            raise error
        return leased

    async def _store_the_redelivered(self) -> None:
        """They stay held until this works, since each further delivery would count."""
        while self._redelivered:
            await self._put_in_front(self._redelivered.copy())
            self._redelivered = settling.held(self._redelivered)
        self._copying = None

    async def _put_in_front(self, envelopes: list[Envelope]) -> None:
        role = "" if self._again in self._failing else AGAIN
        await settling.move(self._writer, envelopes, self._channel, role)

    async def finish(self) -> None:
        """Before the connections close, so that the close costs no message a try."""
        self._witness.cancel()
        for source in self._sources:
            unleased = await source.finish()
            await self._put_in_front([each for each in unleased if not each.receipt.is_redelivered])
            counted = [each for each in unleased if each.receipt.is_counted_by_the_broker]
            await self._count_attempts(settling.held(counted), flags_are_deaths=True)
        if self._copying:
            await self._copying
        if self._is_past_the_restart() and all(each.has_settled_all for each in self._backlogs):
            await self._witness.erase()

    def cancel(self) -> None:
        self._witness.cancel()
        if self._copying:
            self._copying.cancel()
