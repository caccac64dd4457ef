"""Reading a channel's rows by state, and changing those that an operator picks."""

import sqlite3
import time
from collections.abc import Iterable

from ...._core.spool.schema import DELAYED, FAILED, JSON_LIST, READY, as_json
from ...driver import Length, State
from ...envelope import Envelope
from ...errors import Unsupported
from .leasing import COLUMNS, DELAYED_ROWS, IN_ORDER, envelope_of
from .settling import remove
from .unique import follow_new_rows

_HOLDERS = "SELECT id FROM holders WHERE channel = :channel AND"
# Besides ready and delayed rows, those of a sender's spool, a key's line or an ended lease wait.
_WAITING_HOLDERS = f"{_HOLDERS} ifnull(expires_at, 0) <= :now UNION VALUES ({READY})"
_HOLDERS_OF: dict[State, str] = {
    "pending": f"{_WAITING_HOLDERS}, ({DELAYED})",
    "in_progress": f"{_HOLDERS} expires_at > :now",
    "failed": f"VALUES ({FAILED})",
}
_ROWS_IN = {
    state: f"FROM messages WHERE channel = :channel AND holder IN ({holders})"
    for state, holders in _HOLDERS_OF.items()
}
_KEPT_BY_RETRY = (
    "channel, priority, id, key, headers, content_type, content_encoding, accepted_at, "
    "last_error, body"
)


def _here_and_now(channel: str, **more: object) -> dict[str, object]:
    return {"channel": channel, "now": time.time(), **more}


def length(connection: sqlite3.Connection, channel: str) -> Length:
    counts = ", ".join(f"(SELECT count(*) {rows})" for rows in _ROWS_IN.values())
    return Length(*connection.execute(f"SELECT {counts}", _here_and_now(channel)).fetchone())


def waiting_since(connection: sqlite3.Connection, channel: str) -> float | None:
    """It reads only the first row of each holder."""
    first = (
        f"SELECT seq FROM messages WHERE channel = :channel AND holder = h.id {IN_ORDER} LIMIT 1"
    )
    first_delayed = f"SELECT seq {DELAYED_ROWS} AND channel = :channel ORDER BY due_at LIMIT 1"
    [[since]] = connection.execute(
        "SELECT min(max(min(accepted_at, :now), ifnull(due_at, 0))) FROM messages "
        f"WHERE seq IN (SELECT ({first}) FROM ({_WAITING_HOLDERS}) h "
        f"UNION ALL SELECT ({first_delayed})) AND ifnull(due_at, 0) <= :now",
        _here_and_now(channel),
    )
    return None if since is None else float(since)


def peek(
    connection: sqlite3.Connection, channel: str, state: State, places: range, most_bytes: int
) -> list[Envelope]:
    order = f"holder = {DELAYED}, priority DESC, seq" if state == "pending" else "seq"
    sizes = connection.execute(
        f"SELECT seq, length(body) FROM messages WHERE seq IN (SELECT seq {_ROWS_IN[state]} "
        f"ORDER BY {order} LIMIT :count OFFSET :start) ORDER BY {order}",
        _here_and_now(channel, count=len(places), start=places.start),
    )
    numbers = in_batches(sizes, most_bytes)[0]
    query = f"SELECT {COLUMNS} FROM messages WHERE seq IN {JSON_LIST}"
    rows = {row[0]: row for row in connection.execute(query, [as_json(numbers)])}
    return [_envelope_in(state, rows[seq]) for seq in numbers if seq in rows]


def in_batches(sizes: Iterable[tuple[int, int]], most_bytes: int) -> list[list[int]]:
    """From each row's `seq` and size. A batch ends with the row that fills it."""
    batches: list[list[int]] = [[]]
    room = most_bytes
    for seq, size in sizes:
        if room <= 0:
            batches.append([])
            room = most_bytes
        batches[-1].append(seq)
        room -= size
    return batches


def find(connection: sqlite3.Connection, channel: str, state: State, id: str) -> Envelope | None:
    query = f"SELECT {COLUMNS} {_ROWS_IN[state]} AND CAST(id AS TEXT) = :id LIMIT 1"
    rows = connection.execute(query, _here_and_now(channel, id=id)).fetchall()
    return _envelope_in(state, rows[0]) if rows else None


def _envelope_in(state: State, row: object) -> Envelope:
    """A failed row is never due, so its `due_at` holds the time of its failure."""
    envelope = envelope_of(row)
    if state == "failed" and isinstance(envelope.due_at, float):
        envelope.failed_at = envelope.due_at
    return envelope


def copies_of(connection: sqlite3.Connection, channel: str, state: State, id: str) -> list[int]:
    query = f"SELECT seq {_ROWS_IN[state]} AND CAST(id AS TEXT) = :id"
    return [seq for [seq] in connection.execute(query, _here_and_now(channel, id=id))]


def delete(connection: sqlite3.Connection, channel: str, state: State, numbers: list[int]) -> int:
    """Those of the rows that are still in that state."""
    rows = connection.execute(
        "SELECT seq, holder, (SELECT owner FROM holders WHERE id = holder) FROM messages "
        f"WHERE seq IN (SELECT value FROM json_each(:rows)) AND +holder IN ({_HOLDERS_OF[state]})",
        _here_and_now(channel, rows=as_json(numbers)),
    ).fetchall()
    if any(owner for _, _, owner in rows):
        raise Unsupported(
            "a running sender has this message in its spool, and would still send it; "
            "stop that sender first"
        )
    remove(connection, channel, {seq: holder for seq, holder, _ in rows})
    return len(rows)


def sizes_of_failed(
    connection: sqlite3.Connection, channel: str, ids: list[str] | None, limit: int
) -> list[tuple[int, int]]:
    return connection.execute(
        f"SELECT seq, length(body) FROM messages WHERE channel = ? AND holder = {FAILED} "
        f"AND (? OR CAST(id AS TEXT) IN {JSON_LIST}) {IN_ORDER} LIMIT ?",
        [channel, ids is None, as_json(ids or []), limit],
    ).fetchall()


def retry(connection: sqlite3.Connection, numbers: list[int]) -> list[str]:
    """As new rows, so that one which fails again is last in line for the next retry."""
    these = f"FROM messages WHERE seq IN {JSON_LIST} AND +holder = {FAILED}"
    listed = as_json(numbers)
    rows = connection.execute(f"SELECT CAST(id AS TEXT) {these} {IN_ORDER}", [listed]).fetchall()
    connection.execute(
        f"INSERT INTO messages (holder, due_at, {_KEPT_BY_RETRY}) "
        f"SELECT {READY}, ?, {_KEPT_BY_RETRY} {these} ORDER BY seq",
        [time.time(), listed],
    )
    follow_new_rows(connection, len(rows))
    connection.execute(f"DELETE {these}", [listed])
    return [message_id for [message_id] in rows]


def purge_failed(connection: sqlite3.Connection, channel: str, limit: int) -> int:
    return connection.execute(
        "DELETE FROM messages WHERE seq IN "
        f"(SELECT seq FROM messages WHERE channel = ? AND holder = {FAILED} LIMIT ?)",
        [channel, limit],
    ).rowcount
