import asyncio
from contextlib import suppress

import anyio
import pytest

from batchsender import DeliveryFailed, RetryPolicy, SenderClosed, UndeliveredError
from batchsender.testing import FakeHandler

from ..support.helpers import (
    Stopwatch,
    asyncio_only,
    let_it_run,
    make_sender,
    payloads,
    run_program,
)

pytestmark = pytest.mark.anyio


async def test_closing_refuses_new_messages_and_drains_the_rest(sink):
    sink.delay = 1
    async with anyio.create_task_group() as tasks:
        sender = make_sender(sink)
        await sender.start()
        sender.enqueue_many([1, 2], "orders")
        sender.enqueue(3, "orders")
        tasks.start_soon(sender.aclose)
        await let_it_run()
        with pytest.raises(SenderClosed):
            sender.enqueue(4, "orders")
    assert (sink.payloads, sink.is_open) == ([1, 2, 3], False)


async def test_a_close_against_a_failing_handler_ends_and_hands_the_message_back(sink):
    async def send():
        with pytest.raises(DeliveryFailed):
            await sender.send("a", "orders")

    sink.raise_error(times=None)
    sender = make_sender(sink)
    await sender.start()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send)
        await let_it_run()
        watch = Stopwatch()
        with pytest.raises(UndeliveredError, match="FakeHandler is down") as raised:
            await sender.aclose(1)
    assert watch.seconds == pytest.approx(1)
    assert payloads(raised.value.messages) == ["a"]
    assert (sender.stats().failed, sender.stats().pending) == (1, 0)


async def test_closing_retries_at_once_and_then_at_least_twice_a_second(sink, dead_letters):
    sink.raise_error(times=None)
    retry = RetryPolicy(initial_delay=100, max_delay=100)
    async with make_sender(sink, on_failure=dead_letters, retry=retry) as sender:
        sender.enqueue(1, "orders")
        await let_it_run()
    assert len(sink.batches) >= 1 + 1 + 2 * 10


async def test_what_is_left_goes_to_on_failure_and_says_whether_it_was_in_flight(
    sink, dead_letters
):
    sink.hang(times=None)
    options = {"max_concurrency": 1, "requests_per_worker": 1}
    async with make_sender(sink, on_failure=dead_letters, **options) as sender:
        sender.enqueue_many(["in flight", "waiting"], "orders")
    assert dead_letters.payloads == ["in flight", "waiting"]
    assert ["outcome unknown" in m.last_error for m in dead_letters.messages] == [True, False]
    assert sender.undelivered == []


@pytest.mark.parametrize("fault", [FakeHandler.hang, FakeHandler.raise_error])
async def test_closing_raises_if_on_failure_fails(sink, dead_letters, fault):
    sink.hang(times=None)
    fault(dead_letters, times=None)
    sender = make_sender(sink, on_failure=dead_letters, handler_timeout=2)
    for channel in "abc":
        sender.enqueue(channel, channel)
    watch = Stopwatch()
    with pytest.raises(UndeliveredError) as raised:
        await sender.aclose(1)
    assert sorted(payloads(raised.value.messages)) == ["a", "b", "c"]
    assert all("in flight" in message.last_error for message in raised.value.messages)
    assert watch.seconds <= 1 + 2.001


async def test_closing_raises_with_just_those_that_on_failure_refused(sink, dead_letters):
    sink.raise_error(times=None)
    dead_letters.fail("b", times=None)
    sender = make_sender(sink, on_failure=dead_letters)
    sender.enqueue_many(["a", "b"], "orders")
    with pytest.raises(UndeliveredError) as raised:
        await sender.aclose(1)
    assert payloads(raised.value.messages) == ["b"]


async def test_a_handler_that_resists_cancellation_cannot_hold_up_the_close():
    release = anyio.Event()

    class Stubborn(FakeHandler):
        async def send_batch(self, messages, channel):
            await self.aclose()
            return []

        async def aclose(self):
            with anyio.CancelScope(shield=True):
                await release.wait()

    sender = make_sender(Stubborn())
    sender.enqueue(1, "orders")
    watch = Stopwatch()
    with pytest.raises(UndeliveredError):
        await sender.aclose(1)
    assert watch.seconds < 3.5
    release.set()
    await let_it_run()
    assert (sender.stats().sent, sender.stats().failed) == (0, 1)


async def test_a_closed_sender_can_start_again(sink):
    sender = make_sender(sink)
    for number in range(3):
        async with sender:
            await sender.send(number, "orders")
            assert sink.is_open
    assert sender.sent_message_count == 3


def test_a_sender_can_run_on_one_loop_after_another(sink):
    async def main():
        async with sender:
            await sender.send(1, "orders")

    sender = make_sender(sink)
    for backend in ["asyncio", "trio", "asyncio"]:
        anyio.run(main, backend=backend)
    assert sink.payloads == [1, 1, 1]


async def test_starting_or_closing_twice_does_no_harm(sink):
    sender = make_sender(sink)
    await sender.start()
    await sender.start()
    sender.enqueue(1, "orders")
    await sender.aclose()
    await sender.aclose()
    assert sink.batches == [[1]]


async def test_start_and_aclose_may_run_in_different_tasks(sink):
    sender = make_sender(sink)
    for step in (sender.start, lambda: sender.send(1, "orders"), sender.aclose):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(step)
    assert sink.payloads == [1]


async def test_of_two_closes_the_earlier_deadline_holds_and_one_gets_the_messages(sink):
    errors = []

    async def close(timeout):
        try:
            await sender.aclose(timeout)
        except UndeliveredError as error:
            errors.append(error)

    sink.hang(times=None)
    sender = make_sender(sink)
    sender.enqueue(1, "orders")
    watch = Stopwatch()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(close, 20)
        await let_it_run()
        tasks.start_soon(close, 2)
    assert (len(errors), watch.seconds) == (1, pytest.approx(2, abs=0.01))


async def test_an_error_from_the_body_comes_out_as_itself_and_leftovers_are_kept(sink, caplog):
    sink.fail("left", times=None)
    error = KeyError("mine")
    with pytest.raises(KeyError) as raised:
        async with make_sender(sink) as sender:
            sender.enqueue_many(["sent", "left"], "orders")
            raise error
    assert raised.value is error
    assert (sink.payloads, payloads(sender.undelivered)) == (["sent"], ["left"])
    assert "gave up 1 message" in caplog.text


async def test_a_cancelled_body_still_drains(sink):
    sink.delay = 5
    with anyio.move_on_after(1) as scope:
        async with make_sender(sink) as sender:
            sender.enqueue(1, "orders")
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    assert sink.payloads == [1]


@asyncio_only
async def test_a_natively_cancelled_body_still_drains(sink):
    sink.delay = 5
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), make_sender(sink) as sender:
            sender.enqueue(1, "orders")
            await anyio.sleep_forever()
    assert sink.payloads == [1]


@asyncio_only
async def test_a_natively_cancelled_close_settles_its_accounts_at_once(sink):
    sink.hang(times=None)
    sender = make_sender(sink)
    sender.enqueue(1, "orders")
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await sender.aclose()
    assert (sender.stats().failed, payloads(sender.undelivered)) == (1, [1])
    await let_it_run()
    assert not sink.is_open


@asyncio_only
@pytest.mark.parametrize("turns", range(8))
async def test_cancelling_every_task_of_the_sender_loses_nothing(sink, turns):
    sink.delay = 1
    others = asyncio.all_tasks()
    with suppress(UndeliveredError):
        async with make_sender(sink) as sender:
            sender.enqueue_many([1, 2], "orders")
            for _ in range(turns):
                await asyncio.sleep(0)
            for task in asyncio.all_tasks() - others:
                task.cancel()
            await let_it_run()
    assert sink.payloads + payloads(sender.undelivered) == [1, 2]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_program_that_ends_without_closing_still_drains(backend):
    result = run_program(
        """
        import sys, anyio
        from batchsender import GlobalMessageHandler, QueueMessageSender

        async def ship(messages):
            await anyio.sleep(0.05)
            print(len(messages))

        async def main():
            sender = QueueMessageSender()
            sender.add_message_handler(GlobalMessageHandler(ship))
            await sender.start()
            sender.enqueue_many(range(10), "orders")

        anyio.run(main, backend=sys.argv[1])
        """,
        backend,
    )
    assert (result.stdout, result.stderr) == ("10\n", "")


def test_a_sender_whose_loop_was_closed_under_it_refuses_and_reports(sink):
    sender, loop = make_sender(sink), asyncio.new_event_loop()
    loop.run_until_complete(sender.start())
    loop.run_until_complete(let_it_run())
    loop.close()
    sender.enqueue(1, "orders")
    with pytest.raises(SenderClosed):
        sender.enqueue(2, "orders")
    assert payloads(sender.undelivered) == [1]


def test_a_sender_whose_loop_was_closed_under_it_can_start_on_another(sink):
    async def main():
        async with sender:
            await sender.send(2, "orders")

    sender, loop = make_sender(sink), asyncio.new_event_loop()
    loop.run_until_complete(sender.start())
    sender.enqueue(1, "orders")
    loop.close()
    asyncio.run(main())
    assert (sink.payloads, sender.failed_message_count) == ([2], 1)


def test_on_failure_gets_the_leftovers_of_a_cancelled_close_as_the_program_ends(sink):
    async def main():
        sender.enqueue_many(range(30), "orders")
        with suppress(TimeoutError):
            await asyncio.wait_for(sender.aclose(), 0.05)

    sink.hang(times=None)
    dead_letters = FakeHandler(delay=0.02)
    sender = make_sender(sink, on_failure=dead_letters)
    asyncio.run(main())
    assert sorted(dead_letters.payloads) == list(range(30))


@asyncio_only
async def test_cancelling_one_of_two_closes_does_not_end_the_drain(sink):
    sink.delay = 1
    sender = make_sender(sink)
    sender.enqueue(1, "orders")
    impatient, patient = (asyncio.create_task(sender.aclose()) for _ in range(2))
    await anyio.sleep(0.1)
    impatient.cancel()
    await patient
    assert sink.payloads == [1]


@pytest.mark.parametrize("kind", ["function", "handler"])
async def test_on_failure_gets_the_leftovers_of_many_channels_in_time(sink, kind):
    async def keep(messages):
        await dead_letters.send_batch(messages, "any")

    sink.hang(times=None)
    dead_letters = FakeHandler(delay=0.2)
    async with make_sender(sink, on_failure=keep if kind == "function" else dead_letters) as sender:
        for number in range(500):
            sender.enqueue(number, f"channel-{number}")
    assert len(dead_letters.messages) == 500
