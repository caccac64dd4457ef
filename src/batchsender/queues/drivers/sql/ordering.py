"""Ordered leases, with no column or index of their own.

A parked row is ready, and has its line in `due`. So the index keeps each line together, and to a
worker that keeps no order it is a row like any other.

A row that is released stays leased, to nobody, until its delay is over. So the leased rows name
every busy key. Only a lease, which holds the channel's lock, makes any of them ready again.
"""

import secrets
import time
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from sqlalchemy import ARRAY, Connection, Double, Integer, bindparam, cast, func, select, true

from ...envelope import Envelope
from ..ordering import ANY_PRIORITY, Head, OrderedLease, Row
from .dialects import AnyDatabase
from .leasing import MOST_MADE_READY
from .rows import envelope_of
from .statements import Statements
from .tables import DELAYED, LEASED, READY, Tables


class OrderedStatements:
    """Owns the SQL of ordered leases. None of it skips a locked row, which a key would pass."""

    def __init__(self, tables: Tables, kind: AnyDatabase, common: Statements) -> None:
        self.kind = kind
        self.common = common
        messages, row = tables.messages, tables.messages.c
        in_channel, most = row.channel == bindparam("name"), bindparam("most", type_=Integer)
        ready, leased = row.state == READY, row.state == LEASED
        line, size = kind.line_of(kind.typed(row.message_key)), func.length(row.body)

        self.park = messages.update().where(common.these_if(READY)).values(due=line)
        self.park_ended = (
            messages.update()
            .where(in_channel, leased, row.due <= bindparam("now"))
            .values(state=READY, due=line, lease=None, last_error=common.last_error_at_the_end)
        )
        busy_keys = (
            select(kind.typed(row.message_key)).where(in_channel, leased).distinct().subquery()
        )
        self.busy_lines = select(kind.line_of(busy_keys.c.message_key))
        is_above = row.priority > bindparam("level", type_=row.priority.type)
        self.arrivals = common.in_order([row.seq, line, size], ready, row.due == 0).limit(most)
        self.urgent_arrivals = self.arrivals.where(is_above)

        # A loose index scan, which hops from the head of each line to that of the next.
        first = common.in_order([row.due, row.priority, row.seq], ready, row.due < 0).limit(1)
        heads = select(first.subquery()).cte("heads", recursive=True)
        following = first.where(row.due > heads.c.due).correlate(heads)
        if kind.has_lateral_joins:
            head = following.lateral()
            hop = select(head).select_from(heads.join(head, true()))
        else:
            twin = messages.alias()
            is_next = twin.c.seq == following.with_only_columns(row.seq).scalar_subquery()
            hop = select(twin.c.due, twin.c.priority, twin.c.seq).join_from(heads, twin, is_next)
        heads = heads.union_all(hop)
        self.heads = select(heads.c.due, cast(heads.c.priority, Integer), heads.c.seq)

        front = common.in_order([row.seq, row.due, size], ready)
        self.front = front.where(row.due == bindparam("line")).limit(most)
        self.fronts = None
        if kind.has_lateral_joins:
            lines = func.unnest(bindparam("lines", type_=ARRAY(Double)))
            named = lines.table_valued("line").render_derived()
            front = front.where(row.due == named.c.line).correlate(named)
            fronts = front.limit(bindparam("per_line", type_=Integer)).lateral()
            self.fronts = select(fronts).select_from(named.join(fronts, true())).limit(most)


class OrderedSqlLease(OrderedLease):
    """Owns one transaction's reads and writes."""

    def __init__(
        self,
        sql: OrderedStatements,
        connection: Connection,
        channel: str,
        limits: tuple[int, int, int],
    ) -> None:
        super().__init__(*limits)
        self._sql = sql
        self._connection = connection
        self._channel = channel
        self._token = -1 - secrets.randbits(62)  # See `is_ordered`.
        self._ends_at = 0.0

    def run(self, now: float, seconds: float) -> list[Envelope] | None:
        began_at, common = time.monotonic(), self._sql.common
        if not (states := common.look_and_tidy(self._connection, self._channel, now)):
            return []
        self._lock_the_channel()
        if LEASED in states:
            self._execute(self._sql.park_ended, now=now)
        if DELAYED in states:
            due = self._execute(common.pick_ended, now=now, was=DELAYED, most=MOST_MADE_READY)
            self._execute(common.make_ready[DELAYED], rows=due.scalars().all(), now=now)
        self._ends_at = now + (time.monotonic() - began_at) + seconds
        if not self.fill():
            return None
        if not self.taken:
            return []
        self._connection.commit()  # The next lease need not wait while the bodies are read.
        self._sql.kind.begin(self._connection)
        rows = self._execute(common.read_held, rows=self.taken, token=self._token).all()
        held = {row[0]: row for row in rows}
        return [envelope_of(held[seq]) for seq in self.taken if seq in held]

    def _execute(self, statement: Any, **values: object) -> Any:
        return self._connection.execute(statement, {"name": self._channel, **values})

    def _lock_the_channel(self) -> None:
        """The lock is a row among the marks, so it needs no right but to change those."""
        common, name = self._sql.common, f"order {sha256(self._channel.encode()).hexdigest()}"
        if not self._connection.execute(common.change_mark, {"mark": name, "value": ""}).rowcount:
            self._connection.execute(common.add_mark, {"name": name, "value": ""})

    def busy_lines(self) -> set[float]:
        return set(self._execute(self._sql.busy_lines).scalars().all())

    def heads(self) -> list[Head]:
        return list(self._execute(self._sql.heads).all())

    def parked(self, lines: list[float], per_line: int, most: int) -> list[Row]:
        sql = self._sql
        if sql.fronts is not None:
            return list(self._execute(sql.fronts, lines=lines, per_line=per_line, most=most).all())
        rows: list[Row] = []
        for line in lines:
            if room := min(per_line, most - len(rows)):
                rows += self._execute(sql.front, line=line, most=room).all()
        return rows

    def arrivals(self, most: int, above_priority: int) -> list[Row]:
        sql = self._sql
        query = sql.arrivals if above_priority == ANY_PRIORITY else sql.urgent_arrivals
        return list(self._execute(query, most=most, level=above_priority).all())

    def hold(self, numbers: list[int]) -> None:
        self._execute(self._sql.common.hold, rows=numbers, lease=self._token, due=self._ends_at)

    def park(self, rows: Sequence[Row]) -> None:
        self._execute(self._sql.park, rows=[row[0] for row in rows])


def is_ordered(envelope: Envelope) -> bool:
    """The token of an ordered lease is negative."""
    return bool(envelope.receipt[0] < 0)
