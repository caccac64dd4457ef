"""Finds the queue's PostgreSQL table, so that no message goes where no worker looks.

Names prove little: two servers can each have a database "shop", a pooler can rename one, and a
search path can lead to another schema. So the queue asks on a connection of its own, where it also
makes what is missing. Made in the caller's transaction, a table would block every other publisher
until the commit, and vanish at a rollback.

That second connection is spared when the caller has logged in just as the queue would. Behind a
pooler, the callers may hold all the connections that there are.
"""

import os
import re
import sys
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import anyio
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from ..._core.errors import ConfigurationError
from ..connection import Connection
from ..drivers.sql import SqlDriver
from ..drivers.sql.tables import FORMAT_COLUMN, reason_of
from ..errors import QueueError
from ..prefixes import MARK_VALUE
from .blocking import run_on_a_thread, run_without_a_loop
from .clients import Client, SqlAlchemy

#: For the queue's own connection, which could be waiting for a lock that the caller holds.
TIMEOUT_SECONDS = 10

_LOOK = (
    "SELECT date_part('epoch', clock_timestamp()), CAST(current_database() AS text), "
    "CAST(date_part('epoch', pg_postmaster_start_time()) * 1000000 AS bigint), "
    "CAST(CAST(to_regclass(CAST(? AS text)) AS oid) AS bigint)"
)
#: For a table in our format: its schema, and whether a fresh login would search the same schemas.
_DESCRIBE = (
    "SELECT CAST(nspname AS text), current_user = session_user AND (SELECT source NOT IN "
    "('client', 'session') FROM pg_settings WHERE name = 'search_path') "
    "FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace "
    "JOIN pg_attribute ON attrelid = pg_class.oid "
    f"WHERE pg_class.oid = CAST(CAST(? AS bigint) AS oid) AND attname = '{FORMAT_COLUMN}'"
)
#: Options of a URL that can change where it leads.
_REDIRECTING = {"host", "hostaddr", "port", "dbname", "database", "user", "service"}


class Database(NamedTuple):
    name: str
    #: In microseconds. It tells one server from another, even from its own copy.
    server_started_at: int

    def __str__(self) -> str:
        started_at = datetime.fromtimestamp(self.server_started_at / 1e6, UTC)
        return f"{self.name!r}, on a server that started at {started_at:%Y-%m-%d %H:%M:%S} UTC"


class Location(NamedTuple):
    database: Database
    #: Quoted, for a statement.
    table: str
    #: None if there is no such table. A table that is made again has a new one.
    oid: int | None


class Locator:
    """Holds no state and no connection between calls."""

    def __init__(self, connection: Connection, driver: SqlDriver, mark: str | None) -> None:
        self._connection = connection
        self._url = driver._address.libpq_url
        self._tables = driver._tables
        self._mark = mark

    async def look(self, client: Client, known: Location | None) -> tuple[Location, float]:
        """What the client's connection finds under the table's name, and the server's time."""
        messages = self._tables.messages
        table = known.table if known else _quoted(messages.schema, messages.name)
        [(now, name, started_at, oid)] = await client.run(_LOOK, [table])
        return Location(Database(name, started_at), table, oid), now

    async def find_the_queue(self, client: Client) -> Location:
        """Once this returns, the tables exist and the prefix has left its mark."""
        if _login_of(client.native) == _login_in(self._url):
            location = await self._find_as_the_caller(client)
            if location is not None:
                return location
        if not client.is_blocking:
            return await self._ask_with_asyncio()
        library = type(client.native).__module__.partition(".")[0]
        if library in ("psycopg", "psycopg2"):
            return self._ask_with_psycopg(library)
        return run_on_a_thread(self._ask_with_asyncio)

    async def _find_as_the_caller(self, client: Client) -> Location | None:
        """None if anything is missing, or if the queue could mean another schema."""
        seen, _ = await self.look(client, None)
        described = await client.run(_DESCRIBE, [seen.oid])
        if not described:
            return None
        [(schema, has_the_usual_path)] = described
        searches_alike = has_the_usual_path and "search_path" not in self._url
        if not (self._tables.messages.schema or searches_alike):
            return None
        if self._mark is not None and not await self._has_the_mark(client, schema):
            return None
        return seen._replace(table=_quoted(schema, self._tables.messages.name))

    async def _has_the_mark(self, client: Client, schema: str) -> bool:
        marks = _quoted(schema, self._tables.marks.name)
        [[may_read]] = await client.run(
            "SELECT has_table_privilege(to_regclass(CAST(? AS text)), 'SELECT')", [marks]
        )
        find = f"SELECT 1 FROM {marks} WHERE name = ?"
        return bool(may_read and await client.run(find, [self._mark]))

    # The methods below use the queue's own connection.

    async def _ask_with_asyncio(self) -> Location:
        async def ask(driver: Any) -> Location:
            await driver.migrate()
            location: Location = await driver._database.run(lambda own, now: self._ask(own))
            return location

        self._connection.enter()
        try:
            with anyio.move_on_after(TIMEOUT_SECONDS):
                return await self._connection.call(ask)
        finally:
            await self._connection.leave()
        raise self._failure(f"no answer within {TIMEOUT_SECONDS} s")

    def _ask_with_psycopg(self, library: str) -> Location:
        """The caller's own library needs no event loop and no thread."""
        options: dict[str, object] = {"connect_timeout": TIMEOUT_SECONDS}
        if library == "psycopg":
            options["prepare_threshold"] = None  # A pooler would keep what it prepares.
        engine = sa.create_engine(
            f"postgresql+{library}://",
            creator=lambda: sys.modules[library].connect(self._url, **options),
            poolclass=sa.NullPool,
            isolation_level="READ COMMITTED",
            use_native_hstore=False,
        )
        sa.event.listen(engine, "begin", _limit_the_wait_for_locks)
        try:
            with engine.connect() as own:
                self._tables.prepare(own)
                location = self._ask(own)
                own.commit()
                return location
        except sa.exc.DBAPIError as error:
            raise self._failure(reason_of(error)) from None

    def _failure(self, reason: str) -> QueueError:
        return self._connection.failure(
            f"its own connection could not find or make its tables ({reason}); check its URL, "
            "and run `batchsender migrate` before any transaction needs them"
        )

    def _ask(self, own: sa.Connection) -> Location:
        if self._mark is not None:
            mark = insert(self._tables.marks).values(name=self._mark, value=MARK_VALUE)
            own.execute(mark.on_conflict_do_nothing())
        client = SqlAlchemy(own)
        location, _ = run_without_a_loop(self.look(client, None))
        [(schema, _)] = run_without_a_loop(client.run(_DESCRIBE, [location.oid]))
        return location._replace(table=_quoted(schema, self._tables.messages.name))


def _limit_the_wait_for_locks(own: sa.Connection) -> None:
    own.exec_driver_sql(f"SET LOCAL lock_timeout = '{TIMEOUT_SECONDS}s'")


def _login_of(native: Any) -> tuple[str, str, str] | None:
    """The host and port, the database and the user, where the library tells."""
    if info := getattr(native, "info", None):  # psycopg 2 and 3
        return f"{info.host}:{info.port}", info.dbname, info.user
    address, parameters = getattr(native, "_addr", None), getattr(native, "_params", None)
    if isinstance(address, tuple) and parameters is not None:  # asyncpg, over TCP
        return f"{address[0]}:{address[1]}", parameters.database, parameters.user
    return None


def _login_in(url: str) -> tuple[str, str, str]:
    """A part that the URL leaves open is empty, and so matches no connection."""
    parts = urlsplit(url)
    address = parts.netloc.rpartition("@")[2].replace("[", "").replace("]", "")
    if not re.search(r":\d+$", parts.netloc):
        address += f":{os.environ.get('PGPORT', 5432)}"
    if not _REDIRECTING.isdisjoint(parse_qs(parts.query)):
        address = ""
    return address, unquote(parts.path.removeprefix("/")), unquote(parts.username or "")


def _quoted(schema: str | None, table: str) -> str:
    """A table's name was checked, but a schema from the search path may hold any character."""
    if schema is None:
        return f'"{table}"'
    if re.search(r'["?%:]', schema):  # These would end the name, or be read as placeholders.
        raise ConfigurationError(
            f"the outbox cannot use the schema {schema!r}; name another with the option schema"
        )
    return f'"{schema}"."{table}"'
