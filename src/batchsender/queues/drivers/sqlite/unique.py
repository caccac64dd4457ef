"""Unique keys. Each is a row of `marks`, whose value is a Pointer."""

import sqlite3
import time

from ...._core.spool.database import writing
from ...._core.spool.schema import FAILED, READY
from ...driver import MarkChange, Sweep
from ...envelope import Envelope
from ...unique import AFTER_THE_KEYS, KEY_START, KEYS_PER_SWEEP, Pointer, pointer_to

_WAITS_OR_RUNS = f"holder > {READY} OR (holder != {FAILED} AND ifnull(expires_at > :now, TRUE))"


def _mark(connection: sqlite3.Connection, name: str) -> str | None:
    row = connection.execute("SELECT value FROM marks WHERE name = ?", [name]).fetchone()
    return row[0] if row else None


def change_mark(connection: sqlite3.Connection, change: MarkChange) -> bool:
    if _mark(connection, change.name) != change.old:
        return False
    connection.execute("REPLACE INTO marks VALUES (?, ?)", [change.name, change.new])
    return True


def holder_of_the_key(connection: sqlite3.Connection, envelope: Envelope) -> str | None:
    """The id that stands for this envelope, or None if it is to be stored."""
    if envelope.key is None:
        return None
    pointer = Pointer.parse(_mark(connection, envelope.key))
    if pointer.names(envelope.id):
        return envelope.id
    return _id_at(connection, pointer, _WAITS_OR_RUNS)


def _id_at(connection: sqlite3.Connection, pointer: Pointer, condition: str = "TRUE") -> str | None:
    row = connection.execute(
        f"SELECT CAST(id AS TEXT) FROM messages WHERE seq = :seq AND ({condition})",
        {"seq": pointer.seq, "now": time.time()},
    ).fetchone()
    return row[0] if row and pointer.names(row[0]) else None


def point(connection: sqlite3.Connection, key: str, seq: int, message_id: str) -> None:
    value = pointer_to(seq, message_id, time.time())
    connection.execute("REPLACE INTO marks VALUES (?, ?)", [key, value])


def follow_new_rows(connection: sqlite3.Connection, count: int) -> None:
    """The last `count` rows are retried messages. Their keys still point at their old rows."""
    rows = connection.execute(
        "SELECT key, seq, CAST(id AS TEXT), value "
        "FROM (SELECT key, seq, id FROM messages ORDER BY seq DESC LIMIT ?) "
        "JOIN marks ON name = key",
        [count],
    )
    for key, seq, message_id, value in rows.fetchall():
        if Pointer.parse(value).names(message_id):
            point(connection, key, seq, message_id)


def sweep(connection: sqlite3.Connection, cursor: str, age: float) -> Sweep:
    """It reads with no lock, and so deletes a key only if that has not changed since."""
    page = connection.execute(
        "SELECT name, value FROM marks WHERE name > ? AND name < ? ORDER BY name LIMIT ?",
        [cursor or KEY_START, AFTER_THE_KEYS, KEYS_PER_SWEEP],
    ).fetchall()
    latest, stale = time.time() - age, []
    for name, value in page:
        pointer = Pointer.parse(value)
        if pointer.stored_at <= latest and _id_at(connection, pointer) is None:
            stale.append((name, value))
    if stale:
        with writing(connection):
            connection.executemany("DELETE FROM marks WHERE name = ? AND value = ?", stale)
    return Sweep(page[-1][0] if len(page) == KEYS_PER_SWEEP else "", len(stale))
