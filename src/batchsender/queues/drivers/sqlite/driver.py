"""Each call runs in a thread, on one of the two connections of its event loop."""

import os
import sqlite3
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from ...._core.codec import pack_headers
from ...._core.errors import ConfigurationError
from ...._core.message import printable
from ...._core.spool.database import writing
from ...._core.spool.owners import reap_dead_owners
from ...._core.spool.schema import (
    DELAYED,
    FAILED,
    MOST_ROWS,
    READY,
    SCHEMA,
    channels_of,
    insert_messages,
)
from ...._core.spool.shrinking import IdleShrinker
from ...driver import Driver, Length, MarkChange, Refusal, State, Sweep
from ...envelope import Envelope
from . import looking, settling, unique
from .leasing import channels_with_work, first_ready, has_anything_due, hold, make_ready
from .ordering import Lines, OrderedSQLiteLease
from .session import Session, T

CHORE_SECONDS = 1.0


class SQLiteDriver(Driver):
    max_batch_messages = MOST_ROWS
    sqlite_file: str
    poll_seconds = glance_seconds = 0.05
    has_groups = has_put_once = keeps_order = runs_on_trio = True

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
        driver._main = Session(self.sqlite_file)
        driver._reader = Session(self.sqlite_file)
        driver._ordered_channels = set()
        driver._chores_at = 0.0
        driver._shrinker = IdleShrinker()
        return driver

    _main: Session
    _reader: Session  # for reads that take long under a backlog, so that no lease waits for them
    _ordered_channels: set[str]  # those whose last lease was ordered
    _chores_at: float
    _shrinker: IdleShrinker

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        await self._main.run(
            lambda connection: self._insert(connection, channel, envelopes, failed)
        )
        return []

    def _insert(
        self, connection: sqlite3.Connection, channel: str, envelopes: list[Envelope], failed: bool
    ) -> range:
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
        if failed:
            columns["due_at"] = [each.failed_at for each in envelopes]
        self._main.database.check_room_for(sum(map(len, columns["body"])))
        return insert_messages(connection, columns)

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        def lease(connection: sqlite3.Connection) -> list[Envelope]:
            make_ready(connection, channel)
            if envelopes := first_ready(connection, channel, count, self.max_batch_bytes):
                hold(connection, channel, envelopes, seconds)
            return envelopes

        self._ordered_channels.discard(channel)
        return await self._if_anything_is_due(channel, lease)

    async def lease_in_order(
        self, channel: str, count: int, seconds: float, per_key: int
    ) -> list[Envelope] | None:
        self._ordered_channels.add(channel)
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

        return await self._main.run(look_and_lease)

    def _do_chores(self, *, is_idle: bool) -> None:
        if time.monotonic() >= self._chores_at:
            self._chores_at = time.monotonic() + CHORE_SECONDS
            reap_dead_owners(self._main.database)
            if is_idle:
                self._shrinker.look(self._main.database)

    async def glance(self, channels: list[str]) -> list[str]:
        def glance(connection: sqlite3.Connection) -> list[str]:
            due, with_lines = channels_with_work(connection, channels)
            self._do_chores(is_idle=not due)
            return [*due, *(each for each in with_lines if self._may_lease(connection, each))]

        return await self._main.run(glance)

    def _may_lease(self, connection: sqlite3.Connection, channel: str) -> bool:
        """From a channel whose only waiting messages are in their keys' lines."""
        if channel not in self._ordered_channels:
            return True
        return OrderedSQLiteLease(connection, channel, (0, 0, 0)).has_a_free_line()

    async def extend(
        self, channel: str, envelopes: list[Envelope], seconds: float
    ) -> list[Envelope]:
        # A renewal that ends after its caller has given up does no harm.
        return await self._main.write(
            lambda c: settling.extend(c, channel, envelopes, seconds), abandon_on_cancel=True
        )

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._main.write(lambda c: settling.acknowledge(c, channel, envelopes))

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        due_at, holder = (time.time() + delay, DELAYED) if delay else (None, READY)
        if ordered := [each for each in envelopes if each.receipt[2]]:
            await self._main.write(lambda c: Lines(c, channel).take_back(ordered, due_at))
        if others := [each for each in envelopes if not each.receipt[2]]:
            await self._main.write(lambda c: settling.move(c, channel, others, holder, due_at))

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._main.write(lambda c: settling.move(c, channel, envelopes, FAILED, time.time()))

    async def join(self, group: str, member: int, size: int, result: bytes) -> list[bytes] | None:
        def join(connection: sqlite3.Connection) -> list[bytes] | None:
            insert = "INSERT OR IGNORE INTO members VALUES (?, ?, ?)"
            connection.execute(insert, [group, member, result])
            members = "FROM members WHERE name = ?"
            if connection.execute(f"SELECT count(*) {members}", [group]).fetchone()[0] < size:
                return None
            rows = connection.execute(f"SELECT result {members} ORDER BY member", [group])
            return [each for [each] in rows]

        return await self._main.write(join)

    async def forget(self, group: str) -> None:
        await self._main.run(
            lambda c: c.execute("DELETE FROM members WHERE name = ?", [group]).close()
        )

    async def put_once(
        self, channel: str, envelopes: list[Envelope], change: MarkChange | None
    ) -> list[str] | None:
        def put_unless_held(connection: sqlite3.Connection, envelope: Envelope) -> str:
            if holder := unique.holder_of_the_key(connection, envelope):
                return holder
            [seq] = self._insert(connection, channel, [envelope], failed=False)
            if envelope.key is not None:
                unique.point(connection, envelope.key, seq, envelope.id)
            return envelope.id

        def put_once(connection: sqlite3.Connection) -> list[str] | None:
            if change is not None and not unique.change_mark(connection, change):
                return None
            return [put_unless_held(connection, each) for each in envelopes]

        return await self._main.write(put_once)

    async def sweep_keys(self, cursor: str, age: float) -> Sweep:
        return await self._reader.run_if_there(lambda c: unique.sweep(c, cursor, age), Sweep("", 0))

    async def exists(self) -> bool:
        return await self._reader.run_if_there(lambda connection: True, False)

    async def channels(self) -> list[str]:
        return await self._reader.run_if_there(channels_of, [])

    async def length(self, channel: str) -> Length:
        count = partial(looking.length, channel=channel)
        return await self._reader.run_if_there(count, Length(0, 0, 0))

    async def waiting_since(self, channel: str) -> float | None:
        return await self._reader.run_if_there(lambda c: looking.waiting_since(c, channel), None)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        return await self._reader.run_if_there(
            lambda c: looking.peek(c, channel, state, range(start, stop), self.max_batch_bytes), []
        )

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        find = partial(looking.find, channel=channel, state=state, id=printable(id))
        return await self._reader.run_if_there(find, None)

    async def delete(self, channel: str, state: State, id: str) -> int:
        """The search reads the whole channel, so it takes no lock."""
        search = partial(looking.copies_of, channel=channel, state=state, id=printable(id))
        if not (numbers := await self._reader.run_if_there(search, list[int]())):
            return 0
        await self._main.run(lambda connection: reap_dead_owners(self._main.database))
        return await self._main.write(lambda c: looking.delete(c, channel, state, numbers))

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        pick = partial(looking.sizes_of_failed, channel=channel, ids=ids, limit=limit)
        retried: list[str] = []
        if sizes := await self._reader.run_if_there(pick, list[tuple[int, int]]()):
            for numbers in looking.in_batches(sizes, self.max_batch_bytes):
                retried += await self._main.write(partial(looking.retry, numbers=numbers))
        return retried

    async def purge_failed(self, channel: str, limit: int) -> int:
        return await self._main.run_if_there(lambda c: looking.purge_failed(c, channel, limit), 0)

    async def set_mark(self, name: str, value: str) -> None:
        await self._main.run(
            lambda c: c.execute("REPLACE INTO marks VALUES (?, ?)", [name, value]).close()
        )

    async def get_mark(self, name: str) -> str | None:
        query = "SELECT value FROM marks WHERE name = ?"
        row = await self._main.run_if_there(lambda c: c.execute(query, [name]).fetchone(), None)
        return row[0] if row else None

    async def migrate(self) -> None:
        await self._main.run(lambda connection: None)

    def ddl(self) -> str:
        settings = ("PRAGMA auto_vacuum = FULL", "PRAGMA journal_mode = WAL")
        return "".join(f"{statement}\n;\n" for statement in (*settings, *SCHEMA))

    async def aclose(self) -> None:
        await self._reader.aclose()
        await self._main.aclose()
