"""Workers that compete or die, servers that restart, and messages that make no sense."""

import json
import math
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
import anyio.to_thread
import pytest

from ... import Codec, Format, QueueMessageSender
from ...queues import ABANDONED, Queue, Worker, WorkerSettings
from ..fake import FakeHandler
from .base import PATIENCE_SECONDS, Base

Consume = Callable[..., Awaitable[list[str]]]


class _Mislabelled(Codec):
    def encode(self, payload: Any, headers: Mapping[str, Any] | None) -> tuple[bytes, Format]:
        return b"{not json", Format("application/json", payload or None)


@asynccontextmanager
async def _working(queue: Queue, handler: FakeHandler, **settings: Any) -> AsyncIterator[None]:
    worker = Worker(queue, WorkerSettings(**settings))
    worker.add_message_handler(handler, "events")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(worker.run)
        with anyio.fail_after(3 * PATIENCE_SECONDS):
            yield
        worker.stop()


class FaultTests(Base):
    @pytest.fixture
    def consume(self, url: str, prefix: str, options: dict[str, Any]) -> Consume:
        """Runs a worker's process to its end, and returns the payloads that it handled."""

        async def consume(**settings: Any) -> list[str]:
            plan = json.dumps([url, {"prefix": prefix, **options}, settings])
            command = [sys.executable, "-m", f"{__package__}.consumer", plan]
            with anyio.fail_after(2 * PATIENCE_SECONDS):
                result = await anyio.run_process(command, check=False)
            assert result.returncode in (0, -9), result.stderr.decode()
            return result.stdout.decode().split()

        return consume

    async def test_competing_workers_share_the_messages_and_repeat_none(
        self, queue: Queue, connect: Callable[..., Queue], consume: Consume
    ) -> None:
        handled, rival = list[str](), FakeHandler(delay=0.02)
        published = 0

        async def compete() -> None:
            handled.extend(await consume(batch_size=3, max_messages=20))

        # The processes stop at their share, and the rival here goes on until all is done.
        async with _working(connect(), rival, batch_size=2, concurrency=1):
            async with anyio.create_task_group() as tasks:
                processes = 0 if "processes" in self.lacks else 2
                for _ in range(processes):
                    tasks.start_soon(compete)
                async with _working(connect(), rival, batch_size=2, concurrency=1):
                    while len(handled) < 20 * processes or published < 60:
                        if (await queue.length("events")).pending < 20:
                            await queue.publish(range(published, published + 20), "events")
                            published += 20
                        await anyio.sleep(0.05)
            while len(handled) + len(rival.messages) < published:
                await anyio.sleep(0.05)
        assert sorted([*map(int, handled), *rival.payloads]) == list(range(published))
        await self.has_length(queue, 0, 0, 0)

    async def test_a_message_that_kills_its_worker_mid_batch_is_set_aside_alone(
        self, queue: Queue, connect: Callable[..., Queue], consume: Consume
    ) -> None:
        await queue.publish(["a", "die", "b", "c"], "events")
        await self.has_length(queue, 4, 0, 0)
        settings = {"tries": 2, "lease": 2 * self.moment, "max_idle": 3 * self.moment}
        handled: list[str] = []
        if "processes" in self.lacks:
            await self.take(queue, 4, seconds=self.moment)
            for each in await self.take(queue, 4, seconds=self.moment):
                if each.payload != "die":
                    handled.append(each.payload)
                    await queue.acknowledge("events", [each])
            async with _working(connect(), FakeHandler(), tries=2):
                await self.has_length(queue, 0, 0, 1)
        for _ in range(8):
            if (await queue.length("events")).failed == 0 or len(set(handled)) < 3:
                handled += await consume(**settings)
        assert set(handled) == {"a", "b", "c"}
        await self.has_length(queue, 0, 0, 1)
        await queue.retry("events")
        [envelope] = await self.take(queue, 1)
        assert envelope.payload == "die"
        assert (
            envelope.last_error == f"failed 2 attempt(s); last error: {ABANDONED}, 2 times in a row"
        )

    async def test_a_sender_and_a_worker_lose_nothing_across_a_restart_of_the_server(
        self, queue: Queue, connect: Callable[..., Queue], restart_server: Callable[[], object]
    ) -> None:
        handler, sender = FakeHandler(delay=0.02), QueueMessageSender()
        sender.add_message_handler(queue)
        async with sender, _working(connect(), handler, batch_size=3, lease=4 * self.moment):
            sender.enqueue_many(range(30), "events")
            while not handler.messages:
                await anyio.sleep(0.005)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(anyio.to_thread.run_sync, restart_server)
                for number in range(30, 60):
                    sender.enqueue(number, "events")
                    await anyio.sleep(0.01)
            await sender.wait_for_idle(math.inf)
            while set(handler.payloads) != set(range(60)):
                await anyio.sleep(0.05)
            await self.has_length(queue, 0, 0, 0)

    async def test_absurd_numbers_in_an_envelope_stop_no_worker(
        self,
        queue: Queue,
        prefix: str,
        publish_bare: Callable[[str, str], Awaitable[object]] | None,
    ) -> None:
        harmless: list[tuple[str, object]]
        fatal: list[tuple[str, object]]
        either: list[tuple[str, object]]
        harmless = [("priority", 10**18), ("priority", -101), ("due_at", -1e300)]
        harmless += [("expires_at", 1e300)]
        fatal = [("attempts", -1), ("attempts", "1"), ("priority", 0.5)]
        fatal += [("due_at", 1e300), ("due_at", time.time() * 1000), ("due_at", math.nan)]
        fatal += [("expires_at", -1e300), ("expires_at", "never")]
        either = [("attempts", 2**63 - 1)]  # Some services keep the count outside the envelope.
        if publish_bare is None or "envelopes" in self.lacks:
            harmless, fatal, either = [], [], []
        else:
            for text, numbers in {"harmless": harmless, "fatal": fatal, "either": either}.items():
                fields = {"batchsender": 1, "content_type": "text/plain", "text": text}
                for name, value in numbers:
                    envelope = {**fields, "id": f"{name}={value}", name: value}
                    await publish_bare(f"{prefix}events", json.dumps(envelope))
        await queue.publish(["harmless"], "events")
        handler, count = FakeHandler(), len(harmless + fatal + either) + 1
        async with _working(queue, handler, tries=3):
            while len(handler.payloads) + (await queue.length("events")).failed < count:
                await anyio.sleep(0.05)
        assert handler.payloads.count("harmless") == len(harmless) + 1
        assert "fatal" not in handler.payloads
        if "peek failed" not in self.lacks:
            assert all(each.last_error for each in await queue.peek("events", "failed", 0, 20))

    async def test_messages_that_cannot_be_decoded_are_set_aside_whole(
        self,
        queue: Queue,
        connect: Callable[..., Queue],
        prefix: str,
        publish_bare: Callable[[str, str], Awaitable[object]] | None,
    ) -> None:
        async with connect(codec=_Mislabelled()) as broken:
            await broken.publish(["", "gzip"], "events")
        bodies, handler = [b"{not json"] * 2, FakeHandler()
        if publish_bare is not None and "envelopes" not in self.lacks:
            for text in ('{"batchsender":1,"id":', '{"batchsender":2,"new":"form"}'):
                await publish_bare(f"{prefix}events", text)
                bodies.append(text.encode())
        await queue.publish(["fine"], "events")
        for _ in range(2):
            async with _working(queue, handler):
                await self.has_length(queue, 0, 0, len(bodies))
            assert len(await queue.retry("events")) == len(bodies)
        assert handler.payloads == ["fine"]
        assert [each.body for each in await self.take(queue, 2)] == bodies[:2]
