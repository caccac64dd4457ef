"""Makes the queues that serve a channel, and asks the broker about them."""

from contextlib import suppress
from typing import Any, Literal

from aiormq.exceptions import AMQPChannelError, ChannelNotFoundEntity, ChannelPreconditionFailed

from ....handlers.rabbitmq.connection import BrokerConnection
from ....handlers.rabbitmq.declaring import declare_queue, save_quorum_queues
from .layout import AGAIN, FAILED, HIGH, HIGHEST_LEVEL, LOW, WITNESS

_WITNESS_ARGUMENTS = {"x-queue-type": "classic", "x-max-length": 1}


async def size_of(link: BrokerConnection, queue: str) -> int | None:
    """How many messages are ready in the queue, or None if there is no such queue."""
    async with link.borrow_channel() as borrowed:
        try:
            return int((await borrowed.channel.queue_declare(queue, passive=True)).message_count)
        except ChannelNotFoundEntity as error:
            if "no queue" not in str(error):  # The same code means that the queue's node is down.
                raise
    return None


async def type_of(link: BrokerConnection, queue: str) -> Literal["classic", "quorum", "unknown"]:
    """For a queue that exists. Only the answer to a declaration shows its type.

    A refusal names one argument that differs, so a queue with others of its own is unknown.
    """
    arguments = {"x-queue-type": "quorum"}
    async with link.borrow_channel() as borrowed:
        try:
            await borrowed.channel.queue_declare(queue, durable=True, arguments=arguments)
        except ChannelPreconditionFailed as error:
            return "classic" if "inequivalent arg 'x-queue-type'" in str(error) else "unknown"
    return "quorum"


async def ensure(link: BrokerConnection, channel: str, role: str = "") -> None:
    """Make the channel's queue for that role, unless it exists. No role means its main queue."""
    if channel + role in link.declared:
        return
    if await size_of(link, channel + role) is None:
        await _make(link, channel, role)
    link.declared.add(channel + role)


async def _make(link: BrokerConnection, channel: str, role: str) -> None:
    if role == WITNESS:
        await _declare(link, channel + role, _WITNESS_ARGUMENTS)
    elif role:
        await _make_a_helper(link, channel, role)
    else:
        await declare_queue(link, channel)
        if await type_of(link, channel) == "quorum":  # That is the virtual host's default.
            await save_quorum_queues(link, channel)
        # One connection puts both on the same node. A user who only publishes may be refused this.
        with suppress(AMQPChannelError):
            await _make(link, channel, WITNESS)


async def _make_a_helper(link: BrokerConnection, channel: str, role: str) -> None:
    """A message must be as safe here as in the main queue, which may be replicated."""
    await ensure(link, channel)
    if await type_of(link, channel) != "classic":
        await declare_queue(link, channel + role, "quorum")
        if role == AGAIN:  # A worker of an older version would make a classic one.
            await ensure(link, channel, FAILED)
    elif role in (HIGH, LOW):
        arguments = {"x-queue-type": "classic", "x-max-priority": HIGHEST_LEVEL}
        await _declare(link, channel + role, arguments)
    else:
        await declare_queue(link, channel + role)


async def _declare(link: BrokerConnection, queue: str, arguments: dict[str, Any]) -> None:
    async with link.borrow_channel() as borrowed:
        await borrowed.channel.queue_declare(queue, durable=True, arguments=arguments)
