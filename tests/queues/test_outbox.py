import os
import sqlite3
import threading
import time
from contextlib import closing, suppress

import anyio
import asyncpg
import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batchsender import ConfigurationError, GzipCodec, InvalidMessage
from batchsender.jobs import Jobs, chain, group
from batchsender.queues import Length, QueueError, Unsupported, WorkerSettings, open_queue
from batchsender.queues.outbox import locating

from ..support.helpers import backend_options, payloads, run_program
from ..support.proxy import Proxy
from ..support.sql import PostgreSQL
from . import outbox as libraries
from .outbox import RollBack, asyncpg_pooled, plain_sqlite3, psycopg_blocking

pytestmark = pytest.mark.anyio


def cases(postgresql, sqlite=()):
    pairs = [("postgresql", each) for each in postgresql] + [("sqlite", each) for each in sqlite]
    ids = [f"{database}-{begin.__name__}" for database, begin in pairs]
    return pytest.mark.parametrize(("database", "begin"), pairs, ids=ids)


every_library = cases(libraries.ON_POSTGRESQL, libraries.ON_SQLITE)
every_database = cases([asyncpg_pooled, psycopg_blocking], [plain_sqlite3])
only_postgresql = cases([asyncpg_pooled, psycopg_blocking])


@pytest.fixture
def anyio_backend(monkeypatch):
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # These tests block their own loop.
    return backend_options("asyncio")


@pytest.fixture
def database():
    return "postgresql"


@pytest.fixture
def url(database, postgresql, tmp_path):
    return postgresql.url if database == "postgresql" else f"sqlite+aiosqlite:///{tmp_path}/app.db"


@pytest.fixture
def name():
    """For a table, a schema or a database of the test's own."""
    return f"t{os.urandom(4).hex()}"


@pytest.fixture
async def queue(url, name):
    """Its tables do not exist yet."""
    async with open_queue(url, table=name) as queue:
        yield queue


async def stored(queue, channel="events"):
    return payloads(await queue.peek(channel, "pending", 0, 10_000))


@every_library
async def test_messages_exist_if_and_only_if_the_transaction_commits(url, queue, begin):
    with suppress(RollBack):
        async with begin(url) as caller:
            await caller.publish(queue, ["rolled back, perhaps with the table"])
            raise RollBack
    async with begin(url) as caller:
        ids = await caller.publish(queue, ["a", {"b": 1}], key="k\0?", headers={"h": b"%s"})
    with suppress(RollBack):
        async with begin(url) as caller:
            await caller.publish(queue, ["rolled back"])
            raise RollBack

    leased = await queue.lease("events", 10)
    assert [(each.id, each.payload, each.key, each.headers) for each in leased] == [
        (ids[0], "a", "k\0?", {"h": b"%s"}),
        (ids[1], {"b": 1}, "k\0?", {"h": b"%s"}),
    ]


@every_database
async def test_no_worker_sees_a_message_before_the_commit(url, queue, begin):
    await queue.migrate()
    async with begin(url) as caller:
        await caller.publish(queue, [1])
        assert await queue.lease("events") == []
    assert payloads(await queue.lease("events")) == [1]


@cases(
    [asyncpg_pooled, libraries.sqlalchemy_async_session, libraries.django_atomic],
    [libraries.sqlalchemy_session, libraries.django_atomic],
)
async def test_a_savepoint_takes_back_only_its_own_messages(url, queue, begin):
    async with begin(url) as caller:
        await caller.publish(queue, ["before"])
        with suppress(RollBack):
            async with caller.savepoint():
                await caller.publish(queue, ["inside"])
                raise RollBack
        await caller.publish(queue, ["after"])
    assert await stored(queue) == ["before", "after"]


@every_database
async def test_delay_priority_ttl_and_codec_are_kept(url, name, begin):
    async with open_queue(url, table=name, codec=GzipCodec()) as queue:
        async with begin(url) as caller:
            await caller.publish(queue, ["later"], delay=3600)
            await caller.publish(queue, ["expired"], ttl=1e-6)
            await caller.publish(queue, ["usual" * 1000])
            await caller.publish(queue, ["urgent"], priority=5)
        urgent, usual = await queue.lease("events", 10)
        assert payloads([urgent, usual]) == ["urgent", "usual" * 1000]
        assert usual.format.content_encoding == "gzip"
        [later] = await queue.peek("events")
        assert later.due_at == pytest.approx(time.time() + 3600, abs=30)
        assert payloads(await queue.peek("events", "failed")) == ["expired"]


@every_database
async def test_a_prefix_keeps_its_channels_to_itself(url, queue, begin):
    await queue.migrate()
    staging = queue.with_prefix("staging-")
    with suppress(RollBack):
        async with begin(url) as caller:
            await caller.publish(staging, [0])
            raise RollBack
    async with begin(url) as caller:
        await caller.publish(staging, [1])
    assert (await stored(staging), await queue.channels()) == ([1], [])


@cases([asyncpg_pooled, libraries.django_atomic], [libraries.sqlalchemy_async_session])
async def test_thousands_of_payloads_keep_their_order(url, queue, begin):
    async with begin(url) as caller:
        assert await caller.publish(queue, []) == []
        ids = await caller.publish(queue, range(6000))
    assert len(set(ids)) == 6000
    assert await stored(queue) == list(range(6000))


async def test_more_bytes_than_one_statement_takes(url, queue):
    async with asyncpg_pooled(url) as caller:
        await caller.publish(queue, [bytes(queue.max_batch_bytes // 2)] * 3)
    assert await queue.length("events") == Length(3, 0, 0)


@every_database
async def test_bad_input_writes_nothing_and_leaves_the_transaction_usable(url, queue, begin):
    async with begin(url) as caller:
        for bad_payloads, options in [
            ([1, object()], {}),
            ([1, bytes(queue.max_batch_bytes + 1)], {}),
            ({"one": "payload"}, {}),
            ([1], {"channel": "a\0"}),
            ([1], {"key": "\ud800"}),
            ([1], {"headers": {"h": object()}}),
            ([1], {"priority": 2**20}),
        ]:
            with pytest.raises(InvalidMessage):
                await caller.publish(queue, bad_payloads, **options)
        await caller.publish(queue, ["good"])
    assert await stored(queue) == ["good"]


@every_database
async def test_a_table_of_the_applications_is_left_alone(url, name, queue, begin):
    async with begin(url) as caller:
        await caller.execute(f"CREATE TABLE {name} (channel text, body text)")
    async with begin(url) as caller:
        with pytest.raises(ConfigurationError, match="not batchsender's"):
            await caller.publish(queue, [1])
        await caller.execute(f"INSERT INTO {name} VALUES ('still', 'usable')")


@every_database
async def test_tables_that_were_dropped_are_made_again(url, name, queue, begin):
    for number in range(2):
        async with begin(url) as caller:
            await caller.execute(f"DROP TABLE IF EXISTS {name}")
        async with begin(url) as caller:
            await caller.publish(queue, [number])
    assert await stored(queue) == [1]


@cases([asyncpg_pooled], [plain_sqlite3])
async def test_a_row_from_plain_sql_gets_a_lasting_id_of_its_own(database, url, name, begin):
    body = "'a'" if database == "postgresql" else "x'61'"
    ids = []
    for table in (name, name, f"{name}_2"):  # SQLite gives all of their rows the same `seq`.
        async with open_queue(url, table=table) as queue:
            await queue.migrate()
            async with begin(url) as caller:
                rows = ", ".join([f"('events', {body})"] * 2)
                await caller.execute(f"INSERT INTO {table} (channel, body) VALUES {rows}")
            first = await queue.lease("events", 2)
            await queue.set_aside("events", first)
            await queue.retry("events", [each.id for each in first])
            second = await queue.lease("events", 2)
            await queue.acknowledge("events", second)
        assert [each.id for each in second] == [each.id for each in first]
        ids += [each.id for each in first]
    assert len(set(ids)) == 6


# Connections that cannot serve.


async def test_a_pool_or_an_engine_is_refused(url, queue):
    async with asyncpg.create_pool(url, min_size=0) as pool:
        for each in (pool, libraries.async_engine(url), url):
            with pytest.raises(ConfigurationError, match="holds your transaction"):
                await queue.publish([1], "events", connection=each)
    with pytest.raises(ConfigurationError, match="this Engine"):
        queue.publish_blocking([1], "events", connection=libraries.blocking_engine(url))


async def test_the_wrong_call_for_a_connection_names_the_right_one(url, queue):
    async with psycopg_blocking(url) as blocking, asyncpg_pooled(url) as other:
        with pytest.raises(ConfigurationError, match="use publish_blocking"):
            await queue.publish([1], "events", connection=blocking.connection)
        with pytest.raises(ConfigurationError, match="await publish"):
            queue.publish_blocking([1], "events", connection=other.connection)


@pytest.mark.parametrize("database", ["postgresql", "sqlite"])
async def test_autocommit_with_no_transaction_is_refused(database, url, queue, tmp_path):
    refused = pytest.raises(ConfigurationError, match="no transaction open")
    options = {"isolation_level": "AUTOCOMMIT"}
    for opened in (
        libraries.blocking_engine(url, **options).begin(),
        libraries.django_connection(url),
        psycopg.connect(url, autocommit=True)
        if database == "postgresql"
        else closing(sqlite3.connect(tmp_path / "app.db", isolation_level=None)),
    ):
        with opened as connection, refused:
            queue.publish_blocking([1], "events", connection=connection)
    async with libraries.async_engine(url, **options).begin() as connection:
        with refused:
            await queue.publish([1], "events", connection=connection)
    assert await stored(queue) == []


async def test_a_connection_of_another_dialect_is_refused(queue):
    async with plain_sqlite3("sqlite:///:memory:") as caller:
        with pytest.raises(ConfigurationError, match="to a sqlite database"):
            await caller.publish(queue, [1])


@pytest.mark.parametrize("url", ["memory://", "sqlite:///app.db", "mysql://127.0.0.1/shop"])
async def test_other_queues_say_which_urls_can_do_it(url):
    async with plain_sqlite3("sqlite:///:memory:") as caller:
        with pytest.raises(Unsupported, match=r"sqlite\+aiosqlite:///"):
            await caller.publish(open_queue(url), [1])


@every_database
async def test_another_database_is_refused_even_if_it_has_the_table(
    postgresql, database, url, name, queue, begin
):
    other_url = url.replace("/postgres?", f"/{name}?").replace("app.db", "other.db")
    if database == "postgresql":
        await postgresql.run(f"CREATE DATABASE {name}")
    async with open_queue(other_url, table=name) as other:
        await other.migrate()
        async with begin(other_url) as caller:
            with pytest.raises(ConfigurationError, match="different database"):
                await caller.publish(queue, ["astray"])
            await caller.publish(other, ["at home"])
        assert await stored(other) == ["at home"]


async def test_a_database_of_the_same_name_on_another_server_is_refused(name, queue):
    with PostgreSQL() as server:
        async with open_queue(server.url, table=name) as other:
            await other.migrate()
        for begin in (asyncpg_pooled, psycopg_blocking):
            async with begin(server.url) as caller:
                with pytest.raises(ConfigurationError, match="different database"):
                    await caller.publish(queue, [1])


# PostgreSQL.


async def test_another_way_to_the_same_database_is_accepted(postgresql, queue):
    async with (
        Proxy(postgresql.port) as proxy,
        asyncpg_pooled(postgresql.url_for("postgres", port=proxy.port)) as caller,
    ):
        await caller.publish(queue, [1])
    assert await stored(queue) == [1]


@only_postgresql
async def test_the_callers_search_path_leads_no_message_astray(url, name, queue, begin):
    async with open_queue(url, schema=name, table=name) as namesake:
        await namesake.migrate()
        async with begin(url) as caller:
            await caller.execute(f"SET LOCAL search_path = {name}")
            await caller.publish(queue, [1])
            await caller.publish(queue, [2])
        assert (await stored(queue), await stored(namesake)) == ([1, 2], [])


@only_postgresql
async def test_a_schema_is_made_under_an_older_snapshot(url, name, begin):
    async with open_queue(url, schema=f"My-{name}", table="Order") as queue:
        async with begin(url) as caller:
            await caller.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
            await caller.publish(queue, [1])
            await caller.publish(queue, [2])
        assert await stored(queue) == [1, 2]


@only_postgresql
async def test_first_publishers_do_not_wait_for_each_others_commit(url, queue, begin):
    staging = queue.with_prefix("staging-")
    async with begin(url) as first, begin(url) as second:
        await first.publish(staging, [1])
        await second.publish(queue.with_prefix("staging-"), [2])
    assert await stored(staging) == [1, 2]


@only_postgresql
async def test_the_callers_own_lock_on_the_schema_causes_no_hang(url, name, begin, monkeypatch):
    monkeypatch.setattr(locating, "TIMEOUT_SECONDS", 1)
    async with begin(url) as caller:
        await caller.execute(f"CREATE SCHEMA {name}")
        with pytest.raises(QueueError, match="batchsender migrate"):
            await caller.publish(open_queue(url, schema=name), [1])
        await caller.execute("SELECT 1")


@only_postgresql
async def test_a_role_that_may_create_nothing_is_told_to_migrate(postgresql, name, queue, begin):
    await postgresql.run(f"CREATE ROLE {name} LOGIN")
    url = postgresql.url_for(name)
    limited = open_queue(url, table=name)
    async with begin(url) as caller:
        with pytest.raises(QueueError, match="batchsender migrate"):
            await caller.publish(limited, [1])
        await queue.migrate()
        await postgresql.run(f"GRANT INSERT ON {name} TO {name}")
        await caller.publish(limited, [2])
    assert await stored(queue) == [2]


@only_postgresql
async def test_the_callers_connection_is_the_only_one_needed(postgresql, name, queue, begin):
    """As behind a pooler that has no connection to spare."""
    await queue.with_prefix("a-").publish([1], "events")
    await postgresql.run(f"CREATE ROLE {name} LOGIN CONNECTION LIMIT 1")
    await postgresql.run(f"GRANT ALL ON {name}, {name}_marks TO {name}")
    url = postgresql.url_for(name)
    async with begin(url) as caller:
        await caller.publish(open_queue(url, table=name, prefix="a-"), [2])
    assert await stored(queue.with_prefix("a-")) == [1, 2]


@cases([asyncpg_pooled, libraries.sqlalchemy_session, libraries.django_atomic])
async def test_a_refused_row_is_not_quoted(postgresql, url, name, queue, begin):
    await queue.migrate()
    await postgresql.run(f"ALTER TABLE {name} ADD CONSTRAINT tiny CHECK (length(body) < 3)")
    with pytest.raises(InvalidMessage, match="tiny") as caught:
        async with begin(url) as caller:
            await caller.publish(queue, [b"secret"])
    assert "secret" not in str(caught.value) and b"secret".hex() not in str(caught.value)


async def test_other_errors_keep_their_class_and_show_no_payload(url, queue):
    with pytest.raises(sa.exc.InternalError, match="read-only") as caught:
        async with libraries.sqlalchemy_session(url) as caller:
            await caller.execute("SET TRANSACTION READ ONLY")
            await caller.publish(queue, ["secret"])
    assert "secret" not in str(caught.value)


async def test_a_sessions_changes_come_first_and_its_hooks_can_publish(url, name, queue):
    class Order:
        pass

    table = sa.Table(f"{name}_orders", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True))
    orm.registry().map_imperatively(Order, table)
    with orm.Session(libraries.blocking_engine(url)) as session, session.begin():
        table.create(session.connection())

        @sa.event.listens_for(session, "after_flush")
        def announce(*_):
            queue.publish_blocking(["flushed"], "events", connection=session)

        session.add(Order())
        queue.publish_blocking(["placed"], "events", connection=session)
    assert await stored(queue) == ["flushed", "placed"]


# SQLite.


@pytest.mark.parametrize("database", ["sqlite"])
async def test_the_applications_sqlite_settings_and_tables_stay(url, queue, tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db")) as connection:
        connection.executescript("CREATE TABLE messages (text); PRAGMA user_version = 7")
        with connection:
            connection.execute("INSERT INTO messages VALUES ('mine')")  # It takes the write lock.
            queue.publish_blocking([1], "events", connection=connection)
        leased = await queue.lease("events")
        await queue.acknowledge("events", leased)
        assert payloads(leased) == [1]
        everything = "messages, pragma_user_version, pragma_application_id, pragma_journal_mode"
        assert connection.execute(f"SELECT * FROM {everything}").fetchall() == [
            ("mine", 7, 0, "delete")
        ]


@pytest.mark.parametrize("database", ["sqlite"])
async def test_a_publish_waits_for_another_writer_of_the_file(queue, tmp_path):
    await queue.migrate()
    options = {"isolation_level": None, "check_same_thread": False}
    with (
        closing(sqlite3.connect(tmp_path / "app.db", **options)) as writer,
        closing(sqlite3.connect(tmp_path / "app.db", **options)) as connection,
    ):
        writer.execute("BEGIN IMMEDIATE")
        (timer := threading.Timer(0.1, writer.rollback)).start()
        connection.execute("BEGIN")
        queue.publish_blocking([1], "events", connection=connection)
        connection.commit()
        timer.join()
    assert await stored(queue) == [1]


# Blocking programs.

WITH_NO_THREAD_OR_LOOP = """
    import asyncio, sys, threading
    import psycopg
    from batchsender.jobs import Jobs
    from batchsender.queues import open_queue

    threading.Thread.start = asyncio.BaseEventLoop.__init__ = None
    queue = open_queue(sys.argv[1], table=sys.argv[2], prefix="a-")
    with psycopg.connect(sys.argv[1]) as connection:
        queue.publish_blocking([1], "events", connection=connection)
        Jobs(queue).echo.options(connection=connection).dispatch_blocking("hello")
"""


async def test_a_blocking_program_needs_no_thread_and_no_event_loop(url, name, queue):
    run_program(WITH_NO_THREAD_OR_LOOP, url, name)
    assert await stored(queue, "a-events") == [1]
    assert await queue.length("a-default") == Length(1, 0, 0)


@pytest.mark.parametrize("kind", ["postgresql", "memory://", "sqlite:///queue.db"])
async def test_publish_blocking_with_no_connection_stores_at_once(url, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with open_queue(url if kind == "postgresql" else kind, prefix="blocking-") as queue:
        ids = queue.publish_blocking([1], "events")
        ids += await anyio.to_thread.run_sync(queue.publish_blocking, [2], "events")
        leased = await queue.lease("events", 10)
    assert [(each.id, each.payload) for each in leased] == [(ids[0], 1), (ids[1], 2)]


# Jobs.


@every_database
async def test_a_job_runs_only_if_its_transaction_commits(url, queue, begin):
    jobs, ran = Jobs(queue), []

    @jobs.job(name="note")
    async def note(text: str) -> None:
        ran.append(text)

    async def dispatch(caller, outcome):
        here = note.options(connection=caller.connection).options(tries=1)
        members = group(
            here.bind(f"{outcome} 1"), note.bind(f"{outcome} 2").options(channel="slow")
        )
        for each in (
            note.bind(outcome).options(connection=caller.connection),
            chain(members, note.bind(f"{outcome} 3")),
        ):
            each.dispatch_blocking() if caller.is_blocking else await each.dispatch()

    with suppress(RollBack):
        async with begin(url) as caller:
            await dispatch(caller, "undone")
            raise RollBack
    async with begin(url) as caller:
        await dispatch(caller, "kept")
    await jobs.worker(WorkerSettings(max_messages=4)).run()
    jobs.close()
    assert sorted(ran) == ["kept", "kept 1", "kept 2", "kept 3"]
    assert await stored(queue, "default") == await stored(queue, "slow") == []


async def test_a_group_cannot_span_transactions_or_queues(url, queue):
    jobs = Jobs(queue, queues={"other": "memory://"})
    async with asyncpg_pooled(url) as caller:
        here = jobs.echo.bind("a").options(connection=caller.connection)
        with pytest.raises(ConfigurationError, match="one transaction"):
            group(here, here.options(connection=object()))
        with pytest.raises(ConfigurationError, match="span queues"):
            await group(here, here.options(queue="other")).dispatch()
    assert await stored(queue, "default") == []
