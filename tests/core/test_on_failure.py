"""What becomes of a message that is given up."""

import json
import logging
import threading

import anyio
import pytest

from batchsender import (
    BufferFull,
    DeliveryFailed,
    GzipCodec,
    JsonCodec,
    RetryPolicy,
    UndeliveredError,
)
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, let_it_run, make_sender, payloads, real_time, until

pytestmark = pytest.mark.anyio


async def reject_all(messages, channel):
    return [message.reject("no") for message in messages]


@real_time
async def test_on_failure_may_be_a_plain_function(sink):
    sink.reject(1)
    kept = []
    async with make_sender(sink, on_failure=kept.extend) as sender:
        sender.enqueue(1, "orders")
    assert payloads(kept) == [1]


async def test_on_failure_as_a_handler_gets_its_own_codec_and_limits(sink):
    sink.fail({"n": 1}, {"n": 2}, {"n": 3}, times=None)
    dead_letters = FakeHandler(codec=JsonCodec())
    dead_letters.max_batch_messages = 2
    retry = RetryPolicy(max_attempts=1)
    async with make_sender(sink, on_failure=dead_letters, retry=retry) as sender:
        sender.enqueue_many([{"n": 1}, {"n": 2}, {"n": 3}], "orders")
    batches = [[json.loads(payload)["n"] for payload in batch] for batch in dead_letters.batches]
    assert sorted(batches) == [[1, 2], [3]]
    assert [message.is_dead_letter for message in dead_letters.messages] == [True] * 3
    assert "FakeHandler failed it" in dead_letters.messages[0].last_error


async def test_on_failure_does_not_encode_a_message_twice():
    sink, dead_letters = FakeHandler(codec=GzipCodec()), FakeHandler(codec=GzipCodec())
    sink.raise_error(times=None)
    async with make_sender(sink, on_failure=dead_letters) as sender:
        sender.enqueue("text", "orders")
    assert dead_letters.batches == sink.batches[:1]


@pytest.mark.parametrize("fault", [FakeHandler.hang, FakeHandler.raise_error])
async def test_on_failure_is_retried_and_still_sees_the_reason(sink, dead_letters, fault):
    sink.reject("a")
    fault(dead_letters, times=2)
    async with make_sender(sink, on_failure=dead_letters, handler_timeout=2) as sender:
        sender.enqueue("a", "orders")
        assert await sender.wait_for_idle(5)
    [message] = dead_letters.messages
    assert (message.retry_count, message.last_error) == (0, "FakeHandler rejected it")


@pytest.mark.parametrize("fault", [FakeHandler.hang, FakeHandler.raise_error])
async def test_a_long_outage_of_on_failure_loses_nothing(dead_letters, caplog, fault):
    fault(dead_letters, times=None)
    retry = RetryPolicy(max_attempts=1, max_age=1)
    async with make_sender(reject_all, on_failure=dead_letters, retry=retry) as sender:
        sender.enqueue_many(range(50), "orders")
        await anyio.sleep(3600)
        assert len(dead_letters.batches) < 3600
        dead_letters.recover()
        assert await sender.flush(60)
    assert sorted(dead_letters.payloads) == list(range(50))
    assert "to pass a message to on_failure" in caplog.text


async def test_a_message_that_breaks_on_failure_is_handed_back_alone():
    async def keep(messages):
        if 7 in payloads(messages):
            raise ValueError
        kept.extend(payloads(messages))

    kept = []
    sender = make_sender(reject_all, on_failure=keep)
    await sender.start()
    sender.enqueue_many(range(20), "orders")
    watch = Stopwatch()
    with pytest.raises(UndeliveredError) as caught:
        await sender.aclose()
    assert watch.seconds < 13
    assert payloads(caught.value.messages) == [7]
    assert sorted(kept) == [number for number in range(20) if number != 7]


async def test_what_on_failure_rejected_long_ago_is_handed_back_at_the_close(dead_letters):
    dead_letters.reject("b")
    sender = make_sender(reject_all, on_failure=dead_letters)
    await sender.start()
    sender.enqueue_many(["a", "b", "c"], "orders")
    assert await sender.wait_for_idle()
    with pytest.raises(UndeliveredError) as caught:
        await sender.aclose()
    assert [(each.payload, each.last_error) for each in caught.value.messages] == [("b", "no")]


@pytest.mark.parametrize("say", [lambda each: each, lambda each: each.fail("busy") and None])
async def test_a_function_that_fails_a_message_gets_it_again_with_its_reason(say):
    async def keep(messages):
        calls.append([(each.payload, each.last_error) for each in messages])
        return [say(messages[1])] if len(calls) == 1 else None

    calls = []
    async with make_sender(reject_all, on_failure=keep) as sender:
        sender.enqueue_many([1, 2], "orders")
    assert calls == [[(1, "no"), (2, "no")], [(2, "no")]]


async def test_a_mark_on_one_leftover_of_a_close_is_on_no_other():
    async def keep(messages):
        calls.append(payloads(messages))
        if len(calls) == 1:
            messages[-1].fail("busy")

    calls, down = [], FakeHandler()
    down.hang(times=None)
    async with make_sender(
        down, on_failure=keep, max_concurrency=1, requests_per_worker=1
    ) as sender:
        sender.enqueue_many(range(4), "orders")
    assert calls == [[0, 1, 2, 3], [3]]


async def test_send_does_not_wait_for_an_on_failure_that_is_down(dead_letters):
    dead_letters.raise_error(times=None)
    async with make_sender(reject_all, on_failure=dead_letters) as sender:
        for number in range(3):
            with anyio.fail_after(6), pytest.raises(DeliveryFailed):
                await sender.send(number, "orders")
        dead_letters.recover()


async def test_what_waits_for_on_failure_takes_room(dead_letters):
    dead_letters.raise_error(times=None)
    async with make_sender(reject_all, on_failure=dead_letters, max_total_bytes=1000) as sender:
        sender.enqueue_many([b"x" * 100] * 10, "orders")
        await let_it_run()
        with pytest.raises(BufferFull, match="on_failure"):
            sender.enqueue(b"x", "orders")
        assert "FakeHandler is down" in sender.health().on_failure_error
        assert not sender.health().is_flowing
        dead_letters.recover()
        await sender.put(b"x", "orders", timeout=6)


@pytest.mark.parametrize("waits", [False, True])
async def test_on_failure_has_room_to_move_its_messages_to_another_channel(sink, waits):
    async def move(messages):
        for message in messages:
            if waits:
                await sender.put(message.payload, "dead")
            else:
                sender.enqueue(message.payload, "dead")

    sender = make_sender(reject_all, on_failure=move, max_total_bytes=1000)
    sender.add_message_handler(sink, "dead")
    async with sender:
        sender.enqueue_many([b"x" * 100] * 10, "orders")
        assert await sender.wait_for_idle(1)
    assert len(sink.payloads) == 10


async def test_a_loss_is_logged_though_dict_config_has_disabled_the_logger(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("batchsender.default"), "disabled", True)
    async with make_sender(reject_all) as sender:
        sender.enqueue(1, "orders")
    assert "gave up 1 message(s)" in caplog.text


@real_time
async def test_a_function_that_hangs_is_not_given_its_messages_twice_and_holds_up_no_others():
    def keep(messages):
        calls.append(payloads(messages))
        if len(calls) == 1:
            let_go.wait(20)

    calls, let_go = [], threading.Event()
    async with make_sender(reject_all, on_failure=keep, handler_timeout=0.05) as sender:
        sender.enqueue(1, "orders")
        await until(lambda: calls)
        sender.enqueue(2, "orders")
        await until(lambda: len(calls) == 2)
        let_go.set()
    assert calls == [[1], [2]]
