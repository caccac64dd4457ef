"""The settings of one destination, its rate limits, and the waits that it asks for."""

import threading
from itertools import pairwise

import anyio
import pytest

from batchsender import (
    BlockingSender,
    ConfigurationError,
    CustomMessageHandler,
    DestinationError,
    GlobalMessageHandler,
    QueueMessageSender,
    RateLimiter,
    RetryPolicy,
    SenderSettings,
)
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, let_it_run, make_sender, payloads, real_time, until

pytestmark = pytest.mark.anyio


class Timed(FakeHandler):
    """Notes when each call began."""

    def __init__(self, **options):
        super().__init__(**options)
        self.times = []

    async def send_batch(self, messages, channel):
        self.times.append(anyio.current_time())
        return await super().send_batch(messages, channel)


def sender_with(handler, other=None, **options):
    """`handler` has the channels "a" and "b" and the options. `other` has the rest."""
    sender = QueueMessageSender(SenderSettings(shutdown_timeout=0), on_failure=FakeHandler())
    sender.add_message_handler(handler, "a", **options)
    sender.add_message_handler(handler, "b")
    sender.add_message_handler(other or FakeHandler())
    return sender


async def test_a_batch_size_holds_for_its_destination_alone(sink):
    other = FakeHandler()
    async with sender_with(sink, other, requests_per_worker=2000) as sender:
        for channel in "bc":
            sender.enqueue_many(range(2000), channel)
        await sender.wait_for_idle()
    assert (list(map(len, sink.batches)), list(map(len, other.batches))) == ([2000], [500] * 4)


async def test_a_concurrency_cap_is_shared_by_the_destinations_channels(sink):
    sink.delay = 1
    async with sender_with(sink, max_concurrency=2, requests_per_worker=1) as sender:
        watch = Stopwatch()
        for channel in "ab":
            sender.enqueue_many(range(3), channel)
        await sender.wait_for_idle()
        assert watch.seconds == pytest.approx(3)


async def test_the_senders_own_cap_still_holds(sink):
    async with sender_with(sink, max_concurrency=100) as sender:
        assert sender.health().channels["a"].concurrency_limit == 8


async def test_linger_holds_for_its_destination_alone(sink):
    other = FakeHandler()
    async with sender_with(sink, other, linger=5) as sender:
        sender.enqueue(1, "a")
        sender.enqueue(2, "c")
        await anyio.sleep(4.9)
        assert (sink.payloads, other.payloads) == ([], [2])
        await anyio.sleep(0.2)
        assert sink.payloads == [1]


async def test_each_destination_has_its_own_timeout():
    slow, other = FakeHandler(delay=100), FakeHandler(delay=100)
    async with sender_with(slow, other, handler_timeout=120) as sender:
        sender.enqueue(1, "a")
        sender.enqueue(2, "c")
        await anyio.sleep(101)
    assert (slow.payloads, other.payloads) == ([1], [])


async def test_each_destination_has_its_own_retry_policy(sink):
    other = FakeHandler()
    for handler in (sink, other):
        handler.raise_error(times=3)
    async with sender_with(sink, other, retry=RetryPolicy(max_attempts=2)) as sender:
        sender.enqueue(1, "a")
        sender.enqueue(2, "c")
        assert await sender.wait_for_idle(60)
    assert (sink.batches, other.payloads) == ([[1], [1]], [2])


@pytest.mark.parametrize("rate", [0.5, 5])
async def test_calls_are_spaced_by_the_call_rate(rate):
    handler = Timed()
    async with sender_with(handler, max_calls_per_second=rate, requests_per_worker=1) as sender:
        for channel in "ab":
            sender.enqueue_many(range(10), channel)
        await sender.wait_for_idle()
    assert [b - a for a, b in pairwise(handler.times)] == pytest.approx([1 / rate] * 19, abs=1e-4)


async def test_retries_count_toward_the_call_rate():
    handler = Timed()
    handler.raise_error(times=3)
    async with sender_with(handler, max_calls_per_second=1) as sender:
        sender.enqueue_many(range(10), "a")
        assert await sender.wait_for_idle(60)
    assert min(b - a for a, b in pairwise(handler.times)) > 0.999


@pytest.mark.parametrize("rate", [30, 700, 1000])
async def test_no_second_holds_more_than_the_message_rate(rate):
    handler = Timed()
    async with sender_with(handler, max_messages_per_second=rate) as sender:
        sender.enqueue_many(range(rate * 10), "a")
        await sender.wait_for_idle()
    calls = list(zip(handler.times, map(len, handler.batches), strict=True))
    seconds = [sum(n for at, n in calls if start <= at < start + 0.999) for start, _ in calls]
    assert max(seconds) == rate
    assert handler.times[-1] - handler.times[0] < 10


async def test_a_rate_limit_holds_no_slot(sink):
    sender = make_sender(sink, max_concurrency=1, on_failure=FakeHandler(), shutdown_timeout=0)
    sender.add_message_handler(FakeHandler(), "slow", max_messages_per_second=1)
    async with sender:
        sender.enqueue_many(range(100), "slow")
        await let_it_run()
        watch = Stopwatch()
        await sender.send(1, "other")
        assert watch.seconds == 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_concurrency": 0}, "max_concurrency=0"),
        ({"max_calls_per_second": 0}, "max_calls_per_second=0"),
        ({"max_messages_per_second": float("nan")}, "max_messages_per_second=nan"),
        ({"retry": {"max_attempts": 2}}, "RetryPolicy"),
        ({"lingr": 1}, "did you mean linger"),
    ],
)
@pytest.mark.parametrize("kind", [QueueMessageSender, BlockingSender])
def test_a_wrong_option_is_named_and_changes_nothing(sink, kind, options, complaint):
    sender = kind()
    with pytest.raises(ConfigurationError, match=complaint):
        sender.add_message_handler(sink, "a", **options)
    sender.add_message_handler(sink, "a")


def test_one_handler_cannot_have_two_values_for_an_option(sink):
    sender = sender_with(sink, linger=1)
    sender.add_message_handler(sink, "c", linger=1)
    with pytest.raises(ConfigurationError, match="linger=1"):
        sender.add_message_handler(sink, "d", linger=2)


async def test_retry_after_pauses_every_channel_of_the_destination_and_no_other():
    handler, other = Timed(), FakeHandler()
    handler.raise_error(DestinationError("slow down", retry_after=20))
    async with sender_with(handler, other) as sender:
        sender.enqueue(1, "a")
        await let_it_run()
        sender.enqueue(2, "b")
        watch = Stopwatch()
        await sender.send(3, "c")
        assert (watch.seconds, sender.stats().active_workers) == (0, 0)
        assert sender.health().channels["b"].state == "backing_off"
        assert await sender.wait_for_idle(60)
    assert [at - handler.times[0] for at in handler.times] == pytest.approx([0, 20, 20], abs=0.01)


async def test_a_message_that_is_deferred_for_a_time_waits_alone_even_in_a_close():
    times = {}

    async def ship(messages, channel):
        times.update(dict.fromkeys(payloads(messages), watch.seconds))
        return [m.defer("not yet", 7) for m in messages if m.payload == 1 and not m.retry_count]

    watch = Stopwatch()
    async with make_sender(ship) as sender:
        sender.enqueue_many([1, 2], "orders")
        await anyio.sleep(1)
        await sender.send(3, "orders")
    assert times == pytest.approx({1: 7, 2: 0, 3: 1}, abs=0.01)


async def test_postponed_messages_come_again_at_once_and_use_no_attempt():
    batches = []

    async def one_at_a_time(messages, channel):
        batches.append([(message.payload, message.retry_count) for message in messages])
        return [message.postpone() for message in messages[1:]]

    async with make_sender(one_at_a_time, retry=RetryPolicy(max_attempts=1)) as sender:
        watch = Stopwatch()
        sender.enqueue_many(list("cde"), "orders")
        await sender.wait_for_idle()
        assert watch.seconds == 0
    assert batches[-2:] == [[("d", 0), ("e", 0)], [("e", 0)]]
    assert (sender.stats().sent, sender.stats().retried) == (3, 0)


async def test_a_handler_that_postpones_everything_is_not_called_in_a_tight_loop():
    calls = []

    async def not_now(messages, channel):
        calls.append(1)
        return [message.postpone() for message in messages if watch.seconds < 1]

    watch = Stopwatch()
    async with make_sender(not_now) as sender:
        await sender.send(1, "orders")
    assert len(calls) < 25


@pytest.mark.parametrize("seconds", [float("nan"), float("inf"), "3"])
def test_retry_after_must_be_a_number_of_seconds(seconds):
    with pytest.raises(ValueError, match="retry_after"):
        DestinationError("slow down", retry_after=seconds)


async def test_max_age_holds_on_every_channel_of_a_destination_that_is_down(sink, dead_letters):
    sink.raise_error(times=None)
    async with make_sender(sink, on_failure=dead_letters, retry=RetryPolicy(max_age=60)) as sender:
        for number in range(100):
            sender.enqueue(number, f"channel-{number}")
        assert await sender.wait_for_idle(66)
    assert all("FakeHandler is down" in message.last_error for message in dead_letters.messages)


@real_time
async def test_a_blocking_probe_that_hangs_does_not_prolong_an_outage():
    def ship(messages):
        calls.append(1)
        if len(calls) == 3:
            release.wait(60)
        if len(calls) <= 3:
            raise ConnectionError

    calls, release = [], threading.Event()
    retry = RetryPolicy(initial_delay=0.002, max_delay=0.01)
    async with make_sender(GlobalMessageHandler(ship), retry=retry, handler_timeout=0.1) as sender:
        try:
            sender.enqueue_many(range(50), "orders")
            await until(lambda: sender.sent_message_count == 49)
        finally:
            release.set()
    assert sender.sent_message_count == 50


async def test_a_slot_stays_free_for_each_other_destination_up_to_half():
    hung = FakeHandler()
    hung.hang(times=None)
    sender = make_sender(hung, requests_per_worker=1, on_failure=FakeHandler(), shutdown_timeout=0)
    for number in range(6):
        sender.add_message_handler(CustomMessageHandler(len), f"idle-{number}")
    async with sender:
        sender.enqueue_many(range(100), "hooks")
        await anyio.sleep(1)
        assert len(hung.batches) == 4


@pytest.mark.parametrize("verb", ["defer", "throttle", "postpone"])
async def test_a_message_that_is_delayed_for_ever_holds_no_other_back(verb):
    async def handle(messages):
        await anyio.sleep(0.01)
        if 10 < watch.seconds < 11:
            raise DestinationError("a short outage")
        for message in messages:
            if message.payload == "stuck":
                delay[verb](message)

    limiter, watch = RateLimiter(1000), Stopwatch()
    delay = {
        "defer": lambda message: message.defer("over quota", 1),
        "throttle": lambda message: limiter.throttle(message, "a hot shard"),
        "postpone": lambda message: message.postpone(0.1),
    }
    async with sender_with(GlobalMessageHandler(handle)) as sender:
        sender.enqueue("stuck", "a")
        await anyio.sleep(60)
        for number in range(20):
            with anyio.fail_after(0.1):
                await sender.send(number, "a")
            await anyio.sleep(1)
        assert sender.pending_message_count == 1


async def test_a_probe_that_is_postponed_is_not_followed_by_another_at_once():
    async def handle(messages):
        calls.append(len(messages))
        await anyio.sleep(0.005)
        if len(calls) == 1:
            raise ConnectionError
        for message in messages if watch.seconds < 60 else []:
            message.postpone(60 - watch.seconds)

    calls, watch = [], Stopwatch()
    async with sender_with(GlobalMessageHandler(handle), max_concurrency=1) as sender:
        sender.enqueue_many(range(10_000), "a")
        assert await sender.wait_for_idle(70)
    assert len(calls) < 100


async def test_a_message_can_pass_two_limiters():
    async def handle(messages):
        sent.extend(m.payload for m in messages if first.admit(m) and second.admit(m))

    sent, first, second = [], RateLimiter(1000), RateLimiter(1000)
    async with sender_with(GlobalMessageHandler(handle)) as sender:
        sender.enqueue(1, "a")
        assert await sender.wait_for_idle(5)
    assert sent == [1]


async def test_a_rate_limit_remembers_its_calls_when_another_option_is_added():
    handler = Timed()
    async with sender_with(handler, max_calls_per_second=0.1) as sender:
        await sender.send(1, "a")
        sender.add_message_handler(handler, "c", handler_timeout=5)
        await sender.send(2, "c")
    assert handler.times[1] - handler.times[0] == pytest.approx(10)


@real_time
async def test_threads_that_never_return_do_not_stop_their_destination_for_good(sink):
    def send(messages):
        if is_down:
            hung.append(messages)
            release.wait()

    is_down, hung, release = True, [], threading.Event()
    retry = RetryPolicy(initial_delay=0.01, max_delay=0.02)
    sender = sender_with(GlobalMessageHandler(send), sink, handler_timeout=0.05, retry=retry)
    async with sender:
        try:
            with anyio.fail_after(20):
                while not sender.stats().channels.get("a") or not sender.stats().channels["a"].sent:
                    sender.enqueue(0, "a")
                    await sender.send(0, "neighbour")
                    await anyio.sleep(0.02)
                    is_down = len(hung) < 4
        finally:
            release.set()
    assert len(hung) >= 4


@real_time
async def test_threads_that_hold_every_slot_are_logged_and_starve_a_channel_visibly(caplog):
    release = threading.Event()
    handler = GlobalMessageHandler(lambda messages: release.wait() and None)
    async with make_sender(handler, handler_timeout=0.05, max_concurrency=2) as sender:
        try:
            for channel in "abc":
                sender.enqueue(1, channel)
            await until(lambda: "give its client a timeout" in caplog.text)
            await until(lambda: sender.health().channels["c"].is_circuit_open)
            assert sender.health().channels["c"].state == "starved"
        finally:
            release.set()
