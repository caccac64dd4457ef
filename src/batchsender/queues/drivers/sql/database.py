"""One event loop's connections, and the transactions that run on them."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection, Executable
from sqlalchemy.exc import DataError, IntegrityError
from sqlalchemy.ext.asyncio import AsyncEngine

from .dialects import AnyDatabase
from .pool import PoolWatch
from .tables import Tables

T = TypeVar("T")

#: Takes a connection and the database's time. It reads as blocking code, but SQLAlchemy gives way
#: to the event loop in each statement.
Work = Callable[[Connection, float], T]


class SqlDatabase:
    def __init__(self, engine: AsyncEngine, kind: AnyDatabase, tables: Tables) -> None:
        self._engine, self._kind, self._tables = engine, kind, tables
        kind.equip(engine.sync_engine)
        self._pool = PoolWatch(engine)
        self._tasks: set[asyncio.Task[Any]] = set()
        self.has_tables = False

    async def run(self, work: Work[T]) -> T:
        """In one transaction."""
        return await self._in_a_task(lambda connection: self._transact(connection, work))

    async def read(self, query: Executable, values: dict[str, Any]) -> list[Any]:
        """Its first column, in one round trip."""

        def read(connection: Connection) -> list[Any]:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            return list(connection.scalars(query, values))

        return await self._in_a_task(read)

    async def _in_a_task(self, work: Callable[[Connection], T]) -> T:
        """A cancel scope would also cancel each step of SQLAlchemy's cleaning up, and make the
        caller wait for it. So the work has a task of its own, which is cancelled once.
        """
        task = asyncio.get_running_loop().create_task(self._connect_and_run(work))
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        return task.result()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and task.exception():
            self.has_tables = False  # they may have been dropped, or the server replaced

    async def _connect_and_run(self, work: Callable[[Connection], T]) -> T:
        async with self._engine.connect() as connection:
            try:
                return await connection.run_sync(work)
            except (DataError, IntegrityError):  # These are a row's fault, and not the server's.
                raise
            except Exception:
                self._pool.replace_connections()
                raise

    def _transact(self, connection: Connection, work: Work[T]) -> T:
        if not self.has_tables:
            self._kind.check_server(connection)
            self._tables.prepare(connection)
            self.has_tables = True
        result = work(connection, self._kind.begin(connection))
        connection.commit()
        return result

    async def aclose(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)
        await self._engine.dispose()
