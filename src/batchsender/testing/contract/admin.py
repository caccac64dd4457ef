"""Looking at a queue, and putting it right."""

import time
from collections.abc import Callable

import anyio
import pytest

from ... import GlobalMessageHandler, Message, QueueMessageSender
from ...queues import Queue, State, Unsupported, Worker
from ..fake import FakeHandler
from .base import PATIENCE_SECONDS, Base


class AdminTests(Base):
    async def fail(self, queue: Queue, count: int) -> list[str]:
        ids = await queue.publish(range(count), "events")
        await queue.set_aside("events", await self.take(queue, count), error="no good")
        await self.has_length(queue, 0, 0, count)
        return ids

    async def test_channels_are_listed_in_any_state(self, queue: Queue) -> None:
        await self.fail(queue, 1)
        await queue.publish(["a"], "delayed", delay=3600)
        await queue.publish(["a"], "leased")
        await self.take(queue, 1, "leased")
        await queue.request_restart()
        if "channels" in self.lacks:
            with pytest.raises(Unsupported):
                await queue.channels()
        else:
            assert await queue.channels() == ["delayed", "events", "leased"]

    async def test_the_channels_of_a_longer_prefix_are_not_ours(
        self, queue: Queue, connect: Callable[..., Queue], prefix: str
    ) -> None:
        async with connect(prefix=f"{prefix}staging-") as staging:
            await staging.publish(["a"], "events")
        await queue.publish(["a"], "our-events")
        if "channels" not in self.lacks:
            assert await queue.channels() == ["our-events"]
            assert "staging-events" in await queue.channels(of_longer_prefixes=True)

    @pytest.mark.parametrize("state", ["pending", "in_progress", "failed"])
    async def test_peeking_changes_nothing_or_is_refused(self, queue: Queue, state: State) -> None:
        await queue.publish(range(5), "events")
        if state != "pending":
            leased = await self.take(queue, 5)
            if state == "failed":
                await queue.set_aside("events", leased, error="no good")
        counts = [5 * (state == each) for each in ("pending", "in_progress", "failed")]
        await self.has_length(queue, *counts)
        if f"peek {state}" in self.lacks:
            with pytest.raises(Unsupported):
                await queue.peek("events", state)
            return
        everything = await queue.peek("events", state)
        self.assert_same(everything, list(range(5)))
        assert {each.attempts for each in everything} == {0 if state == "pending" else 1}
        assert {each.last_error for each in everything} == {"no good" if counts[2] else None}
        some = await queue.peek("events", state, 1, 3)
        assert [each.id for each in some] == [each.id for each in everything[1:3]]
        await self.has_length(queue, *counts)

    async def test_retry_starts_afresh_and_keeps_to_its_limit(self, queue: Queue) -> None:
        ids = await self.fail(queue, 15)
        retried = await queue.retry("events", limit=12)
        await self.has_length(queue, 12, 0, 3)
        leased = await self.take(queue, 12)
        assert sorted(each.id for each in leased) == sorted(retried)
        assert {(each.attempts, each.last_error) for each in leased} == {(1, "no good")}
        assert sorted(retried + await queue.retry("events")) == sorted(ids)

    async def test_messages_that_fail_again_keep_no_other_from_a_retry(self, queue: Queue) -> None:
        ids, retried = await self.fail(queue, 4), list[str]()
        for _ in range(2):
            retried += await queue.retry("events", limit=2)
            await queue.set_aside("events", await self.take(queue, 2), error="again")
            await self.has_length(queue, 0, 0, 4)
        assert len(retried) == 4
        assert "order" in self.lacks or sorted(retried) == sorted(ids)

    async def test_retry_finds_messages_by_id(self, queue: Queue) -> None:
        ids = await self.fail(queue, 15)
        assert await queue.retry("events", [ids[13], "no such id' --"]) == [ids[13]]
        await self.has_length(queue, 1, 0, 14)
        self.assert_same(await self.take(queue, 1), [13])
        assert len(await queue.retry("events")) == 14

    async def test_purge_takes_only_the_failed(self, queue: Queue) -> None:
        await self.fail(queue, 12)
        await queue.publish(["a", "b"], "events")
        await self.take(queue, 1)
        assert await queue.purge_failed("events") == 12
        await self.has_length(queue, 1, 1, 0)

    async def test_as_on_failure_it_keeps_dead_letters_for_a_replay(self, queue: Queue) -> None:
        refused: list[Message] = []

        async def refuse(messages: list[Message]) -> None:
            refused.extend(message.reject("no good") for message in messages)

        async with QueueMessageSender(on_failure=queue) as sender:
            sender.add_message_handler(GlobalMessageHandler(refuse))
            sender.enqueue({"a": 1}, "events", headers={"h": 1})
        await self.has_length(queue, 0, 0, 1)
        if "peek failed" not in self.lacks:
            [letter] = await queue.peek("events", "failed")
            assert letter.failed_at == pytest.approx(time.time(), abs=PATIENCE_SECONDS)
        assert await queue.retry("events") == [refused[0].id]
        [each] = await self.take(queue, 1)
        assert (each.payload, each.headers, each.last_error) == ({"a": 1}, {"h": 1}, "no good")

    async def test_a_restart_stops_the_workers_that_run_and_no_later_one(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        await queue.request_restart()
        reasons = []

        async def work(worker: Worker) -> None:
            reasons.append(await worker.run())

        with anyio.fail_after(PATIENCE_SECONDS):
            async with anyio.create_task_group() as tasks:
                for channel in ("first", "second"):
                    handler, worker = FakeHandler(), Worker(connect())
                    worker.add_message_handler(handler, channel)
                    tasks.start_soon(work, worker)
                    await queue.publish(["a"], channel)
                    while not handler.messages:
                        await anyio.sleep(0.02)
                assert reasons == []
                await queue.request_restart()
        assert reasons == ["restart", "restart"]
