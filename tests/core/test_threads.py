"""Real threads, signals and finalizers, on real time."""

import gc
import itertools
import signal
import sys
import threading
import time
from contextlib import suppress

import anyio
import pytest

from batchsender import (
    BufferFull,
    GlobalMessageHandler,
    SenderClosed,
    UndeliveredError,
    WouldDeadlock,
)

from ..support.helpers import backends, make_sender, payloads, real_time, run_program, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def short_switch_interval():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


async def in_threads(*functions):
    async with anyio.create_task_group() as tasks:
        for function in functions:
            tasks.start_soon(anyio.to_thread.run_sync, function)


@real_time
async def test_a_message_from_a_thread_wakes_a_sleeping_loop(sink):
    arrived = anyio.Event()

    async def handler(messages):
        arrived.set()

    async with make_sender(GlobalMessageHandler(handler)) as sender:
        threading.Timer(0.05, sender.enqueue, (1, "orders")).start()
        await arrived.wait()  # no timeout, since a timer would wake the loop too
    assert sender.sent_message_count == 1


@real_time
@pytest.mark.parametrize("drain_seconds", [0, 10])
async def test_threads_racing_a_close_lose_nothing(sink, short_switch_interval, drain_seconds):
    def produce(name, offer):
        with suppress(SenderClosed):
            for number in itertools.count():
                with suppress(BufferFull):
                    offer((name, number), f"channel-{number % 2}")
                    accepted.append((name, number))

    sender = make_sender(sink, max_pending=300, requests_per_worker=50)
    offers = [sender.enqueue, sender.enqueue, sender.put_blocking, sender.put_blocking]
    for _ in range(8):
        accepted, left = [], []
        sink.messages.clear()
        sink.batches.clear()
        await sender.start()
        threads = [threading.Thread(target=produce, args=pair) for pair in enumerate(offers)]
        for thread in threads:
            thread.start()
        await until(lambda: len(sink.messages) > 200)
        try:
            await sender.aclose(drain_seconds)
        except UndeliveredError as error:
            left = error.messages
        await in_threads(*(thread.join for thread in threads))
        # One that was in flight at the deadline may be both, and says so.
        certain = [m for m in left if "outcome unknown" not in m.last_error]
        assert set(sink.payloads + payloads(left)) == set(accepted)
        assert len(set(sink.messages + certain)) == len(sink.messages + certain)
        assert not (left and drain_seconds)
    assert sender.stats().pending == 0


@pytest.mark.parametrize("limit", [{"max_pending": 5000}, {"max_total_bytes": 500_000}], ids=str)
def test_threads_cannot_pass_a_bound(sink, short_switch_interval, limit):
    def produce():
        for _ in range(3000):
            with suppress(BufferFull):
                sender.enqueue(b"x" * 100, "orders")
                accepted.append(1)

    sender, accepted = make_sender(sink, **limit), []
    anyio.run(in_threads, *[produce] * 4)
    assert len(accepted) == sender.stats().pending == 5000


@real_time
async def test_each_threads_messages_keep_their_order(sink, short_switch_interval):
    def produce(name):
        for number in range(3000):
            sender.put_blocking((name, number), "orders")

    async with make_sender(sink, ordered=True, max_pending=700) as sender:
        await in_threads(lambda: produce("a"), lambda: produce("b"), lambda: produce("c"))
    for name in "abc":
        assert [number for n, number in sink.payloads if n == name] == list(range(3000))


@real_time
async def test_stats_from_a_thread_always_add_up(sink, short_switch_interval):
    def produce():
        for number in range(20_000):
            sender.put_blocking(number, f"channel-{number % 3}")

    def watch():
        sent = 0
        while sent < 20_000:
            stats = sender.stats()
            assert stats.sent >= sent and stats.pending >= 0
            assert stats.enqueued == sum(
                each.sent + each.failed + each.pending for each in stats.channels.values()
            )
            sent = stats.sent
            time.sleep(0.001)

    async with make_sender(sink) as sender:
        await in_threads(produce, watch)


@real_time
async def test_put_blocking_raises_buffer_full_on_timeout(sink):
    sink.hang()
    async with make_sender(sink, max_pending=1) as sender:
        sender.enqueue(1, "orders")
        with pytest.raises(BufferFull):
            await anyio.to_thread.run_sync(lambda: sender.put_blocking(2, "orders", timeout=0.05))
        sink.recover()
    assert sink.payloads == [1]


@real_time
async def test_another_threads_loop_may_send_and_flush(sink):
    async def elsewhere():
        await sender.send(1, "orders")
        sender.enqueue(2, "orders")
        assert await sender.flush(10)

    async with make_sender(sink) as sender:
        await in_threads(lambda: anyio.run(elsewhere))
        assert sink.payloads == [1, 2]


@backends("asyncio", "trio")
async def test_a_signal_handler_may_enqueue_while_it_interrupts_the_sender(sink):
    accepted, numbers = [], itertools.count()

    def offer(*_):
        number = next(numbers)
        with suppress(BufferFull):
            sender.enqueue(number, "orders")
            accepted.append(number)

    def compete():
        while not done.is_set():
            offer()
            time.sleep(0)

    def interrupt():
        while not done.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.0001)

    done, usual = threading.Event(), signal.signal(signal.SIGUSR1, offer)
    interrupter = threading.Thread(target=interrupt)
    async with make_sender(sink, requests_per_worker=2, max_pending=50) as sender:
        interrupter.start()
        rivals = [threading.Thread(target=compete) for _ in range(2)]
        for rival in rivals:
            rival.start()
        try:
            while len(accepted) < 3000:
                offer()
                await anyio.sleep(0)
        finally:
            done.set()
            for thread in (interrupter, *rivals):
                thread.join()
            signal.signal(signal.SIGUSR1, usual)
    assert sorted(sink.payloads) == sorted(accepted)


@pytest.mark.parametrize("policy", ["raise", "drop_oldest"])
def test_code_that_interrupts_any_line_of_the_sender_may_enqueue(sink, dead_letters, policy):
    """A trace function stands in for signals and finalizers, at hundreds of places."""
    accepted, numbers, lines = [], itertools.count(), itertools.count()

    def offer():
        number = next(numbers)
        with suppress(BufferFull, SenderClosed):
            sender.enqueue(number, f"channel-{number % 3}")
            accepted.append(number)

    def interrupt(frame, event, _):
        if "batchsender" not in frame.f_code.co_filename:
            return None
        if next(lines) % 499 == 0:
            offer()
            assert sender.stats().enqueued <= len(accepted) + 1
        return interrupt

    async def main():
        async with sender:
            while len(accepted) < 3000:
                offer()
                await anyio.sleep(0)

    options = {"max_pending": 30, "requests_per_worker": 20, "when_full": policy}
    sender = make_sender(sink, on_failure=dead_letters, **options)
    usual = sys.gettrace()
    sys.settrace(interrupt)
    try:
        anyio.run(main)
    finally:
        sys.settrace(usual)
    assert sorted(sink.payloads + dead_letters.payloads) == sorted(accepted)


@real_time
async def test_a_finalizer_may_enqueue():
    class Farewell:
        def __del__(self):
            sender.enqueue("bye", "farewells")

    async def discard(messages, channel):
        return []

    async with make_sender(discard) as sender:
        for _ in range(1000):
            sender.enqueue(Farewell(), "orders")
        await sender.wait_for_idle()
        await anyio.sleep(0.01)
        gc.collect()
    assert sender.stats().channels["farewells"].sent == 1000


@real_time
async def test_a_blocking_handler_runs_off_the_loop_and_cannot_wait_on_its_sender():
    seen = []

    def action(messages):
        try:
            sender.put_blocking(2, "orders")
        except WouldDeadlock:
            seen.append(threading.current_thread())

    async with make_sender(GlobalMessageHandler(action), max_pending=1) as sender:
        await sender.send(1, "orders")
    assert len(seen) == 1
    assert seen[0] is not threading.current_thread()


@real_time
async def test_a_thread_past_its_timeout_keeps_its_slot_and_its_batch(sink):
    release, calls = threading.Event(), []

    def action(messages):
        calls.append(payloads(messages))
        release.wait(20)

    sender = make_sender(GlobalMessageHandler(action), handler_timeout=0.05, max_concurrency=1)
    async with sender:
        sender.enqueue(1, "orders")
        await until(lambda: calls)
        sender.enqueue(2, "clicks")
        await anyio.sleep(0.4)
        assert calls == [[1]]
        release.set()
    assert calls == [[1], [2]]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_hung_thread_holds_up_neither_the_close_nor_the_exit(backend):
    result = run_program(
        """
        import sys, threading, anyio
        from batchsender import *

        def hang(messages):
            threading.Event().wait()

        async def main():
            sender = QueueMessageSender(SenderSettings(handler_timeout=0.2), on_failure=hang)
            sender.add_message_handler(GlobalMessageHandler(hang))
            sender.enqueue(1, "orders")
            try:
                await sender.aclose(0.3)
            except UndeliveredError as error:
                print(error.messages[0].last_error)

        anyio.run(main, backend=sys.argv[1])
        """,
        backend,
        timeout=20,
    )
    assert "outcome unknown" in result.stdout
