"""What the driver's queues are called, and how an envelope becomes an AMQP message and back."""

import os
from bisect import bisect_left
from typing import Annotated, Any

import msgspec
from pamqp.decode import field_table

from ...._core.codec import BINARY, format_of
from ...._core.message import Format, Message
from ....handlers.headers import CHANNEL
from ....handlers.rabbitmq.content import ForeignFormat, split_properties
from ...delivery import HIGHEST_PRIORITY
from ...envelope import Envelope, pack, unpack

VERSION = 1

INFIX = ".batchsender."  # between a channel's name and the role of a queue that serves it
FAILED = f"{INFIX}failed"
AGAIN = f"{INFIX}again"
HIGH = f"{INFIX}high"
LOW = f"{INFIX}low"
WITNESS = f"{INFIX}witness"
WAIT = f"{INFIX}wait."
WAIT_HEADER = "batchsender-wait-"

# Each AMQP priority costs the broker a queue of its own, so larger priorities share one.
_LEVEL_LIMITS = (1, 2, 3, 4, 5, 10, 20, 50, 99)
HIGHEST_LEVEL = len(_LEVEL_LIMITS)

_VERSION_HEADER = "batchsender-version"
#: A failed message has no delay, so this header holds the time of its failure. An older worker
#: drops it after a retry, but would pass a header of a new name on as the user's.
_FAILED_AT_HEADER = f"{WAIT_HEADER}0"
_WRAPPED = Format("application/vnd.batchsender.envelope+json")
_DELIVERY_COUNTS = ("x-delivery-count", "x-acquired-count")  # from a quorum queue
_BROKERS_HEADERS = frozenset({*_DELIVERY_COUNTS, "x-death"})
_TRACES_OF_WAITING = (WAIT_HEADER, "x-first-death-", "x-last-death-")


class _Notes(
    msgspec.Struct, omit_defaults=True, rename=lambda name: f"batchsender-{name}".replace("_", "-")
):
    """The headers that hold what AMQP has no property for."""

    version: int
    key: str | None = None
    attempts: Annotated[int, msgspec.Meta(ge=0, lt=2**62)] = 0
    last_error: str | None = None
    due_at: float | None = None
    expires_at: float | None = None
    cc: Any = None  # under its own name, it would send out copies again
    priority: Annotated[int, msgspec.Meta(ge=-HIGHEST_PRIORITY, le=HIGHEST_PRIORITY)] = 0


_NOTES = frozenset(_Notes.__struct_encode_fields__)


def is_reserved(header: str) -> bool:
    return header in _NOTES or _is_added_on_the_way(header)


def _is_added_on_the_way(header: str) -> bool:
    return header in _BROKERS_HEADERS or header.startswith(_TRACES_OF_WAITING)


def role_for(priority: int) -> str:
    """Of the queue for pending messages of that priority."""
    return HIGH if priority > 0 else LOW if priority < 0 else ""


def _level_of(priority: int) -> int:
    """The AMQP priority, which orders messages within the high or the low queue."""
    level = bisect_left(_LEVEL_LIMITS, abs(priority))
    return level if priority > 0 else HIGHEST_LEVEL - level


# Writing.


def as_message(envelope: Envelope) -> Message:
    """One that could not be read goes back with the headers that it came with."""
    headers = dict(envelope.headers or ())
    notes = _Notes(
        VERSION,
        envelope.key,
        envelope.attempts,
        envelope.last_error,
        envelope.due_at,
        envelope.expires_at,
        headers.pop("CC", None),
        envelope.priority,
    )
    if notes != _Notes(VERSION) and envelope.damage is None:
        headers.update(msgspec.to_builtins(notes, builtin_types=(bytes,)))
    if envelope.failed_at is not None and envelope.damage is None:
        headers[_FAILED_AT_HEADER] = envelope.failed_at
    body_format = envelope.format
    if envelope.priority:
        kept = body_format.fields if isinstance(body_format, ForeignFormat) else {}
        fields = {**kept, "priority": _level_of(envelope.priority).to_bytes(1)}
        body_format = ForeignFormat(body_format.content_type, body_format.content_encoding, fields)
    return Message(envelope.body, "", None, headers, body_format, _id=envelope.id)


def as_wrapped_message(envelope: Envelope) -> Message:
    """For another program's message whose headers leave no room in a frame for ours."""
    return Message(pack(envelope), "", None, {}, _WRAPPED, _id=envelope.id)


# Reading.

# Not kept: `expiration` would delete a failed message, and `user_id` must name who publishes.
_KEPT = ("priority", "correlation_id", "reply_to", "timestamp", "type", "app_id")


def read(properties: bytes, body: bytes, receipt: Any) -> Envelope:
    """Never raises. `properties` is a content header from its flags on."""
    fields = split_properties(properties)
    body_format = format_of(
        _text(fields.get("content_type")) or BINARY.content_type,
        _text(fields.get("content_encoding")),
    )
    message_id = _text(fields.get("message_id")) or os.urandom(16).hex()
    envelope = Envelope(id=message_id, body=body, format=body_format)
    if "headers" in fields:
        _read_headers(envelope, fields["headers"], receipt)
    if kept := {name: fields[name] for name in _KEPT if name in fields}:
        receipt.has_priority = any(kept.get("priority", b""))
        if envelope.priority:  # The property is then only its level in our queue.
            kept.pop("priority", None)
        if kept:
            envelope.format = ForeignFormat(
                body_format.content_type, body_format.content_encoding, kept
            )
    if body_format == _WRAPPED:
        envelope = unpack(body, message_id)
        envelope.format = _WRAPPED if envelope.damage else envelope.format
    envelope.receipt = receipt
    return envelope


def _text(field: bytes | None) -> str | None:
    try:
        return field[1:].decode() if field else None
    except UnicodeDecodeError:
        return field[1:128].hex() if field else None


def _read_headers(envelope: Envelope, table: bytes, receipt: Any) -> None:
    try:
        headers = _with_bytes(field_table(table)[1])
    except Exception:
        envelope.headers = {"batchsender-unread-headers": table}
        envelope.damage = "its headers cannot be read"
        return
    receipt.is_counted_by_the_broker = any(name in headers for name in _DELIVERY_COUNTS)
    if isinstance(failed_at := headers.get(_FAILED_AT_HEADER), float):
        envelope.failed_at = failed_at
    headers = {name: value for name, value in headers.items() if not _is_added_on_the_way(name)}
    envelope.headers = headers or None
    if CHANNEL in headers:  # A dead letter from the handler has the notes of version 1.
        headers = {_VERSION_HEADER: 1, **headers}
    if (version := headers.get(_VERSION_HEADER)) is None:
        return
    if isinstance(version, int) and version > VERSION:
        envelope.damage = (
            f"its headers have format version {version}; upgrade batchsender, and retry it"
        )
        return
    try:
        notes = msgspec.convert(headers, _Notes)
    except msgspec.ValidationError:
        envelope.damage = "its batchsender- headers are damaged"
        return
    envelope.key, envelope.attempts = notes.key, notes.attempts
    envelope.last_error = notes.last_error
    envelope.priority = notes.priority
    envelope.due_at, envelope.expires_at = notes.due_at, notes.expires_at
    headers = {name: value for name, value in headers.items() if name not in _NOTES}
    envelope.headers = (headers if notes.cc is None else {**headers, "CC": notes.cc}) or None


def _with_bytes(value: Any) -> Any:
    """In the place of pamqp's bytearrays."""
    if isinstance(value, dict):
        return {name: _with_bytes(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_bytes, value))
    return bytes(value) if isinstance(value, bytearray) else value
