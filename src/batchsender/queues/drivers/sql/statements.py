"""The SQL, built once for each queue.

Rows are picked with SKIP LOCKED, so that workers never wait for each other. Each change then
repeats the condition of the pick, which keeps it right on a database that locks nothing.
"""

from typing import Any

from sqlalchemy import (
    Connection,
    Integer,
    LargeBinary,
    and_,
    bindparam,
    case,
    func,
    literal,
    or_,
    select,
)
from sqlalchemy.sql import ColumnElement, Select

from ...driver import State
from ...envelope import ABANDONED, HORIZON_SECONDS, MOST_ATTEMPTS, NEVER_DUE, NEXT_ABANDONMENT
from .dialects import AnyDatabase
from .rows import COLUMNS, id_or_a_new_one, stamp_at_the_end
from .tables import DELAYED, FAILED, HEAD, LEASED, READY, Tables


class Statements:
    """An UPDATE also sets each column that is named among its parameters."""

    def __init__(self, tables: Tables, kind: AnyDatabase) -> None:
        self._tables = tables
        messages, marks, row = tables.messages, tables.marks, tables.messages.c
        whole = [kind.typed(row[name]) for name in COLUMNS]
        these = self._these = kind.among(row.seq, "rows")
        held = and_(these, row.lease == bindparam("token"))
        has_ended = row.due <= bindparam("now")
        ready, delayed, leased, failed = (row.state == n for n in (READY, DELAYED, LEASED, FAILED))

        #: An ordered lease has released it, and it keeps its key busy until it is due.
        is_released = row.lease.is_(None)
        #: See `Envelope.record_deaths`.
        self.last_error_at_the_end = case(
            (is_released, row.last_error),
            *((row.last_error == _text(was), _text(now)) for was, now in NEXT_ABANDONMENT.items()),
            else_=_text(ABANDONED),
        )

        self.insert = messages.insert().inline()

        # Only another program stores such rows, and no lease would ever come to them.
        is_misplaced = and_(ready, row.due > 0)
        is_never_due = and_(
            delayed, row.due > bindparam("now", type_=row.due.type) + HORIZON_SECONDS
        )
        in_channel = messages.update().where(self._in_channel)
        self.tidy = (
            in_channel.where(is_misplaced).values(state=DELAYED),
            in_channel.where(is_never_due).values(state=FAILED, due=0, last_error=_text(NEVER_DUE)),
        )
        #: For READY, DELAYED and LEASED, a row that is due or else NULL. It locks nothing.
        #: A last column is NULL unless there are rows to tidy.
        firsts = [self._first(state, has_ended) for state in (ready, delayed, leased)]
        self.look = select(
            *firsts, func.coalesce(self._first(is_misplaced), self._first(is_never_due))
        )
        self.pick_ended = self._pick([row.seq], row.state == bindparam("was"), has_ended)
        ended = messages.update().where(row.due + 0 <= bindparam("now"))
        self.make_ready = {
            # In this order, because MySQL lets each value see those set before it.
            DELAYED: ended.where(self.these_if(DELAYED)).ordered_values(
                (row.lease, stamp_at_the_end(messages)), (row.state, READY), (row.due, 0)
            ),
            # It keeps its token, so its holder can still renew it until someone else takes it.
            LEASED: ended.where(self.these_if(LEASED)).values(
                state=READY, due=0, last_error=self.last_error_at_the_end
            ),
        }
        self.pick_ready = self._pick(
            [row.seq, kind.typed(row.priority), func.length(row.body)], ready
        )
        level = bindparam("level", type_=row.priority.type)
        self.pick_higher = self.pick_ready.where(row.due == 0, row.priority > level)
        # With `=`, the primary key would give this order too, through every channel's rows.
        self.pick_later = self.pick_ready.where(
            row.due == 0, row.priority.between(level, level), row.seq > bindparam("after")
        )
        one_more_attempt = case(
            (row.attempts < 0, 1),
            (row.attempts < MOST_ATTEMPTS, row.attempts + 1),
            else_=MOST_ATTEMPTS,
        )
        self.hold = (
            messages.update()
            .where(self.these_if(READY))
            .values(state=LEASED, attempts=one_more_attempt, id=id_or_a_new_one(messages))
        )
        self.read_held = select(*whole).where(held)
        self.still_held = select(row.seq).where(held)

        self.move = messages.update().where(held)
        end = kind.clock() + bindparam("seconds", type_=row.due.type)
        self.extend = self.move.values(state=LEASED, due=case((row.due > end, row.due), else_=end))
        self.delete = messages.delete().where(held)
        # SQLite and TRUNCATE use a `seq` again, and another program may repeat its ids.
        self.delete_late = messages.delete().where(
            row.seq == bindparam("row"),
            self._in_channel,
            kind.typed(row.id) == bindparam("its_id"),
            kind.typed(row.body) == bindparam("its_body"),
            or_(row.attempts > 0, row.last_error.is_not(None)),  # It was leased before.
        )

        #: A state is one or more stretches of the index, in the order that `peek` shows them.
        parts: dict[State, list[ColumnElement[bool]]] = {
            "pending": [and_(leased, or_(has_ended, is_released)), ready, delayed],
            "in_progress": [and_(leased, ~has_ended, ~is_released)],
            "failed": [failed],
        }
        self.counts = {
            state: [select(func.count()).where(self._in_channel, part) for part in its_parts]
            for state, its_parts in parts.items()
        }
        self.length = select(
            *(
                sum((each.scalar_subquery() for each in rest), first.scalar_subquery())
                for first, *rest in self.counts.values()
            )
        )
        self.sizes = {
            state: [self.in_order([row.seq, func.length(row.body)], part) for part in its_parts]
            for state, its_parts in parts.items()
        }
        self.read = select(*whole).where(these)

        is_named = or_(kind.among(kind.typed(row.id), "ids"), and_(row.id.is_(None), these))
        self.find = {
            state: [self.in_order([row.seq], part, is_named) for part in its_parts]
            for state, its_parts in parts.items()
        }
        self.delete_if = {
            state: messages.delete().where(these, or_(*its_parts))
            for state, its_parts in parts.items()
        }

        self.pick_failed = self._pick([row.seq, kind.typed(row.id)], failed)
        self.pick_named = self.pick_failed.where(is_named)
        self.revive = (
            messages.update()
            .where(self.these_if(FAILED))
            .values(state=READY, due=0, attempts=0, expires_at=None)
        )
        self.purge = messages.delete().where(self.these_if(FAILED))

        is_the_mark = marks.c.name == bindparam("mark")
        self.get_mark = select(marks.c.value).where(is_the_mark)
        self.change_mark = marks.update().where(is_the_mark)
        self.add_mark = marks.insert()

        groups, member = tables.groups, tables.groups.c.member
        in_group = groups.c.name == bindparam("group")
        self.lock_group = groups.update().where(in_group, member == HEAD).values(result=b"")
        self.members = select(member).where(in_group, member != HEAD)
        self.results = self.members.with_only_columns(groups.c.result).order_by(member)
        self.add_member = groups.insert()
        self.forget = groups.delete().where(in_group)

    def these_if(self, state: int) -> ColumnElement[bool]:
        """The sum keeps the planner on the primary key."""
        return and_(self._these, self._tables.messages.c.state + 0 == state)

    @property
    def _in_channel(self) -> ColumnElement[bool]:
        return self._tables.messages.c.channel == bindparam("name")

    def look_and_tidy(self, connection: Connection, channel: str, now: float) -> set[int]:
        """The states in which the channel has a row due."""
        here = {"name": channel, "now": now}
        *firsts, odd = connection.execute(self.look, here).one()
        if odd is not None:
            for statement in self.tidy:
                connection.execute(statement, here)
            *firsts, _ = connection.execute(self.look, here).one()
        return {state for state, first in enumerate(firsts) if first is not None}

    def in_order(self, columns: list[Any], *conditions: ColumnElement[bool]) -> Select[Any]:
        tables = self._tables
        query = select(*columns).where(self._in_channel, *conditions).order_by(*tables.order)
        for dialect in ("mysql", "mariadb"):  # which lock every row that they sort
            query = query.with_hint(
                tables.messages, f"FORCE INDEX (`{tables.index.name}`)", dialect
            )
        return query

    def _first(self, *conditions: ColumnElement[bool]) -> ColumnElement[int]:
        return self.in_order([self._tables.messages.c.seq], *conditions).limit(1).scalar_subquery()

    def _pick(self, columns: list[Any], *conditions: ColumnElement[bool]) -> Select[Any]:
        query = self.in_order(columns, *conditions).limit(bindparam("most", type_=Integer))
        return query.with_for_update(skip_locked=True)


def _text(text: str) -> ColumnElement[bytes]:
    return literal(text.encode(), LargeBinary)
