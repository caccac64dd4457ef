"""Publishes a batch, and reads what the broker's answers mean for each message."""

import re
from itertools import groupby

import msgspec
from aiormq.exceptions import (
    ChannelPreconditionFailed,
    ConnectionFrameError,
    ConnectionInternalError,
    ConnectionSyntaxError,
)

from ... import Message
from ...toolkit import describe
from . import wire
from .connection import BrokerConnection
from .content import DEFAULT_FRAME_MAX
from .returns import find_returned

_BAD_MESSAGE_ERRORS = (
    ChannelPreconditionFailed,
    ConnectionFrameError,
    ConnectionInternalError,
    ConnectionSyntaxError,
)
# The broker does not announce its size limit, and its code 406 has other causes too. Only the text
# that closes the channel says that a message was too large, and what the limit is.
_SIZE_LIMIT = re.compile(r"larger than (?:configured )?max size (\d+)")
# The broker cuts this text short at 255 bytes.
_FORBIDDEN_KEY = re.compile(r"access to topic '(.*?)(?:(' in exchange ')|\.\.\.$)", re.DOTALL)


async def publish(connection: BrokerConnection, batch: wire.Batch) -> list[Message]:
    """Mark each message that the broker has not taken.

    Return those of them that it turned away for their routing key, and not for trouble of its own.
    """
    try:
        async with connection.borrow_channel() as channel:
            if channel.frame_max < DEFAULT_FRAME_MAX:
                _reject_large_headers(batch, channel.frame_max)
            answers = await channel.publish(batch)
    except Exception as error:
        raise connection.blame(error) from None
    taken = answers.states.count(wire.ACKED) - len(answers.returns)
    if taken > 0:
        connection.note_success()
    elif isinstance(batch.routing_key, str) or not answers.returns:
        # One unroutable key among many is no reason to make the others wait for a new connection.
        connection.note_failure()
    if taken == len(batch.messages):
        return []
    turned_away, bystanders = _mark_failures(batch, answers)
    for message in batch.messages:
        if message.verdict:  # Someone may have deleted its queue or exchange.
            connection.declared.discard(batch.exchange or batch.key_of(message))
    # The broker names one forbidden key and closes the channel. If the rest were retried beside
    # that key or another like it, they would never get through.
    for _, run in groupby(bystanders, batch.key_of):
        turned_away += await publish(connection, msgspec.structs.replace(batch, messages=list(run)))
    return turned_away


def _mark_failures(batch: wire.Batch, answers: wire.Answers) -> tuple[list[Message], list[Message]]:
    """Return those that were turned away, and the unmarked ones that a forbidden key cut off."""
    cause = describe(answers.closed_by) if answers.closed_by else "the connection was lost"
    size_limit = _SIZE_LIMIT.search(cause)
    if isinstance(answers.closed_by, _BAD_MESSAGE_ERRORS) and not size_limit:
        raise answers.closed_by  # One message may be the cause, and bisection will find it.
    forbidden = _find_forbidden(batch, cause)
    returned = find_returned(batch, answers.returns)
    turned_away = []
    bystanders = []
    for message, state in zip(batch.messages, answers.states, strict=True):
        if size_limit and len(message.payload) > int(size_limit[1]):
            message.reject(f"larger than RabbitMQ's limit of {size_limit[1]} bytes")
        elif message in forbidden:
            turned_away.append(message.defer(f"RabbitMQ forbids its routing key: {cause}"))
        elif state == wire.UNCONFIRMED and forbidden:
            bystanders.append(message)
        elif state == wire.UNCONFIRMED:
            message.defer(f"RabbitMQ did not confirm it, outcome unknown: {cause}")
        elif state == wire.NACKED:
            message.defer("RabbitMQ refused it with a nack; its queue may be full")
            turned_away.append(message)
        elif message in returned:
            message.defer(
                f"unroutable: no queue is bound to exchange {batch.exchange!r} for routing key "
                f"{batch.key_of(message)!r}; declare or bind one"
            )
            turned_away.append(message)
    return turned_away, bystanders


def _find_forbidden(batch: wire.Batch, cause: str) -> set[Message]:
    """The messages whose routing key the broker has named, for lack of a topic permission."""
    if (found := _FORBIDDEN_KEY.search(cause)) is None:
        return set()
    key, is_whole = found.groups()
    matches = str.__eq__ if is_whole else str.startswith
    return {message for message in batch.messages if matches(batch.key_of(message), key)}


def _reject_large_headers(batch: wire.Batch, frame_max: int) -> None:
    """Take out the messages whose headers exceed this broker's frame size.

    `enqueue` can check only against the default size.
    """
    most = frame_max - wire.FRAME_OVERHEAD - wire.HEADER_BYTES
    for message in batch.messages:
        if (size := len(batch.properties_of(message))) > most:
            message.reject(
                f"the headers have {size:,} bytes and RabbitMQ takes at most {most:,}; "
                "move them to the payload"
            )
    batch.messages = [message for message in batch.messages if message.verdict is None]
