"""Reading a channel's rows by state, and changing those that an operator picks."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection

from ...driver import Length, State
from ...envelope import Envelope
from .leasing import fitting_in
from .rows import as_bytes, as_stamp, bare_rows_among, envelope_of, id_of
from .statements import Statements


class ChannelRows:
    """Owns one transaction's view of a channel."""

    def __init__(self, sql: Statements, connection: Connection, now: float, channel: str) -> None:
        self._sql = sql
        self._connection = connection
        self._now = now
        self._channel = channel

    def _execute(self, statement: Any, **values: object) -> Any:
        here = {"name": self._channel, "now": self._now}
        return self._connection.execute(statement, {**here, **values})

    def length(self) -> Length:
        return Length(*self._execute(self._sql.length).one())

    def peek(self, state: State, start: int, stop: int, most_bytes: int) -> list[Envelope]:
        skip, sizes = start, list[Any]()
        for listing, count in zip(self._sql.sizes[state], self._sql.counts[state], strict=True):
            sizes += self._execute(listing.offset(skip).limit(stop - start - len(sizes)))
            skip = 0 if sizes or not skip else max(0, skip - self._execute(count).scalar_one())
        return self._read([seq for seq, _ in fitting_in(most_bytes, sizes)])

    def _read(self, numbers: Sequence[int]) -> list[Envelope]:
        rows = {row[0]: row for row in self._execute(self._sql.read, rows=numbers)}
        return [envelope_of(rows[seq]) for seq in numbers if seq in rows]

    def find(self, state: State, id: str) -> Envelope | None:
        return next(iter(self._read(self._copies_of(state, id)[:1])), None)

    def delete(self, state: State, id: str) -> int:
        copies = self._copies_of(state, id)
        return int(self._execute(self._sql.delete_if[state], rows=copies).rowcount)

    def _copies_of(self, state: State, id: str) -> list[int]:
        queries = self._sql.find[state]
        return [seq for query in queries for [seq] in self._execute(query, **_naming([id]))]

    def retry(self, ids: list[str] | None, limit: int) -> list[str]:
        pick = self._sql.pick_failed if ids is None else self._sql.pick_named
        found = self._execute(pick, most=limit, **_naming(ids or [])).all()
        revived = {"rows": [seq for seq, _ in found], "lease": as_stamp(self._now)}
        self._connection.execute(self._sql.revive, revived)
        return [id_of(*row) for row in found]

    def purge_failed(self, limit: int) -> int:
        found = self._execute(self._sql.pick_failed, most=limit).scalars().all()
        return int(self._execute(self._sql.purge, rows=found).rowcount)


def _naming(ids: list[str]) -> dict[str, Any]:
    return {"ids": list(map(as_bytes, ids)), "rows": bare_rows_among(ids)}
