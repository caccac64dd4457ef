import logging
import os
import sys

import pytest

import batchsender
from batchsender import (
    BatchSenderError,
    ConfigurationError,
    InvalidMessage,
    MessageSender,
    NoHandler,
    QueueMessageSender,
    SenderClosed,
    UndeliveredError,
)
from batchsender.testing import FakeHandler

from ..support.helpers import make_sender, run_program

pytestmark = pytest.mark.anyio


async def test_messages_are_buffered_before_start(sink):
    sender = make_sender(sink)
    sender.enqueue("a", "orders")
    sender.enqueue_many(["b", "c"], "orders")
    assert sink.batches == []
    async with sender:
        assert await sender.wait_for_idle()
        assert sink.batches == [["a", "b", "c"]]


async def test_a_message_carries_what_it_was_given(sink):
    payload, headers = {"n": 1}, {"trace": "abc"}
    async with make_sender(sink) as sender:
        sender.enqueue(payload, "orders", key="user-7", headers=headers)
        headers["trace"] = "changed"
    [message] = sink.messages
    assert message.payload is payload
    assert (message.channel, message.key, message.headers) == ("orders", "user-7", {"trace": "abc"})
    assert (message.retry_count, message.last_error) == (0, None)


async def test_a_channels_own_handler_comes_before_the_default(sink):
    orders = FakeHandler()
    async with make_sender(sink) as sender:
        sender.add_message_handler(orders, channel="orders")
        sender.enqueue(1, "orders")
        sender.enqueue(2, "clicks")
    assert (orders.payloads, sink.payloads) == ([1], [2])


async def test_an_idle_channel_can_be_given_its_own_handler_and_a_busy_one_cannot(sink):
    orders = FakeHandler()
    async with make_sender(sink) as sender:
        sender.enqueue(1, "orders")
        with pytest.raises(ConfigurationError, match="pending"):
            sender.add_message_handler(orders, channel="orders")
        await sender.wait_for_idle()
        sender.add_message_handler(orders, channel="orders")
        sender.enqueue(2, "orders")
    assert (sink.payloads, orders.payloads) == ([1], [2])


def test_a_second_handler_for_a_channel_is_refused(sink):
    with pytest.raises(ConfigurationError, match="has a handler already"):
        make_sender(sink).add_message_handler(FakeHandler())


@pytest.mark.parametrize("handler", [print, FakeHandler, None])
def test_what_is_not_a_handler_is_refused(handler):
    with pytest.raises(ConfigurationError, match=r"GlobalMessageHandler|instance"):
        QueueMessageSender().add_message_handler(handler)


def test_a_channel_without_a_handler_is_refused(sink):
    sender = QueueMessageSender()
    sender.add_message_handler(sink, channel="orders")
    with pytest.raises(NoHandler, match=r"'clicks'.*add_message_handler"):
        sender.enqueue(1, "clicks")


@pytest.mark.parametrize(
    ("payload", "channel", "options"),
    [
        (None, "orders", {}),
        (1, "", {}),
        (1, None, {}),
        (1, "orders", {"key": 7}),
        (1, "orders", {"headers": ["a"]}),
        (1, "orders", {"headers": {1: "a"}}),
    ],
)
def test_a_malformed_call_raises_value_error_and_accepts_nothing(sink, payload, channel, options):
    sender = make_sender(sink)
    for earlier in range(3):  # so that the call meets the fast path
        sender.enqueue(earlier, "orders")
    with pytest.raises(ValueError):
        sender.enqueue(payload, channel, **options)
    assert sender.stats().enqueued == 3


@pytest.mark.parametrize("payloads", [[1, None, 3], "text", b"bytes", {"a": 1}])
def test_enqueue_many_accepts_none_of_a_bad_collection(sink, payloads):
    sender = make_sender(sink)
    with pytest.raises(InvalidMessage):
        sender.enqueue_many(payloads, "orders")
    assert sender.stats().enqueued == 0


async def test_payloads_of_every_kind_and_size_keep_their_order_and_their_count(sink):
    sizes = [1, 1, 1, 50, 2, 3000, 1, 1]
    mixed = [make(size) for make in (bytes, "x".__mul__, range, bytearray) for size in sizes] * 3
    async with make_sender(sink) as sender:
        for number, payload in enumerate(mixed):
            sender.enqueue(payload, "orders", key="k" if number % 7 == 0 else None)
        ranges = 3 * len(sizes) * sys.getsizeof(range(0))
        assert sender.stats().pending_bytes == 3 * 3 * sum(sizes) + ranges + len(mixed[::7])
    assert sink.payloads == mixed
    assert [message.key for message in sink.messages[:8]] == ["k", *[None] * 6, "k"]


async def test_false_payloads_are_messages_like_any_other(sink):
    async with make_sender(sink) as sender:
        for payload in [0, "", b"", [], False]:
            sender.enqueue(payload, "orders")
    assert sink.payloads == [0, "", b"", [], False]


async def test_a_closed_sender_refuses_and_counts_it(sink):
    async with make_sender(sink) as sender:
        sender.enqueue(1, "orders")
    with pytest.raises(SenderClosed):
        sender.enqueue(2, "orders")
    assert (sender.stats().enqueued, sender.stats().refused) == (1, 1)


async def test_an_id_is_unique_and_the_same_on_each_attempt():
    attempts = []

    async def fail_once(messages, channel):
        attempts.append([message.id for message in messages])
        return messages if len(attempts) == 1 else []

    async with make_sender(fail_once) as sender:
        sender.enqueue_many(range(100), "orders")
    assert sorted(attempts[0]) == sorted(each for attempt in attempts[1:] for each in attempt)
    assert len(set(attempts[0])) == 100


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_ids_differ_between_a_process_and_its_fork():
    result = run_program("""
        import os
        from batchsender import Message
        child = os.fork()
        os.write(1, f"{Message(1, 'c').id} ".encode())
        if child:
            os.waitpid(child, 0)
    """)
    assert len(set(result.stdout.split())) == 2


async def test_no_payload_appears_in_a_log_an_error_or_a_repr(sink, caplog):
    caplog.set_level(logging.DEBUG, "batchsender")
    sink.raise_error(times=None)
    sender = make_sender(sink)
    sender.enqueue("s3cret", "orders", key="s3cret", headers={"token": "s3cret"})
    with pytest.raises(UndeliveredError) as raised:
        await sender.aclose(1)
    shown = [caplog.text, raised.value, repr(raised.value), raised.value.messages, sender.stats()]
    assert caplog.records
    assert "s3cret" not in " ".join(map(str, shown))


def test_every_error_derives_from_one_base():
    exported = [getattr(batchsender, name) for name in batchsender.__all__]
    errors = [item for item in exported if isinstance(item, type) and issubclass(item, Exception)]
    assert len(errors) > 10
    assert all(issubclass(error, BatchSenderError) for error in errors)


def test_the_sender_is_a_message_sender():
    assert isinstance(QueueMessageSender(), MessageSender)


async def test_nested_headers_are_copied_too(sink):
    tags = ["a"]
    async with make_sender(sink) as sender:
        sender.enqueue(1, "orders", headers={"meta": {"tags": tags}})
        tags.append("changed")
    assert sink.messages[0].headers == {"meta": {"tags": ["a"]}}
