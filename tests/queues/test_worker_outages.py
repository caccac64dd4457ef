"""Who is blamed when a handler fails and does not say why. In memory and in virtual time."""

import random
from collections import Counter

import anyio
import pytest
from prometheus_client import CollectorRegistry

from batchsender import DestinationError, GlobalMessageHandler, RetryPolicy
from batchsender.jobs import Jobs
from batchsender.prometheus import register
from batchsender.queues import WorkerSettings

from ..jobs.support import stored
from ..support.helpers import Stopwatch, asyncio_only
from .workers import failures, make_worker, running, seldom_looking

pytestmark = [pytest.mark.anyio, asyncio_only]


class Downstream(GlobalMessageHandler):
    """Raises while `is_down`, and for any batch that holds a payload in `bad`."""

    def __init__(self, most=None, bad=(), is_down=False):
        super().__init__(self.handle)
        self.max_batch_messages = most or self.max_batch_messages
        self.bad, self.is_down = set(bad), is_down
        self.calls, self.handled = [], set()

    async def handle(self, messages):
        payloads = [message.payload for message in messages]
        self.calls.append(payloads)
        await anyio.sleep(0.005)
        if self.is_down or self.bad.intersection(payloads):
            raise ConnectionRefusedError("no")
        self.handled.update(payloads)


async def within(seconds, condition):
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.1)


async def test_by_default_a_message_is_retried_for_about_two_hours(queue):
    await queue.publish(["bad"], "events")
    handler, stopwatch = Downstream(bad=["bad"]), Stopwatch()
    async with running(make_worker(seldom_looking(queue), handler, lease=600)):
        while not await failures(queue):
            await anyio.sleep(60)
    assert 1.6 < stopwatch.seconds / 3600 < 2.8
    [(_, error)] = await failures(queue)
    assert error == "failed 25 attempt(s); last error: ConnectionRefusedError: no"


@pytest.mark.parametrize("tries", [None, 3])
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("most", [None, 1])
async def test_an_outage_sets_nothing_aside_and_the_backlog_then_drains(
    queue, most, ordered, tries
):
    for number in range(600):
        await queue.publish([number], "events", key=str(number % 200))
    handler = Downstream(most, is_down=True)
    async with running(make_worker(queue, handler, tries=tries, ordered=ordered)):
        await anyio.sleep(60)
        assert len(handler.calls) < 70
        handler.is_down = False
        await within(30, lambda: len(handler.handled) == 600)


async def test_the_backlog_that_waits_through_an_outage_spends_no_try(queue, caplog):
    await queue.publish(range(3000), "events")
    handler = Downstream(most=1, is_down=True)
    async with running(make_worker(queue, handler)) as worker:
        await anyio.sleep(120)
        assert worker.stats().series["events"].open_circuits == 1
    spent = Counter(each.attempts for each in await queue.peek("events", stop=3000))
    assert spent[0] > 2900
    assert "paused 1 time(s)" in caplog.text


@pytest.mark.parametrize("tries", [1, 2])
async def test_a_probe_never_runs_a_message_more_often_than_its_tries(queue, tries):
    await queue.publish(range(30), "events")
    handler = Downstream(most=1, is_down=True)
    async with running(make_worker(queue, handler, tries=tries)) as worker:
        await within(400, lambda: worker.stats().failed == 30)
    assert set(Counter(payload for [payload] in handler.calls).values()) == {tries}


@pytest.mark.parametrize(("most", "run"), [(1, 300), (1, 1500), (None, 1500)])
async def test_a_run_of_bad_messages_strands_none_behind_it(queue, most, run):
    await queue.publish(range(run + 500), "events")
    handler = Downstream(most, bad=range(run))
    async with running(make_worker(queue, handler)):
        await within(120, lambda: len(handler.handled) == 500)


async def test_bad_messages_on_a_quiet_channel_do_not_delay_a_new_one(queue):
    await queue.publish(range(20), "events")
    handler = Downstream(most=1, bad=range(20))
    async with running(make_worker(queue, handler)):
        await anyio.sleep(200)
        await queue.publish(["good"], "events")
        await within(0.3, lambda: handler.handled)


async def test_messages_that_all_fail_once_are_not_taken_for_an_outage_for_long(queue):
    async def handle(messages):
        done.extend(message for message in messages if message.retry_count)
        return [message for message in messages if not message.retry_count]

    done = []
    await queue.publish(range(3000), "events")
    async with running(make_worker(queue, handle)):
        await within(10, lambda: len(done) == 3000)


async def test_random_failures_pause_nothing_for_long(queue):
    async def handle(messages):
        await anyio.sleep(0.005)
        if chance.random() < 0.5:
            raise TimeoutError
        done.add(messages[0].payload)

    chance, done = random.Random(0), set()
    await queue.publish(range(1000), "events")
    async with running(make_worker(queue, handle, batch_size=1)):
        await within(15, lambda: len(done) > 980)


@pytest.mark.parametrize("tries", [None, 3])
async def test_one_job_is_paused_while_the_others_of_its_channel_run(queue, tries):
    jobs, runs = Jobs(queue), Counter()

    @jobs.job(name="save")
    async def save(number: int):
        runs["failed" if is_down else "saved"] += 1
        if is_down:
            raise ConnectionRefusedError

    @jobs.job(name="mail")
    async def mail():
        runs["mailed"] += 1

    is_down = True
    await queue.publish([stored("save", number=n) for n in range(500)], "default")
    async with running(jobs.worker(WorkerSettings(tries=tries))):
        await anyio.sleep(50)
        await queue.publish([stored("mail")] * 20, "default")
        await within(0.5, lambda: runs["mailed"] == 20)
        assert runs["failed"] < 60
        is_down = False
        await within(20, lambda: runs["saved"] == 500)


@pytest.mark.parametrize(("every", "times"), [(100, 3), (20, 2)])
async def test_a_few_named_failures_do_not_shrink_the_batches(queue, every, times):
    async def handle(messages):
        await anyio.sleep(0.3)
        sizes.append(len(messages))
        return [m for m in messages if m.payload % every == 0 and m.retry_count < times]

    sizes = []
    await queue.publish(range(5000), "events")
    async with running(make_worker(queue, handle)) as worker:
        await within(60, lambda: worker.stats().sent == 5000)
    assert sorted(sizes)[-50:] == [100] * 50
    assert len(sizes) < 70


async def test_messages_that_fail_whole_batches_are_kept_from_new_ones(queue):
    await queue.publish(range(2000), "events")
    handler = Downstream(bad=[5])
    async with running(make_worker(queue, handler, batch_size=100, concurrency=1)):
        await within(10, lambda: len(handler.handled) == 1999)
    assert all(max(call) < 100 or min(call) >= 100 for call in handler.calls)


async def test_a_message_that_alone_gets_a_server_error_is_set_aside_in_the_end(queue):
    async def handle(messages):
        if any(message.payload == "odd" for message in messages):
            raise DestinationError("it answered 500", certain=False)

    await queue.publish(["odd"], "events")
    async with running(make_worker(queue, handle, retry=RetryPolicy(max_delay=1))):
        while not await failures(queue):
            await queue.publish(["fine"], "events")
            await anyio.sleep(0.5)
    assert [payload for payload, _ in await failures(queue)] == ["odd"]


async def test_server_errors_with_no_success_between_them_use_no_try_after_a_restart(queue, sink):
    await queue.publish(["a"], "events")
    sink.raise_error(DestinationError("it answered 500", certain=False), times=None)
    for _ in range(2):
        async with running(make_worker(queue, sink)):
            await anyio.sleep(20)
    assert [each.attempts for each in await queue.peek("events")] == [0]


async def test_the_age_of_the_backlog_grows_through_an_outage(queue):
    await queue.publish(range(1500), "events")
    async with running(make_worker(queue, Downstream(is_down=True))) as worker:
        register(worker, CollectorRegistry())
        await anyio.sleep(60)
        assert worker.stats().backlog["events"].oldest_pending_seconds > 50
