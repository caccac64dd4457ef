"""What SQS and Azure promise beyond the contract. A subclass has a `driver` and an `account`."""

import time

import anyio
import anyio.to_thread
import pytest

from batchsender import InvalidMessage
from batchsender.queues import Unsupported, Worker, WorkerSettings
from batchsender.queues.drivers.cloud import search
from batchsender.testing import QueueContract

FORMAT_1 = (
    '{"batchsender":1,"id":"old","content_type":"application/json","key":"k",'
    '"headers":{"h":1},"attempts":3,"last_error":"no good","text":"{\\"a\\":1}"}'
)

CLOUD_LACKS = frozenset(
    {
        "peek in_progress",
        "priority",
        "order",
        "glance",
        "delete pending",
        "late acknowledgements",
        "exact byte limit",
    }
)


class CloudContract(QueueContract):
    moment = 1  # both count in whole seconds

    @pytest.fixture
    def publish_bare(self, account):
        return lambda name, text: anyio.to_thread.run_sync(account.send, name, text)

    async def test_a_strangers_queue_is_no_channel(self, queue, account, prefix, sink):
        for name in ("theirs", "theirs-failed"):
            account.send(prefix + name, "not ours")
        assert (await queue.retry("theirs"), await queue.purge_failed("theirs")) == ([], 0)
        assert (await queue.length("theirs")).pending == 1
        await queue.publish(["ours"], "events")
        worker = Worker(queue, WorkerSettings(max_idle=0.2))
        worker.add_message_handler(sink)
        await worker.run()
        assert (await queue.channels(), sink.payloads) == (["events"], ["ours"])
        assert account.texts(f"{prefix}theirs") == ["not ours"]

    async def test_looking_makes_no_queue(self, queue, account, prefix):
        await self.has_length(queue, 0, 0, 0)
        assert (await queue.retry("events", ["a"]), await queue.restart_mark()) == ([], None)
        assert (await queue.peek("events", "failed"), await queue.waiting_since("events")) == (
            [],
            None,
        )
        assert await queue.find("events", "failed", "a") is None
        assert await queue.delete("events", "failed", "a") == 0
        assert [name for name in account.names() if prefix in name] == []

    async def test_the_first_layout_opens_whole(self, queue, account, prefix):
        account.send(f"{prefix}events", FORMAT_1)
        account.send(f"batchsender-failed-{prefix}events", FORMAT_1.replace("old", "dead"))
        assert await queue.channels() == ["events"]
        [each] = await self.take(queue, 1)
        assert (each.id, each.payload, each.key, each.headers) == ("old", {"a": 1}, "k", {"h": 1})
        assert (each.attempts, each.last_error) == (4, "no good")
        assert await queue.retry("events") == ["dead"]

    async def test_a_bare_message_too_large_to_wrap_counts_its_attempts_and_stays_whole(
        self, queue, account, prefix
    ):
        text = "x" * self.driver.max_envelope_bytes
        account.send(f"{prefix}events", text)
        for attempt in (1, 2, 3):
            [each] = await self.take(queue, 1)
            assert each.attempts == attempt
            assert each.deaths <= 1
            await queue.release("events", [each], error="no good")
        await queue.set_aside("events", await self.take(queue, 1), error="no good")
        await self.has_length(queue, 0, 0, 1)
        assert len(await queue.retry("events")) == 1
        [each] = await self.take(queue, 1)
        assert (each.payload == text, each.attempts) == (True, 1)

    async def test_a_batch_may_pass_what_one_request_holds(self, queue):
        payloads = [
            *range(40),
            *(letter * (self.driver.max_envelope_bytes // 2) for letter in "abc"),
        ]
        await queue.publish(payloads, "events")
        self.assert_same(await queue.lease("events", 100), payloads)

    async def test_settling_twice_makes_no_duplicate(self, queue):
        await queue.publish(range(2), "events")
        again, failed = await self.take(queue, 2)
        for _ in range(2):
            await queue.release("events", [again])
            await queue.set_aside("events", [failed])
        await self.has_length(queue, 1, 0, 1)

    async def test_a_delay_longer_than_the_services_is_kept_in_stages(self, queue, monkeypatch):
        monkeypatch.setattr(self.driver, "longest_delay", 1)
        await queue.publish(["a"], "events")
        leased, began = await self.take(queue, 1), time.time()
        await queue.release("events", leased, delay=1.6)
        [each] = await self.take(queue, 1)
        assert time.time() - began >= 1.59
        assert each.attempts == 2

    async def test_a_search_for_an_id_is_bounded_and_puts_everything_back(self, queue, monkeypatch):
        monkeypatch.setattr(search, "MOST_SEARCHED", 3)
        ids = await self.fail(queue, 5)
        with pytest.raises(Unsupported, match="1 were found and retried; retry without ids"):
            await queue.retry("events", [ids[0], "no such id"])
        for command in (queue.find, queue.delete):
            with pytest.raises(Unsupported, match="too many failed messages"):
                await command("events", "failed", "no such id")
        assert sorted(await queue.retry("events")) == sorted(ids[1:])

    @pytest.mark.parametrize("by_id", [True, False])
    async def test_a_retry_waits_for_what_another_command_has_hidden(
        self, queue, account, prefix, by_id
    ):
        ids = await self.fail(queue, 2)
        show = account.hide_one(f"batchsender-failed-{prefix}events")

        async def show_soon():
            await anyio.sleep(0.2)
            # The server may be waiting for the rest of a request from this very loop.
            await anyio.to_thread.run_sync(show)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(show_soon)
            assert sorted(await queue.retry("events", ids if by_id else None)) == sorted(ids)

    async def test_a_listed_channel_whose_own_queue_is_missing_gets_one(
        self, queue, account, prefix
    ):
        account.send(f"batchsender-failed-{prefix}events", FORMAT_1)
        assert await queue.channels() == ["events"]
        assert await queue.lease("events") == []
        assert f"{prefix}events" in account.names()

    @pytest.mark.parametrize("name", ["{}events", "batchsender-failed-{}events"])
    async def test_a_deleted_queue_is_made_again(self, queue, account, prefix, name):
        await queue.publish(["a"], "events")
        leased = await self.take(queue, 1)
        account.delete(name.format(prefix))
        is_companion = name.startswith("batchsender")

        def use():
            return queue.set_aside("events", leased) if is_companion else queue.lease("events")

        with pytest.raises(OSError, match=r"does not exist"):
            await use()
        await use()
        assert name.format(prefix) in account.names()
        await self.has_length(queue, 0, 0, int(is_companion))

    async def test_a_companions_name_is_no_channel(self, connect):
        with pytest.raises(InvalidMessage, match="are taken"):
            await connect(prefix="").publish(["a"], "batchsender-failed-events")

    async def test_a_lease_longer_than_the_services_is_refused(self, queue):
        with pytest.raises(Unsupported, match="ask for less"):
            await queue.lease("events", seconds=8 * 86400)
