"""What a spool keeps across a kill or a close, and who sends it afterward."""

import asyncio
import subprocess

import anyio
import pytest

from batchsender import (
    DeliveryFailed,
    GlobalMessageHandler,
    GzipCodec,
    InvalidMessage,
    QueueMessageSender,
)
from batchsender.testing import FakeHandler

from ..support.helpers import Stopwatch, make_sender, real_time, until
from .support import (
    count_rows,
    leave_behind,
    outage,
    query,
    run_until_it_dies,
    start_program,
    what_a_new_start_sends,
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "call",
    ["await sender.put(n, 'events')", "await asyncio.to_thread(sender.put_blocking, n, 'events')"],
)
async def test_what_put_returned_for_survives_sigkill(spool, call):
    run_until_it_dies(f"await sender.start()\nfor n in range(300): {call}\ndie()", spool)
    assert (await what_a_new_start_sends(spool)).payloads == list(range(300))


@pytest.mark.parametrize("begin", ["await sender.start()", "pass"])
async def test_enqueued_messages_are_committed_even_if_the_loop_never_runs(spool, begin):
    body = f"""
        import sqlite3
        {begin}
        await sender.put(0, "events")
        for n in range(1, 2000):
            sender.enqueue(n, "events")
        reader = sqlite3.connect(sys.argv[1])
        while reader.execute("SELECT count(*) FROM messages").fetchone()[0] < 2000:
            time.sleep(0.01)
        die()
    """
    run_until_it_dies(body, spool)
    assert (await what_a_new_start_sends(spool)).payloads == list(range(2000))


async def test_a_program_that_exits_without_starting_keeps_its_messages(spool):
    with start_program("for n in range(5000): sender.enqueue(n, 'events')", spool) as program:
        assert program.wait() == 0
    assert (await what_a_new_start_sends(spool)).payloads == list(range(5000))


async def test_a_message_keeps_its_id_key_and_headers(spool):
    tried = []

    async def down(messages):
        tried.extend(messages)
        raise ConnectionError

    headers = {"tenant": "é", "raw": b"\x00\xff", "n": [1, 2.5, None]}
    async with make_sender(GlobalMessageHandler(down), spool=spool) as sender:
        sender.enqueue("x", "it's; \x00 odd", key="k'\"", headers=headers)
        await until(lambda: tried)
    [message] = (await what_a_new_start_sends(spool)).messages
    assert (message.id, message.channel) == (tried[0].id, "it's; \x00 odd")
    assert (message.key, message.headers) == ("k'\"", headers)


VALUES = [b"", b"\x00\xff", b'{"a": 1}', "", "\x00é🙂", '"quoted"', 0, False, 2**80, 0.1, [], {}]
VALUES += [{"a": [1, None, {"b": "c"}]}]


async def test_a_plain_function_gets_equal_values_before_and_after_a_restart(spool, sink):
    async with make_sender(sink, spool=spool) as sender:
        sender.enqueue_many(VALUES, "events")
    await leave_behind(spool, VALUES)
    for received in (sink.payloads, (await what_a_new_start_sends(spool)).payloads):
        assert [(type(each), each) for each in received] == [(type(each), each) for each in VALUES]


async def test_a_handler_that_changes_a_payload_does_not_change_what_is_stored(spool):
    async def spoil(messages):
        messages[0].payload.clear()
        raise ConnectionError

    async with make_sender(GlobalMessageHandler(spoil), spool=spool) as sender:
        sender.enqueue({"a": 1}, "events")
    assert (await what_a_new_start_sends(spool)).payloads == [{"a": 1}]


async def test_encoded_messages_are_not_encoded_twice(spool):
    await leave_behind(spool, [{"a": 1}], codec=GzipCodec())
    sink = FakeHandler(codec=GzipCodec())
    async with make_sender(sink, spool=spool):
        pass
    [message] = sink.messages
    assert (message.payload, message.format) == GzipCodec().encode({"a": 1}, None)


async def test_a_plain_function_gets_values_that_were_stored_compressed(spool):
    await leave_behind(spool, [{"a": 1}], codec=GzipCodec())
    assert (await what_a_new_start_sends(spool)).payloads == [{"a": 1}]


async def test_what_was_left_goes_before_what_is_new(spool, sink):
    await leave_behind(spool, range(1200))
    await leave_behind(spool, range(1200, 1300))
    sender = make_sender(sink, spool=spool, ordered=True, max_pending=100)
    sender.enqueue(1300, "events")
    async with sender:
        sender.enqueue(1301, "events")
        assert await sender.flush(timeout=20)
        assert sink.payloads == list(range(1302))
    assert (sender.enqueued_message_count, sender.sent_message_count) == (1302, 1302)


async def test_what_was_sent_is_not_sent_again(spool, sink):
    async with make_sender(sink, spool=spool) as sender:
        for number in range(50):
            await sender.put(number, "events")
    assert len(sink.payloads) == 50
    assert (await what_a_new_start_sends(spool)).payloads == []


@real_time
async def test_closing_in_an_outage_is_quick_and_gives_up_nothing(spool, dead_letters):
    sender = make_sender(outage(), spool=spool, on_failure=dead_letters, shutdown_timeout=60)
    async with sender:
        sender.enqueue_many(range(1000), "events")
        stopwatch = Stopwatch()
    assert stopwatch.seconds < 10
    assert (dead_letters.messages, sender.undelivered) == ([], [])
    assert (sender.pending_message_count, sender.failed_message_count) == (1000, 0)
    assert not await sender.wait_for_idle()
    assert count_rows(spool) == 1000


async def test_a_close_goes_on_while_messages_get_through(spool):
    sink = FakeHandler(delay=0.1)
    sink.fail("bad", times=None)
    async with make_sender(sink, spool=spool, requests_per_worker=1, max_concurrency=2) as sender:
        sender.enqueue_many(["bad", *range(14)], "events")
    assert sorted(sink.payloads) == list(range(14))


async def test_a_cancelled_close_loses_nothing(spool):

    sender = make_sender(outage(), spool=spool)
    await sender.start()
    sender.enqueue_many(range(1000), "events")
    closing = asyncio.create_task(sender.aclose())
    await anyio.lowlevel.checkpoint()
    closing.cancel()
    await sender.aclose()
    assert (await what_a_new_start_sends(spool)).payloads == list(range(1000))


async def test_a_sender_that_starts_again_counts_each_message_once(spool):
    sink = outage()
    sender = make_sender(sink, spool=spool, max_pending=10)
    sender.enqueue_many(range(100), "events")
    await sender.aclose(timeout=0.05)
    sink.recover()
    async with sender:
        assert await sender.wait_for_idle(timeout=20)
    assert sorted(sink.payloads) == list(range(100))
    assert (sender.enqueued_message_count, sender.pending_message_count) == (100, 0)


async def test_a_close_tells_a_waiting_send_where_its_message_is(spool):
    sender = make_sender(outage(), spool=spool, max_pending=1)

    async def send(payload):
        with pytest.raises(DeliveryFailed, match="the spool keeps it"):
            await sender.send(payload, "events")

    async with anyio.create_task_group() as tasks, sender:
        for payload in "abc":
            tasks.start_soon(send, payload)
        await until(lambda: sender.pending_message_count == 3)
        await anyio.sleep(0.05)
    assert count_rows(spool) == 3


async def test_messages_given_up_stay_with_their_error_and_are_not_sent_again(spool, dead_letters):
    async def refuse(messages, channel):
        return [message.reject("no \udc80 good") for message in messages]

    async with make_sender(refuse, spool=spool, on_failure=dead_letters) as sender:
        sender.enqueue({"a": 1}, "events")
    assert dead_letters.payloads == [{"a": 1}]
    assert (await what_a_new_start_sends(spool)).payloads == []
    rows = query(spool, "SELECT body, attempts, last_error FROM messages WHERE holder = -1")
    assert rows == [(b'{"a":1}', 1, "no \\udc80 good")]


async def test_a_live_senders_messages_are_taken_over_only_when_it_dies(spool, sink):
    body = """
        await sender.start()
        for n in range(20):
            await sender.put(n, "events")
        if os.fork() == 0:  # a child that outlives it must not make it seem alive
            sys.stdin.read()
            os._exit(0)
        print(flush=True)
        await asyncio.sleep(100)
    """
    with start_program(body, spool, stdin=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            async with make_sender(sink, spool=spool) as sender:
                await sender.send("mine", "events")
                assert sink.payloads == ["mine"]
                other.kill()
                await until(lambda: len(sink.payloads) == 21)
        finally:
            other.kill()
    assert sink.payloads == ["mine", *range(20)]


async def test_processes_that_start_together_on_a_new_file_lose_nothing(spool):
    body = """
        sys.stdin.readline()
        await sender.start()
        for n in range(100):
            await sender.put(f"{os.getpid()}-{n}", "events")
        die()
    """
    programs = [start_program(body, spool, stdin=subprocess.PIPE) for _ in range(4)]
    for program in programs:
        program.stdin.close()
    for program in programs:
        with program:
            assert program.wait() == -9
    sent = (await what_a_new_start_sends(spool)).payloads
    for program in programs:
        own = [text for text in sent if text.startswith(f"{program.pid}-")]
        assert own == [f"{program.pid}-{n}" for n in range(100)]


async def test_messages_of_a_channel_with_no_handler_wait_for_one(spool, sink, caplog):
    await leave_behind(spool, ["old"], "orders")
    sender = QueueMessageSender(spool=spool)
    sender.add_message_handler(FakeHandler(), "clicks")
    async with sender:
        assert await sender.wait_for_idle(timeout=5)
        assert "'orders': its spooled messages need a handler" in caplog.text
        sender.add_message_handler(sink, "orders", ordered=True)
        await sender.send("new", "orders")
    assert sink.payloads == ["old", "new"]


async def test_a_forked_child_shares_the_file_and_repeats_nothing(spool):
    body = """
        await sender.put("parent", "events")
        if os.fork() == 0:
            sender.put_blocking("child", "events")
            os._exit(0)
        os.wait()
        await sender.put("parent again", "events")
        die()
    """
    run_until_it_dies(body, spool)
    sent = (await what_a_new_start_sends(spool)).payloads
    assert sorted(sent) == ["child", "parent", "parent again"]


async def test_a_put_that_returns_vouches_for_earlier_enqueues_on_every_channel(spool):
    body = """
        for n in range(10_000):
            sender.enqueue(n, f"channel-{n % 20}")
        sender.put_blocking("last", "events")
        die()
    """
    run_until_it_dies(body, spool)
    assert count_rows(spool) == 10_001


async def test_a_close_waits_for_a_slow_call_even_after_a_failure(spool):
    calls = []

    async def slow(messages, channel):
        calls.append(messages)
        if len(calls) == 1:
            raise ConnectionError
        await anyio.sleep(3.2)
        return []

    async with make_sender(slow, spool=spool) as sender:
        sender.enqueue("a", "events")
    assert (sender.sent_message_count, count_rows(spool)) == (1, 0)


async def test_a_close_stops_early_when_calls_time_out_with_more_channels_than_workers(spool, sink):
    sink.hang(times=None)
    settings = {"shutdown_timeout": 60, "handler_timeout": 0.2, "max_concurrency": 1}
    async with make_sender(sink, spool=spool, **settings) as sender:
        for channel in "abc":
            sender.enqueue("a", channel)
        stopwatch = Stopwatch()
    assert stopwatch.seconds < 20
    assert count_rows(spool) == 3


async def test_a_stored_message_that_the_handler_now_refuses_is_given_up(spool):
    class NoHeaders(FakeHandler):
        def check(self, message):
            if message.headers:
                raise InvalidMessage("no headers, please")

    await leave_behind(spool, ["refused"], headers={"h": 1})
    await leave_behind(spool, ["traced"], headers={"traceparent": "00-1-2-01"})
    sink = NoHeaders()
    async with make_sender(sink, spool=spool) as sender:
        pass
    assert (sink.payloads, sender.failed_message_count) == (["traced"], 1)
