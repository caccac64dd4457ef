"""How the handler and the queue driver replace a connection, and that they keep nothing of it."""

import asyncio
import gc
import logging
import socket
import ssl
from contextlib import suppress

import anyio
import psutil
import pytest
import trustme

from batchsender import ConfigurationError, DestinationError, Message
from batchsender.handlers.rabbitmq import RabbitMQHandler, connection
from batchsender.queues import QueueError, open_queue

from ..support.helpers import backends, make_sender, until
from ..support.proxy import Proxy
from ..support.rabbitmq import QUICK, unique_name

pytestmark = pytest.mark.anyio

FAILING_SECONDS = 0.6
OPEN_VIRTUAL_HOST = b"\x00\x0a\x00\x28\x01"  # AMQP's connection.open, for a name of one letter


class Publisher:
    connections = 1

    def __init__(self, url):
        self._handler = RabbitMQHandler(url)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._handler.aclose()

    async def works(self, queue):
        with suppress(DestinationError):
            return not await self._handler.send_batch([Message(b"1", queue)], queue)
        return False


class Consumer:
    connections = 2  # One reads, and one declares.

    def __init__(self, url):
        self._queue = open_queue(url)

    async def __aenter__(self):
        await self._queue.__aenter__()
        return self

    async def __aexit__(self, *details):
        await self._queue.__aexit__(*details)

    async def works(self, queue):
        with suppress(QueueError):
            return await self._queue.lease(queue) == []
        return False


class Failover(Proxy):
    """Takes each new connection to `virtual_host`, which stands for one node or another."""

    virtual_host = b"/"

    async def _carry(self, reader, writer, gate, to_server):
        read = reader.read

        async def read_and_redirect(size):
            data = await read(size)
            return data.replace(OPEN_VIRTUAL_HOST + b"/", OPEN_VIRTUAL_HOST + self.virtual_host)

        reader.read = read_and_redirect
        await super()._carry(reader, writer, gate, to_server)


class TlsProxy(Proxy):
    """Lets in only the clients that have a certificate from `authority`."""

    authority = trustme.CA()

    async def __aenter__(self):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.verify_mode = ssl.CERT_REQUIRED
        self.authority.configure_trust(context)
        self.authority.issue_cert("127.0.0.1").configure_cert(context)
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=context)
        self.port = self._server.sockets[0].getsockname()[1]
        return self


@pytest.fixture(params=[Publisher, Consumer])
def client_type(request):
    return request.param


@pytest.fixture
def queue(rabbitmq):
    return rabbitmq.declare()


@pytest.fixture
def soon(monkeypatch):
    """Shortens the time for which a connection may bring only errors."""
    monkeypatch.setattr(connection, "FAILING_SECONDS", FAILING_SECONDS)


@pytest.fixture(scope="module")
def refusing_host(rabbitmq):
    """A virtual host that takes a connection, and then refuses all that it asks."""
    rabbitmq.control("add_vhost", "x")
    rabbitmq.control("set_permissions", "-p", "x", "guest", "^$", "^$", "^$")
    return b"x"


@pytest.fixture
def assert_keeps_nothing(caplog):
    caplog.set_level(logging.CRITICAL, "aiormq")  # A captured record would keep its exception.

    async def held_after(attempt, times):
        for _ in range(times):
            await attempt()
        await anyio.sleep(0.1)
        gc.collect()
        return len(gc.get_objects()), psutil.Process().num_fds(), len(asyncio.all_tasks())

    async def assert_keeps_nothing(attempt):
        objects, descriptors, tasks = await held_after(attempt, 4)
        later_objects, later_descriptors, later_tasks = await held_after(attempt, 30)
        # The last connection may still be closing, and one has more than a hundred objects.
        assert later_objects < objects + 600
        assert later_descriptors <= descriptors + 3
        assert later_tasks <= tasks + 8

    return assert_keeps_nothing


def failing(client):
    async def attempt():
        assert not await client.works("events")

    return attempt


@backends("virtual-asyncio")
@pytest.mark.parametrize("peer", ["refusing", "silent"])
async def test_an_outage_leaks_nothing(client_type, assert_keeps_nothing, peer):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if peer == "silent":
            server.listen(100)
        async with client_type(f"amqp://127.0.0.1:{server.getsockname()[1]}/") as client:
            await assert_keeps_nothing(failing(client))


async def test_a_peer_that_hangs_up_leaks_nothing(rabbitmq, client_type, assert_keeps_nothing):
    async with Proxy(rabbitmq.port) as proxy:
        proxy.refusals = 10**6
        async with client_type(f"amqp://127.0.0.1:{proxy.port}/") as client:
            await assert_keeps_nothing(failing(client))


async def test_refused_logins_leak_nothing(rabbitmq, client_type, assert_keeps_nothing):
    async with client_type(rabbitmq.url.replace(":guest@", ":wrong@")) as client:
        await assert_keeps_nothing(failing(client))


async def test_cut_connections_leak_nothing(rabbitmq, queue, client_type, assert_keeps_nothing):
    async def connect_and_cut():
        assert await client.works(queue) or await client.works(queue)
        proxy.cut()

    async with (
        Proxy(rabbitmq.port) as proxy,
        client_type(f"amqp://127.0.0.1:{proxy.port}/") as client,
    ):
        await assert_keeps_nothing(connect_and_cut)


async def test_rotated_certificate_files_are_read_again(rabbitmq, queue, client_type, tmp_path):
    ca_file, certificate_file = tmp_path / "ca.pem", tmp_path / "client.pem"

    def rotate(trusted, issuer):
        trusted.cert_pem.write_to_path(ca_file)
        issuer.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(certificate_file)

    async with TlsProxy(rabbitmq.port) as proxy:
        url = f"amqps://127.0.0.1:{proxy.port}/?cafile={ca_file}&certfile={certificate_file}"
        async with client_type(url) as client:
            assert not await client.works(queue)  # The files are missing.
            rotate(trusted=trustme.CA(), issuer=proxy.authority)
            assert not await client.works(queue)
            rotate(trusted=proxy.authority, issuer=trustme.CA())
            assert not await client.works(queue)
            rotate(trusted=proxy.authority, issuer=proxy.authority)
            assert await client.works(queue)


async def test_a_connection_that_brings_only_errors_is_replaced(
    soon, rabbitmq, queue, client_type, refusing_host
):
    async with Failover(rabbitmq.port) as proxy:
        proxy.virtual_host = refusing_host
        async with client_type(f"amqp://127.0.0.1:{proxy.port}/") as client:
            assert not await client.works(queue)
            proxy.virtual_host = b"/"
            with anyio.fail_after(20):
                while not await client.works(queue):
                    await anyio.sleep(0.1)
        assert proxy.connections == 2 * client_type.connections


async def test_a_connection_that_works_for_one_queue_is_kept(soon, rabbitmq, queue):
    async with (
        Proxy(rabbitmq.port) as proxy,
        Publisher(f"amqp://127.0.0.1:{proxy.port}/") as publisher,
    ):
        for _ in range(7):
            assert not await publisher.works(unique_name())
            assert await publisher.works(queue)
            await anyio.sleep(FAILING_SECONDS / 5)
        assert proxy.connections == 1


async def test_a_batch_in_flight_outlasts_the_replacement_of_its_connection(soon, rabbitmq, queue):
    async with (
        Proxy(rabbitmq.port) as proxy,
        Publisher(f"amqp://127.0.0.1:{proxy.port}/") as publisher,
    ):
        assert not await publisher.works(unique_name())
        proxy.stall()
        in_flight = asyncio.create_task(publisher.works(queue))
        await anyio.sleep(FAILING_SECONDS + 0.1)
        assert await publisher.works(queue)
        assert proxy.connections == 2
        await anyio.sleep(0.6)  # This is longer than a close waits for the broker.
        proxy.resume()
        assert await in_flight
    assert rabbitmq.bodies(queue) == [b"1", b"1"]


async def test_a_lease_outlasts_the_replacement_of_its_connection(soon, rabbitmq, queue):
    locked = unique_name()
    with rabbitmq.channel() as other_program:
        other_program.queue_declare(locked, exclusive=True)
        async with (
            Proxy(rabbitmq.port) as proxy,
            open_queue(f"amqp://127.0.0.1:{proxy.port}/") as client,
        ):
            await client.publish(["a"], queue)
            [leased] = await client.lease(queue)
            connections = proxy.connections
            with anyio.fail_after(20):
                while proxy.connections < connections + Consumer.connections:
                    with pytest.raises(QueueError, match="RESOURCE_LOCKED"):
                        await client.lease(locked)
                    await anyio.sleep(0.1)
            await client.acknowledge(queue, [leased])
    assert rabbitmq.bodies(queue) == []


async def test_a_peer_that_has_closed_before_the_first_read_is_described(rabbitmq, monkeypatch):
    async def connect_and_hear_the_end(*arguments, **options):
        reader, writer = await connect(*arguments, **options)
        writer.transport.pause_reading()
        reader.feed_eof()
        return reader, writer

    connect = asyncio.open_connection
    monkeypatch.setattr(asyncio, "open_connection", connect_and_hear_the_end)
    sender = make_sender(RabbitMQHandler(rabbitmq.url), retry=QUICK, on_failure=len)
    await sender.start()
    sender.enqueue(1, "events")
    await until(lambda: sender.stats().retried)
    assert "closed" in sender.health().channels["events"].last_error
    await sender.aclose(0)


async def test_a_virtual_host_that_is_refused_is_named(rabbitmq):
    sender = make_sender(RabbitMQHandler(rabbitmq.url + "missing"), retry=QUICK, on_failure=len)
    await sender.start()
    sender.enqueue(1, "events")
    await until(lambda: sender.stats().retried)
    assert "refused the virtual host 'missing'" in sender.health().channels["events"].last_error
    await sender.aclose(0)


@pytest.mark.parametrize(
    ("url", "ssl_context", "reason"),
    [
        ("amqp://127.0.0.1/?cafile=ca.pem", None, "use amqps://"),
        ("amqps://127.0.0.1/?certfile=me.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "beside"),
        ("amqps://127.0.0.1/?keyfile=me.key", None, "add certfile"),
        ("amqps://127.0.0.1/?no_verify_ssl=false", None, "use 0 or 1"),
        ("amqp://127.0.0.1/?heartbeat=10s", None, "whole number of seconds"),
        ("amqp://127.0.0.1/?heartbeat=100000", None, "whole number of seconds"),
    ],
)
@pytest.mark.parametrize("make", [RabbitMQHandler, open_queue])
def test_an_option_that_would_be_ignored_or_misread_is_refused(make, url, ssl_context, reason):
    with pytest.raises(ConfigurationError, match=reason):
        make(url, ssl_context=ssl_context)
