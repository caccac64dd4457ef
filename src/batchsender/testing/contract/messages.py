"""Publishing, leasing and settling."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

import anyio
import pytest

from ... import GzipCodec, InvalidMessage, MessageTooLarge, QueueMessageSender
from ...queues import Queue, Unsupported, delivery
from .base import PATIENCE_SECONDS, Base

PAYLOADS = [b"", b"\x00\xff", "", "é\x00\uffff\r\n<&'\"", '{"batchsender":1}', {"a": [1, None]}, 0]
HEADERS = {"text": "é", "n": 1, "raw": b"\xff", "at": datetime(2030, 1, 1, tzinfo=UTC)}


class MessageTests(Base):
    async def test_an_unknown_channel_is_empty(self, queue: Queue) -> None:
        assert await queue.lease("events") == []
        await self.has_length(queue, 0, 0, 0)

    async def test_a_sender_publishes_in_order(self, queue: Queue) -> None:
        sender = QueueMessageSender()
        sender.add_message_handler(queue, ordered=True)
        async with sender:
            sender.enqueue_many(range(35), "events")
            assert await sender.wait_for_idle(PATIENCE_SECONDS)
        self.assert_same(await self.take(queue, 35), list(range(35)))
        assert await queue.lease("events") == []

    async def test_payloads_come_back_equal(self, queue: Queue) -> None:
        await queue.publish(PAYLOADS, "events")
        self.assert_same(await self.take(queue, len(PAYLOADS)), PAYLOADS)

    async def test_compression_is_undone_unasked(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        async with connect(codec=GzipCodec()) as compressing:
            await compressing.publish([{"a": "b" * 200_000}], "events")
        [envelope] = await self.take(queue, 1)
        assert len(envelope.body) < 1000
        assert envelope.payload == {"a": "b" * 200_000}

    async def test_a_large_message_is_refused_at_once_or_can_be_set_aside(
        self, queue: Queue
    ) -> None:
        size = 600_000
        while True:
            try:
                await queue.publish(["x" * size], "events")
                break
            except MessageTooLarge:
                size -= size // 100
        await queue.set_aside("events", await self.take(queue, 1), error="\x01" * 1000)
        assert len(await queue.retry("events")) == 1
        self.assert_same(await self.take(queue, 1), ["x" * size])

    async def test_a_message_keeps_its_id_key_headers_attempts_and_error(
        self, queue: Queue
    ) -> None:
        [message_id] = await queue.publish(["a"], "events", key="k'é", headers=HEADERS)
        for attempt, error in [(1, None), (2, "error 1 é\x00"), (3, "error 2 é\x00")]:
            [each] = await self.take(queue, 1)
            assert (each.id, each.key, each.headers) == (message_id, "k'é", HEADERS)
            assert (each.attempts, each.last_error) == (attempt, error)
            await queue.release("events", [each], error=f"error {attempt} é\x00")

    async def test_an_attempt_can_be_given_back(self, queue: Queue) -> None:
        await queue.publish(["a"], "events")
        [envelope] = await self.take(queue, 1)
        envelope.attempts -= 1
        await queue.release("events", [envelope])
        [envelope] = await self.take(queue, 1)
        assert (envelope.attempts, envelope.last_error) == (1, None)

    async def test_each_message_of_a_lease_is_settled_on_its_own(self, queue: Queue) -> None:
        await queue.publish(range(4), "events")
        done, again, failed, _held = await self.take(queue, 4)
        await self.has_length(queue, 0, 4, 0)
        await queue.acknowledge("events", [done])
        await queue.release("events", [again])
        await queue.set_aside("events", [failed], error="no")
        await self.has_length(queue, 1, 1, 1)
        assert [each.id for each in await self.take(queue, 1)] == [again.id]
        assert await queue.lease("events", 10) == []

    async def test_channels_and_prefixes_keep_messages_apart(
        self, queue: Queue, connect: Callable[..., Queue], prefix: str
    ) -> None:
        async with connect(prefix=f"x{prefix}") as other:
            await other.publish(["other prefix"], "events")
        await queue.publish(["other channel"], "events-2")
        await queue.publish(["ours"], "events")
        self.assert_same(await self.take(queue, 1), ["ours"])
        assert await queue.lease("events", 10) == []

    @pytest.mark.parametrize("channel", ["../a", "a'; --", "a b*é{", "A", "failed"])
    async def test_an_odd_channel_name_works_or_is_refused(
        self, queue: Queue, channel: str
    ) -> None:
        try:
            await queue.publish(["odd"], channel)
        except InvalidMessage:
            return
        assert await queue.lease("a") == []
        self.assert_same(await self.take(queue, 1, channel), ["odd"])
        assert "channels" in self.lacks or channel in await queue.channels()

    async def test_a_delay_holds_one_message_back(self, queue: Queue) -> None:
        began = time.time()
        await queue.publish(["far"], "events", delay=30 * 86400)
        await queue.publish(["soon"], "events", delay=self.moment)
        await queue.publish(["now"], "events")
        leased = await self.take(queue, 2)
        assert time.time() - began >= self.moment - 0.01
        assert sorted((each.payload, each.attempts) for each in leased) == [("now", 1), ("soon", 1)]
        assert await queue.lease("events") == []
        await self.has_length(queue, 1, 2, 0)

    async def test_a_release_can_delay(self, queue: Queue) -> None:
        await queue.publish(["a"], "events")
        leased, began = await self.take(queue, 1), time.time()
        await queue.release("events", leased, delay=self.moment)
        [envelope] = await self.take(queue, 1)
        assert time.time() - began >= self.moment - 0.01
        assert envelope.attempts == 2

    async def test_a_higher_priority_goes_first_or_is_refused(self, queue: Queue) -> None:
        if "priority" in self.lacks:
            with pytest.raises(InvalidMessage, match="no priorities"):
                await queue.publish(["a"], "events", priority=1)
            return
        for payload, priority in enumerate([0, -100, 100, 0, 5]):
            await queue.publish([payload], "events", priority=priority)
        leased = await self.take(queue, 5)
        self.assert_same(leased, [2, 4, 0, 3, 1])
        await queue.release("events", [leased[4]])
        await queue.release("events", [leased[0]])
        self.assert_same(await self.take(queue, 2), [2, 1])

    async def test_an_expired_message_is_set_aside_and_can_be_retried(self, queue: Queue) -> None:
        sender = QueueMessageSender()
        sender.add_message_handler(queue, ordered=True)
        sender.enqueue("stale", "events", headers=delivery(ttl=0.01))
        sender.enqueue("fresh", "events", headers=delivery(ttl=3600))
        await anyio.sleep(0.02)
        await sender.aclose()
        self.assert_same(await self.take(queue, 1), ["fresh"])
        assert await queue.lease("events") == []
        await self.has_length(queue, 0, 1, 1)
        await queue.retry("events")
        [envelope] = await self.take(queue, 1)
        assert (envelope.payload, envelope.headers) == ("stale", None)
        assert envelope.last_error == "its time to live ran out"

    async def test_a_bare_message_is_consumed_as_it_is(
        self, queue: Queue, prefix: str, publish_bare: Callable[[str, str], Awaitable[None]] | None
    ) -> None:
        await queue.publish(["makes the channel"], "events")
        await queue.acknowledge("events", await self.take(queue, 1))
        text = '{"id": "from elsewhere", "é": 1}'
        if publish_bare is None:  # nothing else can write there
            await queue.publish([text], "events")
        else:
            await publish_bare(f"{prefix}events", text)
        [first] = await self.take(queue, 1)
        await queue.release("events", [first], error="once more")
        [second] = await self.take(queue, 1)
        assert first.body == second.body == text.encode()
        assert (second.id, second.attempts) == (first.id, 2)

    async def test_exactly_one_member_completes_a_group_or_groups_are_refused(
        self, queue: Queue, connect: Callable[..., Queue]
    ) -> None:
        answers: list[list[bytes] | None] = []

        async def join(member: int) -> None:
            async with connect() as own:
                answers.append(await own._join("g", member, 5, b"\xff%d" % member))

        if not queue._driver.has_groups:
            with pytest.raises(Unsupported):
                await join(0)
            return
        await join(3)
        async with anyio.create_task_group() as tasks:
            for member in (0, 1, 2, 4):
                tasks.start_soon(join, member)
        await join(3)  # as after a crash, when what follows the group may not have been stored
        results = [b"\xff%d" % member for member in range(5)]
        assert [answer for answer in answers if answer] == [results, results]
        await queue._forget("g")
        assert await queue._join("g", 0, 2, b"") is None
