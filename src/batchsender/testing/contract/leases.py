"""Leases that are large, are extended, or end before their holder is done."""

import os
import time
from collections.abc import Callable

import anyio

from ...queues import ABANDONED, Envelope, Queue
from ...queues.envelope import LAST_CHANCE
from .base import Base


class LeaseTests(Base):
    async def abandon(self, holder: Queue, count: int) -> list[Envelope]:
        """Lease that many, as a worker does that then dies or is cut off."""
        stale = await self.take(holder, count, seconds=self.moment)
        if "expiry" in self.lacks:
            await holder.aclose()
            await holder.open()
        return stale

    async def test_a_stale_lease_ends_and_its_holder_can_take_nothing_back(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        await queue.publish(range(2), "events")
        async with connect() as slow:
            stale = await self.abandon(slow, 2)
            fresh = await self.take(queue, 2)
            assert [(each.attempts, each.last_error) for each in fresh] == [(2, ABANDONED)] * 2
            if "stale receipts" not in self.lacks:
                assert await slow.extend("events", stale, self.moment) == stale
                await slow.release("events", stale[:1])
                await slow.set_aside("events", stale[1:])
            await self.has_length(queue, 0, 2, 0)
        assert await queue.extend("events", fresh) == []
        await queue.acknowledge("events", fresh)
        await self.has_length(queue, 0, 0, 0)

    async def test_a_late_acknowledgement_removes_the_message_in_any_state(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        await queue.publish(range(3), "events")
        async with connect() as slow:
            stale = await self.abandon(slow, 3)
            released, failed, held = await self.take(queue, 3)
            await queue.release("events", [released], delay=self.moment)
            await queue.set_aside("events", [failed])
            await queue.publish(["newer"], "events")
            await slow.acknowledge("events", stale)
        if "late acknowledgements" in self.lacks:
            await queue.acknowledge("events", [held])
            await self.has_length(queue, 2, 0, 1)
        else:
            await queue.release("events", [held])
            await self.has_length(queue, 1, 0, 0)
            self.assert_same(await self.take(queue, 1), ["newer"])

    async def test_leases_that_end_unsettled_are_counted_until_one_reports_an_error(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        await queue.publish(["a"], "events")
        async with connect() as dying:
            await self.abandon(dying, 1)
            await queue.release("events", await self.take(queue, 1))
            await self.abandon(dying, 1)
        [twice] = await self.take(queue, 1)
        assert (twice.attempts, twice.deaths) == (4, 2)
        await queue.release("events", [twice], error="it failed, and its worker lives")
        [failed] = await self.take(queue, 1)
        assert (failed.attempts, failed.deaths) == (5, 0)

    async def test_a_death_after_a_last_chance_is_the_fifth(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        await queue.publish(["a"], "events")
        await queue.release("events", await self.take(queue, 1), error=LAST_CHANCE)
        async with connect() as dying:
            [warned] = await self.abandon(dying, 1)
        [killer] = await self.take(queue, 1)
        assert (warned.deaths, killer.deaths) == (4, 5)

    async def test_an_extended_lease_outlasts_its_first_end(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        await queue.publish(["a"], "events")
        leased = await self.take(queue, 1, seconds=2 * self.moment)
        async with connect() as rival:
            until = time.time() + 2.5 * self.moment
            while time.time() < until:
                await queue.extend("events", leased, 60)
                await anyio.sleep(self.moment / 4)
                assert await rival.lease("events") == []
        await queue.acknowledge("events", leased)
        await self.has_length(queue, 0, 0, 0)

    async def test_a_lease_is_bounded_in_bytes(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        await queue.publish([os.urandom(10_000).hex() for _ in range(48)], "events")
        await self.has_length(queue, 48, 0, 0)
        async with connect() as small:
            small._driver.max_batch_bytes = 50_000
            leased = await small.lease("events", 48)
            # A service may hand over a page of several, which cannot be cut short.
            assert 1 <= len(leased) <= (32 if "exact byte limit" in self.lacks else 3)
            await small.acknowledge("events", leased)
            rest = await self.take(queue, 48 - len(leased))
        assert {each.attempts for each in rest} == {1}
