"""Each call is one short transaction. A lease is a token and a time in the row, not a lock."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self

from sqlalchemy import Connection, Executable
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from ...._core.errors import ConfigurationError, InvalidMessage, MessageTooLarge
from ...driver import Driver, Length, Refusal, State
from ...envelope import Envelope
from .address import SqlAddress
from .database import SqlDatabase, T, Work
from .dialects import kind_of
from .leasing import Leasing
from .ordering import OrderedSqlLease, OrderedStatements, is_ordered
from .rows import as_bytes, bare_rows_among, envelope_of, id_of, row_of
from .statements import Statements
from .tables import DELAYED, FAILED, HEAD, LEASED, LONGEST_CHANNEL_BYTES, READY, Tables, reason_of

CHECK_VIOLATION = "23514"


class SqlDriver(Driver):
    poll_seconds = 0.25
    has_groups = True

    _database: SqlDatabase
    _leasing: Leasing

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
        self.keeps_order = self._kind.keeps_order
        self.glance_seconds = self._kind.glance_seconds
        self.secrets = self._address.secrets
        self.has_outbox = self._dialect.name in ("postgresql", "sqlite")
        self.max_envelope_bytes = self._kind.max_envelope_bytes

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        driver._database = SqlDatabase(self._address.new_engine(), self._kind, self._tables)
        driver._leasing = Leasing(self._sql, self.max_batch_bytes)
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

        return await self._change_or_add(lease)

    async def glance(self, channels: list[str]) -> list[str]:
        return await self._database.read(self._sql.glance, {"names": channels})

    async def extend(self, channel: str, envelopes: list[Envelope], seconds: float) -> None:
        await self._settle(envelopes, self._sql.extend, lambda now: {"end": now + seconds})

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._settle(envelopes, self._sql.delete, lambda now: {})

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        if ordered := list(filter(is_ordered, envelopes)):
            await self._move(ordered, LEASED, delay)
        if others := [each for each in envelopes if not is_ordered(each)]:
            await self._move(others, DELAYED if delay else READY, delay)

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._move(envelopes, FAILED, 0)

    async def _move(self, envelopes: list[Envelope], state: int, delay: float) -> None:
        await self._settle(
            envelopes,
            self._sql.move,
            lambda now: {
                "state": state,
                "due": 0 if state == READY else now + delay,
                "lease": None,
            },
            lambda each: (("attempts", each.attempts), ("last_error", as_bytes(each.last_error))),
        )

    async def _settle(
        self,
        envelopes: list[Envelope],
        statement: Executable,
        shared_values: Callable[[float], dict[str, Any]],
        own_values: Callable[[Envelope], tuple[tuple[str, Any], ...]] = lambda each: (),
    ) -> None:
        """One statement for each group that has the same lease and gets the same values."""
        groups: defaultdict[tuple[tuple[str, Any], ...], list[int]] = defaultdict(list)
        for each in envelopes:
            token, seq = each.receipt
            groups[("token", token), *own_values(each)].append(seq)

        def settle(connection: Connection, now: float) -> None:
            for values, rows in groups.items():
                connection.execute(statement, {**shared_values(now), **dict(values), "rows": rows})

        await self._database.run(settle)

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

    async def channels(self) -> list[str]:
        return await self._database.run(lambda c, now: list(c.scalars(self._sql.channels)))

    async def length(self, channel: str) -> Length:
        counts: Any = await self._database.run(
            lambda c, now: c.execute(self._sql.length, {"name": channel, "now": now}).one()
        )
        return Length(*counts)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        def peek(connection: Connection, now: float) -> list[Envelope]:
            here, skip, found = {"name": channel, "now": now}, start, list[Envelope]()
            for listing, count in zip(self._sql.lists[state], self._sql.counts[state], strict=True):
                page = listing.offset(skip).limit(stop - start - len(found))
                found += map(envelope_of, connection.execute(page, here))
                skip = 0 if found else max(0, skip - connection.execute(count, here).scalar_one())
            return found

        return await self._database.run(peek)

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        pick = self._sql.pick_failed if ids is None else self._sql.pick_named
        named = {"ids": list(map(as_bytes, ids or [])), "rows": bare_rows_among(ids or [])}
        return await self._change_failed(channel, limit, pick, named, self._sql.revive)

    async def purge_failed(self, channel: str, limit: int) -> int:
        sql = self._sql
        return len(await self._change_failed(channel, limit, sql.pick_failed, {}, sql.purge))

    async def _change_failed(
        self, channel: str, limit: int, pick: Executable, values: dict[str, Any], change: Executable
    ) -> list[str]:
        def pick_and_change(connection: Connection, now: float) -> list[str]:
            found = connection.execute(pick, {**values, "name": channel, "most": limit}).all()
            connection.execute(change, {"rows": [seq for seq, _ in found]})
            return [id_of(*row) for row in found]

        return await self._database.run(pick_and_change)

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
        mark = await self._database.run(lambda c, now: c.scalar(self._sql.get_mark, {"mark": name}))
        return None if mark is None else str(mark)

    async def migrate(self) -> None:
        self._database.has_tables = False
        await self._database.run(lambda connection, now: None)

    def ddl(self) -> str:
        return self._tables.ddl(self._dialect)

    async def aclose(self) -> None:
        await self._database.aclose()


def _blames_a_row(error: DBAPIError) -> bool:
    """A value that the database cannot hold, or that a constraint of its owner's forbids."""
    sqlstate = getattr(error.orig, "sqlstate", None) or ""
    return isinstance(error, DataError) or sqlstate.startswith(("22", CHECK_VIOLATION))
