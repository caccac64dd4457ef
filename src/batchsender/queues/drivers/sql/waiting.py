"""How long the next row of a channel has waited."""

from bisect import bisect_left

from sqlalchemy import Connection, Executable, bindparam, func, select

from .statements import Statements
from .tables import DELAYED, LEASED, READY, Tables

MOST_SIGHTINGS = 1000


class WaitingTimes:
    """Owns the sightings: the table's highest `seq` at each of some moments.

    A ready row has the time in its `lease`, unless another program stored it. Such a row has waited
    at least since the first sighting that includes it.
    """

    def __init__(self, tables: Tables, sql: Statements) -> None:
        row = tables.messages.c
        columns = [row.state, row.due, row.lease, row.seq]
        has_ended = row.due <= bindparam("now")
        self._firsts: list[Executable] = [
            sql.in_order(columns, *conditions).limit(1)
            for conditions in (
                (row.state == READY, row.due < 0),
                (row.state == READY, row.due == 0),
                (row.state == DELAYED, has_ended),
                (row.state == LEASED, has_ended),
            )
        ]
        self._highest = select(func.max(row.seq))
        self._sightings: list[tuple[int, float]] = []

    def since(self, connection: Connection, now: float, channel: str) -> float | None:
        here = {"name": channel, "now": now}
        firsts = [row for query in self._firsts for row in connection.execute(query, here)]
        self._record(connection.scalar(self._highest) or 0, now)
        return min((self._since(now, *row) for row in firsts), default=None)

    def _since(self, now: float, state: int, due: float, stamp: object, seq: int) -> float:
        if state != READY and due > 0:
            return due
        # A stamp may be a little ahead of the clock. The token of an ended lease is far from it.
        if isinstance(stamp, int) and 0 < stamp / 1000 <= now + 60:
            return min(stamp / 1000, now)
        place = bisect_left(self._sightings, (seq, 0))
        return self._sightings[place][1] if place < len(self._sightings) else now

    def _record(self, highest: int, now: float) -> None:
        sightings = self._sightings
        while sightings and sightings[-1][0] > highest:  # SQLite and TRUNCATE use numbers again.
            sightings.pop()
        if not sightings or sightings[-1][0] < highest:
            sightings.append((highest, now))
        if len(sightings) > MOST_SIGHTINGS:
            del sightings[1:-1:2]
