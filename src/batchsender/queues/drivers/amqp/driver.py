"""A channel is the queue of its name. A lease is a delivery that is not yet acknowledged.

A stored message cannot change, so each change publishes a copy, and then acknowledges the original.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from copy import copy
from itertools import count
from math import inf
from ssl import SSLContext
from typing import Self

from aiormq.exceptions import ChannelNotFoundEntity

from ...._core.errors import ConfigurationError, DestinationError, InvalidMessage
from ...._core.settings import MIB
from ....handlers.rabbitmq import RabbitMQHandler
from ....handlers.rabbitmq.address import parse_urls
from ....handlers.rabbitmq.connector import Connector
from ....handlers.rabbitmq.content import DEFAULT_FRAME_MAX, check_headers
from ....handlers.rabbitmq.routing import broken_rule
from ...connection import CALL_SECONDS
from ...driver import Driver, Length, Refusal, State
from ...envelope import ABANDONED, Envelope
from ...errors import Unsupported
from . import marks
from .layout import AGAIN, FAILED, INFIX, WAIT, as_message, is_reserved
from .reader import Reader, ReadingLink
from .writer import AmqpWriter, check_room

LONGEST_NAME = 100  # which leaves room for the names of the queues that serve it
MOST_SEARCHED = 20_000  # for an id, since the search must end within a call's time
RETRY_STEP = 200
PATIENCE_SECONDS = 1.0  # with a broker that may be blocking publishers, for work that can wait


class AmqpDriver(Driver):
    has_priority = False
    max_batch_bytes = RabbitMQHandler.max_batch_bytes

    def __init__(
        self, url: str, *, max_message_bytes: int = 16 * MIB, ssl_context: SSLContext | None = None
    ) -> None:
        if type(max_message_bytes) is not int or max_message_bytes < 4096:
            raise ConfigurationError(f"{max_message_bytes=} is not valid; use 4096 or more")
        self.max_envelope_bytes = max_message_bytes
        self._urls = parse_urls(url, ssl_context)
        self._ssl_context = ssl_context
        self._start_afresh()

    def for_a_loop(self) -> Self:
        driver = copy(self)
        driver._start_afresh()
        return driver

    def _start_afresh(self) -> None:
        self._writer = AmqpWriter(self._urls, self._ssl_context)
        self._reading = Connector(ReadingLink, self._urls, self._ssl_context)
        # To ask for a missing queue closes an AMQP channel, which can take its connection along.
        self._counting = Connector(ReadingLink, self._urls, self._ssl_context)
        self._inboxes: dict[str, marks.Inbox] = {}
        self._abandoned: defaultdict[str, list[Envelope]] = defaultdict(list)
        self._recounts: dict[str, asyncio.Task[None]] = {}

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
                raise InvalidMessage(f"the queue uses the header {name!r}; use another name")
        if envelope.headers or envelope.key:
            check_room(as_message(envelope), DEFAULT_FRAME_MAX)

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        if failed:
            return await self._writer.store(channel + FAILED, envelopes)
        now = time.time()
        later = {each: each.due_at for each in envelopes if each.due_at and each.due_at > now}
        refusals = await self._writer.store_later(channel, later)
        return refusals + await self._writer.store(
            channel, [each for each in envelopes if each not in later]
        )

    # Consuming.

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        link = await self._reading.connection()
        reader = await link.reader(channel, channel + AGAIN, channel + FAILED)
        while True:
            found = await reader.take(channel + AGAIN, count, seconds)
            found = found or await reader.take(channel, count, seconds)
            link.note_success()
            leased = await self._count_attempts(channel, found)
            if leased or not found:
                return leased

    async def _count_attempts(self, channel: str, found: list[Envelope]) -> list[Envelope]:
        """Return those that may be leased now.

        A redelivered message does not say how often it came before. So it is stored again first,
        with its lost attempt written down, and that copy is leased. Nor can any copy then be
        delivered often enough to reach the delivery limit of a quorum queue.
        """
        recount = self._recounts.get(channel)
        error = recount.exception() if recount and recount.done() else None
        # Where nothing can be published, work must go on: it may be what frees the broker's memory.
        cannot_write = error or self._writer.connector.why_blocked
        leased, abandoned = [], self._abandoned[channel]
        for envelope in found:
            receipt = envelope.receipt
            if receipt.is_redelivered and not envelope.damage:
                envelope.attempts, envelope.last_error = envelope.attempts + 1, ABANDONED
                if receipt.is_counted_by_the_broker or not cannot_write:
                    _hold([envelope], inf)
                    abandoned.append(envelope)
                    continue
            envelope.attempts += 1
            leased.append(envelope)
        if abandoned and (recount is None or recount.done()):
            recount = self._recounts[channel] = asyncio.create_task(self._recount(channel))
            recount.add_done_callback(lambda task: task.cancelled() or task.exception())
        if recount and len(leased) < len(found):
            await asyncio.wait([recount], timeout=PATIENCE_SECONDS)
        if error and not leased and _held(abandoned):
            raise error
        return leased

    async def _recount(self, channel: str) -> None:
        """They stay held until this works, since each further delivery would count."""
        abandoned = self._abandoned[channel]
        while abandoned:
            await self._move(abandoned[: self.max_batch_messages], channel + AGAIN)
            abandoned[:] = _held(abandoned)

    async def extend(self, channel: str, envelopes: list[Envelope], seconds: float) -> None:
        _hold(envelopes, seconds)
        for reader in {each.receipt.reader for each in envelopes}:
            if reader.why_closed and "timed out" in reader.why_closed:
                raise DestinationError(
                    f"the lease outlasted the broker's consumer_timeout; {reader.why_closed}"
                )

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await _acknowledge(envelopes)

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        if delay:
            held = _hold(envelopes, CALL_SECONDS)
            due_at = dict.fromkeys(held, time.time() + delay)
            await _leave(held, await self._writer.store_later(channel, due_at))
        else:
            await self._make_pending(channel, envelopes)

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._move(envelopes, channel + FAILED)

    async def _make_pending(self, channel: str, envelopes: list[Envelope]) -> None:
        held = _hold(envelopes, CALL_SECONDS)
        # The queue may have a length limit, and have filled up since they left it.
        refused = [refusal.envelope for refusal in await self._writer.store(channel, held)]
        await _leave(held, await self._writer.store(channel + AGAIN, refused))

    async def _move(self, envelopes: list[Envelope], queue: str) -> None:
        held = _hold(envelopes, CALL_SECONDS)
        await _leave(held, await self._writer.store(queue, held))

    # Looking after it.

    async def channels(self) -> list[str]:
        raise Unsupported(
            "RabbitMQ cannot list its queues over AMQP; name the channels, "
            "as in add_message_handler(handler, 'orders') or --channel orders"
        )

    async def length(self, channel: str) -> Length:
        pending = 0
        for rung in count():
            if (waiting := await self._size(f"{channel}{WAIT}{rung}")) is None:
                break
            pending += waiting
        for queue in channel, channel + AGAIN:
            pending += await self._size(queue) or 0
        return Length(pending, None, await self._size(channel + FAILED) or 0)

    async def _size(self, queue: str) -> int | None:
        async with (await self._counting.connection()).borrow_channel() as publisher:
            with suppress(ChannelNotFoundEntity):
                return int(
                    (await publisher.channel.queue_declare(queue, passive=True)).message_count
                )
        return None

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        raise Unsupported(
            "RabbitMQ cannot show a message without delivering it, and a quorum queue deletes one "
            "that is delivered too often; use length to count them, and retry to replay the failed"
        )

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        """To find ids, each failed message goes once round to the back, which keeps their order."""
        queue, wanted = channel + FAILED, set(ids or ())
        unseen = limit if ids is None else await self._size(queue) or 0
        if unseen > MOST_SEARCHED:
            raise Unsupported(
                f"RabbitMQ cannot look up an id, and more than {MOST_SEARCHED:,} failed messages "
                "are too many to go through; retry them without ids"
            )
        reader = await (await self._reading.connection()).reader(queue)
        retried: list[str] = []
        while found := await reader.take(queue, min(unseen, RETRY_STEP), CALL_SECONDS):
            unseen -= len(found)
            chosen = [each for each in found if ids is None or each.id in wanted]
            del chosen[limit - len(retried) :]
            for each in chosen:
                each.attempts, each.due_at, each.expires_at = 0, None, None
            await self._make_pending(channel, chosen)
            await self._move(found, queue)  # those that are still held
            if reader.why_closed:
                raise DestinationError(reader.why_closed)
            retried += [each.id for each in chosen]
        return retried

    async def purge_failed(self, channel: str, limit: int) -> int:
        async with (await self._counting.connection()).borrow_channel() as publisher:
            return int((await publisher.channel.queue_purge(channel + FAILED)).message_count)

    async def set_mark(self, name: str, value: str) -> None:
        await self._writer.announce(name + marks.EXCHANGE, value)

    async def get_mark(self, name: str) -> str | None:
        if name not in self._inboxes:
            self._inboxes[name] = marks.Inbox(name)
        return await self._inboxes[name].latest(await self._reading.connection())

    async def aclose(self) -> None:
        for recount in self._recounts.values():
            recount.cancel()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                for inbox in self._inboxes.values():
                    await inbox.remove()
        finally:
            lines = self._reading, self._counting, self._writer.connector
            await asyncio.gather(*(line.aclose() for line in lines))


def _held(envelopes: list[Envelope]) -> list[Envelope]:
    return [each for each in envelopes if each.receipt.is_held]


def _by_reader(envelopes: list[Envelope]) -> dict[Reader, list[int]]:
    tags = defaultdict(list)
    for each in _held(envelopes):
        tags[each.receipt.reader].append(each.receipt.tag)
    return tags


def _hold(envelopes: list[Envelope], seconds: float) -> list[Envelope]:
    """Return those whose lease has not ended."""
    for reader, tags in _by_reader(envelopes).items():
        reader.hold(tags, seconds)
    return _held(envelopes)


async def _acknowledge(envelopes: list[Envelope]) -> None:
    for reader, tags in _by_reader(envelopes).items():
        await reader.acknowledge(tags)


async def _leave(envelopes: list[Envelope], refusals: list[Refusal]) -> None:
    """Acknowledge those whose copy is stored."""
    refused = {refusal.envelope for refusal in refusals}
    await _acknowledge([each for each in envelopes if each not in refused])
    if refusals:
        raise DestinationError(refusals[0].reason)
