"""Makes durable exchanges and queues, once for each connection."""

import asyncio
import logging
import os

from aiormq.exceptions import AMQPChannelError, ChannelNotFoundEntity, ChannelPreconditionFailed

from .connection import BrokerConnection

#: Left to itself, the broker writes the name of a new quorum queue to disk after three seconds.
WRITE_DELAY_SECONDS = 4

# Only these words mean that it exists, with other arguments. It is then used as it is.
_EXISTS = "inequivalent arg"
_SCRATCH_ARGUMENTS = {"x-queue-type": "quorum", "x-expires": 60_000}
_logger = logging.getLogger("batchsender")


async def declare_exchange(connection: BrokerConnection, name: str) -> None:
    if name in connection.declared:
        return
    async with connection.borrow_channel() as borrowed:
        try:
            await borrowed.channel.exchange_declare(name, exchange_type="topic", durable=True)
        except ChannelPreconditionFailed as error:
            if _EXISTS not in str(error):
                raise
    connection.declared.add(name)


async def declare_queue(
    connection: BrokerConnection, name: str, queue_type: str | None = None
) -> None:
    if name in connection.declared:
        return
    if queue_type == "quorum":
        async with connection.making_a_queue:
            if name in connection.declared:
                return
            # To save waits for every node, so a failover must not do it for an old queue.
            is_new = not await _exists(connection, name)
            await _make_queue(connection, name, queue_type)
            if is_new:
                await save_quorum_queues(connection, name)
    else:
        await _make_queue(connection, name, queue_type)
    connection.declared.add(name)


async def _exists(connection: BrokerConnection, queue: str) -> bool:
    async with connection.borrow_channel() as borrowed:
        try:
            await borrowed.channel.queue_declare(queue, passive=True)
        except ChannelNotFoundEntity:
            return False
    return True


async def _make_queue(connection: BrokerConnection, name: str, queue_type: str | None) -> None:
    arguments = {"x-queue-type": queue_type} if queue_type else {}
    async with connection.borrow_channel() as borrowed:
        try:
            await borrowed.channel.queue_declare(name, durable=True, arguments=arguments)
        except ChannelPreconditionFailed as error:
            if _EXISTS not in str(error):
                raise
            if queue_type and f"{_EXISTS} 'x-queue-type'" in str(error):
                _logger.warning(
                    "RabbitMQ queue %r exists and is no %s queue; it is used as it is, "
                    "since only deleting it can change its type",
                    name,
                    queue_type,
                )


async def save_quorum_queues(connection: BrokerConnection, beside: str) -> None:
    """Return when the quorum queues that are declared so far would survive a crash.

    The broker keeps the name of its newest quorum queue in a write cache. If it is killed then, it
    loses the queue with its confirmed messages. Making another quorum queue empties that cache.
    """
    # The names are few, because the broker keeps each one in memory until it restarts.
    scratch = f"{beside}.batchsender.sync.{os.urandom(1).hex()}"
    async with connection.borrow_channel() as borrowed:
        try:
            await borrowed.channel.queue_declare(
                scratch, durable=True, arguments=_SCRATCH_ARGUMENTS
            )
            await borrowed.channel.queue_delete(scratch)
        except AMQPChannelError:  # The user may not make that queue, or there are too many.
            await asyncio.sleep(WRITE_DELAY_SECONDS)
