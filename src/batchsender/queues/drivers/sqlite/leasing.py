"""Finding the next rows of a channel, and holding them.

A lease is a row in `holders`. To renew it changes that one row, however many messages it has.
"""

import sqlite3
import time
from collections import defaultdict
from typing import Any

from ...._core.codec import format_of, unpack_headers
from ...._core.spool.schema import DELAYED, JSON_LIST, READY, as_json
from ...envelope import ABANDONED, Envelope

MOST_MOVED = 10_000  # to ready in one transaction, which keeps other processes waiting

COLUMNS = (
    "seq, id, body, content_type, content_encoding, key, headers, "
    "attempts, last_error, priority, due_at, expires_at"
)

# Holders that nobody answers for: an ended lease, a key's line, or a spool's whose sender is gone.
_FORSAKEN = (
    "FROM holders WHERE channel = :channel AND owner IS NULL AND ifnull(expires_at, 0) <= :now"
)
_NOW_DUE = (
    "FROM messages INDEXED BY delayed_messages "
    f"WHERE channel = :channel AND holder = {DELAYED} AND due_at <= :now"
)


def has_anything_due(connection: sqlite3.Connection, channel: str) -> bool:
    query = (
        f"SELECT EXISTS (SELECT 1 FROM messages WHERE channel = :channel AND holder = {READY}) "
        f"OR EXISTS (SELECT 1 {_NOW_DUE}) OR EXISTS (SELECT 1 {_FORSAKEN})"
    )
    return bool(connection.execute(query, {"channel": channel, "now": time.time()}).fetchone()[0])


def make_ready(connection: sqlite3.Connection, channel: str, *, keeps_lines: bool = False) -> None:
    values = {"channel": channel, "now": time.time(), "most": MOST_MOVED}
    connection.execute(
        f"UPDATE messages SET holder = {READY}, due_at = NULL "
        f"WHERE seq IN (SELECT seq {_NOW_DUE} LIMIT :most)",
        values,
    )
    which = _FORSAKEN + (" AND expires_at IS NULL" if keeps_lines else "")
    for holder, ended_at in connection.execute(f"SELECT id, expires_at {which}", values).fetchall():
        if ended_at is None:
            # A sender's attempts were at its own destination, and are not a worker's to count.
            change = ", attempts = 0"
        else:
            change = ", last_error = :error" if ended_at > 0 else ""  # A line is no lease.
        connection.execute(
            f"UPDATE messages SET holder = {READY}{change} WHERE seq IN "
            "(SELECT seq FROM messages WHERE channel = :channel AND holder = :holder "
            "ORDER BY priority DESC, seq LIMIT :most)",
            {**values, "holder": holder, "error": ABANDONED},
        )
        drop_if_empty(connection, channel, holder)


def first_ready(
    connection: sqlite3.Connection, channel: str, count: int, most_bytes: int
) -> list[Envelope]:
    cursor = connection.execute(
        f"SELECT {COLUMNS} FROM messages WHERE channel = ? AND holder = {READY} "
        "ORDER BY priority DESC, seq LIMIT ?",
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
        f"UPDATE OR ROLLBACK messages SET holder = ?, attempts = attempts + 1 "
        f"WHERE seq IN {JSON_LIST}",
        [holder, as_json([each.receipt for each in envelopes])],
    )
    for each in envelopes:
        each.attempts += 1
        each.receipt = holder, each.receipt, is_ordered


def rows_by_holder(envelopes: list[Envelope]) -> dict[int, list[int]]:
    rows = defaultdict(list)
    for each in envelopes:
        holder, seq, _ = each.receipt
        rows[holder].append(seq)
    return rows


def drop_if_empty(connection: sqlite3.Connection, channel: str, holder: object) -> None:
    connection.execute(
        "DELETE FROM holders WHERE id = :holder AND NOT EXISTS "
        "(SELECT 1 FROM messages WHERE channel = :channel AND holder = :holder)",
        {"channel": channel, "holder": holder},
    )


def envelope_of(row: Any) -> Envelope:
    seq, id_, body, kind, encoding, key, headers, attempts, error, priority, due_at, expires_at = (
        row
    )
    envelope = Envelope(
        id=id_,
        body=body if type(body) is bytes else str(body).encode(),  # text, from another program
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
