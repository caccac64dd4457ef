"""A stored message as `peek` and `show` print it: in JSON, in a table, and field by field."""

import sys
from base64 import b64encode
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import msgspec

from .._core.codec import decompress, kind_of
from .._core.errors import InvalidMessage
from .._core.message import TRACEBACK_HEADING, without_frames
from ..jobs.wire import read_job
from ..queues import Envelope, State
from .terminal import table

if TYPE_CHECKING:
    from rich.table import Table

LONGEST_CELL = 200  # on a terminal
HEADINGS = ("Id", "Attempts", "Job", "Arguments", "Payload", "Due at", "Failed at", "Last error")

#: What `--json` prints of one message.
Record = dict[str, Any]
#: One message's cells, by their headings.
Row = dict[str, str]


def record_of(channel: str, state: State, envelope: Envelope, max_bytes: int) -> Record:
    payload = _payload_as_json(envelope, max_bytes)
    record: Record = {
        "id": envelope.id,
        "channel": channel,
        "state": state,
        **_job_in(payload),
        "payload": payload and msgspec.Raw(payload),
        "attempts": envelope.attempts,
        "last_error": envelope.last_error,
    }
    if payload is None:
        record["payload_base64"] = b64encode(envelope.body).decode()
        record |= msgspec.structs.asdict(envelope.format)
    for name in ("key", "headers", "priority", "due_at", "expires_at", "failed_at"):
        if (value := getattr(envelope, name)) not in (None, 0):
            record[name] = value
    return record


def _payload_as_json(envelope: Envelope, max_bytes: int) -> bytes | None:
    """The payload on one line, with its numbers as written. None unless it is JSON or text."""
    body, kind = envelope.body, kind_of(envelope.format.content_type)
    if envelope.damage or kind is None:
        return None
    try:
        if envelope.format.content_encoding:
            body = decompress(body, envelope.format.content_encoding, max_bytes)
        text = body.decode()
        return msgspec.json.format(body, indent=0) if kind == "json" else msgspec.json.encode(text)
    except Exception:  # each decompressor has errors of its own
        return None


def _job_in(payload: bytes | None) -> Record:
    """It reads only what is stored, so it needs none of the program's code."""
    try:
        stored = read_job(payload or b"")
    except InvalidMessage:
        return {}
    return {"job": stored.job, "arguments": stored.args}


# For `peek`.


def row_of(record: Record, body: bytes) -> Row:
    row = {_heading(name): _as_text(name, value) for name, value in _fields(record)}
    row["Last error"] = without_frames(row.get("Last error", ""))
    if "job" in record:
        del row["Payload"]
    row["Payload"] = repr(body) if record["payload"] is None else row.get("Payload", "")
    for heading in row.keys() & {"Due at", "Failed at"}:  # A narrow column breaks at the space.
        row[heading] = row[heading].replace("T", " ").replace("+00:00", "Z")
    for heading in ("Job", "Arguments", "Payload"):
        if len(row.get(heading, "")) > LONGEST_CELL and sys.stdout.isatty():
            row[heading] = f"{row[heading][:LONGEST_CELL]}... (--json shows all)"
    return row


def table_of(rows: list[Row]) -> "Table":
    """A column that no message has anything for is left out."""
    headings = [each for each in HEADINGS if each == "Id" or any(row.get(each) for row in rows)]
    cells = [[row.get(each, "") for each in headings] for row in rows]
    result = table(headings, cells, right=["Attempts"])
    result.columns[0].no_wrap = max(len(row["Id"]) for row in rows) <= 40  # to be copied whole
    return result


# For `show`.


def lines_of(record: Record) -> Iterator[str]:
    """The frames are indented, so that no stored text can pass for a field."""
    for name, value in _fields(record):
        text = without_frames(value) if name == "last_error" else _as_text(name, value)
        yield f"{_heading(name) + ':':<17} {text}"
    if frames := (record["last_error"] or "").partition(TRACEBACK_HEADING)[2]:
        yield TRACEBACK_HEADING.strip()
        yield from (f"  {frame.strip(' ')}" for frame in frames.split("\n") if frame)


def _fields(record: Record) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in record.items() if value not in (None, {})]


def _heading(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _as_text(name: str, value: Any) -> str:
    if name.endswith("_at") and isinstance(value, int | float) and 0 < value < 1e11:
        return datetime.fromtimestamp(value, UTC).isoformat(timespec="seconds")
    if name == "arguments":
        return ", ".join(f"{each}={bytes(data).decode()}" for each, data in value.items())
    return value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=repr).decode()
