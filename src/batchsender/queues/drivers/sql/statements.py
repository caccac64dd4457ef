"""The SQL, built once for each queue.

Rows are picked with SKIP LOCKED, so that workers never wait for each other. Each change then
repeats the condition of the pick, which keeps it right on a database that locks nothing.
"""

from typing import Any

from sqlalchemy import ARRAY, Integer, Text, and_, bindparam, case, func, literal, or_, select
from sqlalchemy.sql import ColumnElement, Select

from ...driver import State
from ...envelope import ABANDONED
from .dialects import AnyDatabase
from .rows import COLUMNS, id_or_a_new_one
from .tables import DELAYED, FAILED, HEAD, LEASED, READY, Tables


class Statements:
    """An UPDATE also sets each column that is named among its parameters."""

    def __init__(self, tables: Tables, kind: AnyDatabase) -> None:
        self._tables = tables
        messages, marks, row = tables.messages, tables.marks, tables.messages.c
        whole = [row[name] for name in COLUMNS]
        these = self._these = kind.among(row.seq, "rows")
        held = and_(these, row.lease == bindparam("token"))
        has_ended = row.due <= bindparam("now")
        ready, delayed, leased, failed = (row.state == n for n in (READY, DELAYED, LEASED, FAILED))

        #: An ordered lease has released it, and it keeps its key busy until it is due.
        is_released = row.lease.is_(None)
        self.last_error_at_the_end = case(
            (is_released, row.last_error), else_=literal(ABANDONED.encode(), row.last_error.type)
        )

        self.insert = messages.insert().inline()

        #: For READY, DELAYED and LEASED, a row that is due or else NULL. It locks nothing.
        self.look = select(
            *(
                self.in_order([row.seq], state, has_ended).limit(1).scalar_subquery()
                for state in (ready, delayed, leased)
            )
        )
        #: For PostgreSQL: which of some channels have a row that is due, and is not parked.
        names = func.unnest(bindparam("names", type_=ARRAY(Text))).column_valued("name")
        is_due = row.due.between(0, func.date_part("epoch", func.statement_timestamp()))
        first = select(row.seq).where(row.channel == names, is_due).order_by(*tables.order).limit(1)
        firsts = (first.where(each).scalar_subquery() for each in (ready, delayed, leased))
        self.glance = select(names).where(func.coalesce(*firsts).is_not(None))
        self.pick_ended = self._pick([row.seq], row.state == bindparam("was"), has_ended)
        ended = messages.update().where(row.due + 0 <= bindparam("now")).values(state=READY, due=0)
        self.make_ready = {
            DELAYED: ended.where(self.these_if(DELAYED)),
            LEASED: ended.where(self.these_if(LEASED)).values(
                last_error=self.last_error_at_the_end
            ),
        }
        self.pick_ready = self._pick([row.seq, row.priority, func.length(row.body)], ready)
        level = bindparam("level", type_=row.priority.type)
        self.pick_higher = self.pick_ready.where(row.due == 0, row.priority > level)
        # With `=`, the primary key would give this order too, through every channel's rows.
        self.pick_later = self.pick_ready.where(
            row.due == 0, row.priority.between(level, level), row.seq > bindparam("after")
        )
        self.hold = (
            messages.update()
            .where(self.these_if(READY))
            .values(state=LEASED, attempts=row.attempts + 1)
        )
        self.hold = self.hold.values(id=id_or_a_new_one(messages))
        self.read_held = select(*whole).where(held)

        self.move = messages.update().where(held)
        end = bindparam("end", type_=row.due.type)
        self.extend = self.move.values(state=LEASED, due=case((row.due > end, row.due), else_=end))
        self.delete = messages.delete().where(held)

        self.channels = kind.distinct(row.channel)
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
        self.lists = {
            state: [self.in_order(whole, part) for part in its_parts]
            for state, its_parts in parts.items()
        }

        self.pick_failed = self._pick([row.seq, row.id], failed)
        is_named = or_(kind.among(row.id, "ids"), and_(row.id.is_(None), these))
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

    def in_order(self, columns: list[Any], *conditions: ColumnElement[bool]) -> Select[Any]:
        tables = self._tables
        query = select(*columns).where(self._in_channel, *conditions).order_by(*tables.order)
        for dialect in ("mysql", "mariadb"):  # which lock every row that they sort
            query = query.with_hint(
                tables.messages, f"FORCE INDEX (`{tables.index.name}`)", dialect
            )
        return query

    def _pick(self, columns: list[Any], *conditions: ColumnElement[bool]) -> Select[Any]:
        query = self.in_order(columns, *conditions).limit(bindparam("most", type_=Integer))
        return query.with_for_update(skip_locked=True)
