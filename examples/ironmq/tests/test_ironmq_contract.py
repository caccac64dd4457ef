"""The suite that every driver passes, reached through the installed entry point."""

import time
from functools import partial

import anyio.to_thread
import pytest

from batchsender.testing import QueueContract
from batchsender_ironmq.stand_in import StandIn


@pytest.fixture(scope="module")
def server():
    # IronMQ counts in whole seconds. At double speed, the shortest wait takes half of one.
    with StandIn(clock=lambda: 2 * time.monotonic(), shortest_lease=1) as server:
        yield server


class TestIronMQ(QueueContract):
    moment = 0.25
    lacks = frozenset(
        {
            "age",
            "delete pending",
            "exact byte limit",
            "glance",
            "in_progress",
            "late acknowledgements",
            "order",
            "peek in_progress",
            "pending alone",
            "priority",
        }
    )

    @pytest.fixture
    def url(self, server):
        return server.url

    @pytest.fixture
    def options(self):
        return {"shortest_lease": 1}

    @pytest.fixture
    def restart_server(self, server):
        return server.restart

    @pytest.fixture
    def publish_bare(self, vendor):
        return partial(anyio.to_thread.run_sync, lambda name, text: vendor.queue(name).post(text))
