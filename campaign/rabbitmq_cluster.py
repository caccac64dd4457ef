"""The RabbitMQ queue on a cluster of three nodes, of which one is killed.

It takes too long for the suite. Run it with `python -m pytest campaign/rabbitmq_cluster.py`.
"""

from contextlib import ExitStack, asynccontextmanager, suppress

import anyio
import anyio.to_thread
import pytest

from batchsender.queues import Length, QueueError, Worker, WorkerSettings, open_queue
from batchsender.testing import FakeHandler
from batchsender.testing.contract.base import Base
from tests.support.proxy import Proxy
from tests.support.rabbitmq import RabbitMQ

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with ExitStack() as stack:
        first = stack.enter_context(RabbitMQ(tmp_path_factory.mktemp("node")))
        others = [RabbitMQ(tmp_path_factory.mktemp("node"), beside=first) for _ in range(2)]
        for node in others:
            stack.enter_context(node).join(first)
        yield first, *others


@pytest.fixture
def survivor(nodes):
    return nodes[0]


@pytest.fixture
def victim(nodes):
    """Each test kills it. A queue's leader, or its only copy, is on the node that declared it."""
    yield nodes[1]
    nodes[1].kill()
    nodes[1].start()


@asynccontextmanager
async def working(url, handler, *channels, **settings):
    worker = Worker(open_queue(url), WorkerSettings(**settings))
    for channel in channels:
        worker.add_message_handler(handler, channel)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(worker.run)
        yield
        worker.stop()


async def until_handled(handler, payloads, seconds):
    with anyio.fail_after(seconds):
        while not set(payloads) <= set(handler.payloads):
            await anyio.sleep(0.05)


class TestWithOneNodeDown(Base):
    async def take(self, queue, count, channel):
        """A lease raises while a queue elects a new leader."""
        leased = []
        with anyio.fail_after(30):
            while len(leased) < count:
                with suppress(QueueError):
                    leased += await queue.lease(channel, count - len(leased), 60)
                await anyio.sleep(0.05)
        return leased

    async def test_a_replicated_queue_can_do_everything(self, survivor, victim):
        name = victim.declare(x_queue_type="quorum")
        async with open_queue(victim.url) as first:
            await first.publish(["held", "failed"], name)
            _, failed = await self.take(first, 2, name)
            await first.set_aside(name, [failed])
            await first.publish(["high"], name, priority=1)
            victim.kill()
        await anyio.sleep(8)  # For the elections, which end the leases that meet them.
        async with open_queue(survivor.url) as queue:
            leased = {each.payload: each for each in await self.take(queue, 2, name)}
            assert {text: each.attempts for text, each in leased.items()} == {"held": 2, "high": 1}
            await queue.set_aside(name, [leased["held"]])
            await queue.release(name, [leased["high"]], delay=0.5)
            assert [each.payload for each in await queue.peek(name, "failed")] == ["failed", "held"]
            assert len(await queue.retry(name)) == 2
            await queue.acknowledge(name, await self.take(queue, 3, name))
            assert await queue.length(name) == Length(0, None, 0)

    async def test_a_replicated_queue_with_classic_helpers_is_consumed(self, survivor, victim):
        name = survivor.declare(x_queue_type="quorum")
        for role in ("again", "failed"):
            victim.declare(f"{name}.batchsender.{role}")
        async with open_queue(survivor.url) as doomed:
            await doomed.publish(range(10), name)
            await self.take(doomed, 3, name)
            victim.kill()
        handler = FakeHandler()
        async with working(survivor.url, handler, name):
            await until_handled(handler, range(10), 30)

    async def test_a_dead_queue_stalls_no_other_channel(self, survivor, victim):
        """They share one handler. A crash of the dead one's node costs its messages no try."""
        dead, healthy = victim.declare(), survivor.declare()
        handler = FakeHandler()
        async with (
            open_queue(survivor.url) as queue,
            working(survivor.url, handler, dead, healthy, tries=1),
        ):
            for name in dead, healthy:
                await queue.publish([name], name)
            await until_handled(handler, [dead, healthy], 30)
            victim.kill()
            for number in range(75):  # The broker gives up on a request after a minute.
                await queue.publish([number], healthy)
                await until_handled(handler, [number], 3)
                await anyio.sleep(1)
            await anyio.to_thread.run_sync(victim.start)
            async with open_queue(victim.url) as revived:
                await revived.publish(["back"], dead)
            await until_handled(handler, ["back"], 90)

    async def test_a_queue_with_no_leader_stops_ending_the_leases_of_others(self, survivor, victim):
        dead = victim.declare(x_queue_type="quorum", x_quorum_initial_group_size=1)
        healthy = survivor.declare()
        async with open_queue(survivor.url) as queue:
            assert await queue.lease(dead) == []
            await queue.publish(["a"], healthy)
            victim.kill()
            with pytest.raises(QueueError):
                await queue.lease(dead)
            leased = await self.take(queue, 1, healthy)
            for _ in range(5):
                with pytest.raises(QueueError):
                    await queue.lease(dead)
                await anyio.sleep(0.5)
            assert await queue.extend(healthy, leased) == []

    async def test_a_crash_of_a_queues_node_costs_no_try(self, survivor, victim):
        """With no worker running, and with the queues that serve it on another node."""
        name = victim.declare()
        async with open_queue(survivor.url) as queue:
            await queue.publish(range(20), name)
            await queue.acknowledge(name, await self.take(queue, 1, name))
        victim.kill()
        victim.start()
        async with open_queue(survivor.url) as queue:
            assert {each.attempts for each in await self.take(queue, 19, name)} == {1}

    async def test_a_restart_reaches_a_worker_that_has_failed_over(self, survivor, victim):
        async with Proxy(victim.port) as proxy, open_queue(survivor.url) as operator:
            url = victim.url.replace(str(victim.port), str(proxy.port))
            async with open_queue(url) as queue:
                assert await queue.restart_mark() is None
                victim.kill()
                proxy.target_port = survivor.port
                with anyio.fail_after(30):
                    while not await self.has_a_mark(queue, operator):
                        await anyio.sleep(0.2)

    async def has_a_mark(self, queue, operator):
        try:
            await queue.restart_mark()
        except QueueError:
            return False
        await operator.request_restart()
        return await queue.restart_mark() is not None

    async def test_acknowledgements_arrive_before_a_close(self, survivor, victim):
        name = victim.declare(x_queue_type="quorum")
        async with open_queue(survivor.url) as queue:
            await queue.publish(range(500), name)
            async with anyio.create_task_group() as tasks:
                for each in await self.take(queue, 500, name):
                    tasks.start_soon(queue.acknowledge, name, [each])
        await anyio.sleep(1)
        assert survivor.drain(name) == []
