"""What the SQLite and SQL drivers promise beyond the contract."""

import time

import anyio

from batchsender.queues import Length
from batchsender.testing.contract.base import Base


async def drain(queue, per_key):
    """Lease and acknowledge for as long as a glance names the channel, as a worker does."""
    handled = []
    with anyio.fail_after(10):
        while await queue.glance(["events"]):
            leased = await queue.lease("events", 3, per_key=per_key)
            await queue.acknowledge("events", leased)
            handled += leased
    return handled


class RowTests(Base):
    async def test_a_lapsed_lease_is_renewed_where_nobody_took_it(self, queue):
        await queue.publish(["taken", "left"], "events")
        taken, left = await queue.lease("events", 2, seconds=0.001)
        await anyio.sleep(0.02)
        await self.take(queue, 1)
        assert await queue.extend("events", [taken, left]) == [taken]
        assert await queue.length("events") == Length(0, 2, 0)

    async def test_deaths_are_counted_up_to_four(self, queue):
        await queue.publish(["a"], "events")
        deaths = [(await self.take(queue, 1, seconds=0.001))[0].deaths for _ in range(7)]
        assert deaths == [0, 1, 2, 3, 4, 4, 4]

    async def test_ordered_leases_count_deaths_and_take_late_acknowledgements(self, queue):
        await queue.publish(["a", "b", "c"], "events", key="k")
        stale = []
        for _ in range(3):
            stale += await queue.lease("events", 3, seconds=0.001, per_key=1)
            await anyio.sleep(0.02)
        assert [(each.payload, each.deaths) for each in stale] == [("a", 0), ("a", 1), ("a", 2)]
        await queue.release("events", stale[2:], delay=3600)
        await queue.acknowledge("events", stale[:1])
        assert [each.payload for each in await drain(queue, per_key=1)] == ["b", "c"]

    async def test_a_glance_names_a_line_once_its_key_is_free(self, queue, connect):
        await queue.publish(["a", "b"], "events", key="k")
        async with connect() as other:
            first = await other.lease("events", 2, per_key=1)
            assert await queue.lease("events", per_key=1) == []
            assert await queue.glance(["events"]) == []
            await other.acknowledge("events", first)
        with anyio.fail_after(5):
            while not await queue.glance(["events"]):
                await anyio.sleep(0.05)

    async def test_a_glance_names_a_line_to_a_worker_that_keeps_no_order(self, queue, connect):
        await queue.publish(["a", "b"], "events", key="k")
        async with connect() as ordered:
            await ordered.lease("events", 2, per_key=1)
        assert [each.payload for each in await drain(queue, per_key=None)] == ["b"]

    async def test_a_wait_begins_when_a_delay_ends_or_at_a_retry(self, queue):
        due_at = time.time() + 0.1
        await queue.publish(["a", "b"], "events", delay=0.1)
        await queue.set_aside("events", await self.take(queue, 1))
        assert due_at - 0.01 <= await queue.waiting_since("events") <= time.time()
        await self.take(queue, 1)
        assert await queue.waiting_since("events") is None
        await anyio.sleep(0.05)
        retried_at = time.time()
        await queue.retry("events")
        assert retried_at - 0.01 <= await queue.waiting_since("events") <= time.time()

    async def test_peek_and_ordered_leases_are_bounded_in_bytes(self, queue, connect):
        ids = await queue.publish([bytes(1000)] * 6, "events")
        async with connect() as small:
            small._driver.max_batch_bytes = 1500
            assert [each.id for each in await small.peek("events", "pending", 1, 6)] == ids[1:3]
            for _ in range(3):
                leased = await small.lease("events", 6, per_key=6)
                assert len(leased) == 2
                await small.set_aside("events", leased)
            assert await small.retry("events", ids) == ids
