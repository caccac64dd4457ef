"""Leases that are lost, and messages that kill their worker. In memory and in virtual time."""

import asyncio

import anyio
import pytest

from batchsender import GlobalMessageHandler, QueueMessageSender
from batchsender.jobs import JobRejected, Jobs
from batchsender.queues import Length, WorkerSettings
from batchsender.queues.drivers.memory import MemoryDriver
from batchsender.queues.drivers.memory.channel import StoredChannel
from batchsender.testing import FakeHandler

from ..support.helpers import asyncio_only, until
from .workers import drain, failures, make_worker, running, seldom_looking

pytestmark = pytest.mark.anyio


async def die_with(queue, count, times):
    for _ in range(times):
        assert len(await queue.lease("events", count, seconds=0.01)) == count
        await anyio.sleep(0.02)


def block_the_loop(seconds):
    asyncio.get_running_loop()._jumping.now += seconds


class Overlaps(FakeHandler):
    """Notes which payloads run together. Each takes 0.5 s, or as long as `seconds` says."""

    def __init__(self, **seconds):
        super().__init__()
        self.seconds, self.running, self.company = seconds, [], {}

    async def send_batch(self, messages, channel):
        payloads = [message.payload for message in messages]
        self.running += payloads
        for each in self.running:
            self.company.setdefault(each, []).extend(p for p in self.running if p != each)
        await anyio.sleep(self.seconds.get(payloads[0], 0.5))
        self.running = [each for each in self.running if each not in payloads]
        return await super().send_batch(messages, channel)


# Messages that may kill the process.


async def die_in_workers(queue, times, **settings):
    """Each worker dies in its first call of the handler. Return what those calls had."""
    calls = []

    async def die(messages):
        calls.append([message.payload for message in messages])
        # The queue hears no more from it.
        patch.setattr(MemoryDriver, "release", do_nothing)
        worker.stop(release=True)
        await anyio.sleep_forever()

    for _ in range(times):
        with pytest.MonkeyPatch.context() as patch:
            worker = make_worker(queue, die, lease=1, max_idle=10, concurrency=1, **settings)
            await worker.run()
        await anyio.sleep(5)
    return calls


async def do_nothing(*_):
    pass


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(("tries", "deaths"), [(None, 5), (8, 8)])
async def test_a_few_deaths_set_a_message_aside_unless_tries_are_given(
    queue, tries, deaths, ordered
):
    await queue.publish(["killer"], "events")
    assert await die_in_workers(queue, 10, tries=tries, ordered=ordered) == [["killer"]] * deaths
    assert [payload for payload, _ in await failures(queue)] == ["killer"]


@pytest.mark.parametrize("count", [1, 10])
async def test_leases_that_no_worker_saw_set_nothing_aside(queue, sink, count):
    await queue.publish(range(count), "events")
    await die_with(queue, count, 20)
    await drain(queue, sink)
    assert sorted(sink.payloads) == list(range(count))


async def test_many_lost_leases_use_up_no_tries(queue):
    await queue.publish(["a"], "events")
    await die_with(queue, 1, 40)
    handler = FakeHandler()
    handler.fail("a", times=3)
    await drain(queue, handler)
    assert handler.payloads == ["a"]


async def test_a_killer_keeps_its_deaths_while_it_waits_for_another_suspect(queue):
    await queue.publish(["slow"], "events")
    await die_with(queue, 1, 2)
    await queue.release("events", await queue.lease("events"), delay=1)
    await queue.publish(["killer"], "events")
    await die_with(queue, 1, 3)
    await queue.release("events", await queue.lease("events"), delay=3)
    async with running(make_worker(queue, FakeHandler(delay=100))):
        await anyio.sleep(20)
        [killer] = await queue.peek("events")
    assert (killer.payload, killer.deaths) == ("killer", 3)


async def test_the_log_names_a_killer_before_each_lone_run_and_when_it_is_set_aside(queue, caplog):
    [killer] = await queue.publish(["killer"], "events")
    await die_in_workers(queue, 6)
    assert caplog.text.count(f"running message {killer!r} as a suspect") == 3
    assert f"aside as failed; the latest is message {killer!r}" in caplog.text


async def test_a_last_chance_does_not_use_up_every_probe_of_an_outage(queue):
    await queue.publish(["unlucky"], "events")
    await die_with(queue, 1, 4)
    await queue.release("events", await queue.lease("events"), delay=600)
    await queue.publish(range(12), "events")
    handler = FakeHandler()
    handler.raise_error(ValueError(), times=None)
    async with running(make_worker(seldom_looking(queue), handler)):
        await anyio.sleep(660)
        handler.recover()
        await anyio.sleep(120)
    assert "unlucky" in handler.payloads


async def test_a_message_runs_even_if_the_queue_cannot_store_its_last_chance(
    queue, sink, monkeypatch
):
    async def release_unchanged(driver, channel, envelopes, delay):
        for each in envelopes:
            each.last_error = as_it_was.last_error
        await release(driver, channel, envelopes, delay)

    await queue.publish(["a"], "events")
    await die_with(queue, 1, 4)
    [as_it_was], release = await queue.peek("events"), MemoryDriver.release
    monkeypatch.setattr(MemoryDriver, "release", release_unchanged)
    await drain(queue, sink)
    assert sink.payloads == ["a"]


async def test_one_death_does_not_make_retried_messages_go_one_by_one(queue, sink):
    await queue.publish(range(100), "events")
    for _ in range(3):
        await queue.release("events", await queue.lease("events", 100), error="down")
    await die_with(queue, 100, 1)
    await drain(queue, sink)
    assert [len(batch) for batch in sink.batches] == [25] * 4


async def test_two_copies_of_a_retried_message_do_not_share_a_call(queue, sink):
    async def refuse(messages):
        return [message.reject("no") for message in messages]

    async with QueueMessageSender(on_failure=queue) as sender:
        sender.add_message_handler(GlobalMessageHandler(refuse))
        sender.enqueue("a", "events")
    [letter] = await queue.peek("events", "failed")
    await queue._call(lambda driver: driver.put("events", [letter], failed=True))
    await queue.retry("events")
    await drain(queue, sink)
    assert sink.batches == [["a"], ["a"]]


async def test_leases_that_were_lost_while_the_queue_failed_set_nothing_aside(queue, sink):
    async def fail(*args):
        raise ConnectionError("refused")

    await queue.publish(["a"], "events")
    await die_in_workers(queue, 5)
    async with running(make_worker(queue, sink)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(MemoryDriver, "lease", fail)
            await anyio.sleep(1)
        await until(lambda: sink.payloads == ["a"])


async def test_one_death_after_many_failures_sets_nothing_aside(queue, sink):
    await queue.publish(["unlucky"], "events")
    for _ in range(12):
        await queue.release("events", await queue.lease("events"), error="down")
    await die_with(queue, 1, 1)
    await drain(queue, sink)
    assert sink.payloads == ["unlucky"]


async def test_a_quick_suspect_runs_with_nothing_beside_it(queue):
    await queue.publish(["suspect"], "events")
    await die_with(queue, 1, 1)
    await queue.lease("events", seconds=1.2)
    await queue.publish(range(40), "events")
    await drain(queue, handler := Overlaps(), batch_size=2)
    assert handler.company["suspect"] == []


@pytest.mark.parametrize("slow", ["suspect", "other"])
async def test_a_suspect_holds_up_the_other_slots_for_only_a_moment(queue, slow):
    await queue.publish(["suspect"], "events")
    await die_with(queue, 1, 1)
    await queue.lease("events", seconds=0.5)
    await queue.publish(["other"], "events")
    async with running(make_worker(queue, handler := Overlaps(**{slow: 100}))):
        await anyio.sleep(0.6)
        await queue.publish(["quick"], "events")
        await until(lambda: {"quick", "suspect"} <= set(handler.company), timeout=1.6)


async def test_two_suspects_never_run_at_once(queue):
    await queue.publish(["a", "b"], "events")
    await die_with(queue, 2, 2)
    await drain(queue, handler := Overlaps(a=5, b=5))
    assert handler.company == {"a": [], "b": []}


async def test_only_the_suspect_is_in_hand_while_it_is_decoded(queue):
    class Checking(FakeHandler):
        def check(self, message):
            in_hand.append(worker.stats().enqueued + 1 - len(self.messages))
            decoded.append(message.payload)

    in_hand, decoded = [], []
    await queue.publish(range(5), "events")
    await die_with(queue, 5, 2)
    worker = make_worker(queue, Checking(delay=0.1), max_idle=2)
    await worker.run()
    assert (sorted(decoded), in_hand) == (list(range(5)), [1] * 5)


async def test_a_suspect_that_waits_to_be_alone_does_not_start_after_a_stop(queue):
    await queue.publish(["suspect"], "events")
    await queue.lease("events", seconds=0.1)
    await queue.publish(["slow"], "events")
    worker = make_worker(queue, handler := FakeHandler(delay=10), tries=2)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(worker.run)
        await anyio.sleep(0.5)
        worker.stop()
    assert handler.payloads == ["slow"]
    assert [each.attempts for each in await queue.peek("events")] == [1]


# Lost leases.


def lose_renewals(monkeypatch):
    async def fail(*args, **options):
        raise ConnectionError("refused")

    monkeypatch.setattr(MemoryDriver, "extend", fail)


def ignore_late_acknowledgements(monkeypatch):
    """As RabbitMQ and SQS do."""
    monkeypatch.setattr(StoredChannel, "remove_from_anywhere", lambda *_: None)


async def test_a_renewal_that_gets_no_answer_is_repeated_on_a_new_connection(queue, monkeypatch):
    async def extend(*args, **options):
        await anyio.sleep(0 if dropped else 1000)
        return await real(*args, **options)

    real, dropped = MemoryDriver.extend, []
    monkeypatch.setattr(MemoryDriver, "extend", extend)
    monkeypatch.setattr(MemoryDriver, "drop_connections", lambda _: dropped.append(1))
    await queue.publish(["a"], "events")
    async with running(make_worker(queue, FakeHandler(delay=100), concurrency=1)):
        for _ in range(60):
            await anyio.sleep(1)
            assert await queue.lease("events") == []


@pytest.mark.parametrize("ordered", [False, True])
async def test_a_message_that_comes_back_while_it_runs_is_not_run_again(
    queue, monkeypatch, caplog, ordered
):
    lose_renewals(monkeypatch)
    ignore_late_acknowledgements(monkeypatch)
    await queue.publish(["a"], "events")
    await drain(queue, handler := FakeHandler(delay=5.5), lease=2, ordered=ordered)
    assert handler.batches == [["a"]]
    assert await queue.length("events") == Length(0, 0, 0)
    assert "lost the lease of 1 message(s)" in caplog.text


async def test_a_message_that_came_back_and_then_fails_uses_one_try(queue, monkeypatch):
    lose_renewals(monkeypatch)
    await queue.publish(["a"], "events")
    (handler := FakeHandler(delay=3)).fail("a")
    await drain(queue, handler, lease=2, tries=2)
    assert [message.retry_count for message in handler.messages] == [1]


async def test_a_late_success_settles_a_message_that_another_worker_holds(queue, monkeypatch):
    lose_renewals(monkeypatch)
    await queue.publish(["a"], "events")
    async with running(make_worker(queue, FakeHandler(delay=5), lease=1, concurrency=1)):
        await anyio.sleep(2)
        await queue.set_aside("events", await queue.lease("events"))
        await anyio.sleep(4)
        assert await queue.length("events") == Length(0, 0, 0)


async def test_a_late_success_is_remembered_where_the_queue_ignores_it(queue, monkeypatch):
    lose_renewals(monkeypatch)
    ignore_late_acknowledgements(monkeypatch)
    await queue.publish(["a"], "events")
    await drain(queue, handler := FakeHandler(delay=5), lease=1, concurrency=1)
    assert handler.batches == [["a"]]
    assert await queue.length("events") == Length(0, 0, 0)


@asyncio_only
async def test_a_blocked_loop_is_logged_and_the_next_lease_is_long_enough(queue, caplog):
    async def handle(messages):
        block_the_loop(70)
        in_progress.append((await queue.length("events")).in_progress)

    in_progress = []
    await queue.publish(range(3), "events")
    await drain(queue, handle, batch_size=1, concurrency=1)
    assert in_progress == [0, 1, 1]
    assert "held the GIL" in caplog.text and "set a lease longer" in caplog.text


@asyncio_only
async def test_a_message_whose_lease_ran_out_gets_a_longer_one_from_any_worker(queue):
    async def handle(messages):
        block_the_loop(50)
        in_progress.append((await queue.length("events")).in_progress)

    in_progress = []
    await queue.publish(["a"], "events")
    await die_with(queue, 1, 1)
    await drain(queue, handle)
    assert in_progress == [1]


async def test_a_lease_is_renewed_during_a_slow_report(queue, monkeypatch):
    async def before_set_aside(runner, channel, envelopes):
        await anyio.sleep(5)

    jobs, runs = Jobs(queue), []

    @jobs.job(name="no")
    async def no():
        runs.append(1)
        raise JobRejected("no")

    monkeypatch.setattr("batchsender.jobs.runner.Runner.before_set_aside", before_set_aside)
    await queue.publish([{"version": 1, "job": "no", "args": {}, "transaction_id": "t"}], "default")
    async with running(jobs.worker(WorkerSettings(lease=1))):
        await anyio.sleep(3)
        assert await queue.length("default") == Length(0, 1, 0)
        await anyio.sleep(3)
    assert (runs, await queue.length("default")) == ([1], Length(0, 0, 1))


@asyncio_only
async def test_quick_calls_that_never_wait_still_give_the_loop_a_turn(queue):
    class Computing(FakeHandler):
        max_batch_messages = 1

        async def send_batch(self, messages, channel):
            block_the_loop(0.001)
            unbroken.append(unbroken[-1] + 1)
            asyncio.get_running_loop().call_soon(unbroken.append, 0)
            return []

    unbroken = [0]
    await queue.publish(range(200), "events")
    await drain(queue, Computing(), concurrency=1)
    assert 2 <= max(unbroken) <= 5
