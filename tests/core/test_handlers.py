"""The function adapters, and handlers of one's own."""

import asyncio
import contextvars
import functools
import logging
import sqlite3
from collections import UserList, deque
from contextlib import suppress

import anyio
import pytest

from batchsender import (
    ChannelSpecificMessageHandler,
    ConfigurationError,
    CustomMessageHandler,
    GlobalMessageHandler,
    JsonCodec,
    MessageHandler,
    QueueMessageSender,
)

from ..support.helpers import Stopwatch, asyncio_only, let_it_run, make_sender, payloads, real_time

pytestmark = pytest.mark.anyio

ADAPTERS = [
    (GlobalMessageHandler, ()),
    (ChannelSpecificMessageHandler, ("orders",)),
    (CustomMessageHandler, ("orders",)),
]


@pytest.mark.parametrize(("adapter", "extra"), ADAPTERS)
async def test_each_adapter_calls_action_and_on_error_with_its_own_arguments(adapter, extra):
    calls, error = [], OSError()

    async def action(messages, *rest):
        calls.append((payloads(messages), *rest))
        if len(calls) == 1:
            messages.clear()
            raise error
        return []

    async def on_error(messages, *rest):
        calls.append((payloads(messages), *rest))

    async with make_sender(adapter(action, on_error)) as sender:
        sender.enqueue(1, "orders")
    assert calls == [([1], *extra), ([1], *extra, error), ([1], *extra)]


@pytest.mark.parametrize("adapter", [adapter for adapter, _ in ADAPTERS])
@pytest.mark.parametrize("collection", [list, tuple, set, iter])
async def test_each_adapter_retries_the_messages_that_are_returned(adapter, collection):
    batches = []

    async def action(messages, *_):
        batches.append(payloads(messages))
        return collection(messages[1:])

    async with make_sender(adapter(action)) as sender:
        sender.enqueue_many([1, 2, 3], "orders")
    assert batches == [[1, 2, 3], [2, 3], [3]]


@pytest.mark.parametrize("returned", [None, {"Status": 200}, 3, [None, None]], ids=repr)
async def test_a_global_action_need_not_answer(returned):
    async def action(messages):
        return returned

    async with make_sender(GlobalMessageHandler(action)) as sender:
        sender.enqueue(1, "orders")
    assert sender.sent_message_count == 1


@pytest.mark.parametrize(
    ("adapter", "returned", "reason"),
    [
        (CustomMessageHandler, None, "returned None"),
        (CustomMessageHandler, True, "returned a bool"),
        (CustomMessageHandler, [1], "not messages of its batch"),
        (ChannelSpecificMessageHandler, [1], "not messages of its batch"),
    ],
)
async def test_a_wrong_answer_gives_the_batch_up_and_says_so(
    dead_letters, adapter, returned, reason
):
    async def action(messages, channel):
        return returned

    async with make_sender(adapter(action), on_failure=dead_letters) as sender:
        sender.enqueue_many([1, 2], "orders")
    assert dead_letters.payloads == [1, 2]
    assert reason in dead_letters.messages[0].last_error


def test_a_generator_function_is_refused_since_it_would_send_nothing():
    async def action(messages):
        yield

    with pytest.raises(ConfigurationError, match="yields"):
        GlobalMessageHandler(action)


@real_time
@pytest.mark.parametrize("kind", ["plain", "lambda", "partial", "object"])
async def test_any_callable_serves(kind):
    received = []

    async def record(messages):
        received.extend(payloads(messages))

    class Recorder:
        async def __call__(self, messages):
            await record(messages)

    action = {
        "plain": lambda messages: received.extend(payloads(messages)),
        "lambda": lambda messages: record(messages),
        "partial": functools.partial(record),
        "object": Recorder(),
    }[kind]
    async with make_sender(GlobalMessageHandler(action)) as sender:
        await sender.send(1, "orders")
    assert received == [1]


async def test_an_adapter_takes_a_codec():
    received = []

    async def action(messages):
        received.extend(payloads(messages))

    async with make_sender(GlobalMessageHandler(action, codec=JsonCodec())) as sender:
        sender.enqueue({"n": 1}, "orders")
    assert received == [b'{"n":1}']


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [SystemExit(), asyncio.CancelledError(), Unprintable(), BaseExceptionGroup("", [SystemExit()])],
    ids=lambda error: type(error).__name__,
)
async def test_nothing_that_a_handler_raises_stops_the_sender(sink, error):
    sink.raise_error(error)
    async with make_sender(sink) as sender:
        await sender.send(1, "orders")
    assert sink.batches == [[1], [1]]


@asyncio_only
async def test_a_handler_that_cancels_its_own_task_is_retried():
    async def action(messages, channel):
        if messages[0].retry_count == 0:
            asyncio.current_task().cancel()
            await asyncio.sleep(1)
        return []

    async with make_sender(action) as sender:
        await sender.send(1, "orders")
    assert sender.stats().retried == 1


@asyncio_only
async def test_a_call_that_swallows_its_cancellation_gets_another_a_second_later():
    async def action(messages, channel):
        if messages[0].retry_count == 0:
            with suppress(asyncio.CancelledError):
                await anyio.sleep_forever()
            await anyio.sleep_forever()
        return []

    async with make_sender(action, handler_timeout=2) as sender:
        watch = Stopwatch()
        await sender.send(1, "orders")
        assert 3 < watch.seconds <= 3.1


async def test_a_handler_that_changes_its_batch_cannot_bend_the_counts():
    async def vandal(messages, channel):
        for message in messages:
            message.payload, message.channel, message.key = b"x" * 999, "elsewhere", "k"
        failed = [message for message in messages[:1] if not message.retry_count]
        messages.clear()
        return failed

    async with make_sender(vandal, ordered=True) as sender:
        sender.enqueue_many([b"a", b"b"], "orders")
        await sender.wait_for_idle()
        await sender.send(b"c", "orders")
    stats = sender.stats().channels["orders"]
    assert (stats.sent, stats.pending, stats.pending_bytes) == (3, 0, 0)


async def test_a_failing_on_error_is_logged_and_the_batch_still_retried(caplog):
    async def action(messages):
        if not messages[0].retry_count:
            raise OSError("first")

    async def on_error(messages, error):
        raise RuntimeError("second")

    async with make_sender(GlobalMessageHandler(action, on_error)) as sender:
        await sender.send(1, "orders")
    assert "first" in caplog.messages[0] and "second" in caplog.messages[0]


async def test_the_senders_own_logger_is_used_even_if_it_is_broken(sink):
    seen = []

    def broken_filter(record):
        seen.append(record)
        raise RuntimeError

    logger = logging.Logger("mine")
    logger.addFilter(broken_filter)
    sink.raise_error()
    async with QueueMessageSender(logger=logger) as sender:
        sender.add_message_handler(sink)
        await sender.send(1, "orders")
    assert len(seen) == 2


async def test_a_handler_never_sees_a_callers_context_variables():
    user, seen = contextvars.ContextVar("user", default=None), []

    async def action(messages, channel):
        seen.append(user.get())
        return []

    async with make_sender(action) as sender:
        user.set("alice")
        await sender.send(1, "orders")
    assert seen == [None]


class Connected(MessageHandler):
    def __init__(self, failed_opens=0, open_seconds=0):
        self.events = []
        self.failed_opens, self.open_seconds = failed_opens, open_seconds

    async def open(self):
        await anyio.sleep(self.open_seconds)
        self.events.append("open")
        if len(self.events) <= self.failed_opens:
            raise RuntimeError("not yet")

    async def aclose(self):
        self.events.append("close")

    async def send_batch(self, messages, channel):
        self.events.append(payloads(messages))
        return []


async def test_a_handler_opens_and_closes_once_with_the_sender():
    handler, sender = Connected(), QueueMessageSender()
    for channel in "ab":
        sender.add_message_handler(handler, channel)
    async with sender:
        await let_it_run()
        assert handler.events == ["open"]
        await sender.send(1, "a")
    assert handler.events == ["open", [1], "close"]


async def test_start_does_not_wait_for_a_destination_that_comes_up_later():
    handler = Connected(failed_opens=4, open_seconds=3)
    watch = Stopwatch()
    async with make_sender(handler) as sender:
        assert watch.seconds == 0
        sender.enqueue_many([1, 2], "orders")
        await sender.wait_for_idle()
    assert handler.events == ["open"] * 5 + [[1, 2], "close"]


def test_a_handler_without_send_batch_is_refused():
    class Empty(MessageHandler):
        pass

    with pytest.raises(ConfigurationError, match="send_batch"):
        make_sender(Empty())


async def test_a_handler_that_is_also_on_failure_opens_and_closes_once():
    handler = Connected()
    async with make_sender(handler, on_failure=handler) as sender:
        await sender.send(1, "orders")
    assert handler.events == ["open", [1], "close"]


COLLECTIONS = {
    "deque": deque,
    "UserList": UserList,
    "keys": dict.fromkeys,
    "values": lambda failed: {message.id: message for message in failed},
    "view": lambda failed: dict(enumerate(failed)).values(),
    "groups": lambda failed: {"throttled": failed} if failed else {},
    "reversed": reversed,
}


@pytest.mark.parametrize("collect", COLLECTIONS.values(), ids=COLLECTIONS)
@pytest.mark.parametrize("adapter", [GlobalMessageHandler, CustomMessageHandler])
async def test_any_collection_of_failed_messages_is_retried(adapter, collect):
    async def ship(messages, channel=None):
        seen.extend(payloads(messages))
        return collect([each for each in messages if each.payload == 2 and not each.retry_count])

    seen = []
    async with make_sender(adapter(ship)) as sender:
        sender.enqueue_many([1, 2, 3], "orders")
    assert (seen, sender.sent_message_count) == ([1, 2, 3, 2], 3)


@real_time
async def test_a_database_cursor_that_a_function_returns_is_no_failure():
    def insert(messages):
        database = sqlite3.connect(":memory:")  # Only this thread may use it.
        calls.append(payloads(messages))
        return database.execute("SELECT 1")

    calls = []
    async with make_sender(GlobalMessageHandler(insert)) as sender:
        await sender.send(1, "orders")
    assert calls == [[1]]
