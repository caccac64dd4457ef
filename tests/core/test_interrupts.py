"""Signal handlers that raise, or that wait for a lock, in the middle of the sender's code."""

import asyncio
import itertools
import logging
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial

import anyio
import pytest

from batchsender import GlobalMessageHandler, UndeliveredError
from batchsender.jobs import Jobs
from batchsender.queues import Worker, WorkerSettings, open_queue
from batchsender.testing import FakeHandler

from ..support.helpers import make_sender, payloads, run_program
from ..support.virtual_time import VirtualTimeLoop


@contextmanager
def interrupting(position, interrupt):
    """Call `interrupt` at one of the places where Python runs signal handlers: around calls."""
    places, happened = itertools.count(), []

    def profile(frame, event, _):
        is_a_place = event in ("call", "c_return") and "_core" in frame.f_code.co_filename
        if is_a_place and next(places) == position:
            happened.append(True)
            interrupt()

    sys.setprofile(profile)
    try:
        yield happened
    finally:
        sys.setprofile(None)


def ctrl_c():
    raise KeyboardInterrupt


def test_ctrl_c_anywhere_in_enqueue_loses_nothing_and_bends_no_count():
    for position in itertools.count():
        sink, accepted = FakeHandler(), []
        sender = make_sender(sink)
        with suppress(KeyboardInterrupt), interrupting(position, ctrl_c) as happened:
            for number in range(12):
                sender.enqueue(number, "orders")
                accepted.append(number)
        asyncio.run(sender.aclose())
        assert sink.payloads in (accepted, [*accepted, len(accepted)])
        assert sender.stats().enqueued == sender.stats().sent == len(sink.payloads)
        if not happened:
            break
    assert position > 100


@pytest.mark.filterwarnings("ignore")  # of the coroutines that an interrupt leaves unstarted
@pytest.mark.parametrize("ordered", [False, True])
def test_ctrl_c_anywhere_on_the_loop_loses_nothing_silently(caplog, ordered):
    caplog.set_level(logging.CRITICAL)
    for position in itertools.count():
        sink = FakeHandler()
        sink.fail(1)
        sender = make_sender(sink, requests_per_worker=3, ordered=ordered)
        for number in range(5):
            sender.enqueue(number, "orders")
        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            runner.run(sender.start())
            with suppress(KeyboardInterrupt), interrupting(position, ctrl_c) as happened:
                runner.run(asyncio.sleep(1))
            with suppress(UndeliveredError):
                runner.run(sender.aclose())
        assert set(sink.payloads + payloads(sender.undelivered)) == set(range(5)), position
        if not happened:
            break
    assert position > 300


def test_the_messages_of_interrupting_code_keep_their_order():
    def enqueue_two():
        sender.enqueue("too large for the slots of the quota", "orders")
        sender.enqueue("b", "orders")

    for position in range(1, 40):
        sink = FakeHandler()
        sender = make_sender(sink)
        for _ in range(3):
            sender.enqueue("a", "orders")
        with interrupting(position, enqueue_two):
            sender.enqueue("x", "clicks")
        asyncio.run(sender.aclose())
        assert [m.payload[0] for m in sink.messages if m.channel == "orders"] == list("aaatb")


def test_a_signal_handler_may_wait_for_a_thread_that_enqueues(sink):
    """As when it logs, and the thread that holds the log handler's lock is in enqueue."""

    def wait_for_another_thread():
        thread = threading.Thread(target=sender.enqueue, args=("thread", "clicks"), daemon=True)
        thread.start()
        thread.join(10)
        assert not thread.is_alive()

    sender = make_sender(sink)
    with interrupting(30, wait_for_another_thread) as happened:
        sender.enqueue("main", "orders")
    asyncio.run(sender.aclose())
    assert happened
    assert sorted(sink.payloads) == ["main", "thread"]


def test_an_exit_on_sigterm_is_not_taken_for_a_handlers_failure():
    result = run_program("""
        import asyncio, signal, sys
        from batchsender import GlobalMessageHandler, QueueMessageSender

        async def ship(messages):
            if not messages[0].retry_count:
                signal.raise_signal(signal.SIGTERM)
            print("sent")

        async def main():
            async with QueueMessageSender() as sender:
                sender.add_message_handler(GlobalMessageHandler(ship))
                sender.enqueue(1, "orders")
                await asyncio.sleep(20)
                print("still running")

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        asyncio.run(main())
    """)
    assert result.stdout == "sent\n"


class Stopper:
    def __call__(self, number, frame):
        sys.exit(number)

    def stop(self, *arguments):
        sys.exit(arguments[0])

    def stop_once(self, number, frame):
        signal.signal(number, signal.SIG_IGN)
        sys.exit(number)

    def stop_once_with_no_arguments_left(self, number, frame):
        del number, frame
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        sys.exit(signal.SIGUSR1)


SIGNAL_HANDLERS = {
    "a partial": partial(Stopper.stop, None),
    "a bound method": Stopper().stop,
    "an object": Stopper(),
    "one that uninstalls itself": Stopper().stop_once,
    "one that also deletes its arguments": Stopper().stop_once_with_no_arguments_left,
    "one that is written in C": partial(max, key=sys.exit),
}


@contextmanager
def on_sigusr1(handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


async def in_a_sender(work, url):
    async with make_sender(GlobalMessageHandler(work)) as sender:
        await sender.send(1, "orders")


async def in_a_task_group(work, url):
    async def with_a_group(messages):
        async with anyio.create_task_group():
            await work(messages)

    await in_a_sender(with_a_group, url)


async def in_a_worker(work, url):
    async with open_queue(url) as queue:
        await queue.publish([1], "orders")
        worker = Worker(queue, WorkerSettings(max_idle=0))
        worker.add_message_handler(GlobalMessageHandler(work), "orders")
        await worker.run()


async def in_a_job(work, url):
    jobs = Jobs(url)
    await jobs.job(work, name="work", tries=1).dispatch(1)
    await jobs.worker(WorkerSettings(max_idle=0)).run()


@pytest.mark.parametrize("host", [in_a_sender, in_a_task_group, in_a_worker, in_a_job])
@pytest.mark.parametrize("kind", SIGNAL_HANDLERS)
def test_the_exit_of_any_kind_of_signal_handler_ends_the_program(tmp_path, kind, host):
    async def work(argument):
        if next(calls) == 0:
            signal.raise_signal(signal.SIGUSR1)

    calls = itertools.count()
    with on_sigusr1(SIGNAL_HANDLERS[kind]), pytest.raises(SystemExit) as raised:
        asyncio.run(host(work, f"sqlite:///{tmp_path}/queue.db"))
    assert raised.value.code == signal.SIGUSR1


@pytest.mark.parametrize(
    ("kind", "is_async"), [("an object", True), ("one that is written in C", False)]
)
def test_a_message_handlers_own_exit_only_fails_its_call(kind, is_async):
    def work(messages):
        retry_counts.append(messages[0].retry_count)
        if len(retry_counts) == 1:
            sys.exit(1)

    async def async_work(messages):
        work(messages)

    retry_counts = []
    with on_sigusr1(SIGNAL_HANDLERS[kind]):
        asyncio.run(in_a_sender(async_work if is_async else work, None))
    assert retry_counts == [0, 1]
