"""BlockingSender within one process. Its exit and its forks have files of their own."""

import contextvars
import inspect
import itertools
import logging
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from batchsender import (
    BlockingSender,
    BufferFull,
    DeliveryFailed,
    GlobalMessageHandler,
    QueueMessageSender,
    SenderClosed,
    SenderSettings,
    UndeliveredError,
    WouldDeadlock,
)

from ..support.helpers import payloads, run_program

WAITS = {
    "put": lambda sender: sender.put("waits", "events"),
    "send": lambda sender: sender.send("waits", "events"),
    "flush": lambda sender: sender.flush(),
    "wait_for_idle": lambda sender: sender.wait_for_idle(),
    "close": lambda sender: sender.close(60),
}


@pytest.fixture
def make():
    senders = []

    def make(handler, *, on_failure=None, name="default", **settings):
        senders.append(BlockingSender(SenderSettings(**settings), name=name, on_failure=on_failure))
        is_a_handler = hasattr(handler, "send_batch")
        senders[-1].add_message_handler(handler if is_a_handler else GlobalMessageHandler(handler))
        return senders[-1]

    yield make
    for sender in senders:
        with suppress(UndeliveredError):
            sender.close(0)


@pytest.fixture
def stalled():
    """A blocking action that gets nowhere until its `gate` is set."""

    def action(messages):
        action.gate.wait()
        action.arrived += payloads(messages)

    action.gate, action.arrived = threading.Event(), []
    yield action
    action.gate.set()


@contextmanager
def signal_handler(handler):
    """Yields a function that signals the main thread."""
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_a_thread(name):
    return f"batchsender-{name}" in [thread.name for thread in threading.enumerate()]


def test_it_has_the_constructor_and_the_methods_of_the_async_sender():
    names = {name for name in vars(QueueMessageSender) if not name.startswith("_")}
    for name in names - {"lifespan"} | {"__init__"}:
        theirs = getattr(QueueMessageSender, name)
        ours = getattr(BlockingSender, "close" if name == "aclose" else name)
        if callable(theirs):
            assert str(inspect.signature(ours)).replace("BlockingTyped", "Typed") == str(
                inspect.signature(theirs)
            )
            assert not inspect.iscoroutinefunction(ours)


def test_its_thread_lives_from_first_use_to_close(make, sink):
    sender = make(sink, name="lazy")
    sender.set_channel_weight("events", 2)
    assert (sender.stats().enqueued, has_a_thread("lazy")) == (0, False)
    sender.enqueue("a", "events")
    eventually(lambda: sink.payloads == ["a"])
    assert has_a_thread("lazy")
    sender.close()
    eventually(lambda: not has_a_thread("lazy"))


def test_every_way_of_sending_delivers_and_is_counted(make, sink):
    sink.reject("bad")
    with make(sink, linger=60) as sender:
        sender.enqueue("a", "events", key="k", headers={"h": 1})
        sender.enqueue_many(["b", "c"], "events")
        sender.put("d", "events")
        sender.put_blocking("e", "events")
        assert sender.pending_message_count == 5
        sender.send("f", "events")
        assert sink.payloads == list("abcdef")
        with pytest.raises(DeliveryFailed):
            sender.send("bad", "events")
    assert (sink.messages[0].key, sink.messages[0].headers) == ("k", {"h": 1})
    counts = sender.enqueued_message_count, sender.sent_message_count, sender.failed_message_count
    assert counts == (7, 6, 1)


def test_a_readiness_probe_passes_before_any_message(make, sink):
    assert make(sink).health().is_flowing


def test_a_closed_sender_refuses_messages_until_it_is_started(make, sink):
    sender = make(sink)
    for number in range(20):
        sender.close()
        with pytest.raises(SenderClosed):
            sender.enqueue("refused", "events")
        assert sender.flush()
        sender.start()
        sender.enqueue(number, "events")
    assert sender.wait_for_idle()
    assert sink.payloads == list(range(20))


def test_a_close_raises_what_it_could_not_send(make, stalled):
    sender = make(stalled)
    sender.enqueue("a", "events")
    with pytest.raises(UndeliveredError) as raised:
        sender.close(0.01)
    assert payloads(raised.value.messages) == payloads(sender.undelivered) == ["a"]


def test_an_error_in_the_body_of_with_comes_before_leftovers(make, stalled):
    with pytest.raises(KeyError), make(stalled, shutdown_timeout=0.01) as sender:
        sender.enqueue("a", "events")
        raise KeyError
    assert payloads(sender.undelivered) == ["a"]


def test_a_flush_from_a_thread_times_out_and_leaves_the_sender_usable(make, stalled):
    sender = make(stalled)
    sender.enqueue("a", "events")
    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(sender.flush, 1).result() is False
    assert time.monotonic() - began >= 0.99
    stalled.gate.set()
    sender.put("b", "events")
    assert sender.flush()
    assert sorted(stalled.arrived) == ["a", "b"]


def test_a_flush_times_out_though_an_async_handler_blocks_the_loop(make, stalled):
    async def block_the_loop(messages):
        stalled(messages)

    sender = make(block_the_loop)
    sender.enqueue("a", "events")
    assert sender.flush(0.01) is False
    stalled.gate.set()
    assert sender.flush()


def test_a_put_waits_for_room_until_its_timeout(make, stalled):
    sender = make(stalled, max_pending=1)
    sender.put("a", "events")
    with pytest.raises(BufferFull):
        sender.put("refused", "events", timeout=0.01)
    threading.Timer(0.05, stalled.gate.set).start()
    sender.put("b", "events")
    sender.close()
    assert stalled.arrived == ["a", "b"]


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("is_async", [False, True])
def test_waiting_in_its_own_handler_raises(make, wait, is_async):
    def action(messages):
        try:
            WAITS[wait](sender)
        except WouldDeadlock as error:
            errors.append(error)

    async def async_action(messages):
        action(messages)

    errors = []
    sender = make(async_action if is_async else action, max_pending=1)
    sender.send("a", "events")
    assert len(errors) == 1


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_interrupts_a_wait_and_nothing_is_accepted_or_lost(make, stalled, wait):
    given_up = []
    sender = make(stalled, max_pending=1, on_failure=given_up.extend)
    sender.enqueue("a", "events")
    with signal_handler(signal.default_int_handler) as ctrl_c, pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, ctrl_c).start()
        WAITS[wait](sender)
    if wait == "close":
        eventually(lambda: payloads(given_up) == ["a"])
    else:
        assert not sender.flush(0)
        stalled.gate.set()
        sender.send("b", "events")
        assert stalled.arrived == ["a", "b"]


def test_threads_that_race_to_the_first_use_all_deliver(make, sink):
    def produce(start):
        together.wait()
        for number in range(start, start + 500):
            sender.enqueue(number, "events")

    sender, together = make(sink), threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(produce, range(0, 4000, 500)))
    sender.close()
    assert sorted(sink.payloads) == list(range(4000))


def test_a_signal_handler_can_enqueue_while_the_sender_starts():
    program = """
        import signal
        from batchsender import BlockingSender, GlobalMessageHandler

        def on_alarm(*_):
            sender.enqueue("signal", "events")
            accepted.append("signal")
            if not has_finished:
                signal.setitimer(signal.ITIMER_REAL, 0.0003)

        accepted, arrived = [], []
        signal.signal(signal.SIGALRM, on_alarm)
        for _ in range(20):
            sender, has_finished = BlockingSender(), False
            sender.add_message_handler(GlobalMessageHandler(arrived.extend))
            signal.setitimer(signal.ITIMER_REAL, 0.0001)
            for _ in range(1000):
                sender.enqueue("main", "events")
                accepted.append("main")
            has_finished = True
            signal.setitimer(signal.ITIMER_REAL, 0)
            sender.close()
        assert len(arrived) == len(accepted) > 20_000
    """
    assert run_program(program).stderr == ""


def test_a_flush_in_a_signal_handler_ends_wherever_it_interrupts_an_enqueue(make, sink):
    def flush_at_a_call(frame, event, argument):
        """A signal can strike at any call. This strikes at each in turn."""
        if event == "call" and next(calls) == turn:
            with suppress(WouldDeadlock):
                flushes.append(sender.flush(5))

    sender, flushes = make(sink), []
    for turn in itertools.count():
        sender.send("so that the loop is asleep", "events")
        calls = itertools.count()
        sys.setprofile(flush_at_a_call)
        sender.enqueue(turn, "events")
        sys.setprofile(None)
        assert all(flushes)
        if next(calls) <= turn:
            break
    assert 0 < len(flushes) < turn


def test_a_log_handler_can_be_the_first_to_use_it(make, sink, caplog):
    class Shipper(logging.Handler):
        def emit(self, record):
            sender.put(record.getMessage(), "logs")

    sender, shipper = make(sink), Shipper()
    caplog.set_level(logging.DEBUG)  # at which asyncio logs the making of a loop
    logging.root.addHandler(shipper)
    try:
        logging.info("hello")
    finally:
        logging.root.removeHandler(shipper)
    sender.close()
    assert "hello" in sink.payloads


def test_a_handler_can_enqueue(make, sink):
    sender = make(lambda messages: sender.enqueue("echo", "echoes"))
    sender.add_message_handler(sink, "echoes")
    sender.enqueue("a", "events")
    assert sender.wait_for_idle()
    assert sink.payloads == ["echo"]


def test_handlers_do_not_see_the_context_of_the_request_that_started_it(make):
    request, seen = contextvars.ContextVar("request", default=None), []
    sender = make(lambda messages: seen.append(request.get()))
    request.set("the first")
    sender.send("a", "events")
    assert seen == [None]


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_nothing_that_a_handler_raises_ends_the_thread(make, sink, error):
    sink.raise_error(error())
    sender = make(sink)
    sender.send("a", "events")
    assert sink.payloads == ["a"]


@pytest.mark.anyio
async def test_it_can_be_called_from_a_thread_that_runs_a_loop(make, sink):
    with make(sink) as sender:
        sender.send("a", "events")
        assert sender.flush()
    assert sink.payloads == ["a"]
