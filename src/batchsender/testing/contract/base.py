"""The fixtures and switches of the contract."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import anyio
import pytest

from ...queues import Envelope, Length, Queue, open_queue

PATIENCE_SECONDS = 30


class Base:
    pytestmark = pytest.mark.anyio

    #: A lease or a delay that the service can keep to, in seconds.
    moment = 0.3
    #: What the service cannot do: "peek pending", "peek in_progress", "peek failed", "priority",
    #: "channels", "order", "in_progress" (count them), "processes" (be shared by several),
    #: "expiry" (leases last as long as their connection), "stale receipts" (tell them apart),
    #: "envelopes" (it stores fields, not what `pack` makes), "pending alone" (its count of
    #: pending includes those in progress), "late acknowledgements" (after the lease has passed to
    #: another), "exact byte limit" (of a lease), "glance", "age" (`waiting_since`), "age before a
    #: lease" (it learns that from what it leases), "delete pending", "delete failed".
    lacks: frozenset[str] = frozenset()

    @pytest.fixture
    def anyio_backend(self) -> object:
        return "asyncio"

    @pytest.fixture
    def options(self) -> dict[str, Any]:
        """Options for `open_queue`. They must be JSON data, to reach other processes."""
        return {}

    @pytest.fixture
    def restart_server(self) -> Callable[[], object]:
        """A blocking function that stops the server, as harshly as it allows, and restarts it."""
        return lambda: None

    @pytest.fixture
    def publish_bare(self) -> Callable[[str, str], Awaitable[object]] | None:
        """An async function of a queue's name and a text, to add it as another program would."""
        return None

    @pytest.fixture
    def prefix(self) -> str:
        return f"t{os.urandom(4).hex()}-"

    @pytest.fixture
    def connect(self, url: str, prefix: str, options: dict[str, Any]) -> Callable[..., Queue]:
        return lambda **more: open_queue(url, **{"prefix": prefix, **options, **more})

    @pytest.fixture
    async def queue(self, connect: Callable[..., Queue]) -> AsyncIterator[Queue]:
        async with connect() as queue:
            yield queue

    async def take(
        self, queue: Queue, count: int, channel: str = "events", seconds: float = 60
    ) -> list[Envelope]:
        """Lease exactly that many, waiting for them if need be."""
        leased: list[Envelope] = []
        with anyio.fail_after(PATIENCE_SECONDS):
            while len(leased) < count:
                leased += await queue.lease(channel, count - len(leased), seconds)
                await anyio.sleep(0 if len(leased) == count else 0.02)
        return leased

    async def has_length(self, queue: Queue, pending: int, in_progress: int, failed: int) -> None:
        """Waits, since some services count a little late."""
        hidden = "in_progress" in self.lacks
        pending += in_progress if "pending alone" in self.lacks else 0
        expected = Length(pending, None if hidden else in_progress, failed)
        with anyio.move_on_after(PATIENCE_SECONDS / 3):
            while await queue.length("events") != expected:
                await anyio.sleep(0.05)
        assert await queue.length("events") == expected

    def assert_same(self, envelopes: list[Envelope], payloads: list[Any]) -> None:
        found = [each.payload for each in envelopes]
        if "order" in self.lacks:
            found, payloads = sorted(found, key=repr), sorted(payloads, key=repr)
        assert found == payloads
