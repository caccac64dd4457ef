"""Unique keys. Each is a row among the marks, whose value is a Pointer."""

import time

from sqlalchemy import Connection, bindparam, or_, select

from ...driver import MarkChange, Sweep
from ...envelope import Envelope
from ...unique import AFTER_THE_KEYS, KEY_START, KEYS_PER_SWEEP, Pointer, pointer_to
from .dialects import AnyDatabase
from .rows import id_of, row_of
from .statements import Statements
from .tables import FAILED, LEASED, Tables


class UniqueKeys:
    """Owns the statements. Each method is the work of one transaction."""

    def __init__(self, tables: Tables, kind: AnyDatabase, sql: Statements) -> None:
        self._sql = sql
        mark, row = tables.marks.c, tables.messages.c
        self._lock = sql.change_mark.values(value=mark.value)
        self._change = sql.change_mark.where(mark.value == bindparam("old"))
        self._insert = tables.messages.insert()
        is_fresh = or_(row.expires_at.is_(None), row.expires_at > bindparam("now"))
        self._waiting_or_running = select(kind.typed(row.id)).where(
            row.seq == bindparam("row"), row.state != FAILED, or_(row.state == LEASED, is_fresh)
        )
        self._ids = select(row.seq, kind.typed(row.id)).where(kind.among(row.seq, "rows"))
        self._page = (
            select(mark.name, mark.value)
            .where(mark.name > bindparam("after"), mark.name < AFTER_THE_KEYS)
            .order_by(mark.name)
            .limit(KEYS_PER_SWEEP)
        )
        # A caller's transaction may keep a key locked for long, and the sweep must not wait for it.
        self._lock_if_free = (
            select(mark.name)
            .where(mark.name.in_(bindparam("marks", expanding=True)))
            .with_for_update(skip_locked=True)
        )
        self._delete = tables.marks.delete().where(
            mark.name == bindparam("mark"), mark.value == bindparam("old")
        )

    def put_once(
        self,
        connection: Connection,
        channel: str,
        envelopes: list[Envelope],
        change: MarkChange | None,
        clock_lead: float,
    ) -> list[str] | None:
        """Raises IntegrityError if another transaction has just added one of the same marks."""
        if change is not None and not self._change_mark(connection, change):
            return None
        # Every transaction locks its keys in the same order, so that no two wait for each other.
        ids = {
            each: self._put_unless_held(connection, channel, each, clock_lead)
            for each in sorted(envelopes, key=lambda each: each.key or "")
        }
        return [ids[each] for each in envelopes]

    def _change_mark(self, connection: Connection, change: MarkChange) -> bool:
        name, old, new = change
        if old is not None:
            changed = connection.execute(self._change, {"mark": name, "old": old, "value": new})
            return changed.rowcount > 0
        if connection.scalar(self._sql.get_mark, {"mark": name}) is not None:
            return False
        connection.execute(self._sql.add_mark, {"name": name, "value": new})
        return True

    def _put_unless_held(
        self, connection: Connection, channel: str, envelope: Envelope, clock_lead: float
    ) -> str:
        key = envelope.key
        if key is not None and (holder := self._lock_and_find_holder(connection, envelope)):
            return holder
        added = connection.execute(self._insert, row_of(envelope, channel, False, clock_lead))
        if key is not None:
            assert added.inserted_primary_key is not None
            value = pointer_to(added.inserted_primary_key[0], envelope.id, time.time() + clock_lead)
            connection.execute(self._sql.change_mark, {"mark": key, "value": value})
        return envelope.id

    def _lock_and_find_holder(self, connection: Connection, envelope: Envelope) -> str | None:
        here = {"mark": envelope.key}
        if not connection.execute(self._lock, here).rowcount:
            connection.execute(self._sql.add_mark, {"name": envelope.key, "value": "new"})
            return None
        pointer = Pointer.parse(connection.scalar(self._sql.get_mark, here))
        if pointer.names(envelope.id):
            return envelope.id
        found = connection.scalar(
            self._waiting_or_running, {"row": pointer.seq, "now": time.time()}
        )
        holder = id_of(pointer.seq, found)
        return holder if pointer.names(holder) else None

    def sweep(self, connection: Connection, cursor: str, latest: float) -> Sweep:
        """Keys that were set after the time `latest` are kept."""
        page = connection.execute(self._page, {"after": cursor or KEY_START}).all()
        if not page:
            return Sweep("", 0)
        pointers = [Pointer.parse(value) for _, value in page]
        rows = connection.execute(self._ids, {"rows": [each.seq for each in pointers]})
        ids = {seq: id_of(seq, stored) for seq, stored in rows}
        stale = {
            name: value
            for (name, value), pointer in zip(page, pointers, strict=True)
            if pointer.stored_at <= latest and not pointer.names(ids.get(pointer.seq))
        }
        locked = (
            connection.scalars(self._lock_if_free, {"marks": list(stale)}).all() if stale else []
        )
        if locked:
            connection.execute(
                self._delete, [{"mark": name, "old": stale[name]} for name in locked]
            )
        return Sweep(page[-1].name if len(page) == KEYS_PER_SWEEP else "", len(locked))
