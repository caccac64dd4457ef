"""`delay` and `ttl` as moments."""

import time
from datetime import UTC, datetime, timedelta, timezone

import anyio
import pytest

from batchsender import InvalidMessage
from batchsender.queues import delivery, open_queue

from ..support.helpers import make_sender
from ..support.virtual_time import unix_time_following_the_loop

pytestmark = pytest.mark.anyio


@pytest.fixture
async def queue(monkeypatch):
    with unix_time_following_the_loop(monkeypatch):
        async with open_queue("memory://") as queue:
            yield queue


def after(seconds):
    return datetime.fromtimestamp(time.time() + seconds, timezone(timedelta(hours=-7)))


async def test_a_message_is_held_back_until_the_moment(queue):
    await queue.publish([1], "a", delay=after(60))
    await anyio.sleep(59)
    assert await queue.lease("a") == []
    await anyio.sleep(2)
    assert len(await queue.lease("a")) == 1


async def test_waiting_before_or_after_the_enqueue_shifts_neither_moment(queue):
    due, expiry = after(100), after(200)
    headers = delivery(delay=due, ttl=expiry)
    await anyio.sleep(10)
    async with make_sender(queue, linger=30) as sender:
        sender.enqueue(1, "a", headers=headers)
        await anyio.sleep(40)
    [stored] = await queue.peek("a")
    expected = pytest.approx([due.timestamp(), expiry.timestamp()], abs=0.01, rel=0)
    assert [stored.due_at, stored.expires_at] == expected


@pytest.mark.parametrize("past", [datetime(2001, 1, 1, tzinfo=UTC), datetime(1, 1, 1, tzinfo=UTC)])
async def test_a_past_delay_means_now_and_a_past_ttl_has_run_out(queue, past):
    await queue.publish(["due"], "a", delay=past)
    await queue.publish(["expired"], "a", ttl=past)
    assert time.time() - await queue.waiting_since("a") < 1
    assert [each.payload for each in await queue.lease("a", 2)] == ["due"]
    assert [each.payload for each in await queue.peek("a", "failed")] == ["expired"]


async def test_an_option_replaces_the_same_one_in_the_headers(queue):
    await queue.publish([1], "a", headers=delivery(delay=500), delay=after(-1))
    assert len(await queue.lease("a")) == 1


async def test_a_release_can_wait_for_a_moment(queue):
    await queue.publish([1], "a")
    await queue.release("a", await queue.lease("a"), delay=after(60))
    await anyio.sleep(59)
    assert await queue.lease("a") == []
    await anyio.sleep(2)
    assert len(await queue.lease("a")) == 1


@pytest.mark.parametrize("option", ["delay", "ttl"])
def test_a_datetime_with_no_zone_or_too_far_ahead_is_refused(option):
    with pytest.raises(InvalidMessage, match=rf"{option}=.* has no time zone.*astimezone"):
        delivery(**{option: datetime(2030, 1, 1)})
    with pytest.raises(InvalidMessage, match="up to 10 years"):
        delivery(**{option: datetime.max.replace(tzinfo=UTC)})


def test_an_expiry_before_the_due_moment_is_refused():
    for ttl in (30, after(30)):
        with pytest.raises(InvalidMessage, match="expire before it is due"):
            delivery(delay=after(60), ttl=ttl)
