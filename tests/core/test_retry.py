import logging
from itertools import pairwise

import anyio
import pytest

from batchsender import DestinationError, RetryPolicy
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, let_it_run, make_sender, payloads

pytestmark = pytest.mark.anyio


class Allergic(FakeHandler):
    """Raises for any batch that holds a bad payload."""

    def __init__(self, *bad, error=ValueError):
        super().__init__()
        self.bad, self.error = set(bad), error

    async def send_batch(self, messages, channel):
        if self.bad & set(payloads(messages)):
            self.batches.append(payloads(messages))
            raise self.error("bad message")
        return await super().send_batch(messages, channel)


async def trickle(sender, seconds, every=1):
    for _ in range(int(seconds / every)):
        sender.enqueue("fresh", "orders")
        await anyio.sleep(every)


async def test_only_the_returned_messages_are_sent_again(sink):
    sink.fail("b")
    async with make_sender(sink) as sender:
        sender.enqueue_many(["a", "b", "c"], "orders")
    assert sink.batches == [["a", "b", "c"], ["b"]]
    assert (sender.stats().sent, sender.stats().retried) == (3, 1)


async def test_failures_are_matched_by_identity():
    batches = []

    async def fail_the_second(messages, channel):
        batches.append(messages)
        return messages[1:2] * 2

    async with make_sender(fail_the_second) as sender:
        sender.enqueue_many(["same"] * 3, "orders")
    assert len(batches) == 2
    assert batches[1][0] is batches[0][1]
    assert sender.stats().sent == 3


async def test_raising_retries_the_batch_and_says_why_in_short(sink):
    sink.raise_error(OSError("x" * 10_000), times=2)
    async with make_sender(sink) as sender:
        sender.enqueue(1, "orders")
    assert sink.batches == [[1]] * 3
    assert sink.messages[0].retry_count == 2
    assert sink.messages[0].last_error == "OSError: " + "x" * 491


async def test_a_hung_call_is_cancelled_and_its_batch_retried(sink):
    sink.hang()
    async with make_sender(sink, handler_timeout=0.2, max_concurrency=1) as sender:
        watch = Stopwatch()
        await sender.send("a", "orders")
        assert 0.25 <= watch.seconds <= 0.3
    assert sink.batches == [["a"], ["a"]]


async def test_waits_double_up_to_the_limit_each_half_to_all_of_its_step():
    times = []

    async def failing(messages, channel):
        times.append(anyio.current_time())
        return messages if len(times) <= 10 else []

    async with make_sender(failing) as sender:
        await sender.send(1, "orders")
    steps = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 5, 5]
    shares = [(b - a) / step for (a, b), step in zip(pairwise(times), steps, strict=True)]
    assert all(0.499 <= share <= 1.001 for share in shares)
    assert len({round(share, 3) for share in shares}) > 1


async def test_backoff_holds_no_slot(sink):
    sink.fail("a", times=None)
    async with make_sender(sink, max_concurrency=1) as sender:
        sender.enqueue("a", "orders")
        await anyio.sleep(20)
        watch = Stopwatch()
        await sender.send("b", "clicks")
        assert watch.seconds == 0
        sink.recover()


@pytest.mark.parametrize("error", [ConnectionError(), RuntimeError()], ids=repr)
@pytest.mark.parametrize("traffic_during", [0, 3600])
async def test_an_outage_of_any_length_loses_nothing(sink, error, traffic_during):
    async with make_sender(sink) as sender:
        await trickle(sender, 5)
        sink.raise_error(error, times=None)
        sender.enqueue_many(range(1200), "orders")
        await trickle(sender, traffic_during, every=20)
        await anyio.sleep(3600 - traffic_during)
        sink.recover()
        sink.fail(*range(0, 1200, 100), times=2)  # a rough recovery is no reason to give up
        await trickle(sender, 5)
        assert await sender.wait_for_idle(30)
    assert sender.stats().failed == 0
    assert len(sink.messages) == sender.stats().enqueued


@pytest.mark.parametrize("error", [DestinationError("throttled"), RuntimeError("denied")], ids=repr)
@pytest.mark.parametrize("waiting", [500, 50_000])
async def test_there_is_no_retry_storm(sink, caplog, error, waiting):
    sink.raise_error(error, times=None)
    async with make_sender(sink) as sender:
        sender.enqueue_many(range(waiting), "orders")
        await anyio.sleep(3)
        assert len(sink.batches) <= 30
        sink.recover()
        assert await sender.wait_for_idle(10)
    assert sorted(sink.payloads) == list(range(waiting))
    assert len(caplog.records) == 2


async def test_a_channel_that_is_down_probes_with_one_call_at_a_time(sink):
    sink.delay = 1
    sink.raise_error(times=None)
    async with make_sender(sink, requests_per_worker=1) as sender:
        sender.enqueue_many(range(100), "orders")
        await anyio.sleep(3)
        workers = set()
        for _ in range(200):
            workers.add(sender.stats().active_workers)
            await anyio.sleep(0.25)
        assert workers == {0, 1}
        sink.recover()
        await sender.wait_for_idle()


async def test_one_bad_message_holds_back_no_others_and_is_given_up(dead_letters):
    handler = Allergic(37)
    async with make_sender(handler, on_failure=dead_letters) as sender:
        sender.enqueue_many(range(100), "orders")
        await anyio.sleep(10)
        assert sorted(handler.payloads) == [number for number in range(100) if number != 37]
        for _ in range(280):
            watch = Stopwatch()
            await sender.send("later", "orders")
            assert watch.seconds == 0
            await anyio.sleep(1)
        assert dead_letters.messages == []
        await trickle(sender, 35)
        assert dead_letters.payloads == [37]
    assert "ValueError: bad message" in dead_letters.messages[0].last_error


async def test_several_bad_messages_are_all_found(dead_letters):
    handler = Allergic(3, 37, 38, 70, 99)
    retry = RetryPolicy(stuck_after=30)
    async with make_sender(handler, on_failure=dead_letters, retry=retry) as sender:
        sender.enqueue_many(range(100), "orders")
        await trickle(sender, 60)
        assert set(dead_letters.payloads) == handler.bad
    assert sender.stats().failed == 5


async def test_stuck_messages_do_not_delay_a_fresh_one_after_a_quiet_spell(sink):
    sink.fail("x", "y", times=None)
    async with make_sender(sink) as sender:
        for stuck in "xy":
            sender.enqueue(stuck, "orders")
            await anyio.sleep(60)
        watch = Stopwatch()
        await sender.send("fresh", "orders")
        assert watch.seconds == 0
        sink.recover()


async def test_a_message_that_makes_its_batch_time_out_takes_no_other_with_it(dead_letters):
    handler = Allergic(7, error=TimeoutError)
    retry = RetryPolicy(stuck_after=20)
    async with make_sender(handler, on_failure=dead_letters, retry=retry) as sender:
        sender.enqueue_many(range(20), "orders")
        await anyio.sleep(1)
        await trickle(sender, 60)
        assert dead_letters.payloads == [7]
    assert sender.stats().failed == 1


async def test_the_destinations_trouble_never_counts_against_a_message():
    async def throttle(messages, channel):
        is_over = watch.seconds > 1000
        return [m.defer("throttled") for m in messages if m.payload == "hot" and not is_over]

    watch = Stopwatch()
    async with make_sender(throttle) as sender:
        sender.enqueue("hot", "orders")
        await trickle(sender, 1010, every=5)
    assert sender.stats().failed == 0


@pytest.mark.parametrize("error", [ValueError(), OSError(), TimeoutError()], ids=repr)
async def test_a_failed_batch_is_bisected_once_a_probe_has_succeeded(sink, error):
    sink.raise_error(error)
    async with make_sender(sink) as sender:
        sender.enqueue_many(range(9), "orders")
    assert list(map(len, sink.batches)) == [9, 1, 4, 4]


async def test_an_outage_is_probed_with_different_messages_and_leaves_the_batch_whole(sink):
    sink.raise_error(ValueError(), times=4)
    async with make_sender(sink) as sender:
        sender.enqueue_many(range(100), "orders")
        await sender.wait_for_idle()
    singles = [batch[0] for batch in sink.batches if len(batch) == 1]
    assert len(singles) == len(set(singles)) >= 2
    assert len(sink.batches[-1]) >= 99


async def test_a_batch_is_never_split_when_the_handler_blames_the_destination(sink):
    sink.raise_error(DestinationError("down"), times=5)
    async with make_sender(sink) as sender:
        sender.enqueue_many(range(8), "orders")
    assert list(map(len, sink.batches)) == [8] * 6


async def test_reject_gives_a_message_up_for_good(sink, dead_letters):
    sink.reject("b")
    async with make_sender(sink, on_failure=dead_letters) as sender:
        sender.enqueue_many(["a", "b", "c"], "orders")
    assert sink.batches == [["a", "b", "c"]]
    assert [(m.payload, m.last_error) for m in dead_letters.messages] == [
        ("b", "FakeHandler rejected it")
    ]


@pytest.mark.parametrize("attempts", [1, 2, 3, 5])
@pytest.mark.parametrize("error", [OSError(), ValueError()], ids=repr)
async def test_max_attempts_is_exact_when_everything_fails(sink, dead_letters, attempts, error):
    sink.raise_error(error, times=None)
    retry = RetryPolicy(max_attempts=attempts)
    async with make_sender(sink, on_failure=dead_letters, retry=retry) as sender:
        sender.enqueue_many(range(40), "orders")
        await sender.wait_for_idle()
    assert sorted(n for batch in sink.batches for n in batch) == sorted([*range(40)] * attempts)
    assert sorted(dead_letters.payloads) == list(range(40))


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("bad", [0, 37, 99])
@pytest.mark.parametrize("attempts", [2, 3, 4])
async def test_under_max_attempts_only_the_bad_one_is_given_up(
    dead_letters, attempts, bad, ordered
):
    handler, retry = Allergic(bad), RetryPolicy(max_attempts=attempts)
    async with make_sender(
        handler, on_failure=dead_letters, retry=retry, ordered=ordered
    ) as sender:
        sender.enqueue_many(range(100), "orders")
        await sender.wait_for_idle()
    assert (dead_letters.payloads, len(handler.messages)) == ([bad], 99)
    assert dead_letters.messages[0].retry_count == attempts - 1


async def test_max_age_gives_up_the_old_in_an_outage_even_if_never_tried(sink, dead_letters):
    sink.raise_error(times=None)
    options = {"retry": RetryPolicy(max_age=60), "requests_per_worker": 2}
    async with make_sender(sink, on_failure=dead_letters, **options) as sender:
        sender.enqueue_many(range(1000), "orders")
        await anyio.sleep(50)
        sender.enqueue("young", "orders")
        await anyio.sleep(9)
        assert dead_letters.messages == []
        await anyio.sleep(7)
        assert sorted(dead_letters.payloads) == list(range(1000))
        sink.recover()
    assert sink.payloads == ["young"]


async def test_max_age_never_gives_a_message_up_early(sink, dead_letters):
    sink.hang()
    options = {"retry": RetryPolicy(max_age=20), "max_concurrency": 1}
    async with make_sender(sink, on_failure=dead_letters, **options) as sender:
        sender.enqueue("hangs", "orders")
        await let_it_run()
        sender.enqueue("old", "orders")
        await anyio.sleep(29)
        sender.enqueue("young", "orders")
        await sender.wait_for_idle()
    assert sink.payloads == ["young"]


async def test_trouble_is_logged_at_its_start_at_intervals_and_at_its_end(sink, caplog):
    sink.raise_error(ConnectionError("refused"), times=None)
    async with make_sender(sink) as sender:
        await trickle(sender, 100, every=0.5)
        sink.recover()
        await sender.wait_for_idle()
    first, *during, last = caplog.messages
    assert "'orders'" in first and "ConnectionError: refused" in first
    assert len(during) == 3
    assert "sending again" in last


async def test_without_on_failure_every_message_given_up_is_counted_in_the_log(sink, caplog):
    sink.reject("fresh")
    async with make_sender(sink) as sender:
        await trickle(sender, 50, every=0.1)
    assert len(caplog.records) == 3
    assert {record.levelno for record in caplog.records} == {logging.ERROR}
    assert sum(record.args[1] for record in caplog.records) == sender.stats().failed == 500


@pytest.mark.parametrize("error", [ConnectionError(), RuntimeError()], ids=repr)
async def test_an_outage_with_no_traffic_does_not_count_toward_being_stuck(sink, error):
    sink.fail(*range(1, 50))
    async with make_sender(sink) as sender:
        sender.enqueue_many(range(50), "orders")
        await let_it_run()
        sink.raise_error(error, times=None)
        await anyio.sleep(600)
        sink.recover()
        sink.fail(*range(5, 50), times=3)
        assert await sender.wait_for_idle(3600)
    assert sender.stats().failed == 0


async def test_a_stuck_message_that_hangs_its_call_delays_no_fresh_one():
    async def handler(messages, channel):
        if messages[0].payload == "stuck" and not is_over:
            await anyio.sleep_forever()
        return [m for m in messages if m.payload == "unlucky" and not m.retry_count]

    is_over = False
    async with make_sender(handler, shutdown_timeout=60) as sender:
        sender.enqueue("stuck", "orders")
        await let_it_run()
        await trickle(sender, 40)
        await anyio.sleep(25)  # its third attempt is hanging now
        sender.enqueue("unlucky", "orders")
        await let_it_run()
        watch = Stopwatch()
        await sender.send("fresh", "orders")
        assert watch.seconds <= 0.1
        is_over = True


@pytest.mark.parametrize("bad", [0, 499])
async def test_a_bad_message_at_either_end_of_a_batch_delays_the_rest_only_briefly(bad):
    async def ship(messages, channel):
        if bad in payloads(messages):
            raise ValueError("bad")
        return []

    async with make_sender(ship, on_failure=FakeHandler(), shutdown_timeout=0) as sender:
        sender.enqueue_many(range(500), "events")
        await anyio.sleep(4)
        assert sender.sent_message_count == 499
