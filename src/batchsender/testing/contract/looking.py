"""Finding out what waits, without leasing it."""

import time
from collections.abc import Callable

import anyio
import pytest

from ...queues import Queue, State, Unsupported
from .base import PATIENCE_SECONDS, Base


class LookingTests(Base):
    async def test_a_glance_finds_each_channel_that_has_a_message_due(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        idle, due = ["failed", "later", "leased", "unused"], ["lapsed", "ready", "soon"]
        for channel in ("failed", "leased", "lapsed"):
            await queue.publish(["a"], channel)
        await queue.set_aside("failed", await self.take(queue, 1, "failed"))
        await self.take(queue, 1, "leased")
        await queue.publish(["a"], "later", delay=3600)
        await queue.glance(idle + due)  # What a driver remembers of this must not mislead it.
        await queue.publish(["a"], "ready")
        await queue.publish(["a"], "soon", delay=self.moment)
        async with connect() as dying:
            await self.take(dying, 1, "lapsed", seconds=self.moment)
        expected = sorted(due + idle) if "glance" in self.lacks else due
        with anyio.move_on_after(PATIENCE_SECONDS / 3):
            while sorted(await queue.glance(idle + due)) != expected:
                await anyio.sleep(0.05)
        assert sorted(await queue.glance(idle + due)) == expected

    async def test_it_says_how_long_the_next_message_has_waited(self, queue: Queue) -> None:
        await queue.publish(["not due"], "events", delay=3600)
        if "age" in self.lacks:
            with pytest.raises(Unsupported):
                await queue.waiting_since("events")
            return
        assert await queue.waiting_since("events") is None
        before = time.time()
        await queue.publish(range(2), "events")
        after = time.time()
        await anyio.sleep(3 * self.moment)
        if "age before a lease" in self.lacks:
            await self.take(queue, 1)
        since = await queue.waiting_since("events")
        assert since is not None
        assert before - self.moment <= since <= after + self.moment

    async def test_a_delayed_message_has_waited_only_since_it_became_due(
        self, queue: Queue
    ) -> None:
        if "age" in self.lacks:
            with pytest.raises(Unsupported):
                await queue.waiting_since("events")
            return
        delay = 2 * self.moment
        earliest = time.time() + 0.9 * delay
        await queue.publish(range(2), "events", delay=delay)
        if "age before a lease" not in self.lacks:
            with anyio.fail_after(PATIENCE_SECONDS):  # Some services round a delay up.
                while (since := await queue.waiting_since("events")) is None:
                    await anyio.sleep(0.05)
            assert since >= earliest
        await self.take(queue, 1)
        assert (await queue.waiting_since("events") or 0) >= earliest

    @pytest.mark.parametrize("state", ["pending", "failed"])
    async def test_one_message_is_found_and_deleted_by_its_id(
        self, queue: Queue, state: State
    ) -> None:
        ids = await queue.publish(range(12), "events")
        if state == "failed":
            await queue.set_aside("events", await self.take(queue, 12), error="no good")
        pending, failed = state == "pending", state == "failed"
        await self.has_length(queue, 12 * pending, 0, 12 * failed)
        if f"peek {state}" not in self.lacks:
            found = await queue.find("events", state, ids[11])
            assert found is not None
            assert (found.payload, found.last_error) == (11, "no good" if failed else None)
            assert await queue.find("events", state, "no such id' --") is None
        if f"delete {state}" in self.lacks:
            with pytest.raises(Unsupported):
                await queue.delete("events", state, ids[11])
            return
        assert await queue.delete("events", state, "no such id' --") == 0
        assert await queue.delete("events", state, ids[11]) == 1
        await self.has_length(queue, 11 * pending, 0, 11 * failed)
        await queue.retry("events")
        assert sorted(each.payload for each in await self.take(queue, 11)) == list(range(11))

    async def test_a_prefix_exists_once_it_is_used(self, queue: Queue) -> None:
        assert not await queue.exists()
        await queue.create()
        assert await queue.exists()

    async def test_a_failed_message_says_when_it_was_set_aside(self, queue: Queue) -> None:
        [message_id] = await queue.publish(["a"], "events", headers={"mine": 1})
        leased = await self.take(queue, 1)
        before = time.time()
        await queue.set_aside("events", leased)
        after = time.time()
        await self.has_length(queue, 0, 0, 1)
        if "peek failed" not in self.lacks:
            [peeked] = await queue.peek("events", "failed")
            for each in (peeked, await queue.find("events", "failed", message_id)):
                assert each is not None and each.failed_at is not None
                assert before - self.moment <= each.failed_at <= after + self.moment
                assert (each.due_at, each.headers) == (None, {"mine": 1})
        await queue.retry("events")
        if "peek pending" not in self.lacks:
            assert [each.failed_at for each in await queue.peek("events")] == [None]

    async def test_a_message_in_progress_is_not_deleted(self, queue: Queue) -> None:
        [running] = await queue.publish(["a"], "events")
        await self.take(queue, 1)
        if "delete pending" not in self.lacks:
            assert await queue.delete("events", "pending", running) == 0
        await self.has_length(queue, 0, 1, 0)
        assert await queue.exists()
