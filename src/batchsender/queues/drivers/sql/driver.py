"""Each call is one short transaction. A lease is a token and a time in the row, not a lock."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from sqlalchemy import Connection
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from ...._core.errors import ConfigurationError, InvalidMessage, MessageTooLarge
from ...driver import Driver, Length, MarkChange, Refusal, State, Sweep
from ...envelope import Envelope
from . import settling
from .address import SqlAddress
from .database import SqlDatabase, T, Work
from .dialects import kind_of
from .glancing import Glancing, glance_statement
from .leasing import Leasing
from .looking import ChannelRows
from .ordering import OrderedSqlLease, OrderedStatements, is_ordered
from .rows import row_of
from .statements import Statements
from .tables import DELAYED, FAILED, HEAD, LEASED, LONGEST_CHANNEL_BYTES, READY, Tables, reason_of
from .unique import UniqueKeys
from .waiting import WaitingTimes

CHECK_VIOLATION = "23514"


class SqlDriver(Driver):
    poll_seconds = 0.25
    has_groups = has_put_once = True

    _database: SqlDatabase
    _renewals: SqlDatabase  # a pool of their own, so that none waits behind a call that hangs
    _leasing: Leasing
    _glancing: Glancing
    _waiting: WaitingTimes

    def __init__(
        self,
        url: str,
        *,
        table: str | None = None,
        marks_table: str | None = None,
        groups_table: str | None = None,
        schema: str | None = None,
    ) -> None:
        self._address = SqlAddress(url)
        names = self._address.table_options
        tables = {"table": table, "marks_table": marks_table, "groups_table": groups_table}
        for option, name in {**tables, "schema": schema}.items():
            if name is not None and names.setdefault(option, name) != name:
                raise ConfigurationError(f"{option}={name!r} differs from the URL's; give only one")
        self._tables = Tables(**names)
        self._dialect = self._address.new_engine().dialect
        self._kind = kind_of(self._dialect.name)
        self._sql = Statements(self._tables, self._kind)
        self._ordered_sql = OrderedStatements(self._tables, self._kind, self._sql)
        self._unique_keys = UniqueKeys(self._tables, self._kind, self._sql)
        self._glance = glance_statement(self._tables, self._kind)
        self.keeps_order = self._kind.keeps_order
        self.glance_seconds = self._kind.glance_seconds
        self.secrets = self._address.secrets
        self.has_outbox = self._dialect.name in ("postgresql", "sqlite")
        self.max_envelope_bytes = self._kind.max_envelope_bytes

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        driver._database = SqlDatabase(self._address.new_engine(), self._kind, self._tables)
        driver._renewals = SqlDatabase(self._address.new_engine(), self._kind, self._tables)
        driver._leasing = Leasing(self._sql, self.max_batch_bytes)
        driver._glancing = Glancing(self._glance)
        driver._waiting = WaitingTimes(self._tables, self._sql)
        return driver

    def check_channel(self, channel: str) -> None:
        if len(channel.encode()) > LONGEST_CHANNEL_BYTES:
            raise InvalidMessage(
                f"a channel and its prefix may have {LONGEST_CHANNEL_BYTES} bytes; shorten them"
            )

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        asked_at = time.time()

        def insert(connection: Connection, now: float) -> None:
            rows = [row_of(each, channel, failed, now - asked_at) for each in envelopes]
            connection.execute(self._sql.insert, rows)  # row by row, so no limit on parameters

        try:
            await self._database.run(insert)
            return []
        except DBAPIError as error:
            if not _blames_a_row(error):
                raise
            if len(envelopes) == 1:
                return [Refusal(envelopes[0], reason_of(error), is_final=True)]
        middle = len(envelopes) // 2
        refusals = await self.put(channel, envelopes[:middle], failed=failed)
        return refusals + await self.put(channel, envelopes[middle:], failed=failed)

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        return await self._database.run(
            lambda connection, now: self._leasing.lease(connection, now, channel, count, seconds)
        )

    async def lease_in_order(
        self, channel: str, count: int, seconds: float, per_key: int
    ) -> list[Envelope] | None:
        def lease(connection: Connection, now: float) -> list[Envelope] | None:
            limits = count, per_key, self.max_batch_bytes
            return OrderedSqlLease(self._ordered_sql, connection, channel, limits).run(now, seconds)

        self._glancing.note_an_ordered_lease(channel)
        return await self._change_or_add(lease)

    async def glance(self, channels: list[str]) -> list[str]:
        return await self._database.run_statements(
            lambda connection: self._glancing.glance(connection, channels), prepare=True
        )

    async def extend(
        self, channel: str, envelopes: list[Envelope], seconds: float
    ) -> list[Envelope]:
        return await self._renewals.run_statements(
            lambda connection: settling.extend(self._sql, connection, envelopes, seconds)
        )

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._database.run_statements(
            lambda connection: settling.acknowledge(self._sql, connection, channel, envelopes)
        )
        self._glancing.note_a_free_key(channel)

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        if ordered := list(filter(is_ordered, envelopes)):
            await self._move(ordered, LEASED, delay)
        if others := [each for each in envelopes if not is_ordered(each)]:
            await self._move(others, DELAYED if delay else READY, delay)

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._move(envelopes, FAILED, 0)
        self._glancing.note_a_free_key(channel)

    async def _move(self, envelopes: list[Envelope], state: int, delay: float) -> None:
        await self._database.run(
            lambda c, now: settling.move(self._sql, c, envelopes, state, now + delay)
        )

    async def join(self, group: str, member: int, size: int, result: bytes) -> list[bytes] | None:
        if len(result) > self.max_envelope_bytes:
            raise MessageTooLarge(
                f"a result may have {self.max_envelope_bytes} bytes; store it, and return its name"
            )
        sql, here = self._sql, {"group": group}

        def join(connection: Connection, now: float) -> list[bytes] | None:
            # In turn, or the last two members could each miss the other.
            if not connection.execute(sql.lock_group, here).rowcount:
                connection.execute(sql.add_member, {"name": group, "member": HEAD, "result": b""})
            done = set(connection.scalars(sql.members, here))
            if member not in done:
                row = {"name": group, "member": member, "result": result}
                connection.execute(sql.add_member, row)
            if len(done | {member}) < size:
                return None
            return list(connection.scalars(sql.results, here))

        return await self._change_or_add(join)

    async def forget(self, group: str) -> None:
        def forget(connection: Connection, now: float) -> None:
            for statement in (self._sql.lock_group, self._sql.forget):  # not while one joins
                connection.execute(statement, {"group": group})

        await self._database.run(forget)

    async def put_once(
        self, channel: str, envelopes: list[Envelope], change: MarkChange | None
    ) -> list[str] | None:
        def put_once(connection: Connection, now: float) -> list[str] | None:
            clock_lead = now - time.time()
            return self._unique_keys.put_once(connection, channel, envelopes, change, clock_lead)

        return await self._change_or_add(put_once)

    async def sweep_keys(self, cursor: str, age: float) -> Sweep:
        def sweep(connection: Connection, now: float) -> Sweep:
            return self._unique_keys.sweep(connection, cursor, now - age)

        return await self._database.run_if_there(self._tables.marks, sweep, Sweep("", 0))

    async def _if_there(self, work: Work[T], otherwise: T) -> T:
        return await self._database.run_if_there(self._tables.messages, work, otherwise)

    async def _in_channel(self, channel: str, work: Callable[[ChannelRows], T], otherwise: T) -> T:
        return await self._if_there(
            lambda c, now: work(ChannelRows(self._sql, c, now, channel)), otherwise
        )

    async def exists(self) -> bool:
        self._database.forget_the_tables()
        try:
            return await self._if_there(lambda connection, now: True, False)
        except Exception as error:
            if self._kind.is_a_missing_database(getattr(error, "orig", error)):
                return False
            raise

    async def channels(self) -> list[str]:
        column = self._tables.messages.c.channel
        return await self._if_there(lambda c, now: self._kind.distinct(c, column), [])

    async def length(self, channel: str) -> Length:
        return await self._in_channel(channel, ChannelRows.length, Length(0, 0, 0))

    async def waiting_since(self, channel: str) -> float | None:
        def by_our_clock(connection: Connection, now: float) -> float | None:
            clock_lead = now - time.time()
            since = self._waiting.since(connection, now, channel)
            return None if since is None else since - clock_lead

        return await self._if_there(by_our_clock, None)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        return await self._in_channel(
            channel, lambda rows: rows.peek(state, start, stop, self.max_batch_bytes), []
        )

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        return await self._in_channel(channel, lambda rows: rows.find(state, id), None)

    async def delete(self, channel: str, state: State, id: str) -> int:
        return await self._in_channel(channel, lambda rows: rows.delete(state, id), 0)

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        return await self._in_channel(channel, lambda rows: rows.retry(ids, limit), [])

    async def purge_failed(self, channel: str, limit: int) -> int:
        return await self._in_channel(channel, lambda rows: rows.purge_failed(limit), 0)

    async def set_mark(self, name: str, value: str) -> None:
        def set_mark(connection: Connection, now: float) -> None:
            changed = connection.execute(self._sql.change_mark, {"mark": name, "value": value})
            if not changed.rowcount:
                connection.execute(self._sql.add_mark, {"name": name, "value": value})

        await self._change_or_add(set_mark)

    async def _change_or_add(self, work: Work[T]) -> T:
        try:
            return await self._database.run(work)
        except IntegrityError:  # another process added the row first, so now it can be changed
            return await self._database.run(work)

    async def get_mark(self, name: str) -> str | None:
        mark = await self._database.run_if_there(
            self._tables.marks, lambda c, now: c.scalar(self._sql.get_mark, {"mark": name}), None
        )
        return None if mark is None else str(mark)

    async def migrate(self) -> None:
        self._database.forget_the_tables()
        await self._database.run(lambda connection, now: None)

    def ddl(self) -> str:
        return self._tables.ddl(self._dialect)

    def drop_connections(self) -> None:
        self._database.drop_connections()
        self._renewals.drop_connections()

    async def aclose(self) -> None:
        await asyncio.gather(self._database.aclose(), self._renewals.aclose())


def _blames_a_row(error: DBAPIError) -> bool:
    """A value that the database cannot hold, or that a constraint of its owner's forbids."""
    sqlstate = getattr(error.orig, "sqlstate", None) or ""
    return isinstance(error, DataError) or sqlstate.startswith(("22", CHECK_VIOLATION))
