"""MySQL 8's default login, against a fake that speaks only that much of its protocol."""

import socket
import ssl
import struct
import threading
from contextlib import closing, suppress

import pytest
import trustme

from batchsender.queues import QueueError, open_queue

pytestmark = pytest.mark.anyio

HAS_TLS = 0x800
CAPABILITIES = 0x200 | 0x8000 | 0x80000  # protocol 4.1, its secure connection, and plugins
NEEDS_THE_PASSWORD = b"\x01\x04"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def send(link, number, body):
    link.sendall(len(body).to_bytes(3, "little") + bytes([number]) + body)


def receive(link):
    header = link.recv(4)
    return link.recv(int.from_bytes(header[:3], "little"))


def end_with(link, number, words):
    send(link, number, b"\xff" + struct.pack("<H", 1045) + b"#28000" + words)


def log_in(link, tls):
    """It ends every login with an error that tells the test how far it got."""
    flags = CAPABILITIES | (HAS_TLS if tls else 0)
    server = struct.pack("<I8sxHBHHB10x", 1, b"s" * 8, flags & 0xFFFF, 45, 0, flags >> 16, 21)
    send(link, 0, b"\x0a8.4.0\0" + server + b"s" * 12 + b"\0caching_sha2_password\0")
    if not int.from_bytes(receive(link)[:4], "little") & HAS_TLS:
        return end_with(link, 2, b"reached without TLS")
    if tls is None:
        return end_with(link, 2, b"Bad handshake")
    with tls.wrap_socket(link, server_side=True) as secured:
        receive(secured)
        send(secured, 3, NEEDS_THE_PASSWORD)
        return end_with(secured, 5, b"logged in" if receive(secured) == b"pw\0" else b"denied")


def serve(listener, tls):
    with suppress(OSError):  # The test has shut the listener down.
        while True:
            with closing(listener.accept()[0]) as link, suppress(OSError):
                log_in(link, tls)


@pytest.mark.parametrize(
    ("certified_name", "options", "outcome"),
    [
        ("other.invalid", "", "logged in"),
        ("other.invalid", "ssl-mode=DISABLED", "reached without TLS"),
        ("other.invalid", "ssl-mode=VERIFY_CA", "certificate verify failed"),
        ("other.invalid", "ssl-mode=VERIFY_CA&ssl-ca={ca}", "logged in"),
        ("other.invalid", "ssl_ca={ca}", "certificate verify failed"),
        ("127.0.0.1", "ssl_ca={ca}", "logged in"),
        (None, "", "reached without TLS"),
        (None, "ssl-mode=REQUIRED", "Can't connect"),
    ],
)
async def test_the_login_uses_tls_as_the_url_asks(tmp_path, certified_name, options, outcome):
    authority, tls = trustme.CA(), None
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    if certified_name:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(certified_name).configure_cert(tls)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener, tls), daemon=True).start()
        url = f"mysql://me:pw@127.0.0.1:{listener.getsockname()[1]}/db?{options}"
        try:
            async with open_queue(url.format(ca=tmp_path / "ca.pem")) as queue:
                with pytest.raises(QueueError, match=outcome):
                    await queue.migrate()
        finally:
            listener.shutdown(socket.SHUT_RDWR)
