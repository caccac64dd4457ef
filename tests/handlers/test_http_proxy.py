import asyncio
import base64
import logging
import os
import socket
import ssl
from contextlib import suppress
from types import SimpleNamespace

import pytest
import trustme

from batchsender import ConfigurationError
from batchsender.handlers.http import HttpHandler
from batchsender.jobs.hooks import ping

from ..support.helpers import backends
from ..support.http_endpoint import ONCE, deliver

pytestmark = pytest.mark.anyio

CREDENTIALS = "Basic " + base64.b64encode(b"me:SECRET@").decode()


class ForwardProxy:
    """Leads to one endpoint, whatever it is asked for. It keeps each connection's first request."""

    def __init__(self, endpoint):
        self.endpoint, self.heads, self.writers, self.refusals = endpoint, [], [], 0

    async def serve(self, reader, client):
        self.writers.append(client)
        head = await reader.readuntil(b"\r\n\r\n")
        self.heads.append(head.decode())
        if len(self.heads) <= self.refusals:
            return client.write(b"HTTP/1.1 407 SECRET\r\nContent-Length: 0\r\n\r\n")
        answers, server = await asyncio.open_connection(*self.endpoint.host.split(":"))
        self.writers.append(server)
        if head.startswith(b"CONNECT"):
            client.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            server.write(head)
        return await asyncio.gather(self._carry(reader, server), self._carry(answers, client))

    async def _carry(self, reader, writer):
        with suppress(OSError):
            while (data := await reader.read(65536)) and not writer.is_closing():
                writer.write(data)
        writer.close()


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def proxy(endpoint):
    proxy = ForwardProxy(endpoint)
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
    proxy.host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    proxy.url = f"http://me:SECRET%40@{proxy.host}"
    yield proxy
    server.close()
    for writer in proxy.writers:
        writer.transport.abort()
    await asyncio.sleep(0.01)


@pytest.fixture
async def trust(endpoint):
    """Turns the endpoint to TLS, and gives the context that trusts it."""
    authority = trustme.CA()
    server, client = (ssl.SSLContext(p) for p in (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    await endpoint.runner.cleanup()
    await endpoint.start(server)
    return client


async def test_each_plain_request_goes_to_the_proxy_with_its_credentials(endpoint, proxy):
    headers = {"Authorization": "Bearer abc"}
    handler = HttpHandler(endpoint.url, proxy=proxy.url, headers=headers, max_batch_messages=1)
    await deliver(handler, [1, 2], ordered=True)
    [head] = proxy.heads
    assert head.startswith(f"POST {endpoint.url} ")
    assert endpoint.accepted == [1, 2]
    for request in endpoint.requests:
        assert request.raw.headers.getall("Proxy-Authorization") == [CREDENTIALS]
        assert request.raw.headers["Authorization"] == "Bearer abc"


@backends("asyncio", "uvloop")
async def test_a_tunnel_shows_neither_side_the_others_secrets(endpoint, proxy, trust, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    headers = {"Authorization": "hidden", "X-Key": "hidden"}
    handler = HttpHandler(
        endpoint.url + "?hidden",
        headers=headers,
        auth=lambda: {"X-Token": "hidden"},
        ssl_context=trust,
        max_batch_messages=1,
    )
    await deliver(handler, [1, 2], ordered=True)
    [head] = proxy.heads
    assert head.startswith(f"CONNECT {endpoint.host} ")
    assert CREDENTIALS in head
    assert "hidden" not in head
    assert endpoint.accepted == [1, 2]
    for request in endpoint.requests:
        assert "Proxy-Authorization" not in request.raw.headers
        assert request.raw.headers["X-Key"] == request.raw.headers["X-Token"] == "hidden"


@pytest.mark.parametrize(
    ("variables", "option", "is_used"),
    [
        ({"HTTP_PROXY": "{url}"}, None, True),
        ({"http_proxy": "{host}"}, None, True),
        ({"HTTPS_PROXY": "{url}"}, None, False),
        ({"HTTP_PROXY": "{url}"}, False, False),
        ({"HTTP_PROXY": "{url}", "http_proxy": ""}, None, False),
        ({"HTTP_PROXY": "{url}", "NO_PROXY": "*"}, None, False),
        ({"HTTP_PROXY": "{url}", "no_proxy": "other, 127.0.0.1"}, None, False),
        ({"HTTP_PROXY": "{url}", "NO_PROXY": "127.0.0.0/8"}, None, False),
        ({"HTTP_PROXY": "{url}", "NO_PROXY": "{endpoint}"}, None, False),
        ({"HTTP_PROXY": "{url}", "NO_PROXY": "127.0.0.1:1,27.0.0.1,::1,"}, None, True),
        ({"NO_PROXY": "*"}, "{url}", True),
    ],
    ids=str,
)
async def test_which_proxy_is_used(endpoint, proxy, monkeypatch, variables, option, is_used):
    names = {"url": proxy.url, "host": proxy.host, "endpoint": endpoint.host}
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(**names))
    await deliver(HttpHandler(endpoint.url, proxy=option and option.format(**names)), [1])
    assert (endpoint.accepted, bool(proxy.heads)) == ([1], is_used)


@pytest.mark.parametrize("exempt", ["shop.test", ".shop.test", "*.SHOP.test", "api.shop.test:80"])
def test_a_variable_that_is_not_valid_is_named_unless_the_host_is_exempt(monkeypatch, exempt):
    monkeypatch.setenv("HTTP_PROXY", "socks5://me:SECRET@127.0.0.1")
    monkeypatch.setenv("NO_PROXY", exempt)
    HttpHandler("http://api.shop.test/")
    with pytest.raises(ConfigurationError, match=r"HTTP_PROXY.*proxy=False") as caught:
        HttpHandler("http://api.workshop.test/")
    assert "SECRET" not in str(caught.value)


async def test_netrc_is_not_read(endpoint, proxy, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password SECRET")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HTTP_PROXY", proxy.host)
    await deliver(HttpHandler(endpoint.url), [1])
    assert "authorization" not in proxy.heads[0].lower()


async def test_a_refused_tunnel_is_an_outage(endpoint, proxy, trust, caplog):
    caplog.set_level(logging.DEBUG, "batchsender")
    proxy.refusals = 3
    await deliver(HttpHandler(endpoint.url, proxy=proxy.url, ssl_context=trust), [1, 2])
    assert [request.values for request in endpoint.requests] == [[1, 2]]
    assert f"proxy http://{proxy.host}, which answered 407" in caplog.text
    assert "SECRET" not in caplog.text


async def test_a_proxy_that_is_down_is_named_and_not_bypassed(endpoint, dead_letters):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unheard.getsockname()[1]}"
        handler = HttpHandler(endpoint.url, proxy=f"http://me:SECRET@{host}")
        await deliver(handler, [1], retry=ONCE, on_failure=dead_letters)
    assert endpoint.requests == []
    assert f"through the proxy http://{host}" in dead_letters.messages[0].last_error
    assert "SECRET" not in dead_letters.messages[0].last_error


async def test_a_ping_uses_the_proxy_too(endpoint, proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    job = SimpleNamespace(name="report", id="1", attempt=1, error=None)
    await ping(endpoint.url, proxy=False)(job)
    await ping(endpoint.url)(job)
    assert (len(endpoint.requests), len(proxy.heads)) == (2, 1)
