"""Each call runs in a thread, on the one connection of its event loop."""

import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Self, TypeVar

import anyio
import anyio.to_thread

from ...._core.codec import pack_headers
from ...._core.errors import ConfigurationError
from ...._core.spool.database import Database, writing
from ...._core.spool.owners import reap_dead_owners
from ...._core.spool.schema import (
    DELAYED,
    FAILED,
    JSON_LIST,
    MOST_ROWS,
    READY,
    SCHEMA,
    as_json,
    channels_of,
    insert_messages,
)
from ...._core.spool.shrinking import IdleShrinker
from ...driver import Driver, Length, Refusal, State
from ...envelope import Envelope
from .leasing import (
    COLUMNS,
    drop_if_empty,
    envelope_of,
    first_ready,
    has_anything_due,
    hold,
    make_ready,
    rows_by_holder,
)
from .ordering import Lines, OrderedSQLiteLease

T = TypeVar("T")
_ByValues = dict[tuple[object, ...], list[Envelope]]  # those that one statement gives to them all

CHORE_SECONDS = 1.0

_KEPT_BY_RETRY = (
    "channel, priority, id, key, headers, content_type, content_encoding, accepted_at, "
    "last_error, body"
)
_HOLDERS = "SELECT id FROM holders WHERE channel = :channel AND"
# Pending are also a sender's spooled messages, and those whose lease has ended.
_HOLDERS_OF: dict[State, str] = {
    "pending": f"{_HOLDERS} ifnull(expires_at, 0) <= :now UNION VALUES ({READY}), ({DELAYED})",
    "in_progress": f"{_HOLDERS} expires_at > :now",
    "failed": f"VALUES ({FAILED})",
}


class SQLiteDriver(Driver):
    max_batch_messages = MOST_ROWS
    sqlite_file: str
    poll_seconds = 0.05
    has_groups = keeps_order = runs_on_trio = True

    def __init__(self, url: str) -> None:
        host, _, path = url.partition("://")[2].partition("/")
        if host or path in ("", ":memory:"):
            raise ConfigurationError(
                "the URL names no file; write sqlite:///relative.db or sqlite:////absolute.db, "
                "or use memory://"
            )
        self.sqlite_file = os.path.abspath(os.path.expanduser(path))

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        driver._database, driver._turn = Database(self.sqlite_file), anyio.CapacityLimiter(1)
        driver._chores_at = 0.0
        driver._shrinker = IdleShrinker()
        return driver

    _database: Database
    _turn: anyio.CapacityLimiter
    _chores_at: float
    _shrinker: IdleShrinker

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def connect_and_work() -> T:
            with self._database.connected() as connection:
                return work(connection)

        return await anyio.to_thread.run_sync(connect_and_work, limiter=self._turn)

    async def _write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def in_a_transaction(connection: sqlite3.Connection) -> T:
            with writing(connection):
                return work(connection)

        return await self._run(in_a_transaction)

    async def _read(self, query: str, **values: object) -> list[Any]:
        """A mistyped name should not leave a file behind."""
        if not os.path.lexists(self.sqlite_file):
            return []
        return await self._run(lambda connection: connection.execute(query, values).fetchall())

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        count = len(envelopes)
        columns: dict[str, list[Any]] = {
            "channel": [channel] * count,
            "holder": [FAILED if failed else DELAYED if e.due_at else READY for e in envelopes],
            "accepted_at": [time.time()] * count,
            "content_type": [each.format.content_type for each in envelopes],
            "content_encoding": [each.format.content_encoding for each in envelopes],
            "headers": [each.headers and pack_headers(each.headers) for each in envelopes],
        }
        for name in "id body key attempts last_error priority due_at expires_at".split():  # noqa: SIM905
            columns[name] = [getattr(each, name) for each in envelopes]

        def insert(connection: sqlite3.Connection) -> None:
            self._database.check_room_for(sum(map(len, columns["body"])))
            insert_messages(connection, columns)

        await self._run(insert)
        return []

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        def lease(connection: sqlite3.Connection) -> list[Envelope]:
            make_ready(connection, channel)
            if envelopes := first_ready(connection, channel, count, self.max_batch_bytes):
                hold(connection, channel, envelopes, seconds)
            return envelopes

        return await self._if_anything_is_due(channel, lease)

    async def lease_in_order(
        self, channel: str, count: int, seconds: float, per_key: int
    ) -> list[Envelope] | None:
        limits = count, per_key, self.max_batch_bytes
        return await self._if_anything_is_due(
            channel, lambda connection: OrderedSQLiteLease(connection, channel, limits).run(seconds)
        )

    async def _if_anything_is_due(
        self, channel: str, lease: Callable[[sqlite3.Connection], T]
    ) -> T | list[Envelope]:
        def look_and_lease(connection: sqlite3.Connection) -> T | list[Envelope]:
            has_work = has_anything_due(connection, channel)  # which takes no lock to find out
            self._do_chores(is_idle=not has_work)
            if not has_work:
                return []
            with writing(connection):
                return lease(connection)

        return await self._run(look_and_lease)

    def _do_chores(self, *, is_idle: bool) -> None:
        if time.monotonic() >= self._chores_at:
            self._chores_at = time.monotonic() + CHORE_SECONDS
            reap_dead_owners(self._database)
            if is_idle:
                self._shrinker.look(self._database)

    async def extend(self, channel: str, envelopes: list[Envelope], seconds: float) -> None:
        holders = as_json(list(rows_by_holder(envelopes)))
        extend = f"UPDATE holders SET expires_at = max(expires_at, ?) WHERE id IN {JSON_LIST}"
        await self._run(lambda c: c.execute(extend, [time.time() + seconds, holders]).close())

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._settle(channel, "DELETE FROM messages", {(): envelopes})

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        due_at = time.time() + delay if delay else None
        if ordered := [each for each in envelopes if each.receipt[2]]:
            await self._write(lambda c: Lines(c, channel).take_back(ordered, due_at))
        if others := [each for each in envelopes if not each.receipt[2]]:
            await self._move(channel, others, DELAYED if delay else READY, due_at)

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._move(channel, envelopes, FAILED, None)

    async def _move(
        self, channel: str, envelopes: list[Envelope], holder: int, due_at: float | None
    ) -> None:
        move = "UPDATE messages SET holder = ?, due_at = ?, attempts = ?, last_error = ?"
        alike: _ByValues = defaultdict(list)
        for each in envelopes:
            alike[holder, due_at, each.attempts, each.last_error].append(each)
        await self._settle(channel, move, alike)

    async def _settle(self, channel: str, change: str, alike: _ByValues) -> None:
        statement = f"{change} WHERE +holder = ? AND seq IN {JSON_LIST}"

        def settle(connection: sqlite3.Connection) -> None:
            for values, envelopes in alike.items():
                for holder, rows in rows_by_holder(envelopes).items():
                    connection.execute(statement, [*values, holder, as_json(rows)])
                    drop_if_empty(connection, channel, holder)

        await self._write(settle)

    async def join(self, group: str, member: int, size: int, result: bytes) -> list[bytes] | None:
        def join(connection: sqlite3.Connection) -> list[bytes] | None:
            insert = "INSERT OR IGNORE INTO members VALUES (?, ?, ?)"
            connection.execute(insert, [group, member, result])
            members = "FROM members WHERE name = ?"
            if connection.execute(f"SELECT count(*) {members}", [group]).fetchone()[0] < size:
                return None
            rows = connection.execute(f"SELECT result {members} ORDER BY member", [group])
            return [each for [each] in rows]

        return await self._write(join)

    async def forget(self, group: str) -> None:
        await self._run(lambda c: c.execute("DELETE FROM members WHERE name = ?", [group]).close())

    async def channels(self) -> list[str]:
        return await self._run(channels_of) if os.path.lexists(self.sqlite_file) else []

    async def length(self, channel: str) -> Length:
        counts = ", ".join(
            f"(SELECT count(*) FROM messages WHERE channel = :channel AND holder IN ({holders}))"
            for holders in _HOLDERS_OF.values()
        )
        rows = await self._read(f"SELECT {counts}", channel=channel, now=time.time())
        return Length(*rows[0]) if rows else Length(0, 0, 0)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        order = f"holder = {DELAYED}, priority DESC, seq" if state == "pending" else "seq"
        rows = await self._read(
            f"SELECT {COLUMNS} FROM messages WHERE seq IN (SELECT seq FROM messages "
            f"WHERE channel = :channel AND holder IN ({_HOLDERS_OF[state]}) "
            f"ORDER BY {order} LIMIT :count OFFSET :start) ORDER BY {order}",
            channel=channel,
            now=time.time(),
            count=stop - start,
            start=start,
        )
        return list(map(envelope_of, rows))

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        def retry(connection: sqlite3.Connection) -> list[str]:
            rows = connection.execute(
                f"SELECT seq, id FROM messages WHERE channel = ? AND holder = {FAILED} "
                f"AND (? OR id IN {JSON_LIST}) ORDER BY priority DESC, seq LIMIT ?",
                [channel, ids is None, as_json(ids or []), limit],
            ).fetchall()
            # As new rows, so that one which fails again is last in line for the next retry.
            these, numbers = (
                f"FROM messages WHERE seq IN {JSON_LIST}",
                as_json([row[0] for row in rows]),
            )
            copy = (
                f"INSERT INTO messages (holder, {_KEPT_BY_RETRY}) SELECT {READY}, {_KEPT_BY_RETRY}"
            )
            connection.execute(f"{copy} {these} ORDER BY seq", [numbers])
            connection.execute(f"DELETE {these}", [numbers])
            return [message_id for _, message_id in rows]

        return await self._write(retry) if os.path.lexists(self.sqlite_file) else []

    async def purge_failed(self, channel: str, limit: int) -> int:
        purge = (
            "DELETE FROM messages WHERE seq IN "
            f"(SELECT seq FROM messages WHERE channel = ? AND holder = {FAILED} LIMIT ?)"
        )
        return await self._run(lambda c: c.execute(purge, [channel, limit]).rowcount)

    async def set_mark(self, name: str, value: str) -> None:
        await self._run(
            lambda c: c.execute("REPLACE INTO marks VALUES (?, ?)", [name, value]).close()
        )

    async def get_mark(self, name: str) -> str | None:
        rows = await self._read("SELECT value FROM marks WHERE name = :name", name=name)
        return rows[0][0] if rows else None

    async def migrate(self) -> None:
        await self._run(lambda connection: None)

    def ddl(self) -> str:
        settings = ("PRAGMA auto_vacuum = FULL", "PRAGMA journal_mode = WAL")
        return "".join(f"{statement}\n;\n" for statement in (*settings, *SCHEMA))

    async def aclose(self) -> None:
        await anyio.to_thread.run_sync(self._database.close, limiter=self._turn)
