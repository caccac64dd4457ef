"""One event loop's connections, and the transactions that run on them."""

import asyncio
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from sqlalchemy import Connection, Table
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
    """Owns one pool, and knows whether the tables are there."""

    def __init__(self, engine: AsyncEngine, kind: AnyDatabase, tables: Tables) -> None:
        self._engine, self._kind, self._tables = engine, kind, tables
        kind.equip(engine.sync_engine)
        self._pool = PoolWatch(engine)
        # SQLite's writers poll for its lock, so one could be passed over until it times out.
        self._turn_to_write = asyncio.Lock() if kind.has_one_writer else nullcontext()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_prepared = False
        self._seen: set[Table] = set()

    def forget_the_tables(self) -> None:
        self._is_prepared, self._seen = False, set()

    def drop_connections(self) -> None:
        self._pool.replace_connections(at_once=True)

    async def run(self, work: Work[T]) -> T:
        """In one transaction, once any missing tables are made."""

        def prepare_and_work(connection: Connection) -> T:
            self._prepare(connection)
            return self._transact(connection, work)

        async with self._turn_to_write:
            return await self._in_a_task(prepare_and_work)

    async def run_if_there(self, table: Table, work: Work[T], otherwise: T) -> T:
        """As `run`, but it makes nothing. A mistyped name should leave no tables behind."""

        def look_and_work(connection: Connection) -> T:
            if table not in self._seen:
                self._seen = self._tables.found(connection)
            return self._transact(connection, work) if table in self._seen else otherwise

        url = self._engine.url
        if url.get_backend_name() == "sqlite" and not os.path.exists(str(url.database)):
            return otherwise
        return await self._in_a_task(look_and_work)

    async def run_statements(self, work: Callable[[Connection], T], *, prepare: bool = False) -> T:
        """Each commits by itself. So a connection that goes silent leaves no row locked."""

        def without_a_transaction(connection: Connection) -> T:
            if prepare:
                self._prepare(connection)
            return work(connection.execution_options(isolation_level="AUTOCOMMIT"))

        return await self._in_a_task(without_a_transaction)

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
            self.forget_the_tables()  # They may have been dropped, or the server replaced.

    async def _connect_and_run(self, work: Callable[[Connection], T]) -> T:
        async with self._engine.connect() as connection:
            try:
                return await connection.run_sync(work)
            except (DataError, IntegrityError):  # These are a row's fault, and not the server's.
                raise
            except asyncio.CancelledError as error:
                await connection.invalidate(error)  # It may be in the middle of a request.
                raise
            except Exception:
                self._pool.replace_connections()
                raise

    def _prepare(self, connection: Connection) -> None:
        if not self._is_prepared:
            self._kind.check_server(connection)
            self._tables.prepare(connection)
            self._is_prepared, self._seen = True, set(self._tables.all)

    def _transact(self, connection: Connection, work: Work[T]) -> T:
        result = work(connection, self._kind.begin(connection))
        connection.commit()
        return result

    async def aclose(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)
        await self._engine.dispose()
