"""Stores envelopes, at once or by way of a ladder of delays.

RabbitMQ expires only the head of a queue, so each rung of the ladder is a queue with one fixed time
to live: 1, 1, 2, 4, 8... ticks. A message stays on rung 0 and on those that its headers name, which
add up to its delay. The broker moves it down by itself, and from rung 0 to its channel's queue.
A message with a priority skips rung 0, whose exchange leads it to the high or the low queue.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from ssl import SSLContext

from yarl import URL

from ...._core.errors import DestinationError, InvalidMessage
from ...._core.message import Message
from ....handlers.rabbitmq.connection import BrokerConnection
from ....handlers.rabbitmq.connector import Connector
from ....handlers.rabbitmq.content import check_headers
from ....handlers.rabbitmq.declaring import declare_exchange, save_quorum_queues
from ....handlers.rabbitmq.publisher import publish
from ....handlers.rabbitmq.wire import Batch
from ...delivery import LONGEST_SECONDS
from ...driver import Refusal
from ...envelope import Envelope
from .layout import INFIX, WAIT, WAIT_HEADER, as_message, as_wrapped_message, role_for
from .topology import ensure

TICK_MILLISECONDS = 100

_NO_PROPERTIES = bytes(2)  # which makes a message transient


class AmqpWriter:
    """Owns the connection that publishes. To store returns the envelopes that are not stored.

    Headers go as they are, so those of `properties()` reach the handler that a worker feeds.
    """

    def __init__(self, urls: list[URL], ssl_context: SSLContext | None) -> None:
        self.connector = Connector(BrokerConnection, urls, ssl_context)

    async def store(self, channel: str, role: str, envelopes: list[Envelope]) -> list[Refusal]:
        if not envelopes:
            return []
        link = await self.connector.connection()
        with link.blaming_the_broker():
            await ensure(link, channel, role)
            messages = await _messages_for(link, envelopes)
        await publish(link, Batch(messages, "", channel + role))
        return _refusals(envelopes, messages)

    async def store_pending(self, channel: str, envelopes: list[Envelope]) -> list[Refusal]:
        refusals = []
        for role, group in _by_role(envelopes).items():
            refusals += await self.store(channel, role, group)
        return refusals

    async def store_later(self, channel: str, due_at: dict[Envelope, float]) -> list[Refusal]:
        if not due_at:
            return []
        height = max(map(_rungs_for, due_at, due_at.values())).bit_length()
        link = await self.connector.connection()
        with link.blaming_the_broker():
            await _build_ladder(link, channel, height)
            for role in filter(None, _by_role(due_at)):
                await _build_an_exit(link, channel, role)
            messages = await _messages_for(link, list(due_at))
        for message, (envelope, moment) in zip(messages, due_at.items(), strict=True):
            rungs = _rungs_for(envelope, moment)
            stops = {f"{WAIT_HEADER}{rung}": True for rung in range(height) if rungs >> rung & 1}
            if envelope.priority:
                stops[_exit_header(role_for(envelope.priority))] = True
            message.headers = {**(message.headers or {}), **stops}
        await publish(link, Batch(messages, f"{channel}{WAIT}{height - 1}", ""))
        return _refusals(list(due_at), messages)

    async def store_a_transient(self, channel: str, role: str) -> None:
        """An empty message that a restart of the broker erases."""
        message = as_message(Envelope(id="", body=b""))
        link = await self.connector.connection()
        await ensure(link, channel, role)
        await publish(link, Batch([message], "", channel + role, True, {message: _NO_PROPERTIES}))
        if message.last_error:
            raise DestinationError(message.last_error)

    async def announce(self, exchange: str, text: str) -> None:
        """To whichever queues are bound to the exchange, which may be none."""
        message = as_message(Envelope(id=text, body=b""))
        link = await self.connector.connection()
        with link.blaming_the_broker():
            await declare_exchange(link, exchange)
        # A queue whose node is down brings a nack, though every other queue has the message.
        was_nacked = await publish(link, Batch([message], exchange, "", mandatory=False))
        if message.last_error and not was_nacked:
            raise DestinationError(message.last_error)


def _by_role(envelopes: Iterable[Envelope]) -> dict[str, list[Envelope]]:
    groups = defaultdict(list)
    for each in envelopes:
        groups[role_for(each.priority)].append(each)
    return groups


async def _messages_for(link: BrokerConnection, envelopes: list[Envelope]) -> list[Message]:
    messages = list(map(as_message, envelopes))
    if any(each.receipt and each.headers for each in envelopes):
        async with link.borrow_channel() as publisher:
            frame_max = publisher.frame_max
        for position, envelope in enumerate(envelopes):
            try:
                check_room(messages[position], frame_max)
            except InvalidMessage:
                messages[position] = as_wrapped_message(envelope)
    return messages


async def _build_ladder(link: BrokerConnection, queue: str, height: int) -> None:
    """From the bottom, so that whatever is there is whole."""
    await ensure(link, queue)
    made = []
    for rung in range(height):
        name, below = f"{queue}{WAIT}{rung}", f"{queue}{WAIT}{rung - 1}" if rung else ""
        if name in link.declared:
            continue
        async with link.borrow_channel() as publisher:
            await publisher.channel.exchange_declare(
                name,
                exchange_type="headers",
                durable=True,
                arguments={"alternate-exchange": below} if below else {},
            )
            await publisher.channel.queue_declare(
                name,
                durable=True,
                arguments={
                    "x-message-ttl": TICK_MILLISECONDS << max(0, rung - 1),
                    "x-dead-letter-exchange": below,
                    "x-dead-letter-routing-key": queue,
                    # Only with these three does it keep a message until the next queue has it.
                    "x-queue-type": "quorum",
                    "x-dead-letter-strategy": "at-least-once",
                    "x-overflow": "reject-publish",
                },
            )
            await publisher.channel.queue_bind(
                name, name, arguments={"x-match": "all", f"{WAIT_HEADER}{rung}": True}
            )
        made.append(name)
    if made:
        await save_quorum_queues(link, queue)
        link.declared.update(made)


async def _build_an_exit(link: BrokerConnection, channel: str, role: str) -> None:
    """From the bottom of the ladder to the high or the low queue. Either may have been deleted."""
    link.declared.discard(channel + role)
    await ensure(link, channel, role)
    async with link.borrow_channel() as publisher:
        arguments = {"x-match": "all", _exit_header(role): True}
        await publisher.channel.queue_bind(channel + role, f"{channel}{WAIT}0", arguments=arguments)


def _exit_header(role: str) -> str:
    return WAIT_HEADER + role.removeprefix(INFIX)


def check_room(message: Message, frame_max: int) -> None:
    """An eighth of the frame stays free, for the notes that each rung adds."""
    if message.headers:
        check_headers(message.headers, frame_max - frame_max // 8)


def _rungs_for(envelope: Envelope, due_at: float) -> int:
    """A bit for each rung to stay on."""
    ticks = math.ceil(min(due_at - time.time(), LONGEST_SECONDS) * 1000 / TICK_MILLISECONDS)
    return max(1, ticks) << 1 if envelope.priority else max(0, ticks - 1) << 1 | 1


def _refusals(envelopes: list[Envelope], messages: list[Message]) -> list[Refusal]:
    return [
        Refusal(envelope, message.last_error, message.verdict == "rejected")
        for envelope, message in zip(envelopes, messages, strict=True)
        if message.last_error
    ]
