import anyio
import pytest

from batchsender import RetryPolicy

from ..support.helpers import Stopwatch, let_it_run, make_sender
from .test_retry import Allergic

pytestmark = pytest.mark.anyio


def enqueue_keyed(sender, text):
    for payload in text.split():
        sender.enqueue(payload, "orders", key=payload[0])


async def test_an_ordered_channel_has_one_call_at_a_time(sink):
    sink.delay = 1
    async with make_sender(sink, ordered=True, requests_per_worker=2) as sender:
        watch = Stopwatch()
        sender.enqueue_many(range(10), "orders")
        await sender.wait_for_idle()
        assert watch.seconds == pytest.approx(5)


async def test_a_failed_message_holds_back_its_own_key_and_no_other(sink):
    sink.fail("a1", times=3)
    async with make_sender(sink, ordered=True) as sender:
        enqueue_keyed(sender, "a1 b1")
        await let_it_run()
        enqueue_keyed(sender, "a2 b2 a3")
        await anyio.sleep(0.02)
        assert sink.payloads == ["b1", "b2"]
    assert sink.payloads == ["b1", "b2", "a1", "a2", "a3"]


async def test_no_key_counts_as_one_key(sink):
    sink.fail(1, times=3)
    async with make_sender(sink, ordered=True, requests_per_worker=1) as sender:
        sender.enqueue_many([1, 2, 3], "orders")
    assert sink.payloads == [1, 2, 3]


async def test_a_key_goes_on_when_its_failed_message_is_given_up(sink, dead_letters):
    sink.fail("a1", times=None)
    options = {"retry": RetryPolicy(max_attempts=3), "requests_per_worker": 1}
    async with make_sender(sink, ordered=True, on_failure=dead_letters, **options) as sender:
        enqueue_keyed(sender, "a1 a2")
    assert sink.batches == [["a1"]] * 3 + [["a2"]]


async def test_splitting_keeps_each_keys_order():
    handler = Allergic("a3")
    async with make_sender(handler, ordered=True) as sender:
        enqueue_keyed(sender, " ".join(f"{key}{n}" for n in range(8) for key in "abc"))
        await anyio.sleep(60)
        assert len(handler.messages) == 3 + 8 + 8
        handler.bad.clear()
    for key in "abc":
        assert [p for p in handler.payloads if p[0] == key] == [f"{key}{n}" for n in range(8)]


async def test_a_handler_can_have_a_key_resent_from_its_first_failure(sink):
    sink.ordering = "resend_after_failure"
    sink.fail("a2")
    async with make_sender(sink, ordered=True) as sender:
        enqueue_keyed(sender, "a1 a2 b1 a3")
    assert sink.batches == [["a1", "a2", "b1", "a3"], ["a2", "a3"]]
    assert sender.stats().sent == 4


async def test_a_handler_can_have_one_message_of_a_key_in_each_batch(sink):
    sink.ordering = "one_per_key"
    async with make_sender(sink, ordered=True) as sender:
        enqueue_keyed(sender, "a1 a2 b1 a3 b2 c1")
    assert sink.batches == [["a1", "b1", "c1"], ["a2", "b2"], ["a3"]]
