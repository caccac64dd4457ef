"""Ending and renewing leases. A receipt is a holder, a `seq`, and whether the lease is ordered."""

import sqlite3
import time
from collections import defaultdict

from ...._core.spool.schema import JSON_LIST, READY, as_json
from ...envelope import ABANDONED, NEXT_ABANDONMENT, Envelope
from .leasing import drop_if_empty

_HELD = f"+holder = ? AND seq IN {JSON_LIST}"  # The plus keeps the planner on the primary key.


def by_holder(envelopes: list[Envelope]) -> dict[int, list[Envelope]]:
    groups = defaultdict(list)
    for each in envelopes:
        groups[each.receipt[0]].append(each)
    return groups


def _numbers_of(envelopes: list[Envelope]) -> str:
    return as_json([each.receipt[1] for each in envelopes])


def extend(
    connection: sqlite3.Connection, channel: str, envelopes: list[Envelope], seconds: float
) -> list[Envelope]:
    """Return those whose lease is lost."""
    lost: list[Envelope] = []
    for holder, group in by_holder(envelopes).items():
        rows = connection.execute(
            "SELECT seq FROM messages WHERE channel = ? AND holder = ?", [channel, holder]
        )
        held = {seq for [seq] in rows}
        missing = [each for each in group if each.receipt[1] not in held]
        lost += [each for each in missing if not _hold_again(connection, each)]
        connection.execute(
            "INSERT INTO holders (id, channel, expires_at) VALUES (?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET expires_at = max(expires_at, excluded.expires_at)",
            [holder, channel, time.time() + seconds],
        )
        drop_if_empty(connection, channel, holder)
    return lost


def _hold_again(connection: sqlite3.Connection, envelope: Envelope) -> bool:
    """A lease of other rows may have made it ready, with one more death, and left it there."""
    holder, seq, is_ordered = envelope.receipt
    error = NEXT_ABANDONMENT.get(envelope.last_error or "", ABANDONED)
    if is_ordered or error == envelope.last_error:
        return False
    changed = connection.execute(
        "UPDATE messages SET holder = ?, last_error = ? "
        f"WHERE seq = ? AND +holder = {READY} AND id = ? AND attempts = ? AND last_error = ?",
        [holder, envelope.last_error, seq, envelope.id, envelope.attempts, error],
    )
    return changed.rowcount > 0


def acknowledge(connection: sqlite3.Connection, channel: str, envelopes: list[Envelope]) -> None:
    for holder, group in by_holder(envelopes).items():
        deleted = connection.execute(
            f"DELETE FROM messages WHERE {_HELD}", [holder, _numbers_of(group)]
        )
        if deleted.rowcount < len(group):
            _acknowledge_late(connection, channel, group)
        drop_if_empty(connection, channel, holder)


def _acknowledge_late(
    connection: sqlite3.Connection, channel: str, envelopes: list[Envelope]
) -> None:
    """A file never uses a `seq` again, but another file may have taken its place."""
    ids = {each.receipt[1]: each.id for each in envelopes}
    rows = connection.execute(
        "SELECT seq, holder, CAST(id AS TEXT) FROM messages "
        f"WHERE +channel = ? AND seq IN {JSON_LIST}",
        [channel, _numbers_of(envelopes)],
    )
    remove(connection, channel, {seq: holder for seq, holder, id_ in rows if id_ == ids[seq]})


def remove(connection: sqlite3.Connection, channel: str, holders_by_seq: dict[int, int]) -> None:
    numbers = as_json(list(holders_by_seq))
    connection.execute(f"DELETE FROM messages WHERE seq IN {JSON_LIST}", [numbers])
    for holder in set(holders_by_seq.values()):
        drop_if_empty(connection, channel, holder)


def move(
    connection: sqlite3.Connection,
    channel: str,
    envelopes: list[Envelope],
    new_holder: int,
    due_at: float | None,
) -> None:
    """One statement for each group that has the same lease and gets the same values."""
    groups = defaultdict(list)
    for each in envelopes:
        groups[each.attempts, each.last_error, each.receipt[0]].append(each)
    for (attempts, last_error, holder), group in groups.items():
        connection.execute(
            "UPDATE messages SET holder = ?, due_at = ?, attempts = ?, last_error = ? "
            f"WHERE {_HELD}",
            [new_holder, due_at, attempts, last_error, holder, _numbers_of(group)],
        )
        drop_if_empty(connection, channel, holder)
