import asyncio
import os
import socket
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import quote, urlsplit

import anyio
import asyncpg
import psutil
import psycopg
import pytest
import trustme

from batchsender import ConfigurationError, InvalidMessage, MessageTooLarge, QueueMessageSender
from batchsender.queues import ABANDONED, Length, QueueError, Worker, WorkerSettings, open_queue
from batchsender.queues.drivers.sql import leasing
from batchsender.queues.envelope import NEVER_DUE
from batchsender.testing import QueueContract
from batchsender.testing.contract.looking import LookingTests
from batchsender.testing.contract.order import OrderTests
from batchsender.testing.contract.unique import UniqueTests

from ..spool.support import query
from ..support.helpers import backend_options
from ..support.proxy import Proxy
from ..support.sql import HOST_NAME, PASSWORD, PostgreSQL
from .groups import squares_from_a_group
from .rows import RowTests, drain

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return backend_options("asyncio")


@pytest.fixture(scope="session")
def server():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture
def name():
    """For a table, a schema or a role of the test's own."""
    return f"t{os.urandom(4).hex()}"


@pytest.fixture
async def queue(url, name):
    async with open_queue(url, table=name) as queue:
        await queue.migrate()
        yield queue


def payloads(envelopes):
    return [each.payload for each in envelopes]


async def rows_read(server, table, once_deleted):
    """The server's own count, which it learns a little after the connections close."""
    counts = (
        "SELECT n_tup_del, seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes "
        "WHERE relname = $1) FROM pg_stat_user_tables WHERE relname = $1"
    )
    while (found := (await server.query(counts, table))[0])[0] < once_deleted:
        await anyio.sleep(0.05)
    return found[1]


class TestPostgreSQL(QueueContract, RowTests):
    lacks = frozenset({"envelopes"})

    @pytest.fixture
    def restart_server(self, server):
        return server.restart

    @pytest.fixture
    def publish_bare(self, server):
        insert = "INSERT INTO batchsender_queue (channel, body) VALUES ($1, $2)"
        return lambda channel, text: server.query(insert, channel, text.encode())


class TestOrderInAnApplicationsSQLite(OrderTests, UniqueTests, LookingTests, RowTests):
    @pytest.fixture
    def url(self, tmp_path):
        return f"sqlite+aiosqlite:///{tmp_path}/app.db"


# Tables.


async def test_many_clients_can_make_the_tables_at_once(url, name):
    async with AsyncExitStack() as stack:
        queues = [await stack.enter_async_context(open_queue(url, schema=name)) for _ in range(6)]
        await asyncio.gather(*(each.publish(["a"], "events") for each in queues))
        await asyncio.gather(*(each.request_restart() for each in queues))
        assert await queues[0].length("events") == Length(6, 0, 0)


async def test_names_come_from_options_or_the_url(server, url, name):
    url += f"&schema={name}&table=Order&groups_table=group"
    async with open_queue(url, marks_table="my-marks") as queue:
        await queue.publish(["a"], "events")
        assert payloads(await queue.lease("events")) == ["a"]
    tables = await server.query("SELECT tablename FROM pg_tables WHERE schemaname = $1", name)
    assert sorted(tables) == [("Order",), ("group",), ("my-marks",)]


async def test_a_role_that_cannot_create_tables_uses_those_from_the_ddl(server, name):
    await server.run(f"CREATE ROLE {name} LOGIN")
    async with open_queue(server.url_for(name), schema=name) as queue:
        with pytest.raises(QueueError, match=r"permission denied.*batchsender migrate"):
            await queue.publish(["a"], "events")
        await server.run(
            f"{queue.ddl()} GRANT USAGE ON SCHEMA {name} TO {name};"
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {name} TO {name}"
        )
        await queue.migrate()
        await queue.publish(["b"], "events")
        await queue.request_restart()
        assert await queue._join("g", 0, 1, b"done") == [b"done"]
        assert payloads(await queue.lease("events", 5)) == ["b"]
        await queue.publish(["c", "d"], "events", key="k")
        assert payloads(await queue.lease("events", 5, per_key=1)) == ["c"]


@pytest.mark.parametrize("option", ["table", "marks_table", "groups_table"])
async def test_another_programs_table_is_refused_and_left_alone(server, url, name, option):
    await server.run(f"CREATE SCHEMA {name}; CREATE TABLE {name}.theirs AS SELECT 7 AS seq")
    async with open_queue(url, schema=name, **{option: "theirs"}) as queue:
        with pytest.raises(ConfigurationError, match=f"{name}.theirs is not batchsender's"):
            await queue.purge_failed("events")
    assert await server.query(f"SELECT * FROM {name}.theirs") == [(7,)]
    in_schema = f"SELECT relname FROM pg_class WHERE relnamespace = '{name}'::regnamespace"
    assert await server.query(in_schema) == [("theirs",)]


async def test_a_newer_format_is_refused_and_left_alone(server, url, name, queue):
    await queue.publish(["a"], "events")
    await server.run(f"ALTER TABLE {name} RENAME batchsender_format_1 TO batchsender_format_2")
    async with open_queue(url, table=name) as older:
        with pytest.raises(ConfigurationError, match=r"format version 2.*upgrade"):
            await older.lease("events")
    assert await server.query(f"SELECT attempts FROM {name}") == [(0,)]


async def test_format_1_opens_whole(server, url):
    await server.run(Path(__file__).with_name("sql_format_1.sql").read_text())
    async with open_queue(url, schema="format_1") as queue:
        assert await queue.length("events") == Length(3, 1, 1)
        assert await queue.restart_mark() == "abc"
        assert await queue._join("g", 0, 2, b"first") == [b"first", b"second"]
        assert payloads(await queue.peek("events", "failed")) == ["failed"]
        full, abandoned = await queue.lease("events", 10)
    assert (full.id, full.payload, full.key, full.headers) == ("one", {"a": 1}, "k\0", {"h": 1})
    assert (full.priority, full.attempts, full.last_error, full.expires_at) == (5, 3, "é", 9e9)
    assert (abandoned.payload, abandoned.last_error) == ("abandoned", ABANDONED)


@pytest.mark.parametrize("database", ["postgresql", "sqlite"])
async def test_looking_makes_no_table(server, url, name, tmp_path, database):
    url = (
        f"{url}&schema={name}" if database == "postgresql" else f"sqlite+aiosqlite:///{tmp_path}/a"
    )
    async with open_queue(url) as queue:
        assert await queue.channels() == await queue.peek("a") == await queue.retry("a", "x") == []
        assert await queue.find("a", "failed", "x") is await queue.waiting_since("a") is None
        assert await queue.delete("a", "failed", "x") == await queue.purge_failed("a") == 0
        assert await queue.restart_mark() is None
        assert not await queue.exists()
        assert await server.query("SELECT 1 FROM pg_namespace WHERE nspname = $1", name) == []
        assert os.listdir(tmp_path) == []
        await queue.glance([])
        assert await queue.exists()


async def test_a_queue_in_a_missing_database_does_not_exist(url):
    async with open_queue(urlsplit(url)._replace(path="/missing").geturl()) as queue:
        assert not await queue.exists()


async def test_tables_that_were_dropped_are_made_again(server, name, queue):
    await server.run(f"DROP TABLE {name}")
    with pytest.raises(QueueError, match="does not exist"):
        await queue.publish(["a"], "events")
    await queue.publish(["b"], "events")
    assert payloads(await queue.lease("events", 5)) == ["b"]


# Rows.


async def test_a_key_may_hold_nul(queue):
    await queue.publish(["a"], "events", key="\0\\x00")
    assert [each.key for each in await queue.lease("events")] == ["\0\\x00"]


async def test_a_refused_row_is_given_up_alone_and_unquoted(server, name, queue, dead_letters):
    await server.run(f"ALTER TABLE {name} ADD CONSTRAINT short CHECK (length(body) < 6)")
    sender = QueueMessageSender(on_failure=dead_letters)
    sender.add_message_handler(queue)
    sender.enqueue_many(["a", "b", "private", "c", "d"], "events")
    await sender.aclose()
    assert payloads(await queue.lease("events", 10)) == ["a", "b", "c", "d"]
    [refused] = dead_letters.messages
    assert refused.last_error.endswith('violates check constraint "short"')


async def test_a_fault_of_the_table_blames_no_message_and_quotes_none(server, name, queue):
    await server.run(f"ALTER TABLE {name} ADD tenant text NOT NULL")
    with pytest.raises(QueueError, match=r"^the postgresql queue: .*not-null") as caught:
        await queue.publish(["private"], "events")
    assert "private" not in str(caught.value)
    assert b"private".hex() not in str(caught.value)


async def test_more_messages_than_a_statement_has_parameters_for(queue):
    await queue.publish(range(3000), "events")
    while leased := await queue.lease("events", 3000):
        await queue.set_aside("events", leased)
    ids = [each.id for each in await queue.peek("events", "failed", 0, 3000)]
    assert await queue.retry("events", ids) == ids
    assert await queue.length("events") == Length(3000, 0, 0)


async def test_a_lease_stops_at_a_batch_of_bytes(queue):
    await queue.publish([bytes(queue.max_batch_bytes // 2)] * 3, "events")
    assert [len(await queue.lease("events", 3)) for _ in range(2)] == [2, 1]


async def test_a_bare_row_with_damaged_headers_is_set_aside_and_found_by_id(server, name, queue):
    await server.run(f"INSERT INTO {name} (channel, headers, body) VALUES ('events', 'x', 'a')")
    assert await queue.lease("events") == []
    [failed] = await queue.peek("events", "failed")
    assert (failed.body, failed.last_error) == (b"a", "its headers are damaged")
    assert await queue.retry("events", ["row-" + "9" * 30, "\0", failed.id]) == [failed.id]


@pytest.mark.parametrize("per_key", [None, 1])
async def test_absurd_numbers_in_a_row_stop_no_channel(server, name, queue, per_key):
    harmless = [
        *({"attempts": value} for value in (2**31 - 1, -(2**31))),
        *({"priority": value} for value in (2**15 - 1, -(2**15))),
        *({"expires_at": value} for value in ("NaN", "Infinity")),
        *({"state": s, "due": value} for s in (0, 1) for value in ("-Infinity", -1e300, 1)),
        {"lease": 2**63 - 1},
    ]
    fatal = [{"state": s, "due": value} for s in (0, 1) for value in ("NaN", "Infinity", 1e300)]
    await server.run(
        "".join(
            f"INSERT INTO {name} (channel, body, {', '.join(odd)}) "
            f"VALUES {('events', 'whole', *map(str, odd.values()))};"
            for odd in harmless + fatal
        )
    )
    assert 0 < await queue.waiting_since("events") <= time.time()
    handled = await drain(queue, per_key)
    assert len(handled) == len(harmless)
    assert all(0 < each.attempts <= 10**9 for each in handled)
    failed = await queue.peek("events", "failed")
    assert [(each.body, each.last_error) for each in failed] == [(b"whole", NEVER_DUE)] * len(fatal)


async def test_wrong_types_in_an_applications_sqlite_stop_no_channel(tmp_path):
    async with open_queue(f"sqlite+aiosqlite:///{tmp_path}/app.db") as queue:
        await queue.migrate()
        for per_key in (None, 1):
            for column in ("due", "attempts", "priority", "id", "message_key", "last_error"):
                insert = f"INSERT INTO batchsender_queue (channel, body, {column})"
                query(tmp_path / "app.db", f"{insert} VALUES ('events', 7, 'text')")
            assert payloads(await drain(queue, per_key)) == [b"7"] * 5
            assert await queue.purge_failed("events") == 1


async def test_a_late_acknowledgement_spares_a_new_row_with_the_same_number(server, name, queue):
    insert = f"INSERT INTO {name} (channel, id, body) VALUES ('events', 'same', $1)"
    await server.query(insert, b"old")
    stale = await queue.lease("events")
    for body, is_leased in [(b"old", False), (b"new", True)]:
        await server.run(f"TRUNCATE {name} RESTART IDENTITY")
        await server.query(insert, body)
        await queue.lease("events", int(is_leased))
        await queue.acknowledge("events", stale)
        assert await server.query(f"SELECT seq, body FROM {name}") == [(1, body)]


async def test_a_bare_row_has_waited_since_it_was_first_seen(server, name, queue):
    await server.run(f"INSERT INTO {name} (channel, body) VALUES ('events', 'a'), ('events', 'b')")
    first_seen = await queue.waiting_since("events")
    await anyio.sleep(0.3)
    await queue.acknowledge("events", await queue.lease("events"))
    assert await queue.waiting_since("events") == pytest.approx(first_seen, abs=0.15)
    [row] = await queue.peek("events")
    assert await queue.delete("events", "pending", row.id) == 1


async def test_peek_pages_from_the_ready_into_the_delayed(queue):
    await queue.publish([2, 3, 4], "events", delay=3600)
    await queue.publish([0, 1], "events")
    for start in range(6):
        page = await queue.peek("events", "pending", start, start + 2)
        assert payloads(page) == list(range(5))[start : start + 2]


async def test_a_lease_passes_over_locked_rows(url, name, queue):
    await queue.publish(["locked", "free"], "events")
    other = await asyncpg.connect(url)
    await other.execute(f"BEGIN; SELECT FROM {name} WHERE body = 'locked' FOR UPDATE")
    assert payloads(await queue.lease("events", 2)) == ["free"]
    await other.close()


async def test_a_database_that_locks_no_rows_still_gives_each_message_once(tmp_path):
    url, taken = f"sqlite+aiosqlite:///{tmp_path}/queue.db", []

    async def compete():
        async with open_queue(url) as queue:
            await queue.publish(range(10), "events")
            while (await queue.length("events")).pending:
                taken.extend(await queue.lease("events", 2, seconds=600))

    async with open_queue(url) as queue:
        await queue.migrate()  # On SQLAlchemy 2.0, those that race to make it can find it locked.
    await asyncio.gather(*(compete() for _ in range(4)))
    assert len(taken) == len({each.id for each in taken}) == 40


async def test_work_reads_few_rows_of_a_backlog_that_the_planner_has_not_seen(server, url, name):
    async def work(queue):
        await queue.publish(["a"], "events")
        await queue.acknowledge("events", await queue.lease("events"))
        await queue.channels()

    async with open_queue(url, table=name) as queue:
        await queue.publish(["a"], "events")
        await server.run(f"ANALYZE {name}")
        for _ in range(8):  # until the server keeps its plans
            await work(queue)
        backlog = "SELECT 'events', 'a' FROM generate_series(1, 5000)"
        await server.run(f"INSERT INTO {name} (channel, body) {backlog}")
        await work(queue)
    assert await rows_read(server, name, once_deleted=9) < 1000


@pytest.fixture
def slow_head(monkeypatch):
    """As if every look at the head of the index had taken long."""
    monkeypatch.setattr(leasing, "SLOW_LOOK_SECONDS", 0)
    monkeypatch.setattr(leasing, "BOOKMARK_LIFE", 1e9)
    monkeypatch.setattr(leasing, "LONGEST_BOOKMARK_SECONDS", 600)


async def test_dead_rows_that_cannot_be_cleared_are_not_read_again(server, url, name, slow_head):
    long_report = await asyncpg.connect(url)
    await long_report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    async with open_queue(url, table=name) as queue:
        await queue.publish([bytes(1500)] * 400, "events")  # too large a table to scan
        for _ in range(40):
            await queue.acknowledge("events", await queue.lease("events", 10))
    await long_report.close()
    assert await rows_read(server, name, once_deleted=400) < 400 * 10


async def test_going_round_dead_rows_keeps_priorities_and_misses_nothing(queue, slow_head):
    await queue.publish(range(5), "events")
    await queue.release("events", await queue.lease("events", 2))
    await queue.publish(["urgent"], "events", priority=1)
    assert payloads(await queue.lease("events", 2)) == ["urgent", 2]
    assert payloads(await queue.lease("events", 4)) == [0, 1, 3, 4]


async def test_a_row_that_comes_back_need_not_wait_for_the_backlog(queue, slow_head, monkeypatch):
    monkeypatch.setattr(leasing, "LONGEST_BOOKMARK_SECONDS", 0.01)
    await queue.publish(range(5), "events")
    await queue.release("events", await queue.lease("events"))
    await anyio.sleep(0.02)
    assert payloads(await queue.lease("events")) == [0]


# Groups.


async def test_a_row_that_commits_late_is_not_passed_by_what_follows_it(url, name, queue):
    slow = await asyncpg.connect(url)
    async with slow.transaction():
        await slow.execute(
            f"INSERT INTO {name} (channel, message_key, body) VALUES ('events', 'k', 'late')"
        )
        await queue.publish(["a", "b"], "events", key="k")
        await queue.acknowledge("events", await queue.lease("events", 5, per_key=1))
    await slow.close()
    await queue.publish(["after"], "events", key="k")
    assert payloads(await queue.lease("events", 5, per_key=5)) == ["b", b"late", "after"]


async def test_the_backlog_of_a_key_that_waits_is_not_read_by_each_lease(server, url, name):
    async with open_queue(url, table=name) as queue:
        await queue.publish(range(6000), "events", key="stuck")
        await queue.release("events", await queue.lease("events", per_key=1), delay=3600)
        for number in range(20):
            await queue.publish([number], "events", key="other")
            leased = await queue.lease("events", 10, per_key=10)
            assert payloads(leased) == [number]
            await queue.acknowledge("events", leased)
    assert await rows_read(server, name, once_deleted=20) < 5 * 6000


async def test_a_glance_names_the_channels_that_are_worth_a_lease(queue):
    for channel in ("ready", "leased", "lapsed", "waiting"):
        await queue.publish([1], channel)
    await queue.publish([2], "waiting")
    await queue.publish([1], "delayed", delay=3600)
    await queue.publish([1], "due", delay=0.001)
    await queue.lease("lapsed", seconds=0.001)
    await queue.lease("leased")
    await queue.lease("waiting", 2, per_key=1)
    await anyio.sleep(0.05)
    found = await queue.glance([*await queue.channels(), "empty"])
    assert sorted(found) == ["due", "lapsed", "ready"]


async def test_an_idle_worker_finds_a_message_without_waiting_for_its_next_poll(queue, sink):
    queue.poll_seconds = 3600
    worker = Worker(queue, WorkerSettings(max_messages=1))
    worker.add_message_handler(sink, "events")
    with pytest.MonkeyPatch.context() as patch, anyio.fail_after(20):
        patch.setattr("batchsender.queues.worker.poller.SHORTEST_POLL_SECONDS", 3600)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(worker.run)
            await anyio.sleep(0.3)
            await queue.publish(["a"], "events")
    assert sink.payloads == ["a"]


async def test_a_chain_waits_for_its_group_and_leaves_no_row(server, name, queue):
    assert await squares_from_a_group(queue, 12) == [[n * n for n in range(12)]]
    assert await server.query(f"SELECT * FROM {name}_groups") == []


async def test_of_members_that_end_together_just_one_completes_the_group(queue):
    for group in "abcde":
        answers = await asyncio.gather(*(queue._join(group, n, 6, b"") for n in range(6)))
        assert [each for each in answers if each] == [[b""] * 6]


async def test_a_result_that_the_database_could_never_take_is_refused():
    with pytest.raises(MessageTooLarge, match="a result may have"):
        await open_queue("mariadb://127.0.0.1:1/db")._join("g", 0, 2, bytes(8 * 2**20))


# Connections.


async def test_calls_cancelled_at_any_moment_lose_nothing_and_log_nothing(queue, caplog):
    await queue.publish(range(30), "events")
    for step in range(30):
        with anyio.move_on_after(step / 2000):
            await queue.lease("events", 1, seconds=0.001)
    leased = []
    while len(leased) < 30:
        leased += await queue.lease("events", 30, seconds=600)
    assert sorted(payloads(leased)) == list(range(30))
    assert caplog.text == ""


async def test_a_stalled_connection_is_left_behind(server, name):
    async with (
        Proxy(server.port) as proxy,
        open_queue(server.url_for("postgres", port=proxy.port), table=name) as queue,
    ):
        await queue.publish(["a"], "events")
        proxy.stall()
        with pytest.raises(TimeoutError), anyio.fail_after(0.1):
            await queue.lease("events")
        assert payloads(await queue.lease("events")) == ["a"]
        proxy.cut()


async def test_a_renewal_gets_through_once_every_open_connection_is_silent(server, name, caplog):
    async with (
        Proxy(server.port) as proxy,
        open_queue(server.url_for("postgres", port=proxy.port), table=name) as queue,
    ):
        await queue.publish(["a"], "events")
        leased = await queue.lease("events")
        await asyncio.gather(*(queue.extend("events", leased) for _ in range(3)))
        await asyncio.gather(*(queue.length("events") for _ in range(10)))
        proxy.stall()
        hanging = [asyncio.create_task(queue.length("events")) for _ in range(12)]
        with anyio.fail_after(1.5), pytest.raises(QueueError, match="no answer within"):
            await queue.extend("events", leased, timeout=0.1)
        assert await queue.extend("events", leased, timeout=1.5) == []
        for task in hanging:
            task.cancel()
        await queue.acknowledge("events", leased, timeout=5)  # They have left the pool.
        assert await queue.length("events") == Length(0, 0, 0)
    assert caplog.text == ""


async def test_a_call_that_timed_out_waits_for_no_lock_in_the_server(server, url, name, queue):
    await queue.publish(["a"], "events")
    leased = await queue.lease("events")
    await queue.extend("events", leased)
    other = await asyncpg.connect(url)
    await other.execute(f"BEGIN; LOCK TABLE {name}")
    with pytest.raises(QueueError, match="no answer within"):
        await queue.extend("events", leased, timeout=0.2)
    with anyio.fail_after(5):
        while await server.query("SELECT 1 FROM pg_locks WHERE NOT granted"):
            await anyio.sleep(0.02)
    await other.close()


@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg"])
async def test_it_works_behind_a_transaction_pooler(server, name, scheme):
    async def work(queue, channel):
        for per_key in (None, 1):
            await queue.publish([1, 2], channel)
            assert await queue.glance([channel]) == [channel]
            leased = await queue.lease(channel, 1, per_key=per_key)
            assert await queue.extend(channel, leased) == []
            await queue.release(channel, leased)
            await queue.acknowledge(channel, await queue.lease(channel, 2))
            assert await queue.length(channel) == Length(0, 0, 0)

    with server.pooler() as url:
        async with open_queue(url.replace("postgresql", scheme, 1), table=name) as queue:
            await asyncio.gather(*(work(queue, f"channel{n}") for n in range(6)))


@pytest.fixture(scope="session")
def guarded(server):
    """The login of a role that needs TLS and its password."""
    create = f"CREATE ROLE guarded LOGIN SUPERUSER PASSWORD '{PASSWORD}'"
    with psycopg.connect(server.url) as connection:
        connection.execute(create)
    return f"guarded:{quote(PASSWORD, safe='')}"


async def test_hostaddr_is_dialled_and_the_certificate_must_name_the_host(server, guarded):
    url = server.url_for(guarded, f"sslmode=verify-full&sslrootcert={server.ca_file}")
    async with open_queue(url.replace("127.0.0.1", HOST_NAME) + "&hostaddr=127.0.0.1") as queue:
        await queue.migrate()
    async with open_queue(url.replace("127.0.0.1", "b.invalid") + "&hostaddr=127.0.0.1") as queue:
        with pytest.raises(QueueError, match="certificate verify failed"):
            await queue.migrate()
    alone = f"postgresql://postgres@/postgres?hostaddr=127.0.0.1&port={server.port}"
    async with open_queue(alone) as queue:
        assert await queue.exists()


async def test_the_systems_authorities_decide_on_request(server, guarded, tmp_path, monkeypatch):
    url = server.url_for(guarded, "sslrootcert=system")
    monkeypatch.setenv("SSL_CERT_FILE", str(server.ca_file))
    async with open_queue(url) as queue:
        await queue.migrate()
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other.pem"))
    async with open_queue(url) as queue:
        with pytest.raises(QueueError, match="certificate verify failed"):
            await queue.migrate()


async def test_tcp_options_reach_the_socket(server):
    url = server.url_for("postgres", "keepalives_idle=77&tcp_user_timeout=8800&sslsni=1")
    async with open_queue(url) as queue:
        await queue.exists()
        [link] = [c for c in psutil.Process().net_connections() if server.port in c.raddr]
        with socket.socket(fileno=os.dup(link.fd)) as ours:
            assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 77
            assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 8800


@pytest.mark.parametrize(
    ("scheme", "extra"),
    [("postgres", "postgresql"), ("mariadb+asyncmy", "mysql"), ("sqlite+aiosqlite", "sql")],
)
def test_a_missing_library_names_the_extra_that_the_url_needs(monkeypatch, scheme, extra):
    for module in [each for each in sys.modules if each.startswith(f"{leasing.__package__}.")]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.delitem(sys.modules, leasing.__package__)
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    with pytest.raises(ModuleNotFoundError, match=rf"batchsender\[{extra}\]"):
        open_queue(f"{scheme}:///db")


async def test_tls_a_password_and_libpq_options(server, name, guarded):
    user = guarded
    verified = f"sslmode=verify-full&sslrootcert={server.ca_file}"
    usual = f"connect_timeout=20&keepalives=1&application_name={name}&options=-c%20work_mem%3D1MB"
    url = server.url_for(user, f"{verified}&{usual}")
    async with open_queue(url.replace("postgresql:", "postgres:")) as queue:
        await queue.migrate()
        sessions = "pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = $1"
        assert await server.query(f"SELECT ssl FROM {sessions}", name) == [(True,)]
    for wrong_url, reason in [
        (server.url_for("guarded:s3cret", verified), "password authentication failed"),
        (server.url_for(user, "sslmode=disable"), "no encryption"),
        (url.replace("127.0.0.1", "localhost"), "certificate verify failed"),
    ]:
        async with open_queue(wrong_url) as queue:
            with pytest.raises(QueueError, match=reason) as caught:
                await queue.migrate()
        assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("postgresql://me:s3cret@x@127.0.0.1/db", "percent-encode"),
        ("postgresql://me:s3cret/x@127.0.0.1/db", "percent-encode"),
        ("postgresql://me:1/s3cret@127.0.0.1/db", "percent-encode"),
        ("postgresql://me:1?s3cret@127.0.0.1/db?a=b", "percent-encode"),
        ("mysql://me:s3cret@127.0.0.1:port/db", "not valid"),
        ("postgresql://me:s3cret@127.0.0.1/db?channel_binding=require", "cannot enforce"),
        ("postgresql://me:s3cret@127.0.0.1/db?require_auth=md5", "cannot enforce require_auth"),
        ("postgresql://me:s3cret@127.0.0.1/db?sslrootcert=system&sslmode=require", "verify-full"),
        ("postgresql://me:s3cret@a,b/db?hostaddr=127.0.0.1", "hostaddr is not valid"),
        ("postgresql://me:s3cret@127.0.0.1/db?port=6432", "port differs"),
        ("postgresql://me:s3cret@127.0.0.1/db?keepalives_idle=nan", "keepalives_idle is not"),
        ("mysql://me:s3cret@127.0.0.1/db?ssl-mode=sure", "ssl-mode is not valid"),
        ("mysql://me:s3cret@127.0.0.1/db?useSSL=true", "no option useSSL"),
        ("postgresql+psycopg2://me:s3cret@127.0.0.1/db", "asyncio client"),
        ("no+such://me:s3cret@127.0.0.1/db", "asyncio client"),
        ("sqlite+aiosqlite://", "names no file"),
        ("postgresql://me:s3cret@127.0.0.1/db?table=a.b", "table='a.b' is not valid"),
        ("postgresql://me:s3cret@127.0.0.1/db?table=a&marks_table=a", "different names"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, reason):
    with pytest.raises(ConfigurationError, match=reason) as caught:
        open_queue(url)
    assert "s3cret" not in str(caught.value)


async def test_a_channel_too_long_for_the_index_is_refused(url):
    with pytest.raises(InvalidMessage, match="1000 bytes"):
        await open_queue(url, prefix="é" * 500 + "-").publish(["a"], "events")


@pytest.mark.parametrize("by_hand", [False, True])
async def test_postgresql_is_told_to_vacuum_the_table_often(server, url, name, by_hand):
    async with open_queue(url, schema=name, table="My-queue") as queue:
        await (server.run(queue.ddl()) if by_hand else queue.migrate())
    [(options,)] = await server.query(
        f"""SELECT reloptions FROM pg_class WHERE oid = '{name}."My-queue"'::regclass"""
    )
    assert "autovacuum_vacuum_scale_factor=0" in options


def test_the_ddl_needs_no_server_and_suits_the_database():
    assert "BYTEA" in open_queue("postgresql://127.0.0.1:1/db").ddl()
    assert "ENGINE=InnoDB" in open_queue("mariadb://127.0.0.1:1/db").ddl()
