import os

import iron_mq
import pytest

from batchsender_ironmq.stand_in import StandIn


class Clock:
    """The stand-in's time, which passes only when a test says so."""

    now = 0

    def __call__(self):
        return self.now


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch, tmp_path):
    """The vendor's client reads IRON_* variables, ~/.iron.json and ./iron.json, and uses proxies.

    Some of those settings, such as `cloud` and `keystone`, would win over the host that we pass.
    """
    for name in [name for name in os.environ if name.startswith("IRON_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def server(clock):
    with StandIn(clock=clock) as server:
        yield server


@pytest.fixture
def vendor(server, no_real_account):
    """The vendor's own client. Its default host is the real service, so the address is checked."""
    client = iron_mq.IronMQ(
        protocol="http",
        host="127.0.0.1",
        port=server.port,
        project_id=server.project_id,
        token=server.token,
    )
    assert client.client.base_url.startswith(f"http://127.0.0.1:{server.port}/")
    assert client.client.keystone is None
    return client
