"""What the drivers do about failovers, rotated credentials, odd replies and deaf servers."""

import asyncio
import base64
import os
import signal
import ssl
from contextlib import suppress

import anyio
import pytest
import trustme
from aiobotocore.session import AioSession

from batchsender.handlers import sessions
from batchsender.handlers.aws import client as aws
from batchsender.queues import QueueError, open_queue
from batchsender.queues.drivers.azure import VARIABLE

from ..support.azure import KEY, Azurite
from ..support.beanstalk import Beanstalkd
from ..support.faulty_http import answering, response, sockets_to
from ..support.helpers import backend_options, until
from ..support.kinesis import client_options
from ..support.processes import free_ports
from ..support.proxy import Proxy
from ..support.redis import RedisServer
from ..support.sql import PostgreSQL
from ..support.sqs import Moto

pytestmark = pytest.mark.anyio

XML = b"Content-Type: application/xml\r\n"
NO_QUEUES = b"<EnumerationResults><Queues/></EnumerationResults>"


@pytest.fixture
def anyio_backend():
    return backend_options("asyncio")


@pytest.fixture(scope="module")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def name():
    return f"t{os.urandom(4).hex()}"


@pytest.fixture
def folders(tmp_path_factory):
    return [tmp_path_factory.mktemp("server") for _ in range(2)]


async def publish_at_last(queue):
    with anyio.fail_after(5):
        while True:
            with suppress(QueueError):
                return await queue.publish(["a"], "events")
            await anyio.sleep(0.02)


async def cancel_a_publish_that_is_not_read(queue, proxy):
    await queue.publish(["a"], "events")
    publishing = asyncio.create_task(queue.publish(["x" * 15_000_000], "events"))
    await proxy.stall_at_next_batch()
    await anyio.sleep(0.1)
    assert sockets_to(proxy.port)
    publishing.cancel()


# Redis


@pytest.mark.parametrize("trouble", ["replica", "cut off from its replicas"])
async def test_redis_is_left_for_the_new_primary(folders, trouble):
    with RedisServer(folders[0]) as old, RedisServer(folders[1]) as new:
        async with Proxy(old.port) as proxy, open_queue(f"redis://127.0.0.1:{proxy.port}") as queue:
            await queue.publish(["a"], "events")
            if trouble == "replica":
                old.client.replicaof("127.0.0.1", new.port)
            else:
                old.client.config_set("min-replicas-to-write", 1)
            proxy.target_port = new.port
            await publish_at_last(queue)
        assert new.client.zcard("{batchsender}:ready:events") == 1


async def test_a_redis_that_stays_a_replica_gets_no_storm_of_connections(folders):
    with RedisServer(folders[0]) as replica, RedisServer(folders[1]) as primary:
        replica.client.replicaof("127.0.0.1", primary.port)
        async with Proxy(replica.port) as proxy, open_queue(f"redis://127.0.0.1:{proxy.port}") as q:
            began = anyio.current_time()
            for _ in range(50):
                with pytest.raises(QueueError):
                    await q.publish(["a"], "events")
            assert proxy.connections <= 2 + (anyio.current_time() - began)


async def test_a_redis_that_stopped_reading_keeps_no_socket_open(tmp_path):
    with RedisServer(tmp_path) as server:
        async with Proxy(server.port) as proxy, open_queue(f"redis://127.0.0.1:{proxy.port}") as q:
            await cancel_a_publish_that_is_not_read(q, proxy)
            await until(lambda: not sockets_to(proxy.port), timeout=2)


@pytest.mark.parametrize("stale", ["ca.pem", "client.pem"])
async def test_redis_reads_rotated_tls_files(tmp_path, stale):
    def write(authority, file_name, path):
        certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        (authority.cert_pem if file_name == "ca.pem" else certificate).write_to_path(path)
        return path

    authority, [port] = trustme.CA(), free_ports(1)
    own = write(authority, "server.pem", tmp_path / "server.pem")
    settings = {"tls_port": port, "tls_cert_file": own, "tls_key_file": own}
    settings["tls_ca_cert_file"] = write(authority, "ca.pem", tmp_path / "server-ca.pem")
    ca, client = (write(authority, each, tmp_path / each) for each in ("ca.pem", "client.pem"))
    write(trustme.CA(), stale, tmp_path / stale)
    url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={ca}&ssl_certfile={client}&ssl_keyfile={client}"
    with RedisServer(tmp_path, **settings):
        async with open_queue(url) as queue:
            with pytest.raises(QueueError):
                await queue.publish(["a"], "events")
            write(authority, stale, tmp_path / stale)
            await queue.publish(["a"], "events")


# PostgreSQL


async def test_a_read_only_connection_is_replaced_without_a_storm(postgresql, name):
    await postgresql.run(f"CREATE ROLE {name} LOGIN SUPERUSER")
    await postgresql.run(f"ALTER ROLE {name} SET default_transaction_read_only = on")
    async with (
        Proxy(postgresql.port) as proxy,
        open_queue(postgresql.url_for(name, port=proxy.port), table=name) as queue,
    ):
        began = anyio.current_time()
        for _ in range(20):
            with pytest.raises(QueueError, match="read-only"):
                await queue.publish(["a"], "events")
        assert proxy.connections <= 2 + (anyio.current_time() - began)
        # Only a new connection is writable, as after a failover.
        await postgresql.run(f"ALTER ROLE {name} RESET default_transaction_read_only")
        await publish_at_last(queue)


async def test_of_several_hosts_the_writable_one_is_chosen(postgresql, name):
    with PostgreSQL() as standby:
        await standby.run("ALTER DATABASE postgres SET default_transaction_read_only = on")
        hosts = f"127.0.0.1:{standby.port},127.0.0.1:{postgresql.port}"
        async with open_queue(f"postgresql://postgres@{hosts}/postgres", table=name) as queue:
            await queue.publish(["a"], "events")
    assert await postgresql.query(f"SELECT count(*) FROM {name}") == [(1,)]


async def test_postgresql_reads_a_rotated_password_file(postgresql, name, tmp_path, monkeypatch):
    await postgresql.run("CREATE ROLE guarded LOGIN SUPERUSER PASSWORD 'new'")
    passwords = tmp_path / "pgpass"
    passwords.write_text("*:*:*:guarded:old\n")
    passwords.chmod(0o600)
    monkeypatch.setenv("PGPASSFILE", str(passwords))
    async with open_queue(postgresql.url_for("guarded", "sslmode=require"), table=name) as queue:
        with pytest.raises(QueueError, match="password authentication failed"):
            await queue.publish(["a"], "events")
        passwords.write_text("*:*:*:guarded:new\n")
        await queue.publish(["a"], "events")


async def test_a_database_that_stopped_reading_keeps_no_socket_open(postgresql, name):
    async with (
        Proxy(postgresql.port) as proxy,
        open_queue(postgresql.url_for("postgres", port=proxy.port), table=name) as queue,
    ):
        await cancel_a_publish_that_is_not_read(queue, proxy)
        await until(lambda: not sockets_to(proxy.port), timeout=5)


# beanstalkd


async def test_a_draining_beanstalkd_is_left_for_the_one_that_took_its_place(folders):
    with Beanstalkd(folders[0]) as old, Beanstalkd(folders[1]) as new, old.client() as other:
        async with Proxy(old.port) as proxy, open_queue(f"beanstalk://127.0.0.1:{proxy.port}") as q:
            await q.publish(["a"], "events")
            old.process.send_signal(signal.SIGUSR1)
            await until(lambda: other.stats()["draining"] == "true")
            proxy.target_port = new.port
            await publish_at_last(q)


# SQS and Azure


@pytest.fixture
def moto():
    with Moto() as server:
        yield server


async def test_sqs_reads_rotated_credentials(moto, monkeypatch, name):
    monkeypatch.setattr(aws, "FIRST_RENEWAL_SECONDS", 0)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "OLD")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x")
    keys, session = [], AioSession()
    session.register(
        "before-send.sqs", lambda request, **_: keys.append(str(request.headers["Authorization"]))
    )
    options = {each: moto.options[each] for each in ("endpoint_url", "region_name")}
    async with open_queue("sqs://", session=session, **options) as queue:
        moto.answer = lambda *_: (400, {"__type": "InvalidClientTokenId"})
        with pytest.raises(QueueError, match="InvalidClientTokenId"):
            await queue.publish(["a"], name)
        moto.recover()
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "NEW")
        await queue.publish(["a"], name)
    assert "Credential=OLD/" in keys[0] and "Credential=NEW/" in keys[-1]


@pytest.mark.parametrize("reply", ["a proxy's page", {}])
async def test_a_200_that_confirms_no_message_is_not_a_publish(moto, name, reply):
    moto.answer = lambda action, _: (200, reply) if action == "SendMessageBatch" else None
    async with open_queue("sqs://", **moto.options) as queue:
        with pytest.raises(QueueError, match="unreadable"):
            await queue.publish(["a"], name)


@pytest.mark.parametrize(("text", "is_kept"), [("Try later", True), ("No s3cret-text", False)])
async def test_sqss_explanation_is_kept_unless_it_quotes_the_message(moto, name, text, is_kept):
    failure = {"Id": "0", "Code": "InternalError", "SenderFault": False, "Message": text}
    reply = (200, {"Failed": [failure]})
    moto.answer = lambda action, _: reply if action == "SendMessageBatch" else None
    async with open_queue("sqs://", **moto.options) as queue:
        with pytest.raises(QueueError, match="InternalError") as caught:
            await queue.publish(["s3cret-text"], name)
    assert (text in str(caught.value)) is is_kept


def cloud_queue(kind, port, scheme="http"):
    if kind == "sqs":
        return open_queue("sqs://", **client_options(port, scheme))
    return open_queue(f"azure://:{KEY}@account?endpoint_url={scheme}://127.0.0.1:{port}/account")


@pytest.mark.parametrize("kind", ["sqs", "azure"])
async def test_a_cloud_connection_that_brings_only_errors_is_replaced(monkeypatch, kind):
    monkeypatch.setattr(sessions, "YOUNG_SECONDS", 0)
    empty = b"{}" if kind == "sqs" else NO_QUEUES
    headers = XML + b"X-Large: %b\r\n" % (b"x" * 20_000)
    async with (
        answering(
            lambda number: response(200, empty, headers) if number else response(503)
        ) as port,
        cloud_queue(kind, port) as queue,
    ):
        with pytest.raises(QueueError):
            await queue.channels()
        assert await queue.channels() == []


@pytest.mark.parametrize("kind", ["sqs", "azure"])
@pytest.mark.parametrize(
    "reply",
    [b"SECRET\r\n\r\n", response(200, b"SECRET", XML)],
    ids=["not HTTP", "not the service's"],
)
async def test_an_unreadable_reply_is_named_and_not_quoted(kind, reply):
    async with answering(lambda _: reply) as port, cloud_queue(kind, port) as queue:
        with pytest.raises(QueueError, match="unreadable") as caught:
            await queue.channels()
    assert "SECRET" not in str(caught.value)


async def test_azure_reads_the_systems_authorities_again(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setattr(sessions, "REREAD_SECONDS", 0)
    monkeypatch.setattr(sessions.system_trust, "context", True)  # so that it is put back
    async with (
        answering(lambda _: response(200, NO_QUEUES, XML), tls) as port,
        cloud_queue("azure", port, "https") as queue,
    ):
        with pytest.raises(QueueError, match="CERTIFICATE_VERIFY_FAILED"):
            await queue.channels()
        assert await queue.channels() == []


async def test_azure_reads_its_variable_again_after_a_refusal(tmp_path, monkeypatch):
    with Azurite(tmp_path) as server:
        old_key = base64.b64encode(b"old").decode()
        monkeypatch.setenv(VARIABLE, server.connection_string.replace(KEY, old_key))
        async with open_queue("azure://") as queue:
            with pytest.raises(QueueError, match="Auth"):
                await queue.publish(["a"], "events")
            monkeypatch.setenv(VARIABLE, server.connection_string)
            await publish_at_last(queue)
