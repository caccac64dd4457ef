"""A channel is the queue of its name. A lease is a delivery that is not yet acknowledged."""

import asyncio
import time
from copy import copy
from itertools import count
from ssl import SSLContext
from typing import Any, Self

from ...._core.errors import ConfigurationError, InvalidMessage
from ...._core.settings import MIB
from ....handlers.rabbitmq.address import parse_urls
from ....handlers.rabbitmq.connection import BrokerConnection
from ....handlers.rabbitmq.connector import Connector
from ....handlers.rabbitmq.content import DEFAULT_FRAME_MAX, check_headers
from ....handlers.rabbitmq.routing import broken_rule
from ...driver import Driver, Length, Refusal, State
from ...envelope import Envelope
from ...errors import Unsupported
from . import marks, settling
from .consumer import Consumer
from .failed import FailedQueue
from .layout import AGAIN, FAILED, HIGH, INFIX, LOW, WAIT, as_message, is_reserved
from .reader import ReadingLink
from .topology import size_of
from .writer import AmqpWriter, check_room

LONGEST_NAME = 100  # which leaves room for the names of the queues that serve it
#: Each takes four AMQP channels, and by default a connection may have 2,047.
CHANNELS_PER_CONNECTION = 400
GOODBYE_SECONDS = 2.0


class AmqpDriver(Driver):
    def __init__(
        self, url: str, *, max_message_bytes: int = 16 * MIB, ssl_context: SSLContext | None = None
    ) -> None:
        if type(max_message_bytes) is not int or max_message_bytes < 4096:
            raise ConfigurationError(f"{max_message_bytes=} is not valid; use 4096 or more")
        self.max_envelope_bytes = max_message_bytes
        self.max_batch_bytes = max(self.max_batch_bytes, max_message_bytes)
        self._urls = parse_urls(url, ssl_context)
        self._ssl_context = ssl_context
        self._start_afresh()

    def for_a_loop(self) -> Self:
        driver = copy(self)
        driver._start_afresh()
        return driver

    def _start_afresh(self) -> None:
        self._writer = AmqpWriter(self._urls, self._ssl_context)
        self._reading: list[Connector[ReadingLink]] = []
        self._shared = self._new_connector()  # by the newest consumers
        # To ask for a missing queue closes an AMQP channel, which can take its connection along.
        self._declaring = Connector(BrokerConnection, self._urls, self._ssl_context)
        self._inboxes: dict[str, marks.Inbox] = {}
        self._consumers: dict[str, Consumer] = {}

    def check_channel(self, channel: str) -> None:
        rule = broken_rule(channel, "", declares=True)
        if len(channel) > LONGEST_NAME:
            rule = f"use at most {LONGEST_NAME} characters, the prefix included"
        elif channel.startswith("amq.") or INFIX in channel:
            rule = f"names that begin with 'amq.' or have {INFIX!r} in them are reserved"
        if rule:
            raise InvalidMessage(f"channel {channel!r} is no name for a RabbitMQ queue; {rule}")

    def check(self, envelope: Envelope) -> None:
        if envelope.headers:
            check_headers(envelope.headers, DEFAULT_FRAME_MAX)
            for name in filter(is_reserved, envelope.headers):
                raise InvalidMessage(
                    f"the queue or the broker sets the header {name!r}; use another name"
                )
        if envelope.headers or envelope.key:
            check_room(as_message(envelope), DEFAULT_FRAME_MAX)

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        if failed:
            return await self._writer.store(channel, FAILED, envelopes)
        now = time.time()
        later = {each: each.due_at for each in envelopes if each.due_at and each.due_at > now}
        refusals = await self._writer.store_later(channel, later)
        return refusals + await self._writer.store_pending(
            channel, [each for each in envelopes if each not in later]
        )

    # Consuming.

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        consumer = self._consumers.get(channel) or self._new_consumer(channel)
        return await consumer.lease(count, self.max_batch_bytes, seconds)

    def _new_consumer(self, channel: str) -> Consumer:
        consumer = self._consumers[channel] = Consumer(
            channel, self._shared, self._new_connector, self._declaring, self._writer
        )
        if len(self._consumers) % CHANNELS_PER_CONNECTION == 0:
            self._shared = self._new_connector()
        return consumer

    def _new_connector(self) -> Connector[ReadingLink]:
        self._reading.append(Connector(ReadingLink, self._urls, self._ssl_context))
        return self._reading[-1]

    async def extend(
        self, channel: str, envelopes: list[Envelope], seconds: float
    ) -> list[Envelope]:
        if settling.hold(envelopes, seconds) and channel in self._consumers:
            self._consumers[channel].note_a_renewal()
        return [each for each in envelopes if not each.receipt.is_held]

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await settling.acknowledge(envelopes)

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        if delay:
            held = settling.hold(envelopes)
            due_at = dict.fromkeys(held, time.time() + delay)
            await settling.leave(held, await self._writer.store_later(channel, due_at))
        else:
            await settling.make_pending(self._writer, envelopes, channel)

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        await settling.move(self._writer, envelopes, channel, FAILED)

    # Looking after it.

    async def exists(self) -> bool:
        """A virtual host is all that it needs, and a connection to a missing one raises."""
        await self._declaring.connection()
        return True

    async def channels(self) -> list[str]:
        raise Unsupported(
            "RabbitMQ cannot list its queues over AMQP; name the channels, "
            "as in add_message_handler(handler, 'orders')"
        )

    async def length(self, channel: str) -> Length:
        link = await self._declaring.connection()
        pending = 0
        for rung in count():
            if (waiting := await size_of(link, f"{channel}{WAIT}{rung}")) is None:
                break
            pending += waiting
        for role in HIGH, "", LOW, AGAIN:
            pending += await size_of(link, channel + role) or 0
        return Length(pending, None, await size_of(link, channel + FAILED) or 0)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        shown: list[Envelope] = []
        position = 0
        room = self.max_batch_bytes

        async def show(found: list[Envelope]) -> bool:
            nonlocal position, room
            for each in found:
                if start <= position < stop and room > 0:
                    shown.append(each)
                    room -= len(each.body)
                position += 1
            return position < stop and room > 0

        await (await self._failed(channel, state)).visit(show, stop)
        return shown

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        match = None

        async def search(found: list[Envelope]) -> bool:
            nonlocal match
            match = next((each for each in found if each.id == id), None)
            return match is None

        await (await self._failed(channel, state)).visit(search)
        return match

    async def delete(self, channel: str, state: State, id: str) -> int:
        deleted = 0

        async def delete_copies(found: list[Envelope]) -> bool:
            nonlocal deleted
            copies = [each for each in found if each.id == id]
            await settling.acknowledge(copies)
            deleted += len(copies)
            return True

        await (await self._failed(channel, state)).visit(delete_copies)
        return deleted

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        wanted = set(ids or ())
        retried: list[str] = []

        async def retry_the_wanted(found: list[Envelope]) -> bool:
            chosen = [each for each in found if ids is None or each.id in wanted]
            del chosen[limit - len(retried) :]
            for each in chosen:
                each.attempts, each.due_at, each.expires_at = 0, None, None
                each.failed_at = None
            await settling.make_pending(self._writer, chosen, channel)
            retried.extend(each.id for each in chosen)
            return len(retried) < limit

        failed = await self._failed(channel, "failed")
        if ids is None:
            await failed.take_the_oldest(limit, retry_the_wanted)
        else:
            await failed.visit(retry_the_wanted)
        return retried

    async def _failed(self, channel: str, state: State) -> FailedQueue:
        if state != "failed":
            raise Unsupported(
                "RabbitMQ cannot reach a message without delivering it, which would cost a waiting "
                "one a try; only failed messages can be seen or deleted, and length counts the rest"
            )
        reading = await self._reading[0].connection()
        declaring = await self._declaring.connection()
        return FailedQueue(channel, reading, declaring, self._writer, self.max_batch_bytes)

    async def purge_failed(self, channel: str, limit: int) -> int:
        async with (await self._declaring.connection()).borrow_channel() as publisher:
            return int((await publisher.channel.queue_purge(channel + FAILED)).message_count)

    async def set_mark(self, name: str, value: str) -> None:
        await self._writer.announce(name + marks.EXCHANGE, value)

    async def get_mark(self, name: str) -> str | None:
        if name not in self._inboxes:
            self._inboxes[name] = marks.Inbox(name)
        return await self._inboxes[name].latest(await self._reading[0].connection())

    async def has_mark(self, name: str) -> bool:
        return await marks.has_an_exchange(await self._declaring.connection(), name)

    def drop_connections(self) -> None:
        """Leases die with their connection, so that one stays open until they are settled."""
        for connector in self._connectors():
            connector.retire()

    def _connectors(self) -> list[Connector[Any]]:
        return [*self._reading, self._declaring, self._writer.connector]

    async def aclose(self) -> None:
        farewells = [consumer.finish() for consumer in self._consumers.values()]
        farewells += [inbox.remove() for inbox in self._inboxes.values()]
        try:
            async with asyncio.timeout(GOODBYE_SECONDS):
                await asyncio.gather(*farewells, return_exceptions=True)
        finally:
            for consumer in self._consumers.values():
                consumer.cancel()
            await asyncio.gather(*(connector.aclose() for connector in self._connectors()))
