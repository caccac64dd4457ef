"""What default settings achieve against destinations that half work. All in virtual time."""

import asyncio
import logging
import random
from functools import partial, wraps
from urllib.error import HTTPError

import pytest

from batchsender import (
    BatchRefused,
    BatchTooLarge,
    DestinationError,
    GlobalMessageHandler,
    QueueMessageSender,
    SenderSettings,
)

from ..support.helpers import make_sender
from ..support.simulated_destination import (
    HANG,
    Link,
    Outage,
    Producer,
    SimulatedDestination,
    p99_delay,
)
from ..support.virtual_time import run_repeatably

HTTP_ERROR = partial(HTTPError, "url", 400, "Bad Request", None, None)
UNSURE = partial(DestinationError, certain=False)


def repeatable(test):
    @wraps(test)
    def run(*args, **kwargs):
        logging.disable(logging.ERROR)
        try:
            run_repeatably(test(*args, **kwargs))
        finally:
            logging.disable(logging.NOTSET)

    return run


def now():
    return asyncio.get_running_loop().time()


def names(count, prefix="channel"):
    return [f"{prefix}-{number}" for number in range(count)]


class Trial:
    """A running sender to one simulated destination."""

    def __init__(self, settings=None, **faults):
        async def on_failure(messages):
            self.given_up += [message.payload for message in messages]

        self.given_up = []
        self.destination = SimulatedDestination(**faults)
        self.sender = make_sender(self.destination, on_failure=on_failure, **settings or {})
        self.producer = Producer(self.sender, seed=1)

    async def __aenter__(self):
        await self.sender.start()
        return self

    async def __aexit__(self, *_):
        await self.sender.aclose(0)

    @property
    def missing(self):
        return [event for event in self.producer.good if event.confirmed_at is None]

    def rate_between(self, start, end):
        calls = self.destination.calls
        return sum(call.delivered for call in calls if start <= call.ended_at < end) / (end - start)


# Bad messages.


@pytest.mark.parametrize("bad_share", [0.001, 0.01, 0.05])
@pytest.mark.parametrize("error", [ValueError, HTTP_ERROR, TimeoutError, UNSURE, "named"])
@repeatable
async def test_bad_messages_in_a_steady_load_hardly_delay_the_good_ones(bad_share, error):
    async with Trial(latency=0.005, on_bad=error) as trial:
        await trial.producer.steady(1000, 3, bad_share=bad_share)
        await asyncio.sleep(2)
        assert trial.missing == trial.given_up == []
        assert p99_delay(trial.producer.good) < 0.5


@pytest.mark.parametrize("channels", [1, 30])
@pytest.mark.parametrize("bad_share", [0.001, 0.01, 0.05])
@repeatable
async def test_a_backlog_with_bad_messages_drains_with_no_further_traffic(bad_share, channels):
    async with Trial(latency=0.005) as trial:
        trial.producer.burst(3000, names(channels), bad_share)
        await asyncio.sleep(30)
        assert trial.missing == trial.given_up == []
        assert p99_delay(trial.producer.good) < 2


@repeatable
async def test_only_the_bad_messages_are_given_up_and_not_before_stuck_after():
    async with Trial() as trial:
        trial.producer.burst(300, bad_share=0.05)
        await trial.producer.steady(2, 295)
        assert trial.given_up == []
        await trial.producer.steady(2, 30)
        assert set(trial.given_up) == {event for event in trial.producer.events if event.is_bad}


@repeatable
async def test_refused_messages_are_given_up_soon_with_no_further_traffic():
    async with Trial(on_bad=BatchRefused) as trial:
        trial.producer.burst(3000, bad_share=0.02)
        assert await trial.sender.wait_for_idle(40)
        assert set(trial.given_up) == {event for event in trial.producer.events if event.is_bad}


@repeatable
async def test_a_long_run_of_bad_messages_does_not_hold_up_the_good_ones_behind_it():
    async with Trial(latency=0.005) as trial:
        trial.producer.burst(1500, bad_share=1)
        await trial.producer.steady(50, 20)
        await asyncio.sleep(5)
        assert trial.missing == trial.given_up == []


@repeatable
async def test_suspects_use_at_most_a_quarter_of_the_slots():
    async with Trial(latency=0.2) as trial:
        trial.producer.burst(100, bad_share=0.5)
        await trial.producer.steady(2, 40)
        assert trial.missing == []
        began_at = now()
        await trial.producer.steady(2, 20)
        retries = [
            c for c in trial.destination.calls if c.started_at > began_at and not c.delivered
        ]
        assert 50 < len(retries) <= 2 * 20 / 0.2 + 2


@repeatable
async def test_a_bad_message_does_not_make_a_quiet_channel_look_down():
    async with Trial() as trial:
        trial.producer.burst(100, bad_share=0.05)
        await asyncio.sleep(100)
        assert trial.sender.pending_message_count > 0
        assert trial.sender.health().is_flowing


def ordered_sender(handle, given_up):
    async def on_failure(messages):
        given_up.extend(message.payload for message in messages)

    sender = QueueMessageSender(SenderSettings(shutdown_timeout=0), on_failure=on_failure)
    sender.add_message_handler(GlobalMessageHandler(handle), ordered=True)
    return sender


@repeatable
async def test_the_search_costs_no_more_on_an_ordered_channel_with_many_keys():
    async def handle(messages):
        calls.append(len(messages))
        await asyncio.sleep(0.02)
        if any(message.payload % 100 == 50 for message in messages):
            raise ValueError("a bad row")

    calls = []
    async with ordered_sender(handle, []) as sender:
        for number in range(5000):
            sender.enqueue(number, "rows", str(number))
        await asyncio.sleep(20)
        assert sender.sent_message_count == 4950
        assert len(calls) < 50 * 20


@repeatable
async def test_an_ordered_channel_whose_keys_are_all_held_back_gets_going_again():
    async def handle(messages):
        if any(message.payload in (10, 101) for message in messages):
            raise ValueError("a bad row")

    given_up = []
    async with ordered_sender(handle, given_up) as sender:
        for number in range(1000):
            sender.enqueue(number, "rows", str(number % 2))
            await asyncio.sleep(1)
            if number == 200:
                assert not sender.health().is_flowing
        assert (given_up, sender.sent_message_count) == ([10, 101], 998)


# Random failures.


@pytest.mark.parametrize("seed", range(8))
@repeatable
async def test_a_destination_that_begins_to_refuse_nearly_all_calls_has_nothing_given_up(seed):
    async with Trial(seed=seed, on_flake=BatchRefused) as trial:
        await trial.producer.steady(0.3, 20)
        trial.destination.flakiness = 0.97
        await trial.producer.steady(0.3, 130)
        await asyncio.sleep(300)
        assert trial.given_up == []


@pytest.mark.parametrize("flakiness", [0.25, 0.6])
@pytest.mark.parametrize("error", [ValueError, DestinationError, BatchRefused, BatchTooLarge])
@repeatable
async def test_random_failures_and_then_an_outage_give_up_no_good_message(flakiness, error):
    outage = Outage(330, 630, error)
    async with Trial(flakiness=flakiness, on_flake=error, outages=[outage]) as trial:
        await trial.producer.steady(3, 700, bad_share=0.005)
        await asyncio.sleep(60)
        assert trial.missing == []
        assert all(event.is_bad for event in trial.given_up)


@pytest.mark.parametrize("error", [ConnectionError, BatchTooLarge])
@repeatable
async def test_random_failures_do_not_break_batches_up(error):
    async with Trial(flakiness=0.6, on_flake=error) as trial:
        trial.producer.burst(50_000)
        assert await trial.sender.wait_for_idle(60)
        # Whole batches alone would need 250 calls, and single messages 125,000.
        assert len(trial.destination.calls) < 3000


# Outages.


@pytest.mark.parametrize("channels", [1, 40])
@pytest.mark.parametrize("error", [ValueError, DestinationError, BatchRefused, HANG])
@repeatable
async def test_an_outage_is_probed_gently_and_caught_up_in_full_batches(error, channels):
    async with Trial(outages=[Outage(1, 601, error)]) as trial:
        for _ in range(601):
            trial.producer.burst(channels * 2 + 10, names(channels))
            await asyncio.sleep(1)
        assert await trial.sender.wait_for_idle(40)
        calls = trial.destination.calls
        assert sum(1 <= call.started_at < 601 for call in calls) < 450
        fewest = len(trial.producer.events) / 500
        assert sum(call.started_at >= 601 for call in calls) < fewest + 3 * channels + 10
        assert trial.given_up == []


@repeatable
async def test_channels_that_always_fail_do_not_delay_a_quiet_one_that_works():
    broken = names(40)
    async with Trial(outages=[Outage(0, 999, DestinationError, frozenset(broken))]) as trial:
        quiet = Producer(trial.sender)
        noise = asyncio.create_task(trial.producer.steady(20, 300, channels=broken))
        await asyncio.sleep(200)
        await quiet.steady(0.1, 100, channels=names(3, "quiet"))
        await noise
        assert quiet.events and max(e.confirmed_at - e.enqueued_at for e in quiet.events) < 0.1


# Slow destinations.


@pytest.mark.parametrize(("count", "seconds"), [(400, 0.1), (4000, 0.1), (500, 1)])
@repeatable
async def test_a_batch_that_takes_too_long_is_cut_until_it_fits(count, seconds):
    async with Trial(per_message=seconds) as trial:
        trial.producer.burst(count)
        assert await trial.sender.wait_for_idle(count * seconds + 100)
        assert sum(event.copies for event in trial.producer.events) < 2 * count


@pytest.mark.parametrize(
    ("count", "per_second", "channels"),
    [(6000, 50, 1), (1000, 5, 1), (30, 0.1, 1), (200, 0.2, 40), (200, 0.1, 40)],
)
@repeatable
async def test_a_narrow_link_is_at_least_half_used(count, per_second, channels):
    async with Trial(link=Link(per_second)) as trial:
        trial.producer.burst(count, names(channels))
        assert await trial.sender.wait_for_idle(2 * count / per_second)
        assert trial.given_up == []


@repeatable
async def test_batches_grow_again_when_the_destination_is_quick_again():
    async with Trial(per_message=0.5) as trial:
        trial.producer.burst(500)
        await trial.sender.wait_for_idle()
        assert trial.sender.health().channels["events"].batch_size_limit < 60
        trial.destination.heal()
        await asyncio.sleep(120)
        trial.producer.burst(500)
        await trial.sender.wait_for_idle()
        assert trial.sender.health().channels["events"].batch_size_limit == 500


@repeatable
async def test_a_size_that_is_refused_is_remembered():
    async with Trial(largest_batch=100) as trial:
        trial.producer.burst(20_000)
        assert await trial.sender.wait_for_idle(10)
        assert sum(call.count > 100 for call in trial.destination.calls) < 60


# Hangs.


@repeatable
async def test_a_destination_that_hangs_on_hundreds_of_channels_delays_no_other():
    async with Trial(outages=[Outage(0, 999, HANG)]) as trial:
        trial.sender.add_message_handler(SimulatedDestination(), "orders")
        orders = Producer(trial.sender)
        await asyncio.gather(
            trial.producer.steady(50, 100, channels=names(300)),
            orders.steady(20, 100, channels=["orders"]),
        )
        await asyncio.sleep(1)
        assert p99_delay(orders.events) < 0.1


@repeatable
async def test_the_other_channels_flow_once_each_hung_one_has_failed_once():
    hung = names(20)
    async with Trial(outages=[Outage(0, 999, HANG, frozenset(hung))]) as trial:
        healthy = Producer(trial.sender)
        await asyncio.gather(
            trial.producer.steady(20, 300, channels=hung),
            healthy.steady(10, 300, channels=names(3, "healthy")),
        )
        await asyncio.sleep(1)
        first_failures = {c.channel: c.ended_at for c in reversed(trial.destination.calls)}
        all_failed_at = max(first_failures[name] for name in hung)
        assert all_failed_at < 130
        assert p99_delay([e for e in healthy.events if e.enqueued_at > all_failed_at]) < 0.1


@repeatable
async def test_a_destination_that_hangs_leaves_a_busy_one_half_of_the_slots():
    async with Trial(latency=0.1) as trial:
        hung = SimulatedDestination(outages=[Outage(0, 9999, HANG)])
        for channel in names(50, "hung"):
            trial.sender.add_message_handler(hung, channel)
        await asyncio.gather(
            Producer(trial.sender).steady(50, 100, channels=names(50, "hung")),
            trial.producer.steady(20, 100, channels=names(10)),
        )
        await asyncio.sleep(1)
        assert p99_delay(trial.producer.events) < 0.5


@repeatable
async def test_calls_that_hang_at_random_do_not_shrink_the_batches():
    async def handle(messages):
        await asyncio.sleep(1000 if chance.random() < 0.01 else 0.1)

    chance, most_pending = random.Random(1), 0
    async with make_sender(GlobalMessageHandler(handle)) as sender:
        for _ in range(2000):
            for channel in names(8):
                sender.enqueue_many([b"x"] * 100, channel)
            await asyncio.sleep(0.5)
            most_pending = max(most_pending, sender.stats().pending)
        await sender.wait_for_idle(1000)
    assert most_pending < 48_000  # That is the load of one handler_timeout.


# Concurrency.


@pytest.mark.parametrize("noise", [0, 0.5])
@pytest.mark.parametrize("knee", [2, 3])
@repeatable
async def test_concurrency_falls_to_what_a_thrashing_destination_can_take(knee, noise):
    async with Trial({"requests_per_worker": 2}, latency=0.05, knee=knee, noise=noise) as trial:
        capacity = knee * 2 / 0.05
        await trial.producer.steady(capacity, 30)
        assert trial.rate_between(20, 30) >= 0.9 * capacity


@pytest.mark.parametrize("noise", [0, 0.9])
@repeatable
async def test_concurrency_rises_to_a_high_cap_for_a_destination_that_is_far_away(noise):
    settings = {"max_concurrency": 64, "requests_per_worker": 2}
    async with Trial(settings, latency=0.2, noise=noise) as trial:
        trial.producer.burst(20_000)
        await asyncio.sleep(20)
        assert trial.rate_between(0, 20) >= 0.85 * 64 * 2 / 0.2


@repeatable
async def test_concurrency_follows_a_destination_that_changes():
    async with Trial({"requests_per_worker": 1}, latency=0.05) as trial:
        trial.producer.burst(30_000)
        await asyncio.sleep(10)
        trial.destination.knee = 2
        await asyncio.sleep(40)
        assert trial.rate_between(40, 50) >= 0.9 * 2 / 0.05
        trial.destination.heal()
        await asyncio.sleep(30)
        assert trial.rate_between(70, 80) >= 0.9 * 8 / 0.05
