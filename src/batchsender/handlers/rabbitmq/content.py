"""A message's AMQP properties as bytes: a content header, from its flags on.

A *field* is one encoded property. Fields are kept encoded, because another program's may hold
values that pamqp cannot decode.
"""

import math
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pamqp import encode

from ... import EncodeError, Format, Message, MessageTooLarge
from ...toolkit import BINARY

DEFAULT_FRAME_MAX = 128 * 1024
#: What a frame keeps free for the id, the content type and the rest that is not in the headers.
RESERVED_BYTES = 1024

Fields = dict[str, bytes]

# A content header has the properties whose flags are set, from bit 15 down.
_PROPERTIES = (
    *("content_type", "content_encoding", "headers", "delivery_mode", "priority"),
    *("correlation_id", "reply_to", "expiration", "message_id", "timestamp", "type", "user_id"),
    "app_id",
)
_FLAGS = {name: 1 << 15 - position for position, name in enumerate(_PROPERTIES)}
_FIXED_SIZES = {"delivery_mode": 1, "priority": 1, "timestamp": 8}
_PERSISTENT = b"\x02"
_pack_length = struct.Struct(">I").pack


class ForeignFormat(Format, frozen=True, gc=False):
    """The format of a message from a RabbitMQ queue, with the properties to publish again.

    It equals the plain format, since the body is read in the same way.
    """

    fields: Fields = {}  # noqa: RUF012  # msgspec copies an empty default.

    def __eq__(self, other: object) -> bool:
        return Format(self.content_type, self.content_encoding) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(Format(self.content_type, self.content_encoding))


def encode_properties(message: Message, headers: Mapping[str, Any] | None, more: Fields) -> bytes:
    """Those of a persistent message. The fields in `more` replace the message's own."""
    body_format = message.format or BINARY
    fields = _fields_of(body_format.content_type, body_format.content_encoding).copy()
    fields["message_id"] = short_string(message.id)
    if headers:
        fields["headers"] = encode_headers(headers)
    if isinstance(body_format, ForeignFormat):
        fields |= body_format.fields
    return _join(fields | more)


@lru_cache(maxsize=64)
def encode_up_to_the_id(body_format: Format) -> bytes:
    """For a message that has only a format and an id. The id is then the last field."""
    fields = _fields_of(body_format.content_type, body_format.content_encoding)
    return _join({**fields, "message_id": b""})


@lru_cache(maxsize=64)
def _fields_of(content_type: str, content_encoding: str | None) -> Fields:
    fields = {"content_type": short_string(content_type), "delivery_mode": _PERSISTENT}
    if content_encoding:
        fields["content_encoding"] = short_string(content_encoding)
    return fields


def _join(fields: Fields) -> bytes:
    flags, names = _layout_of(tuple(fields))
    return flags + b"".join([fields[name] for name in names])


@lru_cache(maxsize=256)
def _layout_of(names: tuple[str, ...]) -> tuple[bytes, list[str]]:
    """The flags for these properties, and the order that they go in."""
    return sum(_FLAGS[name] for name in names).to_bytes(2), sorted(names, key=_PROPERTIES.index)


def split_properties(properties: bytes) -> Fields:
    flags = int.from_bytes(properties[:2])
    fields = {}
    start = 2
    for name, flag in _FLAGS.items():
        if flags & flag:
            if name == "headers":
                size = 4 + int.from_bytes(properties[start : start + 4])
            else:
                size = _FIXED_SIZES.get(name) or 1 + properties[start]
            fields[name] = properties[start : start + size]
            start += size
    return fields


def short_string(text: str) -> bytes:
    data = text.encode()
    return b"%c%b" % (len(data), data)


def is_short_string(text: object) -> bool:
    try:
        return isinstance(text, str) and len(text.encode()) <= 255
    except UnicodeEncodeError:
        return False


# The table of headers.


def check_headers(headers: Mapping[str, Any], frame_max: int) -> None:
    size = len(encode_headers(headers))
    # The broker drops the whole connection for a frame that is too large.
    if size > (most := frame_max - RESERVED_BYTES):
        raise MessageTooLarge(
            f"the headers have {size:,} bytes and RabbitMQ takes at most {most:,}; "
            "move them to the payload"
        )


def encode_headers(headers: Mapping[str, Any]) -> bytes:
    if "CC" in headers or "BCC" in headers:
        raise EncodeError("RabbitMQ routes by the headers CC and BCC; use another name")
    try:
        return _encode_table(headers)
    except Exception:  # pamqp's own error quotes the value.
        raise EncodeError(
            "a header has no AMQP form; use names of at most 255 bytes, and values that are text, "
            "bytes, finite 64-bit numbers, booleans, None, datetimes, or lists or dicts of those"
        ) from None


def _encode_table(table: Mapping[str, Any]) -> bytes:
    """As pamqp's, except that it neither cuts names short nor rounds floats to 32 bits."""
    fields = b"".join([short_string(name) + _encode_value(v) for name, v in table.items()])
    return _pack_length(len(fields)) + fields


def _encode_value(value: Any) -> bytes:
    if isinstance(value, str):
        data = value.encode()
        return b"S" + _pack_length(len(data)) + data
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError("the broker drops a connection that sends NaN or infinity")
        return b"d" + encode.double(value)
    if isinstance(value, int) and -128 <= value < 0:
        return b"b" + value.to_bytes(1, signed=True)  # pamqp 3 raises for these.
    if isinstance(value, Mapping):
        return b"F" + _encode_table(value)
    if isinstance(value, list | tuple):
        items = b"".join(map(_encode_value, value))
        return b"A" + _pack_length(len(items)) + items
    return encode.encode_table_value(bytearray(value) if isinstance(value, bytes) else value)
