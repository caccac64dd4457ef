"""Each library's way to hold a transaction, behind one async interface."""

import sqlite3
from contextlib import asynccontextmanager, closing
from functools import cache
from urllib.parse import urlsplit

import asyncpg
import django
import psycopg
import sqlalchemy as sa
from django.conf import settings
from django.db import connections, transaction
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sa_asyncio


class RollBack(Exception):
    """Raise it in a transaction's block to roll that back."""


class Caller:
    """A connection in a transaction, the way to run SQL on it, and its way to make a savepoint."""

    def __init__(self, connection, execute, savepoint, is_blocking):
        self.connection = connection
        self.is_blocking = is_blocking
        self._execute = execute
        self._savepoint = savepoint

    async def execute(self, statement):
        result = self._execute(statement)
        if not self.is_blocking:
            await result

    async def publish(self, queue, payloads, channel="events", **options):
        if self.is_blocking:
            return queue.publish_blocking(payloads, channel, connection=self.connection, **options)
        return await queue.publish(payloads, channel, connection=self.connection, **options)

    @asynccontextmanager
    async def savepoint(self):
        if self.is_blocking:
            with self._savepoint():
                yield
        else:
            async with self._savepoint():
                yield


def with_client(url, postgresql, sqlite):
    """SQLAlchemy's URL for the queue's database."""
    url = sa.make_url(url).set(query={})
    is_sqlite = url.get_backend_name() == "sqlite"
    return url.set(drivername=f"sqlite+{sqlite}" if is_sqlite else f"postgresql+{postgresql}")


def blocking_engine(url, **options):
    return sa.create_engine(
        with_client(url, "psycopg", "pysqlite"), poolclass=sa.NullPool, **options
    )


def async_engine(url, client="asyncpg", **options):
    url = with_client(url, client, "aiosqlite")
    return sa_asyncio.create_async_engine(url, poolclass=sa.NullPool, **options)


def through_sqlalchemy(target, is_blocking):
    return Caller(
        target, lambda sql: target.execute(sa.text(sql)), target.begin_nested, is_blocking
    )


@asynccontextmanager
async def sqlalchemy_connection(url):
    with blocking_engine(url).begin() as connection:
        yield through_sqlalchemy(connection, True)


@asynccontextmanager
async def sqlalchemy_session(url):
    with orm.Session(blocking_engine(url)) as session:
        yield through_sqlalchemy(session, True)
        session.commit()


@asynccontextmanager
async def sqlalchemy_scoped_session(url):
    with closing(orm.scoped_session(orm.sessionmaker(blocking_engine(url)))) as session:
        yield through_sqlalchemy(session, True)
        session.commit()


@asynccontextmanager
async def sqlalchemy_async_connection(url):
    async with async_engine(url, "psycopg").begin() as connection:
        yield through_sqlalchemy(connection, False)


@asynccontextmanager
async def sqlalchemy_async_session(url):
    async with sa_asyncio.AsyncSession(async_engine(url)) as session:
        yield through_sqlalchemy(session, False)
        await session.commit()


@asynccontextmanager
async def sqlalchemy_async_scoped_session(url):
    factory = sa_asyncio.async_sessionmaker(async_engine(url))
    session = sa_asyncio.async_scoped_session(factory, scopefunc=lambda: 1)
    try:
        yield through_sqlalchemy(session, False)
        await session.commit()
    finally:
        await session.remove()


@asynccontextmanager
async def asyncpg_pooled(url):
    async with (
        asyncpg.create_pool(url, min_size=1, statement_cache_size=0) as pool,
        pool.acquire() as connection,
        connection.transaction(),
    ):
        yield Caller(connection, connection.execute, connection.transaction, False)


@asynccontextmanager
async def psycopg_blocking(url):
    with psycopg.connect(url, row_factory=dict_row) as connection:
        yield Caller(connection, connection.execute, connection.transaction, True)


@asynccontextmanager
async def psycopg_async(url):
    async with await psycopg.AsyncConnection.connect(url, row_factory=dict_row) as connection:
        yield Caller(connection, connection.execute, connection.transaction, False)


@asynccontextmanager
async def plain_sqlite3(url):
    with closing(sqlite3.connect(sa.make_url(url).database)) as connection, connection:
        connection.row_factory = lambda cursor, row: {"row": row}
        yield Caller(connection, connection.execute, None, True)


@cache
def set_up_django():
    settings.configure()
    django.setup()


def django_connection(url):
    """Makes it Django's default database."""
    set_up_django()
    parts = urlsplit(url)
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": parts.path[1:]}
    if parts.hostname:
        database.update(HOST=parts.hostname, PORT=parts.port, USER=parts.username)
        database.update(ENGINE="django.db.backends.postgresql", OPTIONS={"sslmode": "disable"})
    connections.settings.update(connections.configure_settings({"default": database}))
    connections["default"] = connections.create_connection("default")
    return closing(django.db.connection)


@asynccontextmanager
async def django_atomic(url):
    with django_connection(url) as connection, transaction.atomic():
        yield Caller(
            connection, lambda sql: connection.cursor().execute(sql), transaction.atomic, True
        )


ON_BOTH = [
    sqlalchemy_connection,
    sqlalchemy_session,
    sqlalchemy_scoped_session,
    sqlalchemy_async_connection,
    sqlalchemy_async_session,
    sqlalchemy_async_scoped_session,
    django_atomic,
]
ON_POSTGRESQL = [*ON_BOTH, asyncpg_pooled, psycopg_blocking, psycopg_async]
ON_SQLITE = [*ON_BOTH, plain_sqlite3]
