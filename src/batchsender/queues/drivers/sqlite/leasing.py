"""Finding the next rows of a channel, and holding them.

A lease is a row in `holders`. To renew it changes that one row, however many messages it has.
"""

import sqlite3
import time
from typing import Any

from ...._core.codec import format_of, unpack_headers
from ...._core.spool.schema import DELAYED, JSON_LIST, READY, as_json
from ...envelope import ABANDONED, HORIZON_SECONDS, MOST_ATTEMPTS, NEXT_ABANDONMENT, Envelope

MOST_MOVED = 10_000  # to ready in one transaction, which keeps other processes waiting

#: What `envelope_of` takes. SQLite lets another program store any type in any column.
COLUMNS = (
    "seq, CAST(id AS TEXT), CAST(body AS BLOB), CAST(content_type AS TEXT), "
    "CAST(content_encoding AS TEXT), CAST(key AS TEXT), headers, CAST(attempts AS INTEGER), "
    "CAST(last_error AS TEXT), CAST(priority AS INTEGER), due_at, expires_at"
)
IN_ORDER = "ORDER BY priority DESC, seq"

#: The `last_error` of a row whose lease has ended unsettled. See `Envelope.record_deaths`.
ONE_MORE_DEATH = "CASE last_error {} ELSE '{}' END".format(
    " ".join(f"WHEN '{was}' THEN '{now}'" for was, now in NEXT_ABANDONMENT.items()), ABANDONED
)

_ONE_MORE_ATTEMPT = (
    f"CASE WHEN attempts < 0 THEN 1 WHEN attempts < {MOST_ATTEMPTS} THEN attempts + 1 "
    f"ELSE {MOST_ATTEMPTS} END"
)

#: Of holders that nobody answers for: an ended lease, a key's line, or a dead sender's.
IS_FORSAKEN = "owner IS NULL AND ifnull(expires_at, 0) <= :now"
_FORSAKEN = f"FROM holders WHERE channel = :channel AND {IS_FORSAKEN}"
DELAYED_ROWS = f"FROM messages INDEXED BY delayed_messages WHERE holder = {DELAYED}"
# A row whose time makes no sense counts as due, or it would wait for ever. Text sorts last.
_IS_DUE = ("due_at <= :now", f"due_at > :now + {HORIZON_SECONDS}", "due_at IS NULL")


def _has_a_row_due(channel: str) -> str:
    ready = f"FROM messages WHERE channel = {channel} AND holder = {READY}"
    delayed = f"{DELAYED_ROWS} AND channel = {channel}"
    due = " OR ".join(f"EXISTS (SELECT 1 {delayed} AND {is_due})" for is_due in _IS_DUE)
    return f"EXISTS (SELECT 1 {ready}) OR (EXISTS (SELECT 1 {delayed}) AND ({due}))"


_HAS_ANYTHING_DUE = f"SELECT {_has_a_row_due(':channel')} OR EXISTS (SELECT 1 {_FORSAKEN})"
_WITH_A_ROW_DUE = f"SELECT value FROM json_each(:names) WHERE {_has_a_row_due('value')}"
_DUE_ROWS = " UNION ALL ".join(
    f"SELECT seq {DELAYED_ROWS} AND channel = :channel AND {is_due}" for is_due in _IS_DUE
)


def has_anything_due(connection: sqlite3.Connection, channel: str) -> bool:
    values = {"channel": channel, "now": time.time()}
    return bool(connection.execute(_HAS_ANYTHING_DUE, values).fetchone()[0])


def channels_with_work(
    connection: sqlite3.Connection, channels: list[str]
) -> tuple[set[str], set[str]]:
    """Those that have a message due, and the others that have a key's line."""
    values = {"names": as_json(channels), "now": time.time()}
    due = {name for [name] in connection.execute(_WITH_A_ROW_DUE, values)}
    with_lines: set[str] = set()
    for name, is_a_line in connection.execute(
        f"SELECT DISTINCT channel, expires_at < 0 FROM holders WHERE {IS_FORSAKEN}", values
    ):
        (with_lines if is_a_line else due).add(name)
    return due.intersection(channels), with_lines.intersection(channels) - due


def make_ready(connection: sqlite3.Connection, channel: str, *, keeps_lines: bool = False) -> None:
    values = {"channel": channel, "now": time.time(), "most": MOST_MOVED}
    # They keep their `due_at`, which now tells since when they have waited.
    connection.execute(
        f"UPDATE messages SET holder = {READY} WHERE seq IN ({_DUE_ROWS} LIMIT :most)", values
    )
    which = _FORSAKEN + (" AND expires_at IS NULL" if keeps_lines else "")
    for holder, ended_at in connection.execute(f"SELECT id, expires_at {which}", values).fetchall():
        if ended_at is None:
            # A sender's attempts were at its own destination, and are not a worker's to count.
            change = ", attempts = 0"
        else:
            change = f", last_error = {ONE_MORE_DEATH}" if ended_at > 0 else ""  # Or it is a line.
        connection.execute(
            f"UPDATE messages SET holder = {READY}{change} WHERE seq IN "
            "(SELECT seq FROM messages WHERE channel = :channel AND holder = :holder "
            f"{IN_ORDER} LIMIT :most)",
            {**values, "holder": holder},
        )
        drop_if_empty(connection, channel, holder)


def first_ready(
    connection: sqlite3.Connection, channel: str, count: int, most_bytes: int
) -> list[Envelope]:
    cursor = connection.execute(
        f"SELECT {COLUMNS} FROM messages WHERE channel = ? AND holder = {READY} {IN_ORDER} LIMIT ?",
        [channel, count],
    )
    envelopes = []
    for row in cursor:
        envelopes.append(envelope_of(row))
        most_bytes -= len(row[2])
        if most_bytes <= 0:
            break
    cursor.close()
    return envelopes


def hold(
    connection: sqlite3.Connection,
    channel: str,
    envelopes: list[Envelope],
    seconds: float,
    *,
    is_ordered: bool = False,
) -> None:
    holder = connection.execute(
        "INSERT INTO holders (channel, expires_at) VALUES (?, ?)", [channel, time.time() + seconds]
    ).lastrowid
    # An error undoes the whole transaction anyway. To say so spares SQLite a copy of each page.
    connection.execute(
        f"UPDATE OR ROLLBACK messages SET holder = ?, attempts = {_ONE_MORE_ATTEMPT} "
        f"WHERE seq IN {JSON_LIST}",
        [holder, as_json([each.receipt for each in envelopes])],
    )
    for each in envelopes:
        each.attempts += 1
        each.receipt = holder, each.receipt, is_ordered


def drop_if_empty(connection: sqlite3.Connection, channel: str, holder: object) -> None:
    connection.execute(
        "DELETE FROM holders WHERE id = :holder AND owner IS NULL AND NOT EXISTS "
        "(SELECT 1 FROM messages WHERE channel = :channel AND holder = :holder)",
        {"channel": channel, "holder": holder},
    )


def envelope_of(row: Any) -> Envelope:
    seq, id_, body, kind, encoding, key, headers, attempts, error, priority, due_at, expires_at = (
        row
    )
    envelope = Envelope(
        id=id_,
        body=body,
        format=format_of(kind, encoding),
        key=key,
        attempts=attempts,
        last_error=error,
        priority=priority,
        due_at=due_at,
        expires_at=expires_at,
        receipt=seq,
    )
    if headers is not None:
        try:
            envelope.headers = unpack_headers(headers)
        except (ValueError, TypeError, RecursionError):
            envelope.damage = "its headers are damaged"
    return envelope
