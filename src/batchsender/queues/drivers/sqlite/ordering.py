"""Ordered leases, with no column or index of their own.

A key's line is a row in `holders`, with the line's negative number as its `expires_at`. To a worker
that keeps no order, it is a holder whose time is over.
"""

import sqlite3
import time
from collections.abc import Sequence
from math import inf

from ...._core.spool.schema import JSON_LIST, READY, as_json
from ...envelope import HORIZON_SECONDS, Envelope
from ..ordering import ANY_PRIORITY, Head, OrderedLease, Row, line_of
from .leasing import COLUMNS, IN_ORDER, ONE_MORE_DEATH, drop_if_empty, envelope_of, hold, make_ready
from .settling import by_holder

_KEY = "CAST(key AS TEXT)"  # as in the envelope, whose line must be the same


class Lines:
    """Owns the holders of one channel's lines, for one transaction."""

    def __init__(self, connection: sqlite3.Connection, channel: str) -> None:
        self._connection = connection
        self._channel = channel
        query = "SELECT expires_at, id FROM holders WHERE channel = ? AND expires_at < 0"
        self._holders: dict[float, int] = dict(connection.execute(query, [channel]))

    def holder_of(self, line: float) -> int:
        if line not in self._holders:
            insert = "INSERT INTO holders (channel, expires_at) VALUES (?, ?)"
            made = self._connection.execute(insert, [self._channel, line])
            self._holders[line] = made.lastrowid or 0
        return self._holders[line]

    def take_back(self, envelopes: list[Envelope], due_at: float | None) -> None:
        self._connection.executemany(
            "UPDATE messages SET holder = ?, due_at = ?, attempts = ?, last_error = ? "
            "WHERE +holder = ? AND seq = ?",
            [
                (self.holder_of(line_of(e.key)), due_at, e.attempts, e.last_error, *e.receipt[:2])
                for e in envelopes
            ],
        )
        # The lines are empty if the lease had passed to someone else.
        lines = {self.holder_of(line_of(each.key)) for each in envelopes}
        for holder in lines.union(by_holder(envelopes)):
            drop_if_empty(self._connection, self._channel, holder)


class OrderedSQLiteLease(OrderedLease):
    """Owns one transaction's reads and writes."""

    def __init__(
        self, connection: sqlite3.Connection, channel: str, limits: tuple[int, int, int]
    ) -> None:
        super().__init__(*limits)
        self._connection = connection
        self._channel = channel
        self._lines = Lines(connection, channel)
        self._values = {"channel": channel, "now": time.time()}
        self._served: list[int] = []  # The holders of the lines that it has read.

    def run(self, seconds: float) -> list[Envelope] | None:
        connection, channel = self._connection, self._channel
        make_ready(connection, channel, keeps_lines=True)
        self._park_ended_leases()
        if not self.fill():
            return None
        rows = connection.execute(
            f"SELECT {COLUMNS} FROM messages WHERE seq IN {JSON_LIST}", [as_json(self.taken)]
        )
        found = {row[0]: envelope_of(row) for row in rows}
        if envelopes := [found[seq] for seq in self.taken]:
            hold(connection, channel, envelopes, seconds, is_ordered=True)
        for envelope in (each for each in envelopes if each.due_at):
            envelope.check_times(time.time())
            envelope.due_at = None  # The first of its line has decided that.
        for holder in self._served:
            drop_if_empty(connection, channel, holder)
        return envelopes

    def has_a_free_line(self) -> bool:
        """It only reads."""
        return not self.busy_lines().issuperset(line for line, _, _ in self.heads())

    def _park_ended_leases(self) -> None:
        connection = self._connection
        ended = "FROM holders WHERE channel = :channel AND expires_at BETWEEN 0 AND :now"
        rows = connection.execute(
            f"SELECT seq, {_KEY} FROM messages "
            f"WHERE channel = :channel AND holder IN (SELECT id {ended})",
            self._values,
        ).fetchall()
        connection.executemany(
            "UPDATE messages SET holder = ?, due_at = NULL, "
            f"last_error = {ONE_MORE_DEATH} WHERE seq = ?",
            [(self._lines.holder_of(line_of(key)), seq) for seq, key in rows],
        )
        connection.execute(f"DELETE {ended}", self._values)

    def busy_lines(self) -> set[float]:
        leased = self._connection.execute(
            f"SELECT DISTINCT {_KEY} FROM messages WHERE channel = :channel AND holder IN "
            "(SELECT id FROM holders WHERE channel = :channel AND expires_at > 0)",
            self._values,
        )
        is_delayed = f"AND m.due_at > :now AND m.due_at <= :now + {HORIZON_SECONDS}"
        waiting = self._read_heads("h.expires_at", is_delayed)
        return {line_of(key) for [key] in leased}.union(line for [line] in waiting)

    def heads(self) -> list[Head]:
        return self._read_heads("h.expires_at, CAST(m.priority AS INTEGER), m.seq").fetchall()

    def _read_heads(self, columns: str, condition: str = "") -> sqlite3.Cursor:
        return self._connection.execute(
            f"SELECT {columns} FROM holders h CROSS JOIN messages m ON m.seq = "
            "(SELECT seq FROM messages WHERE channel = :channel AND holder = h.id "
            f"{IN_ORDER} LIMIT 1) "
            f"WHERE h.channel = :channel AND h.expires_at < 0 {condition}",
            self._values,
        )

    def parked(self, lines: list[float], per_line: int, most: int) -> list[Row]:
        rows: list[Row] = []
        for line in lines:
            if room := min(per_line, most - len(rows)):
                self._served.append(holder := self._lines.holder_of(line))
                rows += self._connection.execute(
                    "SELECT seq, ?, length(body) FROM messages "
                    f"WHERE channel = ? AND holder = ? {IN_ORDER} LIMIT ?",
                    [line, self._channel, holder, room],
                )
        return rows

    def arrivals(self, most: int, above_priority: int) -> list[Row]:
        """What it has taken is still among them, since `run` holds it all at once."""
        lowest = -inf if above_priority == ANY_PRIORITY else above_priority + 1.0
        rows = self._connection.execute(
            f"SELECT seq, {_KEY}, length(body) FROM messages WHERE channel = ? "
            f"AND holder = {READY} AND priority >= ? AND +seq NOT IN {JSON_LIST} "
            f"{IN_ORDER} LIMIT ?",
            [self._channel, lowest, as_json(self.taken), most],
        )
        return [(seq, line_of(key), size) for seq, key, size in rows]

    def hold(self, numbers: list[int]) -> None:
        return

    def park(self, rows: Sequence[Row]) -> None:
        self._connection.executemany(
            "UPDATE messages SET holder = ? WHERE seq = ?",
            [(self._lines.holder_of(line), seq) for seq, line, _ in rows],
        )
