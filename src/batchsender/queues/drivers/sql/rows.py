"""From an envelope to its row, and back."""

import time
from secrets import token_hex
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    LargeBinary,
    String,
    Table,
    bindparam,
    case,
    cast,
    func,
)

from ...._core.codec import BINARY, format_of, pack_headers
from ...._core.message import printable
from ...envelope import Envelope
from .tables import DELAYED, FAILED, LEASED, READY

#: What `envelope_of` takes.
COLUMNS = (
    *("seq", "lease", "state", "due", "id", "body", "content_type", "content_encoding"),
    *("message_key", "headers", "attempts", "last_error", "priority", "expires_at"),
)
_BARE_ID = "row-"

_decode_headers = msgspec.msgpack.Decoder(dict[str, Any]).decode


def row_of(envelope: Envelope, channel: str, failed: bool, clock_lead: float) -> dict[str, Any]:
    """`clock_lead` is how far the database's clock is ahead of ours."""
    moment = envelope.failed_at if failed else envelope.due_at
    due = 0.0 if moment is None else moment + clock_lead
    return {
        "channel": channel,
        "state": FAILED if failed else DELAYED if due else READY,
        "due": due,
        "lease": None if failed or due else as_stamp(time.time() + clock_lead),
        "id": as_bytes(envelope.id),
        "body": envelope.body,
        "content_type": envelope.format.content_type,
        "content_encoding": envelope.format.content_encoding,
        "message_key": as_bytes(envelope.key),
        "headers": pack_headers(envelope.headers) if envelope.headers else None,
        "attempts": envelope.attempts,
        "last_error": as_bytes(envelope.last_error),
        "priority": envelope.priority,
        "expires_at": envelope.expires_at,
    }


def envelope_of(row: Any) -> Envelope:
    seq, lease, state, due, id_, body, kind, encoding, *rest = row
    key, headers, attempts, last_error, priority, expires_at = rest
    envelope = Envelope(
        id=id_of(seq, id_),
        body=body,
        format=format_of(kind or BINARY.content_type, encoding),
        key=_as_text(key),
        attempts=attempts,
        last_error=_as_text(last_error),
        priority=priority,
        due_at=due if state == DELAYED or (state == LEASED and lease is None) else None,
        expires_at=expires_at,
        failed_at=due if state == FAILED and due else None,
        receipt=(lease, seq, id_),
    )
    if headers is not None:
        try:
            envelope.headers = _decode_headers(headers)
        except (ValueError, RecursionError):
            envelope.damage = "its headers are damaged"
    return envelope


def as_stamp(moment: float) -> int:
    """A ready row needs no token, so its `lease` holds the start of its wait, in milliseconds."""
    return int(moment * 1000)


def stamp_at_the_end(table: Table) -> ColumnElement[int]:
    """As `as_stamp`, for a row whose delay has ended."""
    due = table.c.due
    return case((due > 0, cast(due * 1000, BigInteger)))


def id_of(seq: int, stored: bytes | None) -> str:
    """Another program's row may have none until its first lease."""
    return _as_text(stored) or f"{_BARE_ID}{seq}"


def id_or_a_new_one(table: Table) -> ColumnElement[bytes]:
    """A `seq` is not enough: other tables have it too, and SQLite or a TRUNCATE uses it again."""
    prefix = bindparam("new_id", type_=String, callable_=lambda: f"{_BARE_ID}{token_hex(10)}-")
    new = cast(prefix + cast(table.c.seq, String), LargeBinary)
    return case((func.length(table.c.id) > 0, table.c.id), else_=new)


def bare_rows_among(ids: list[str]) -> list[int]:
    numbers = (each.removeprefix(_BARE_ID) for each in ids if each.startswith(_BARE_ID))
    return [int(each) for each in numbers if each.isdecimal() and len(each) <= 18]


def as_bytes(text: str | None) -> bytes | None:
    return None if text is None else printable(text).encode()


def _as_text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="backslashreplace")
