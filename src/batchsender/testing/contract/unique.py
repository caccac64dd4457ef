"""`put_once`: unique keys, and a mark that changes together with a write."""

from typing import Any

import anyio
import pytest

from ..._core.message import Message, new_id
from ...queues import Queue, Unsupported, delivery
from ...queues.driver import MarkChange
from ...queues.unique import KEY_START
from .base import Base


def _message(queue: Queue, key: str | None, channel: str = "events", **options: Any) -> Message:
    unique_key = key and KEY_START + queue.prefix + key
    [message] = queue._wrap(["job"], channel, unique_key, delivery(**options))
    message._id = new_id()
    return message


async def _put(queue: Queue, message: Message) -> str:
    [holder] = await queue._put_once(message.channel, [message]) or []
    return holder


async def _is_free(queue: Queue, key: str) -> bool:
    """If it is, this takes it, from another channel."""
    message = _message(queue, key, "other")
    return await _put(queue, message) == message.id


async def _refuses(queue: Queue) -> bool:
    """A driver that lacks `put_once` must say so."""
    if not queue._driver.has_put_once:
        with pytest.raises(Unsupported, match="atomically"):
            await _put(queue, _message(queue, "a"))
    return not queue._driver.has_put_once


class UniqueTests(Base):
    async def test_a_key_is_held_until_its_message_is_acknowledged(self, queue: Queue) -> None:
        if await _refuses(queue):
            return
        first = await _put(queue, _message(queue, "a"))
        assert await _put(queue, _message(queue, "a", "other")) == first
        leased = await self.take(queue, 1)
        assert await _put(queue, _message(queue, "a")) == first
        await queue.release("events", leased, delay=60)
        assert await _put(queue, _message(queue, "a")) == first
        await self.has_length(queue, 1, 0, 0)

        second = await _put(queue, _message(queue, "b"))
        await queue.acknowledge("events", await self.take(queue, 1))
        assert second != first
        assert await _is_free(queue, "b")

    async def test_a_key_is_free_once_its_message_has_failed_or_is_deleted(
        self, queue: Queue
    ) -> None:
        if await _refuses(queue):
            return
        await _put(queue, _message(queue, "failed"))
        await queue.set_aside("events", await self.take(queue, 1))
        await queue.delete("events", "pending", await _put(queue, _message(queue, "deleted")))
        await queue.publish(["this may get the number of the deleted one"], "events")
        assert await _is_free(queue, "failed")
        assert await _is_free(queue, "deleted")

    async def test_expiry_frees_a_key_unless_its_message_is_in_progress(self, queue: Queue) -> None:
        if await _refuses(queue):
            return
        await _put(queue, _message(queue, "running", ttl=0.01))
        assert await queue._take(f"{queue.prefix}events", 1, 60, None)  # even if it has expired
        await _put(queue, _message(queue, "waiting", ttl=0.01))
        await anyio.sleep(0.02)
        assert await _is_free(queue, "waiting")
        assert not await _is_free(queue, "running")

    async def test_a_retried_message_holds_its_key_again(self, queue: Queue) -> None:
        if await _refuses(queue):
            return
        first = await _put(queue, _message(queue, "a", ttl=0.01))
        await anyio.sleep(0.02)
        assert await queue.lease("events") == []
        await _sweep(queue, age=0)
        assert await queue.retry("events") == [first]
        assert await _put(queue, _message(queue, "a")) == first

    async def test_a_repeated_write_stores_nothing_even_after_the_work_is_done(
        self, queue: Queue
    ) -> None:
        if await _refuses(queue):
            return
        message = _message(queue, "a")
        await _put(queue, message)
        await queue.acknowledge("events", await self.take(queue, 1))
        await _sweep(queue, age=60)
        assert await _put(queue, message) == message.id
        await self.has_length(queue, 0, 0, 0)

    async def test_a_sweep_removes_only_the_keys_of_messages_that_are_gone(
        self, queue: Queue
    ) -> None:
        if await _refuses(queue):
            return
        await _sweep(queue, age=0)
        await _put(queue, _message(queue, "done"))
        await queue.acknowledge("events", await self.take(queue, 1))
        await _put(queue, _message(queue, "waiting"))
        assert [await _sweep(queue, age=0), await _sweep(queue, age=0)] == [1, 0]
        assert not await _is_free(queue, "waiting")

    async def test_writers_that_race_agree_on_one_message_for_each_key(self, queue: Queue) -> None:
        if await _refuses(queue):
            return
        answers: list[dict[str, str]] = []

        async def write(keys: str) -> None:
            ids = await queue._put_once("events", [_message(queue, key) for key in keys])
            answers.append(dict(zip(keys, ids or [], strict=True)))

        for _ in ("new keys", "keys that are free again"):
            answers.clear()
            async with anyio.create_task_group() as tasks:
                for keys in ("aba", "ba", "ab", "bba"):
                    tasks.start_soon(write, keys)
            await self.has_length(queue, 2, 0, 0)
            leased = await self.take(queue, 2)
            assert answers == [answers[0]] * 4
            assert {each.id for each in leased} == set(answers[0].values())
            await queue.acknowledge("events", leased)

    async def test_only_the_writer_that_changes_a_mark_stores_its_message(
        self, queue: Queue
    ) -> None:
        if await _refuses(queue):
            return
        name, winners = f"{queue.prefix}tick", list[str]()

        async def write(old: str | None, new: str) -> None:
            if await queue._put_once("events", [_message(queue, None)], MarkChange(name, old, new)):
                winners.append(new)

        for round_ in (1, 2):
            old = await queue._get_mark(name)
            async with anyio.create_task_group() as tasks:
                for writer in range(3):
                    tasks.start_soon(write, old, f"{round_} {writer}")
            assert (len(winners), await queue._get_mark(name)) == (round_, winners[-1])
            await self.has_length(queue, round_, 0, 0)


async def _sweep(queue: Queue, age: float) -> int:
    cursor, removed = await queue._sweep_keys("", age)
    while cursor:
        cursor, more = await queue._sweep_keys(cursor, age)
        removed += more
    return removed
