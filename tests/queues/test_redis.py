import time
from urllib.parse import quote

import anyio
import pytest
import trustme

from batchsender import ConfigurationError, MessageTooLarge
from batchsender.queues import ABANDONED, Length, QueueError, Worker, WorkerSettings, open_queue
from batchsender.testing import QueueContract

from ..support.helpers import backend_options, make_sender, until
from ..support.processes import free_ports
from ..support.proxy import Proxy
from ..support.redis import RedisServer
from .groups import squares_from_a_group

pytestmark = pytest.mark.anyio

PASSWORD = "s3cr/t@?#é"
MIB = 2**20


@pytest.fixture
def anyio_backend():
    return backend_options("asyncio")


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def server(tmp_path):
    """One that a test may spoil."""
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
async def queue(server):
    async with open_queue(server.url) as queue:
        yield queue


def key(name, channel="events"):
    return f"{{batchsender}}:{name}:{channel}"


def contents(server):
    return {name: server.client.dump(name) for name in server.client.scan_iter()}


def payloads(envelopes):
    return [each.payload for each in envelopes]


class TestRedis(QueueContract):
    @pytest.fixture
    def url(self, shared_server):
        return shared_server.url

    @pytest.fixture
    def restart_server(self, shared_server):
        return shared_server.restart

    @pytest.fixture
    def publish_bare(self, shared_server):
        async def push(channel, text):
            shared_server.client.rpush(key("inbox", channel), text)

        return push


# Connecting.


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3cret@",
        "redis://:s3cret@127.0.0.1:port",
        "redis://:s3cret@127.0.0.1/zero",
        "redis://:s3cret@127.0.0.1/-1",
        "redis://me:s3cret/x@127.0.0.1",
        "redis://me:12#s3cret@127.0.0.1",
        "redis://me:12?s3cret@127.0.0.1",
        "redis://me:[s3cret]@127.0.0.1",
        "redis://127.0.0.1?s3cret",
        "redis://127.0.0.1?allow_eviction=s3cret",
        "redis://:s3cret@127.0.0.1?ssl_ca_certs=ca.pem",
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(ConfigurationError, match=r"URL|rediss") as caught:
        open_queue(url)
    assert "s3cret" not in str(caught.value)


async def test_a_password_is_needed_and_never_shown(tmp_path):
    with RedisServer(tmp_path, requirepass=PASSWORD) as server:
        for wrong in (None, "mistaken"):
            async with open_queue(server.url, password=wrong) as queue:
                with pytest.raises(QueueError, match="AuthenticationError") as caught:
                    await queue.publish(["a"], "events")
            assert "mistaken" not in str(caught.value)
        async with open_queue(server.url, password=PASSWORD) as queue:
            await queue.publish(["b"], "events")
        async with open_queue(server.url.replace("//", f"//:{quote(PASSWORD, '')}@")) as queue:
            assert payloads(await queue.lease("events", 9)) == ["b"]


async def test_a_user_with_few_rights_can_use_its_own_database(server, queue):
    rights = ("on", ">s3cret", "~{batchsender}:*", "+@all", "-@dangerous")
    server.client.execute_command("ACL", "SETUSER", "me", *rights)
    async with open_queue(f"redis://me:s3cret@127.0.0.1:{server.port}/3") as own:
        await own.publish(["a"], "events")
        assert payloads(await own.lease("events")) == ["a"]
    assert list(server.client.info("keyspace")) == ["db3"]


async def test_tls_checks_the_authority_and_the_name_and_can_show_a_certificate(tmp_path):
    authority, [port] = trustme.CA(), free_ports(1)
    ca, own = tmp_path / "ca.pem", tmp_path / "own.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    files = {"tls_cert_file": own, "tls_key_file": own, "tls_ca_cert_file": ca}
    mine = f"{port}?ssl_certfile={own}&ssl_keyfile={own}"
    with RedisServer(tmp_path, tls_port=port, **files):
        for url in (f"rediss://127.0.0.1:{mine}", f"rediss://localhost:{mine}&ssl_ca_certs={ca}"):
            async with open_queue(url) as queue:
                with pytest.raises(QueueError, match="CERTIFICATE_VERIFY_FAILED"):
                    await queue.publish(["a"], "events")
        async with open_queue(f"rediss://127.0.0.1:{mine}&ssl_ca_certs={ca}") as queue:
            await queue.publish(["b"], "events")
            assert payloads(await queue.lease("events", 9)) == ["b"]


async def test_cancelled_calls_leave_no_answer_for_a_later_one_and_use_up_no_connection(server):
    async with Proxy(server.port) as proxy, open_queue(f"redis://127.0.0.1:{proxy.port}") as queue:
        await queue.publish(["a"], "events")
        for _ in range(20):
            proxy.stall()
            with anyio.move_on_after(0.01):
                await queue.length("other")
            proxy.resume()
            assert await queue.length("events") == Length(1, 0, 0)


async def test_a_renewal_succeeds_at_its_second_try_when_all_connections_are_silent(server):
    async with Proxy(server.port) as proxy, open_queue(f"redis://127.0.0.1:{proxy.port}") as queue:
        await queue.publish(["a"], "events")
        leased = await queue.lease("events")
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(queue.extend, "events", leased)
                tasks.start_soon(queue.length, "events")
        proxy.stall()
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(queue.length, "events")
            with pytest.raises(QueueError, match="no answer"):
                await queue.extend("events", leased, timeout=0.05)
            assert await queue.extend("events", leased, timeout=5) == []
            await queue.acknowledge("events", leased, timeout=5)
            proxy.resume()
        # The old connections are gone, and the requests that were only slow got their answers.
        await until(lambda: len(server.client.client_list()) == 3)


async def test_a_renewal_does_not_wait_behind_requests_that_hang(server):
    async with Proxy(server.port) as proxy, open_queue(f"redis://127.0.0.1:{proxy.port}") as queue:
        await queue.publish(["a"], "events")
        leased = await queue.lease("events")
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(queue.length, "events")
        proxy.stall()
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(queue.length, "events")
            await anyio.wait_all_tasks_blocked()
            assert await queue.extend("events", leased, timeout=5) == []
            tasks.cancel_scope.cancel()


async def test_more_tasks_than_connections_wait_their_turn(queue):
    async with anyio.create_task_group() as tasks:
        for number in range(200):
            tasks.start_soon(queue.publish, [number], "events")
    assert sorted(payloads(await queue.lease("events", 999))) == list(range(200))


async def test_after_a_failover_it_connects_again(server, queue):
    await queue.publish(["a"], "events")
    [nobody] = free_ports(1)
    server.client.replicaof("127.0.0.1", nobody)
    with pytest.raises(QueueError, match="read-only replica"):
        await queue.lease("events")
    await until(lambda: len(server.client.client_list()) == 1)
    server.client.replicaof("NO", "ONE")
    assert payloads(await queue.lease("events")) == ["a"]


# A server in trouble.


async def test_a_forgotten_script_is_loaded_again(server, queue):
    await queue.publish(["a"], "events")
    server.client.script_flush()
    await queue.publish(["b"], "events")
    assert payloads(await queue.lease("events", 9)) == ["a", "b"]


async def test_it_works_without_the_commands_that_hosts_disable(tmp_path):
    disabled = ("INFO", "CONFIG", "SCRIPT", "CLIENT", "HELLO", "KEYS", "SCAN", "COMMAND", "SELECT")
    with RedisServer(tmp_path, disabled=disabled) as server:
        async with open_queue(server.url) as queue:
            await queue.publish(["a"], "events")
            assert await queue.glance(await queue.channels()) == ["events"]
            assert payloads(await queue.lease("events")) == ["a"]


async def test_a_server_that_evicts_is_noticed_without_info(tmp_path):
    evicting = {"maxmemory": "1gb", "maxmemory_policy": "allkeys-lru"}
    with RedisServer(tmp_path, disabled=["INFO"], **evicting) as server:
        async with open_queue(server.url) as queue:
            with pytest.raises(QueueError, match="allkeys-lru, so it deletes messages"):
                await queue.publish(["a"], "events")


async def test_a_full_server_takes_nothing_new_and_can_still_be_drained(server, queue):
    await queue.publish(range(3), "events")
    server.client.config_set("maxmemory", 1)
    with pytest.raises(QueueError, match="out of memory"):
        await queue.publish(["more"], "events")
    leased = await queue.lease("events", 9)
    await queue.extend("events", leased)
    await queue.release("events", leased[:1])
    await queue.set_aside("events", leased[1:])
    await queue.retry("events", limit=1)
    await queue.request_restart()
    assert await queue._join("g", 0, 1, b"done") == [b"done"]
    assert await queue.purge_failed("events") == 1
    await queue.acknowledge("events", again := await queue.lease("events", 9))
    assert payloads(again) == [0, 1]
    assert await queue.length("events") == Length(0, 0, 0)


async def test_a_sender_keeps_its_messages_until_the_server_evicts_no_more(server, queue):
    server.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    with pytest.raises(QueueError, match="allkeys-lru, so it deletes messages"):
        await queue.publish(["refused"], "events")
    async with open_queue(f"{server.url}?allow_eviction=true") as daring:
        await daring.publish(["allowed"], "events")
    assert payloads(await queue.lease("events", 9)) == ["allowed"]
    async with make_sender(queue) as sender:
        sender.enqueue("kept", "events")
        await until(lambda: sender.stats().retried)
        server.client.config_set("maxmemory-policy", "volatile-lru")
    assert payloads(await queue.lease("events", 9)) == ["kept"]


async def test_a_message_whose_body_was_evicted_is_set_aside_with_the_reason(server, queue):
    await queue.publish(["a"], "events")
    server.client.delete(key("messages"))
    assert await queue.lease("events") == []
    [envelope] = await queue.peek("events", "failed")
    assert "its body is gone" in envelope.last_error


# What is stored.


@pytest.mark.parametrize("name", ["inbox", "leased", "errors"])
async def test_a_key_of_the_wrong_type_is_named_and_nothing_changes(server, queue, name):
    await queue.publish(["a"], "events")
    server.client.set(key(name), "another program's")
    before = contents(server)
    for call in (queue.lease("events"), queue.publish(["b"], "events")):
        with pytest.raises(ConfigurationError, match=f"{name}:events is a string"):
            await call
    assert contents(server) == before


async def test_a_newer_layout_is_left_alone(server, queue):
    await queue.publish(["a"], "events")
    server.client.hset("{batchsender}:meta", "version", 2)
    before = contents(server)
    for call in (queue.lease("events"), queue.publish(["b"], "events"), queue.request_restart()):
        with pytest.raises(ConfigurationError, match=r"newer format.*upgrade batchsender"):
            await call
    assert contents(server) == before


async def test_the_first_layout_opens_whole(server, queue):
    def store(ticket, name, more=""):
        fields = f'"id":"{name}","content_type":"text/plain",{more}"text":"{name}!"'
        client.hset(key("messages"), ticket, f'{{"batchsender":1,{fields}}}')

    client = server.client
    client.hset("{batchsender}:meta", mapping={"version": 1, "sequence": 5, "mark:restart": "m"})
    client.sadd("{batchsender}:channels", "events")
    store("1000000000000000001", "revived", '"expires_at":1.0,')
    store("0950000000000000002", "urgent", '"priority":5,')
    store("1000000000000000003", "later")
    store("1000000000000000004", "held")
    store("1000000000000000005", "bad")
    client.zadd(key("ready"), {"1000000000000000001": 0, "0950000000000000002": 0})
    client.zadd(key("delayed"), {"1000000000000000003": 1.5})
    client.zadd(key("leased"), {"1000000000000000004:0123456789abcdef": 1.5})
    client.zadd(key("failed"), {"1000000000000000005bad": 1.5})
    client.zadd(
        key("failed-ids"), {"1902e3d6fc4e78a0bcc50ba12b882769afbf4a8c1000000000000000005": 0}
    )
    client.hset(key("attempts"), mapping={"1000000000000000004": 3, "1000000000000000005": 9})
    client.hset(key("errors"), "1000000000000000005", "no good")
    client.hset(key("retried"), "1000000000000000001", 1)
    client.rpush(key("inbox"), "bare!")
    client.hset(key("group", "g"), 1, "second")

    assert await queue._join("g", 0, 2, b"first") == [b"first", b"second"]
    assert (await queue.channels(), await queue.restart_mark()) == (["events"], "m")
    assert await queue.length("events") == Length(5, 0, 1)
    assert await queue.retry("events", ["bad"]) == ["bad"]
    assert [(e.body, e.attempts, e.last_error) for e in await queue.lease("events", 9)] == [
        (b"urgent!", 1, None),
        (b"revived!", 1, None),
        (b"later!", 1, None),
        (b"held!", 4, ABANDONED),
        (b"bad!", 1, "no good"),
        (b"bare!", 1, None),
    ]


async def test_looking_makes_no_key_and_a_worker_does(server, queue):
    assert (await queue.channels(), await queue.peek("a"), await queue.retry("a", "id")) == (
        [],
    ) * 3
    assert (await queue.find("a", "failed", "id"), await queue.waiting_since("a")) == (None, None)
    assert (await queue.delete("a", "pending", "id"), await queue.purge_failed("a")) == (0, 0)
    assert (await queue.restart_mark(), await queue.exists()) == (None, False)
    assert contents(server) == {}
    await queue.lease("a")
    assert await queue.exists()


async def test_absurd_values_in_the_keys_stop_nothing(server, queue):
    client = server.client
    client.hset("{batchsender}:meta", "sequence", "1e300")
    await queue.publish(range(5), "events")
    tickets = client.zrange(key("ready"), 0, -1)
    counts = ("many", "nan", "1e300", "-7", "1.5")
    client.hset(key("attempts"), mapping=dict(zip(tickets, counts, strict=True)))
    client.hset(key("errors"), tickets[0], b"\xff")
    client.zadd(key("delayed"), {"early": "-inf", "never": "inf"})
    assert await queue.waiting_since("events") <= time.time()
    leased = await queue.lease("events", 9)
    assert [(e.payload, e.attempts) for e in leased] == [(0, 1), (1, 1), (2, 1), (3, 1), (4, 2)]
    assert await queue.length("events") == Length(1, 5, 1)


async def test_a_late_acknowledgement_spares_another_message_with_its_ticket(server, queue):
    sequence = ("{batchsender}:meta", "sequence", int((time.time() + 3600) * 1e6))
    server.client.hset(*sequence)
    await queue.publish(["lost in a failover"], "events")
    stale = await queue.lease("events")
    server.client.flushdb()
    server.client.hset(*sequence)
    await queue.publish(["another"], "events")
    await queue.acknowledge("events", stale)
    assert payloads(await queue.lease("events")) == ["another"]


async def test_a_search_runs_across_pages_and_keys(server, queue):
    foreign = '{"batchsender":1, "content_type":"text/plain", "id":"\\u00e9", "text":"%d"}'
    server.client.rpush(key("inbox"), foreign % 1, "bare", *range(600), foreign % 2, foreign % 3)
    ids = await queue.publish(range(600), "events") + await queue.publish([0], "events", delay=60)
    [bare] = await queue.peek("events", "pending", 601, 602)
    assert await queue.delete("events", "pending", "é") == 3
    for id in (bare.id, ids[0], ids[599], ids[600]):
        assert (await queue.find("events", "pending", id)).id == id
        assert await queue.delete("events", "pending", id) == 1
    assert await queue.length("events") == Length(600 + 598, 0, 0)


async def test_a_glance_runs_across_pages_and_past_a_key_of_the_wrong_type(server, queue):
    server.client.rpush(key("inbox", "c1500"), "bare")
    server.client.set(key("delayed", "c7"), "another program's")
    assert await queue.glance(f"c{number}" for number in range(1501)) == ["c7", "c1500"]


async def test_a_drained_channel_leaves_no_key_and_other_data_is_untouched(server, queue, sink):
    server.client.rpush("events", "another program's")
    await queue.publish(range(3), "events")
    await queue.set_aside("events", await queue.lease("events", 2), error="no good")
    await queue.retry("events", limit=1)
    await queue.purge_failed("events")
    worker = Worker(queue, WorkerSettings(max_idle=0))
    worker.add_message_handler(sink)
    await worker.run()
    assert sink.payloads == [0, 2]
    assert contents(server).keys() == {b"events", b"{batchsender}:meta"}


async def test_a_chain_waits_for_its_group_and_leaves_no_key(server, queue):
    assert await squares_from_a_group(queue, 12) == [[n * n for n in range(12)]]
    assert contents(server).keys() == {b"{batchsender}:meta"}


async def test_bare_bytes_keep_their_order_and_their_attempts(server, queue):
    bodies = [b"\xff\x00", b"", b"same", b"same"]
    server.client.rpush(key("inbox"), *bodies)
    assert [each.body for each in await queue.peek("events")] == bodies
    first = await queue.lease("events", 9, seconds=0.001)
    await anyio.sleep(0.01)
    second = await queue.lease("events", 9)
    assert [(each.body, each.attempts) for each in second] == [(body, 2) for body in bodies]
    assert len({each.id for each in first + second}) == 4


async def test_a_peek_runs_across_pages_and_shows_when_a_message_is_due(server, queue):
    await queue.publish(["later"], "events", delay=3600)
    await queue.publish(range(2500), "events")
    server.client.rpush(key("inbox"), "bare")
    found = await queue.peek("events", "pending", 5, 9999)
    assert payloads(found) == [*range(5, 2500), b"bare", "later"]
    assert found[-1].due_at == pytest.approx(time.time() + 3600, abs=120)


async def test_a_lease_or_a_peek_of_large_messages_stops_at_sixteen_mebibytes(queue):
    with pytest.raises(MessageTooLarge):
        await queue.publish([b"x" * (16 * MIB + 1)], "events")
    await queue.publish([b"x" * 9 * MIB] * 3, "events")
    assert len(await queue.peek("events")) == 2
    assert len(await queue.lease("events", 9)) == 2
    assert await queue.length("events") == Length(1, 2, 0)
