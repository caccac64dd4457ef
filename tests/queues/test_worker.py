"""The worker, on a queue in memory and in virtual time."""

import anyio
import pytest
from prometheus_client import CollectorRegistry

from batchsender import (
    BatchRefused,
    ConfigurationError,
    CustomMessageHandler,
    DestinationError,
    GzipCodec,
    InvalidMessage,
    JsonCodec,
    NoHandler,
    RetryPolicy,
)
from batchsender.jobs.routes import MessageRoute, Router
from batchsender.prometheus import register
from batchsender.queues import Length, Worker, WorkerSettings, open_queue
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, asyncio_only, let_it_run, until
from .workers import OneByOne, drain, failures, make_worker, running

pytestmark = pytest.mark.anyio


async def test_a_function_gets_batches_of_values_from_every_channel(queue, sink):
    [message_id] = await queue.publish([{"a": 1}], "orders", key="k", headers={"h": 1})
    await queue.publish(range(150), "events")
    await drain(queue, sink, concurrency=1, batch_size=100)
    assert sorted(map(len, sink.batches)) == [1, 50, 100]
    [order] = [message for message in sink.messages if message.channel == "orders"]
    assert (order.payload, order.id, order.key, order.headers) == (
        {"a": 1},
        message_id,
        "k",
        {"h": 1},
    )
    assert await queue.length("events") == Length(0, 0, 0)


async def test_a_worker_touches_only_the_channels_that_it_has_handlers_for(queue, sink):
    await queue.publish(["mine"], "a")
    await queue.publish(["not mine"], "b")
    worker = Worker(queue, WorkerSettings(max_idle=1))
    worker.add_message_handler(sink, "a")
    await worker.run()
    assert sink.payloads == ["mine"]
    assert [each.attempts for each in await queue.peek("b")] == [0]


async def test_channels_limits_a_default_handler(queue, sink):
    await queue.publish(["mine"], "a")
    await queue.publish(["not mine"], "b")
    worker = Worker(queue, WorkerSettings(max_idle=1), channels=["a"])
    worker.add_message_handler(sink)
    await worker.run()
    assert sink.payloads == ["mine"]


async def test_a_channel_that_appears_later_is_found(queue, sink):
    async with running(make_worker(queue, sink)):
        await anyio.sleep(5)
        await queue.publish(["a"], "new")
        await until(lambda: sink.payloads == ["a"], timeout=1)


async def test_it_leases_only_what_it_can_start_and_acknowledges_only_after_success(queue):
    await queue.publish(range(100), "events")
    async with running(make_worker(queue, FakeHandler(delay=1), batch_size=5)):
        await anyio.sleep(0.5)
        assert await queue.length("events") == Length(85, 15, 0)
        await anyio.sleep(1)
        assert await queue.length("events") == Length(70, 15, 0)


async def test_a_lease_is_renewed_during_long_work(queue):
    await queue.publish(["long"], "events")
    handler = FakeHandler(delay=100)
    await drain(queue, handler, lease=1)
    assert handler.batches == [["long"]]


async def test_only_failed_messages_come_again_and_know_their_history(queue, sink):
    await queue.publish(list("abc"), "events")
    sink.fail("b", times=2)
    await drain(queue, sink)
    assert sink.batches == [["a", "b", "c"], ["b"], ["b"]]
    assert (sink.messages[-1].retry_count, sink.messages[-1].last_error) == (
        2,
        "FakeHandler failed it",
    )


async def test_a_rejected_message_is_set_aside_at_once(queue, sink):
    await queue.publish(["a"], "events")
    sink.reject("a")
    await drain(queue, sink)
    assert await failures(queue) == [("a", "FakeHandler rejected it")]
    assert len(sink.batches) == 1


@pytest.mark.parametrize("tries", [2, 3, 7])
@pytest.mark.parametrize("fault", ["raises", "hangs"])
async def test_a_bad_message_takes_no_other_with_it(queue, tries, fault):
    handled = []

    async def handle(messages):
        values = [message.payload for message in messages]
        if {37, 90} & set(values):
            await anyio.sleep(1000 if fault == "hangs" else 0)
            raise ValueError("bad")
        handled.extend(values)

    await queue.publish(range(100), "events")
    await drain(queue, handle, tries=tries, handler_timeout=5)
    assert sorted(payload for payload, _ in await failures(queue)) == [37, 90]
    assert sorted(handled) == sorted(set(range(100)) - {37, 90})


async def test_a_destinations_outage_uses_no_tries_and_is_probed_gently(queue, sink):
    await queue.publish(range(500), "events")
    sink.raise_error(DestinationError("down"), times=None)
    async with running(make_worker(queue, sink, tries=2)):
        await anyio.sleep(120)
        assert len(sink.batches) < 60
        sink.recover()
        await until(lambda: len(sink.messages) == 500)


async def test_a_custom_handler_that_answers_wrongly_loses_nothing(queue):
    async def forgets(messages, channel):
        pass

    await queue.publish(["a"], "events")
    await drain(queue, CustomMessageHandler(forgets))
    [(_, error)] = await failures(queue)
    assert "the handler returned None" in error


async def test_weights_share_the_workers_time(queue):
    handler = FakeHandler(delay=1)
    worker = make_worker(queue, handler, batch_size=1, concurrency=2)
    worker.set_channel_weight("heavy", 3)
    for channel in ("heavy", "light"):
        await queue.publish(range(500), channel)
    async with running(worker):
        await anyio.sleep(100.5)
    assert worker.stats().series["heavy"].sent == pytest.approx(150, abs=4)
    assert worker.stats().series["light"].sent == pytest.approx(50, abs=4)


async def test_the_pool_can_be_resized_while_it_runs(queue):
    await queue.publish(range(100), "events")
    async with running(make_worker(queue, FakeHandler(delay=10), batch_size=1)) as worker:
        seen = []
        for size, seconds in (3, 1), (7, 1), (1, 1), (1, 10):
            worker.resize(size)
            await anyio.sleep(seconds)
            seen.append((await queue.length("events")).in_progress)
    assert seen == [3, 7, 7, 1]


@pytest.mark.parametrize("limit", [1, 7, 250])
async def test_max_messages_is_exact(queue, sink, limit):
    await queue.publish(range(1000), "events")
    assert await make_worker(queue, sink, max_messages=limit).run() == "max_messages"
    assert len(sink.messages) == limit
    assert await queue.length("events") == Length(1000 - limit, 0, 0)


async def test_max_idle_counts_from_the_last_message(queue):
    await queue.publish(["a"], "events")
    stopwatch = Stopwatch()
    await make_worker(queue, FakeHandler(delay=20), max_idle=5).run()
    assert 25 <= round(stopwatch.seconds, 3) < 26


async def test_max_idle_of_zero_drains_the_queue_first(queue, sink):
    await queue.publish(range(1000), "events")
    await make_worker(queue, sink, max_idle=0).run()
    assert len(sink.messages) == 1000


async def test_past_its_memory_it_stops_after_the_work_in_hand(queue, sink):
    await queue.publish(range(1000), "events")
    assert await make_worker(queue, sink, max_memory=1, concurrency=1).run() == "max_memory"
    assert await queue.length("events") == Length(900, 0, 0)


async def test_stop_finishes_the_work_in_hand(queue):
    await queue.publish(range(10), "events")
    worker = make_worker(queue, FakeHandler(delay=100), batch_size=1, lease=1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(worker.run)
        await anyio.sleep(1)
        worker.stop()
    assert await queue.length("events") == Length(7, 0, 0)


@pytest.mark.parametrize("how", ["release", "cancel"])
async def test_work_that_is_cut_short_goes_back_with_no_try_used(queue, sink, how):
    await queue.publish(range(10), "events")
    sink.hang(times=None)
    worker = make_worker(queue, sink)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(worker.run)
        await anyio.sleep(1)
        worker.stop(release=True) if how == "release" else tasks.cancel_scope.cancel()
    assert [each.attempts for each in await queue.peek("events")] == [0] * 10


async def test_a_handler_that_ignores_cancellation_cannot_hold_up_a_release(queue):
    async def stubborn(messages):
        with anyio.CancelScope(shield=True):
            for _ in range(3):
                try:
                    await anyio.sleep(10)
                except anyio.get_cancelled_exc_class():
                    continue

    await queue.publish(["a"], "events")
    async with running(make_worker(queue, stubborn)):
        await anyio.sleep(1)
        stopwatch = Stopwatch()
    assert stopwatch.seconds < 8
    assert await queue.length("events") == Length(1, 0, 0)
    await anyio.sleep(40)


async def test_a_stop_before_the_run_is_not_missed(queue, sink):
    worker = make_worker(queue, sink)
    worker.stop()
    assert await worker.run() == "stopped"


async def test_handlers_are_opened_and_closed(queue, sink):
    await queue.publish(["a"], "events")
    async with running(make_worker(queue, sink)):
        await let_it_run()
        assert sink.is_open
    assert not sink.is_open


async def test_a_handler_with_a_codec_gets_bytes_in_its_own_form(queue):
    await queue.publish([{"n": 1.10}], "events")
    await queue.publish([{"n": 1}], "zipped")
    plain, zipped = FakeHandler(codec=JsonCodec()), FakeHandler(codec=GzipCodec())
    worker = make_worker(queue, plain, max_idle=1)
    worker.add_message_handler(zipped, "zipped")
    await worker.run()
    assert (plain.payloads, zipped.payloads) == (
        [b'{"n":1.1}'],
        [GzipCodec().encode({"n": 1}, None)[0]],
    )


async def test_a_handlers_limits_hold(queue):
    class Small(FakeHandler):
        max_batch_bytes = 10

        def check(self, message):
            if message.headers:
                raise InvalidMessage("no headers, please")

    await queue.publish([b"1234"] * 5 + [b"x" * 11], "events")
    await queue.publish([b"h"], "events", headers={"h": 1})
    handler = Small()
    await drain(queue, handler)
    assert len(handler.messages) == 5 and max(map(len, handler.batches)) == 2
    assert sorted(payload for payload, _ in await failures(queue)) == [b"h", b"x" * 11]


async def test_what_unpacks_past_the_limit_is_set_aside(queue, sink):
    queue = open_queue("memory://", codec=GzipCodec(), max_unpacked_bytes=1000)
    await queue.publish([b"x" * 1001, b"x" * 1000], "events")
    await drain(queue, sink)
    assert sink.payloads == [b"x" * 1000]
    [(_, error)] = await failures(queue)
    assert "unpacks to more than 1,000 bytes" in error


async def test_its_counts_reach_prometheus(queue, sink):
    await queue.publish(list("abc"), "events")
    sink.fail("b")
    sink.reject("c")
    registry = CollectorRegistry()
    register(await drain(queue, sink), registry)
    labels = {"worker": "worker", "channel": "events"}
    counts = [
        registry.get_sample_value(f"batchsender_worker_messages_{name}_total", labels)
        for name in ("taken", "handled", "failed", "released")
    ]
    assert counts == [4, 2, 1, 1]
    assert registry.get_sample_value("batchsender_worker_held_messages", labels) == 0


async def test_a_worker_with_no_handler_says_so(queue):
    with pytest.raises(NoHandler):
        await Worker(queue).run()


@pytest.mark.parametrize(
    "settings", [{"concurrency": 0}, {"lease": 0}, {"retry": RetryPolicy(max_attempts=3)}]
)
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(ConfigurationError, match=next(iter(settings))):
        WorkerSettings(**settings)


async def test_slow_work_for_a_handler_of_one_message_is_leased_one_at_a_time(queue):
    await queue.publish(["slow"] * 10, "events")
    async with running(make_worker(queue, OneByOne())):
        for _ in range(3):
            await anyio.sleep(0.01)
            assert (await queue.length("events")).in_progress == 3
            await anyio.sleep(100)


async def test_quick_work_shares_leases_and_never_waits_behind_a_slow_message(queue):
    await queue.publish([*range(300), "slow", *range(300, 600)], "events")
    handler = OneByOne()
    handler.fail(7)
    async with running(make_worker(queue, handler, concurrency=2)) as worker:
        await anyio.sleep(1)
        assert sorted(handler.payloads) == list(range(600))
        assert await queue.length("events") == Length(0, 1, 0)
        assert sum(worker.stats().series["events"].batch_size.counts) < 60
    assert max(map(len, handler.batches)) == 1


async def test_an_expired_message_is_logged_and_counted(queue, sink, caplog):
    await queue.publish(["a"], "events", ttl=1)
    await anyio.sleep(2)
    assert (await drain(queue, sink)).stats().failed == 1
    assert "set 1 message(s) aside as failed; the latest is message" in caplog.text
    assert "its time to live ran out" in caplog.text


async def test_a_route_that_is_down_starves_no_other(queue):
    good, bad = FakeHandler(), FakeHandler()
    bad.raise_error(DestinationError("down"), times=None)
    await queue.publish(range(2000), "in", headers={"destination": "bad"})
    await queue.publish(["behind"], "in", headers={"destination": "good"})
    router = Router([MessageRoute("g", "good", good), MessageRoute("b", "bad", bad)])
    async with running(make_worker(queue, router)):
        await until(lambda: good.payloads, timeout=10)
        bad.recover()
        await until(lambda: len(bad.messages) == 2000, timeout=30)


@pytest.mark.parametrize(("delay", "largest"), [(0, 1000), (0.08, 1000), (1, 100)])
async def test_batches_grow_only_for_a_quick_handler(queue, delay, largest):
    await queue.publish(range(12_000), "events")
    handler = FakeHandler(delay=delay)
    await drain(queue, handler)
    assert max(map(len, handler.batches)) == largest


@pytest.mark.parametrize(("timeout", "longest"), [(600, 0.25), (0.2, 0.1)])
async def test_batches_stay_short_where_each_message_takes_time(queue, timeout, longest):
    await queue.publish(range(5000), "events")
    seconds = []

    async def handle(messages):
        seconds.append(len(messages) / 1000)
        await anyio.sleep(seconds[-1])

    await drain(queue, handle, handler_timeout=timeout)
    assert max(seconds) == pytest.approx(longest, abs=0.01)


async def test_batches_begin_small_again_after_a_quiet_spell(queue, sink):
    await queue.publish(range(4000), "events")
    async with running(make_worker(queue, sink)):
        await anyio.sleep(5)
        before = len(sink.batches)
        await queue.publish(range(1000), "events")
        await anyio.sleep(1)
    assert len(sink.batches[before]) == 100


async def drain_with_options(queue, handler, **options):
    worker = Worker(queue, WorkerSettings(max_idle=1))
    worker.add_message_handler(handler, **options)
    stopwatch = Stopwatch()
    await worker.run()
    return stopwatch.seconds


async def test_a_destinations_concurrency_and_batch_size_hold_over_its_channels(queue):
    for channel in "ab":
        await queue.publish(range(30), channel)
    handler = FakeHandler(delay=1)
    seconds = await drain_with_options(queue, handler, max_concurrency=2, requests_per_worker=5)
    assert (set(map(len, handler.batches)), int(seconds + 0.001)) == ({5}, 6 + 1)


@pytest.mark.parametrize("handler_type", [FakeHandler, OneByOne])
@pytest.mark.parametrize("option", ["max_calls_per_second", "max_messages_per_second"])
async def test_a_destinations_rate_limit_holds(queue, option, handler_type):
    await queue.publish(range(50), "events")
    handler = handler_type()
    seconds = await drain_with_options(queue, handler, requests_per_worker=1, **{option: 5})
    assert len(handler.messages) == 50
    assert 9.8 < seconds - 1 < 11


async def test_a_destination_has_its_own_timeout(queue, sink):
    await queue.publish(["a"], "events")
    sink.hang()
    assert await drain_with_options(queue, sink, handler_timeout=2) < 5
    assert sink.payloads == ["a"]


@pytest.mark.parametrize("options", [{"linger": 1}, {"retry": RetryPolicy(max_attempts=2)}])
async def test_an_option_that_a_worker_cannot_honour_is_refused(queue, sink, options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        Worker(queue).add_message_handler(sink, **options)


async def test_a_pause_that_the_destination_asks_for_is_kept_and_uses_no_try(queue, sink):
    await queue.publish(range(300), "events")
    sink.raise_error(DestinationError("slow down", retry_after=30))
    async with running(make_worker(queue, sink, tries=1, concurrency=1)):
        await anyio.sleep(29.9)
        assert len(sink.batches) == 1
        await until(lambda: len(sink.messages) == 300, timeout=1)


async def test_a_message_that_is_deferred_for_long_waits_in_the_queue(queue):
    async def handle(messages):
        seen.extend((message.payload, round(stopwatch.seconds)) for message in messages)
        return [m.defer("later", 60) for m in messages if m.payload == 1 and stopwatch.seconds < 1]

    seen, stopwatch = [], Stopwatch()
    await queue.publish([1, 2], "events")
    async with running(make_worker(queue, handle, tries=1)):
        await anyio.sleep(5)
        assert await queue.length("events") == Length(1, 0, 0)
        await anyio.sleep(60)
    assert seen == [(1, 0), (2, 0), (1, 60)]


@asyncio_only
@pytest.mark.parametrize("error", [BatchRefused("400"), DestinationError("500", certain=False)])
async def test_a_destination_that_refuses_everything_for_a_while_uses_no_try(queue, sink, error):
    await queue.publish(range(300), "events")
    sink.raise_error(error, times=None)
    async with running(make_worker(queue, sink)):
        await anyio.sleep(300)
        sink.recover()
        await until(lambda: len(sink.messages) == 300)


@pytest.mark.parametrize(("ordered", "run"), [(True, 6), (False, 6), (False, 30)])
async def test_a_run_of_refused_messages_strands_none_behind_it(queue, ordered, run):
    async def handle(messages):
        if any(50 <= message.payload < 50 + run for message in messages):
            raise BatchRefused("400")
        handled.extend(message.payload for message in messages)

    handled = []
    await queue.publish(range(200), "events", key="k")
    async with running(make_worker(queue, handle, ordered=ordered)):
        await until(lambda: len(handled) == 200 - run, timeout=600)


async def test_a_long_retry_after_is_kept_beside_a_short_one(queue):
    async def handle(messages):
        seen.extend(message.payload for message in messages)
        return [message.defer("later", message.payload) for message in messages]

    seen = []
    await queue.publish([5, 3600], "events")
    async with running(make_worker(queue, handle)):
        await anyio.sleep(100)
    assert seen.count(3600) == 1
    assert seen.count(5) > 10


@asyncio_only
@pytest.mark.parametrize("every", [100, 20, 5])
async def test_refused_messages_in_a_backlog_keep_no_other_from_being_handled(queue, every):
    async def handle(messages):
        await anyio.sleep(0.01)
        if any(message.payload % every == 0 for message in messages):
            raise BatchRefused("400")
        handled.extend(message.payload for message in messages)

    handled = []
    await queue.publish(range(1000), "events")
    async with running(make_worker(queue, handle)) as worker:
        await anyio.sleep(200)
        assert sorted(handled) == [number for number in range(1000) if number % every]
        assert worker.stats().failed == 1000 // every
