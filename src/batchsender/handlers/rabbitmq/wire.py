"""Publishes a whole batch in one write on aiormq's connection, and reads the broker's answers.

aiormq spends a task, two futures and several frame objects on each message. Here a message is a
few byte strings, and a batch has one future.
"""

# The private attributes that this module uses are aiormq's, never a message's.
# ruff: noqa: SLF001

import asyncio
import math
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pamqp import commands, encode, frame
from pamqp.body import ContentBody
from pamqp.header import ContentHeader

from ... import Format, Message
from ...toolkit import BINARY, ids_of

UNCONFIRMED, ACKED, NACKED = 0, 1, 2
FRAME_OVERHEAD = 8
MAX_PROPERTIES_BYTES = 1024  # all of a content header but the table of headers

_END = b"\xce"
_PERSISTENT = b"\x02"
_CONTENT_TYPE, _CONTENT_ENCODING, _HEADERS, _DELIVERY_MODE, _MESSAGE_ID = (
    1 << bit for bit in (15, 14, 13, 12, 7)
)
_pack_frame = struct.Struct(">BHI").pack  # type, channel, size
_pack_header = struct.Struct(">BHIHHQH").pack  # the same, class, weight, body size, flags
_pack_length = struct.Struct(">I").pack


class ForeignFormat(Format, frozen=True, gc=False):
    """A format that also owns the other AMQP properties of a message that is published again.

    They stay encoded, as the bytes that come before and after the message id.
    """

    flags: int = 0
    before_id: bytes = b""
    after_id: bytes = b""


def encode_batch(
    messages: list[Message], exchange: str, routing_key: str, channel: int, frame_max: int
) -> bytes:
    """The frames that publish each message, persistent and mandatory."""
    publish = _encode_publish(exchange, routing_key, channel)
    most = frame_max - FRAME_OVERHEAD
    parts: list[bytes] = []
    last_format, usual = BINARY, _BINARY_PROPERTIES
    for message, message_id in zip(messages, map(str.encode, ids_of(messages)), strict=True):
        if message.format is not last_format:
            last_format = message.format or BINARY
            usual = _encode_format(last_format)
        body, (flags, properties, middle, tail) = message.payload, usual
        if message.headers:
            flags |= _HEADERS
            properties += encode_table(message.headers)
        properties = b"%b%b%c%b%b" % (properties, middle, len(message_id), message_id, tail)
        header = _pack_header(2, channel, 14 + len(properties), 60, 0, len(body), flags)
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


@lru_cache(maxsize=1024)
def _encode_publish(exchange: str, routing_key: str, channel: int) -> bytes:
    method = commands.Basic.Publish(exchange=exchange, routing_key=routing_key, mandatory=True)
    return frame.marshal(method, channel)


@lru_cache(maxsize=64)
def _encode_format(body_format: Format) -> tuple[int, bytes, bytes, bytes]:
    """The flags, and what comes before the headers, between them and the id, and after it."""
    flags = _CONTENT_TYPE | _DELIVERY_MODE | _MESSAGE_ID
    properties = encode.short_string(body_format.content_type)
    if body_format.content_encoding:
        flags |= _CONTENT_ENCODING
        properties += encode.short_string(body_format.content_encoding)
    if isinstance(body_format, ForeignFormat):
        middle = _PERSISTENT + body_format.before_id
        return flags | body_format.flags, properties, middle, body_format.after_id
    return flags, properties, _PERSISTENT, b""


_BINARY_PROPERTIES = _encode_format(BINARY)


def encode_table(table: Mapping[str, Any]) -> bytes:
    """As pamqp's, except that it neither cuts names short nor rounds floats to 32 bits."""
    fields = b"".join(encode.short_string(name) + _encode_value(v) for name, v in table.items())
    return _pack_length(len(fields)) + fields


def _encode_value(value: Any) -> bytes:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError("the broker drops a connection that sends NaN or infinity")
        return b"d" + encode.double(value)
    if isinstance(value, int) and -128 <= value < 0:
        return b"b" + value.to_bytes(1, signed=True)  # pamqp 3 raises for these.
    if isinstance(value, Mapping):
        return b"F" + encode_table(value)
    if isinstance(value, list | tuple):
        items = b"".join(map(_encode_value, value))
        return b"A" + _pack_length(len(items)) + items
    return encode.encode_table_value(bytearray(value) if isinstance(value, bytes) else value)


class Answers:
    """Owns what the broker has said about one batch."""

    def __init__(self, count: int, first_tag: int) -> None:
        self.first_tag = first_tag
        #: UNCONFIRMED, ACKED or NACKED, for each message.
        self.states = bytearray(count)
        #: The ids of the unroutable messages. The broker acks those too.
        self.returned: set[str | None] = set()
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

    async def publish(self, messages: list[Message], exchange: str, routing_key: str) -> Answers:
        """Return when every message is confirmed, or the channel closes."""
        frames = encode_batch(messages, exchange, routing_key, self.channel.number, self.frame_max)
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
            case ContentHeader(properties=properties):
                # This channel consumes nothing, so the header is that of a returned message.
                self._answers.returned.add(properties.message_id)
            case commands.Basic.Return() | ContentBody():
                pass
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
