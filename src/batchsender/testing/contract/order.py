"""Order by key. A driver either keeps all of it, or says that it keeps none."""

import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import anyio
import pytest

from ... import CustomMessageHandler, Message, RetryPolicy
from ...queues import ABANDONED, Envelope, Queue, Unsupported, Worker, WorkerSettings
from .base import PATIENCE_SECONDS, Base


def _payloads(envelopes: list[Envelope]) -> list[Any]:
    return [each.payload for each in envelopes]


async def _publish(queue: Queue, names: str, **options: Any) -> None:
    """Each name's first letter is its key."""
    for name in names.split():
        await queue.publish([name], "events", key=name[0], **options)


async def _lease(queue: Queue, count: int = 10, seconds: float = 60) -> list[Envelope]:
    return await queue.lease("events", count, seconds, per_key=count)


async def _wait_for_a_lease(queue: Queue) -> list[Envelope]:
    with anyio.fail_after(PATIENCE_SECONDS):
        while not (leased := await _lease(queue)):
            await anyio.sleep(0.02)
    return leased


async def _is_refused(queue: Queue) -> bool:
    """All that a queue without order promises is to say so."""
    if not queue.keeps_order:
        with pytest.raises(Unsupported, match="order"):
            await _lease(queue)
    return not queue.keeps_order


class OrderTests(Base):
    async def test_a_key_is_in_one_ordered_lease_at_a_time(self, queue: Queue) -> None:
        if await _is_refused(queue):
            return
        await _publish(queue, "a1 a2 b1 a3 b2 c1")
        first = await _lease(queue, 1)
        others = await queue.lease("events", 10, per_key=1)
        assert (_payloads(first), _payloads(others)) == (["a1"], ["b1", "c1"])
        assert await _lease(queue) == []
        await self.has_length(queue, 3, 3, 0)
        await queue.acknowledge("events", first)
        await _publish(queue, "a4")
        assert _payloads(await _lease(queue)) == ["a2", "a3", "a4"]

    async def test_messages_with_no_key_are_one_key(self, queue: Queue) -> None:
        if await _is_refused(queue):
            return
        await queue.publish([1, 2], "events")
        assert _payloads(await _lease(queue, 1)) == [1]
        assert await _lease(queue) == []

    async def test_a_retry_holds_back_its_own_key_alone(self, queue: Queue) -> None:
        if await _is_refused(queue):
            return
        await _publish(queue, "a1 a2 a3 b1")
        head, follower = await _lease(queue, 2)
        await queue.release("events", [follower])
        await queue.release("events", [head], delay=3 * self.moment, error="busy")
        assert _payloads(await _lease(queue)) == ["b1"]
        await self.has_length(queue, 3, 1, 0)
        again = await _wait_for_a_lease(queue)
        assert _payloads(again) == ["a1", "a2", "a3"]
        assert (again[0].attempts, again[0].last_error) == (2, "busy")

    async def test_a_lease_that_ran_out_keeps_its_place_and_frees_no_key_later(
        self, queue: Queue
    ) -> None:
        if await _is_refused(queue):
            return
        await _publish(queue, "a1 a2")
        stale = await _lease(queue, 1, self.moment)
        again = await _wait_for_a_lease(queue)
        assert (_payloads(again), again[0].last_error) == (["a1", "a2"], ABANDONED)
        await _publish(queue, "a3")
        await queue.release("events", stale)
        await queue.acknowledge("events", stale)
        assert await _lease(queue) == []
        await self.has_length(queue, 1, 1, 0)

    async def test_a_key_goes_on_after_a_message_is_set_aside(self, queue: Queue) -> None:
        if await _is_refused(queue):
            return
        await _publish(queue, "a1 a2")
        await queue.set_aside("events", await _lease(queue, 1))
        assert _payloads(await _lease(queue)) == ["a2"]

    async def test_an_ordered_lease_honours_delays_and_priorities(self, queue: Queue) -> None:
        if await _is_refused(queue):
            return
        await _publish(queue, "a0", delay=3600)
        await _publish(queue, "a1 a2")
        await queue.acknowledge("events", await queue.lease("events", 10, per_key=1))
        await _publish(queue, "b1 a3", priority=5)
        assert _payloads(await _lease(queue, 1)) == ["b1"]
        assert _payloads(await _lease(queue)) == ["a3", "a2"]

    async def test_a_lease_without_order_gets_what_waited_for_its_key(self, queue: Queue) -> None:
        if await _is_refused(queue):
            return
        await _publish(queue, "a1 a2 a3")
        await queue.release("events", await queue.lease("events", 10, per_key=1))
        leased = await self.take(queue, 3)
        assert sorted(_payloads(leased)) == ["a1", "a2", "a3"]
        assert [each.last_error for each in leased] == [None] * 3

    async def test_workers_that_compete_and_fail_keep_each_keys_order(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        if await _is_refused(queue):
            return
        chance, arrived = random.Random(1), defaultdict(list)
        for start in range(0, 20, 5):
            for key in "abcdef":
                await queue.publish(range(start, start + 5), "events", key=key)

        async def deliver(messages: list[Message], channel: str) -> list[Message]:
            await anyio.sleep(chance.random() / 200)
            count = chance.randint(0, 2 * len(messages))
            for message in messages[:count]:
                arrived[message.key].append(message.payload)
            if sum(map(len, arrived.values())) >= 120:
                for worker in workers:
                    worker.stop()
            return messages[count:]

        retry = RetryPolicy(initial_delay=0.005, max_delay=0.01)
        settings = WorkerSettings(batch_size=7, tries=100, retry=retry)
        workers = [Worker(connect(), settings) for _ in range(2)]
        with anyio.fail_after(PATIENCE_SECONDS):
            async with anyio.create_task_group() as tasks:
                for each in workers:
                    each.add_message_handler(CustomMessageHandler(deliver), "events", ordered=True)
                    tasks.start_soon(each.run)
        assert arrived == {key: list(range(20)) for key in "abcdef"}
