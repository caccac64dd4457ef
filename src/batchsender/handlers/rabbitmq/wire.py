"""Publishes a whole batch in one write on aiormq's connection, and reads the broker's answers.

aiormq spends a task, two futures and several frame objects on each message. Here a message is a
few byte strings, and a batch has one future.
"""

# The private attributes that this module uses are aiormq's, never a message's.
# ruff: noqa: SLF001

import asyncio
import struct
from collections.abc import Iterable
from itertools import repeat
from typing import Any

import msgspec
from pamqp import commands
from pamqp.body import ContentBody

from ... import Message
from ...toolkit import BINARY, ids_of
from .content import ForeignFormat, encode_properties, encode_up_to_the_id

UNCONFIRMED, ACKED, NACKED = 0, 1, 2
FRAME_OVERHEAD = 8
#: What comes before the properties in a content header: the class, the weight and the body's size.
HEADER_BYTES = 12

_END = b"\xce"
_pack_frame = struct.Struct(">BHI").pack  # type, channel, size
_pack_publish = struct.Struct(">BHIHHHB").pack  # the same, class, method, ticket, a name's size
_pack_header = struct.Struct(">BHIHHQ").pack  # the same, class, weight, body size


class Batch(msgspec.Struct):
    """Messages for one exchange, and how to publish them."""

    messages: list[Message]
    exchange: str
    #: One for all of the messages, or one for each.
    routing_key: str | dict[Message, str]
    mandatory: bool = True
    #: Encoded, for the messages whose properties are not simply their format, headers and id.
    properties: dict[Message, bytes] = {}

    def key_of(self, message: Message) -> str:
        return self.routing_key if isinstance(self.routing_key, str) else self.routing_key[message]

    def properties_of(self, message: Message) -> bytes:
        return self.properties.get(message) or encode_properties(message, message.headers, {})


def encode_batch(batch: Batch, channel: int, frame_max: int) -> bytes:
    """The frames that publish each message, persistent."""
    messages = batch.messages
    most = frame_max - FRAME_OVERHEAD
    special = batch.properties
    parts: list[bytes] = []
    last_format = None
    usual: bytes | None = encode_up_to_the_id(BINARY)
    for message, message_id, publish in zip(
        messages, map(str.encode, ids_of(messages)), _encode_methods(batch, channel), strict=False
    ):
        if message.format is not last_format:
            last_format = message.format
            is_foreign = isinstance(last_format, ForeignFormat)
            usual = None if is_foreign else encode_up_to_the_id(last_format or BINARY)
        if usual is None or message.headers or (special and message in special):
            properties = batch.properties_of(message)
        else:
            properties = b"%b%c%b" % (usual, len(message_id), message_id)
        body = message.payload
        header = _pack_header(2, channel, HEADER_BYTES + len(properties), 60, 0, len(body))
        if 0 < len(body) <= most:
            parts += (
                publish,
                header,
                properties,
                _END,
                _pack_frame(3, channel, len(body)),
                body,
                _END,
            )
            continue
        parts += (publish, header, properties, _END)
        for start in range(0, len(body), most):
            piece = body[start : start + most]
            parts += (_pack_frame(3, channel, len(piece)), piece, _END)
    return b"".join(parts)


def _encode_methods(batch: Batch, channel: int) -> Iterable[bytes]:
    """The `basic.publish` frame of each message."""
    if isinstance(batch.routing_key, str):
        return repeat(_encode_publish(batch.exchange, batch.routing_key, batch.mandatory, channel))
    keys = list(map(batch.routing_key.__getitem__, batch.messages))
    frames = {
        key: _encode_publish(batch.exchange, key, batch.mandatory, channel) for key in set(keys)
    }
    return map(frames.__getitem__, keys)


def _encode_publish(exchange: str, routing_key: str, mandatory: bool, channel: int) -> bytes:
    name, key = exchange.encode(), routing_key.encode()
    start = _pack_publish(1, channel, 9 + len(name) + len(key), 60, 40, 0, len(name))
    return b"%b%b%c%b%c\xce" % (start, name, len(key), key, mandatory)


class Return(msgspec.Struct):
    """A message that the broker has sent back, because no queue takes it."""

    routing_key: str
    #: Its content header, and then the pieces of its body.
    frames: list[bytes] = []


class Answers:
    """Owns what the broker has said about one batch."""

    def __init__(self, count: int, first_tag: int) -> None:
        self.first_tag = first_tag
        #: UNCONFIRMED, ACKED or NACKED, for each message.
        self.states = bytearray(count)
        #: The broker acks these too.
        self.returns: list[Return] = []
        self.closed_by: BaseException | None = None
        self.complete = asyncio.Event()

    def confirm(self, tag: int, multiple: bool, state: int) -> None:
        end = tag - self.first_tag + 1
        start = 0 if multiple else end - 1
        self.states[start:end] = self.states[start:end].replace(b"\0", b"%c" % state)
        if UNCONFIRMED not in self.states:
            self.complete.set()


class ConfirmChannel:
    """Owns an aiormq channel in confirm mode, and the answers to its one batch in flight.

    It stands in for the channel's queue of incoming frames, keeps those that answer a publish, and
    passes on the rest.
    """

    def __init__(self, channel: Any, socket: asyncio.WriteTransport) -> None:
        self.channel = channel
        # The broker announces 0 for no limit.
        self.frame_max = int(channel.connection.connection_tune.frame_max) or 2**31
        self._socket = socket
        self._frames = channel.frames
        self.get, self.task_done = self._frames.get, self._frames.task_done
        channel.frames = self
        self._next_tag = 1
        self._answers = Answers(0, self._next_tag)
        channel.closing.add_done_callback(self._closed)

    async def publish(self, batch: Batch) -> Answers:
        """Return when every message is confirmed, or the channel closes."""
        messages = batch.messages
        frames = encode_batch(batch, self.channel.number, self.frame_max)
        answers = self._answers = Answers(len(messages), self._next_tag)
        self._next_tag += len(messages)
        if messages and not self.channel.is_closed:
            # aiormq's writer task would cost a turn of the loop. It too writes only whole frames,
            # so ours cannot land inside one of its own.
            self._socket.write(frames)
            await answers.complete.wait()
        return answers

    async def put(self, item: tuple[int, object]) -> None:
        match item[1]:
            case commands.Basic.Ack(delivery_tag=tag, multiple=multiple):
                self._answers.confirm(tag, multiple, ACKED)
            case commands.Basic.Nack(delivery_tag=tag, multiple=multiple):
                self._answers.confirm(tag, multiple, NACKED)
            case commands.Basic.Return(routing_key=routing_key):
                self._answers.returns.append(Return(routing_key or ""))
            case ContentBody(value=data):
                # This channel consumes nothing, so any content is that of a returned message.
                self._answers.returns[-1].frames.append(data)
            case _:
                await self._frames.put(item)

    def _closed(self, closing: asyncio.Future[None]) -> None:
        self._answers.closed_by = None if closing.cancelled() else closing.exception()
        self._answers.complete.set()


class BlockWatch:
    """Owns the reason that the broker gives for blocking publishers, which aiormq only logs.

    Make it before connecting, which is when aiormq 6 looks up the methods that it replaces.
    """

    def __init__(self, connection: Any) -> None:
        self.reason: str | None = None
        self._block = connection._Connection__handle_connection_blocked
        self._unblock = connection._Connection__handle_connection_unblocked
        connection._Connection__handle_connection_blocked = self._blocked
        connection._Connection__handle_connection_unblocked = self._unblocked

    async def _blocked(self, notice: commands.Connection.Blocked) -> None:
        self.reason = notice.reason or "no reason given"
        await self._block(notice)

    async def _unblocked(self, notice: commands.Connection.Unblocked) -> None:
        self.reason = None
        await self._unblock(notice)
