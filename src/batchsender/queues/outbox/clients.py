"""One interface to the connections of every database library that `publish` takes.

No library is imported to recognise a connection: a caller who has one has imported it already.
"""

import itertools
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from ..._core.errors import ConfigurationError

Row = Sequence[Any]


class Client(ABC):
    """Wraps the caller's connection for one call. Statements mark each value with `?`."""

    is_blocking: bool
    #: The remedy for a connection that has no transaction.
    how_to_begin: str
    #: "postgresql" or "sqlite", or the library's name for another database.
    dialect: str

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    async def open(self) -> None:
        return

    @property
    def native(self) -> Any:
        """The lowest library's own connection, below Django or SQLAlchemy."""
        return self._connection

    @abstractmethod
    async def run(self, statement: str, values: Row = ()) -> Sequence[Row]:
        """Return its rows, if it has any."""

    async def run_many(self, statement: str, rows: Sequence[Row]) -> None:
        for values in rows:
            await self.run(statement, values)


class Asyncpg(Client):
    is_blocking = False
    how_to_begin = "publish inside `async with connection.transaction()`"
    dialect = "postgresql"

    async def run(self, statement: str, values: Row = ()) -> Sequence[Row]:
        return list(await self._connection.fetch(_numbered(statement, "$"), *values))


class Psycopg(Client):
    """Its cursors are our own, since the connection's may have other rows and placeholders.

    Nothing is prepared, because a pooler may give the next transaction another server connection.
    """

    is_blocking = True
    how_to_begin = "publish inside `with connection.transaction()`"
    dialect = "postgresql"

    async def run(self, statement: str, values: Row = ()) -> Sequence[Row]:
        psycopg = sys.modules["psycopg"]
        with psycopg.Cursor(self._connection, row_factory=psycopg.rows.tuple_row) as cursor:
            cursor.execute(statement.replace("?", "%s"), values, prepare=False)
            return list(cursor.fetchall())


class AsyncPsycopg(Psycopg):
    is_blocking = False
    how_to_begin = "publish inside `async with connection.transaction()`"

    async def run(self, statement: str, values: Row = ()) -> Sequence[Row]:
        psycopg = sys.modules["psycopg"]
        cursor = psycopg.AsyncCursor(self._connection, row_factory=psycopg.rows.tuple_row)
        async with cursor:
            await cursor.execute(statement.replace("?", "%s"), values, prepare=False)
            return list(await cursor.fetchall())


class Sqlite3(Client):
    is_blocking = True
    how_to_begin = "execute BEGIN first"
    dialect = "sqlite"

    async def run(self, statement: str, values: Row = ()) -> Sequence[Row]:
        with closing(self._connection.cursor()) as cursor:
            cursor.row_factory = None
            return list(cursor.execute(statement, values))

    async def run_many(self, statement: str, rows: Sequence[Row]) -> None:
        self._connection.executemany(statement, rows).close()


class Django(Client):
    is_blocking = True
    how_to_begin = "publish inside `with transaction.atomic()`"

    async def open(self) -> None:
        self.dialect = self._connection.vendor

    @property
    def native(self) -> Any:
        return self._connection.connection

    async def run(self, statement: str, values: Row = ()) -> Sequence[Row]:
        with self._connection.cursor() as cursor:
            cursor.execute(statement.replace("?", "%s"), values)
            return cursor.fetchall() if cursor.description else []

    async def run_many(self, statement: str, rows: Sequence[Row]) -> None:
        with self._connection.cursor() as cursor:
            cursor.executemany(statement.replace("?", "%s"), rows)


class SqlAlchemy(Client):
    """Takes a session or a connection. From `open` on, it has the connection."""

    is_blocking = True
    how_to_begin = "use an isolation_level other than AUTOCOMMIT"

    async def open(self) -> None:
        await self._call(self._open)

    def _open(self) -> None:
        if _is_a(self._connection, "sqlalchemy.orm.Session"):
            session = self._connection
            try:
                self._connection = session.connection()
            except sys.modules["sqlalchemy.exc"].UnboundExecutionError:
                raise ConfigurationError(
                    "the session has no default database; "
                    "pass session.connection(bind_arguments={'mapper': YourModel})"
                ) from None
            # The session's changes must take their row locks before the messages take their
            # places in the queue. Unlike `flush`, this obeys `no_autoflush` and works in a hook.
            session._autoflush()
        self.dialect = self._connection.dialect.name

    @property
    def native(self) -> Any:
        return self._connection.connection.driver_connection

    async def run(self, statement: str, values: Row = ()) -> Sequence[Row]:
        return list(await self._call(lambda: self._execute(statement, [values])))

    async def run_many(self, statement: str, rows: Sequence[Row]) -> None:
        await self._call(lambda: self._execute(statement, rows))

    def _execute(self, statement: str, rows: Sequence[Row]) -> Sequence[Row]:
        sqlalchemy = sys.modules["sqlalchemy"]
        named = [{f"v{number}": value for number, value in enumerate(row, 1)} for row in rows]
        try:
            result = self._connection.execute(sqlalchemy.text(_numbered(statement, ":v")), named)
        except sqlalchemy.exc.StatementError as error:
            error.hide_parameters = True  # They hold the payloads.
            raise
        return result.all() if result.returns_rows else []

    async def _call(self, function: Callable[[], Any]) -> Any:
        return function()


class AsyncSqlAlchemy(SqlAlchemy):
    """Works on the blocking twin that each of SQLAlchemy's async objects has."""

    is_blocking = False

    async def open(self) -> None:
        self._run_sync = self._connection.run_sync
        self._connection = await self._run_sync(lambda twin: twin)
        await super().open()

    async def _call(self, function: Callable[[], Any]) -> Any:
        return await self._run_sync(lambda twin: function())


_CLIENTS: dict[str, type[Client]] = {
    "sqlalchemy.orm.Session": SqlAlchemy,
    "sqlalchemy.Connection": SqlAlchemy,
    "sqlalchemy.ext.asyncio.AsyncSession": AsyncSqlAlchemy,
    "sqlalchemy.ext.asyncio.AsyncConnection": AsyncSqlAlchemy,
    "django.utils.connection.ConnectionProxy": Django,
    "django.db.backends.base.base.BaseDatabaseWrapper": Django,
    "asyncpg.Connection": Asyncpg,
    "psycopg.Connection": Psycopg,
    "psycopg.AsyncConnection": AsyncPsycopg,
    "sqlite3.Connection": Sqlite3,
}
_SCOPED_SESSIONS = ("sqlalchemy.orm.scoped_session", "sqlalchemy.ext.asyncio.async_scoped_session")


async def client_of(connection: Any, *, is_blocking: bool) -> Client:
    if any(_is_a(connection, name) for name in _SCOPED_SESSIONS):
        connection = connection()
    kind = next((kind for name, kind in _CLIENTS.items() if _is_a(connection, name)), None)
    name = type(connection).__name__
    if kind is None:
        raise ConfigurationError(
            f"connection= cannot be this {name}; pass the connection or session that holds your "
            "transaction, and not a pool, an engine or a cursor. It may be from SQLAlchemy, "
            "Django, asyncpg, psycopg 3 or sqlite3"
        )
    if kind.is_blocking and not is_blocking:
        raise ConfigurationError(
            f"this {name} would block the event loop; use publish_blocking() or "
            "dispatch_blocking() with it, or pass an async connection"
        )
    if is_blocking and not kind.is_blocking:
        raise ConfigurationError(
            f"this {name} is async; use `await publish()` or `await dispatch()` with it"
        )
    client = kind(connection)
    await client.open()
    return client


def _is_a(value: object, class_path: str) -> bool:
    module, _, name = class_path.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _numbered(statement: str, prefix: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"{prefix}{next(numbers)}", statement)
