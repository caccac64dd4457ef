from datetime import UTC, datetime, timedelta

import anyio
import pytest

from batchsender import RetryPolicy
from batchsender.testing import FakeHandler

from ..support.helpers import let_it_run, make_sender

pytestmark = pytest.mark.anyio


def of(sender, channel="events"):
    return sender.health().channels[channel]


async def test_only_a_running_sender_is_flowing(sink):
    sender = make_sender(sink)
    readings = [sender.health().is_flowing]
    async with sender:
        await sender.send("a", "events")
        readings.append(sender.health().is_flowing)
        assert abs(of(sender).since - datetime.now(UTC)) < timedelta(minutes=1)
    assert [*readings, sender.health().is_flowing] == [False, True, False]


async def test_an_outage_shows_with_its_beginning_and_its_error_and_then_its_end(sink):
    async with make_sender(sink) as sender:
        await sender.send("a", "events")
        born = of(sender).since
        await anyio.sleep(100)
        sink.raise_error(ConnectionError("no route"), times=None)
        sender.enqueue("b", "events")
        await anyio.sleep(50)
        during = of(sender)
        assert (during.state, during.last_error) == ("backing_off", "ConnectionError: no route")
        assert (during.since - born).total_seconds() == pytest.approx(100, abs=1)
        assert not sender.health().is_flowing

        sink.recover()
        await sender.wait_for_idle()
        after = of(sender)
        assert (after.state, after.last_error) == ("flowing", during.last_error)
        assert 50 <= (after.since - during.since).total_seconds() <= 56


async def test_a_channel_whose_call_hangs_is_blocked_and_its_neighbour_is_not(sink):
    async with make_sender(sink, handler_timeout=30) as sender:
        sink.hang()
        sender.enqueue("a", "events")
        await anyio.sleep(9)
        assert of(sender).state == "flowing"
        await sender.send("b", "other")
        await anyio.sleep(2)
        assert (of(sender).state, of(sender, "other").state) == ("blocked", "flowing")
        assert "has not answered for 11 s" in of(sender).last_error
        sink.recover()


async def test_a_handler_can_say_why_it_is_blocked():
    class Blocked(FakeHandler):
        def why_blocked(self):
            return "low on memory"

    async with make_sender(Blocked(delay=1)) as sender:
        sender.enqueue("a", "events")
        await let_it_run()
        assert (of(sender).state, of(sender).last_error) == ("blocked", "low on memory")


async def test_a_channel_with_nothing_left_to_retry_does_not_keep_traffic_away(sink):

    sink.raise_error(times=None)
    async with make_sender(sink, retry=RetryPolicy(max_attempts=2)) as sender:
        sender.enqueue("a", "events")
        await sender.wait_for_idle()
        assert sender.health().is_flowing


async def test_an_open_circuit_shows_on_every_waiting_channel_of_its_destination(sink):
    sink.raise_error(ConnectionError("no route"), times=None)
    async with make_sender(sink) as sender:
        for number in range(50):
            sender.enqueue("a", f"channel-{number}")
        await anyio.sleep(1)
        readings = {
            (c.state, c.is_circuit_open, c.last_error) for c in sender.health().channels.values()
        }
        assert readings == {("backing_off", True, "ConnectionError: no route")}
        assert sender.stats().series["channel-49"].open_circuits == 1
        sink.recover()
        await sender.wait_for_idle()
        assert not of(sender, "channel-49").is_circuit_open


async def test_a_channel_that_gets_no_slot_is_starved(sink):
    async with make_sender(sink, max_concurrency=1) as sender:
        sink.hang()
        sender.enqueue("a", "hog")
        await let_it_run()
        sender.enqueue("b", "events")
        await anyio.sleep(9)
        assert of(sender).state == "flowing"
        await anyio.sleep(2)
        assert of(sender).state == "starved"
        assert "waited 11 s" in of(sender).last_error
        assert sender.stats().series["events"].starved_channels == 1
        sink.recover()


class Locked(FakeHandler):
    is_locked = True

    async def open(self):
        if self.is_locked:
            raise PermissionError("wrong password")


async def test_a_handler_that_cannot_open_shows_with_no_traffic_and_recovers_with_none():
    handler = Locked()
    async with make_sender(FakeHandler()) as sender:
        sender.add_message_handler(handler, "events")
        await anyio.sleep(60)
        assert (of(sender).state, sender.health().is_flowing) == ("backing_off", False)
        assert "wrong password" in of(sender).last_error
        assert sender.stats().series["events"].has_open_error
        handler.is_locked = False
        await anyio.sleep(6)
        assert sender.health().is_flowing


async def test_a_default_handler_that_cannot_open_shows_before_it_has_a_channel():
    async with make_sender(Locked()) as sender:
        await let_it_run()
        assert "wrong password" in sender.health().open_error
        assert sender.stats().series["_other"].has_open_error


async def test_the_limits_in_force_show(sink):
    async with make_sender(sink, max_concurrency=3) as sender:
        sink.hang()
        sender.enqueue_many(range(300), "events")
        await anyio.sleep(31)
        series = sender.stats().series["events"]
        assert (of(sender).concurrency_limit, of(sender).batch_size_limit) == (3, 100)
        assert (series.concurrency_limit, series.batch_size_limit) == (3, 100)


async def test_a_channel_that_delivers_around_a_bad_message_keeps_flowing(sink):
    sink.fail("bad", times=None)
    async with make_sender(sink) as sender:
        sender.enqueue_many(["good", "bad"], "events")
        states = set()
        for _ in range(100):
            await sender.send("good", "events")
            await anyio.sleep(0.3)
            states.add(of(sender).state)
        sink.recover()
    assert states == {"flowing"}
