import asyncio
import gc
import json
import logging
import logging.handlers
import signal
import threading
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime
from types import SimpleNamespace

import anyio
import pytest

from batchsender import (
    BlockingSender,
    ConfigurationError,
    GlobalMessageHandler,
    JsonCodec,
    QueueMessageSender,
    SenderSettings,
)
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.handlers.rabbitmq import RabbitMQHandler
from batchsender.logging import LogHandler
from batchsender.testing import FakeHandler

from .support.helpers import backends, make_sender, run_program

pytestmark = pytest.mark.anyio

log = logging.getLogger("app")


@pytest.fixture
def attach():
    """Makes LogHandlers the root logger's only handlers, at DEBUG."""
    root, ours = logging.getLogger(), []
    level = root.level

    def attach(sender, *args, **options):
        ours.append(LogHandler(sender, *args, **options))
        root.handlers = list(ours)
        root.setLevel(logging.DEBUG)
        return ours[-1]

    yield attach
    root.handlers = [each for each in root.handlers if each not in ours]
    root.setLevel(level)
    while ours:
        ours.pop().close()


def collect(attach):
    """The payloads that a root LogHandler enqueues from now on."""
    payloads = []
    attach(SimpleNamespace(enqueue=lambda payload, channel: payloads.append(payload)))
    return payloads


def texts(sink):
    return [payload["message"] for payload in sink.payloads]


class Unprintable:
    def __repr__(self):
        raise RuntimeError("secret")


def test_a_record_becomes_json_data(attach):
    shipped = collect(attach)
    items = [1]
    log.info("paid %d", 5, extra={"items": items, "at": datetime(2020, 1, 1, tzinfo=UTC)})
    items.append(2)
    [record] = shipped
    assert datetime.fromisoformat(record.pop("time")).tzinfo == UTC
    assert record == {
        "level": "INFO",
        "logger": "app",
        "message": "paid 5",
        "extra": {"items": [1], "at": "2020-01-01T00:00:00Z"},
    }


def test_an_exception_and_a_stack_come_as_text(attach):
    shipped = collect(attach)
    try:
        raise KeyError("k")
    except KeyError:
        log.exception("failed", stack_info=True)
    assert shipped[0]["exception"].endswith("KeyError: 'k'")
    assert "test_an_exception_and_a_stack" in shipped[0]["stack"]


def test_what_has_no_json_form_loses_no_record(attach):
    shipped = collect(attach)
    cycle = []
    cycle.append(cycle)
    extra = {"kind": int, "cycle": cycle, "broken": Unprintable(), "file": "\udcff", "fine": 1}
    log.info("file \udcff", extra=extra)
    log.info("%d", "wrong")
    first, second = json.loads(JsonCodec().encode(shipped, None)[0])
    assert (first["message"], second["message"]) == ("file \\udcff", "'%d' % ('wrong',)")
    assert first["extra"] == {
        "kind": "<class 'int'>",
        "cycle": ["<cycle>"],
        "broken": "<Unprintable>",
        "file": "\\udcff",
        "fine": 1,
    }


@dataclass
class Cart:
    items: int
    owner: object


@pytest.mark.parametrize(
    ("message", "data"),
    [
        ({"cart": {"items": 3}}, {"cart": {"items": 3}}),
        (Cart(3, "ann"), {"items": 3, "owner": "ann"}),
        ([1, {"a": 2}], {"items": [1, {"a": 2}]}),
        (KeyError("no structure"), None),
    ],
)
def test_a_message_that_has_a_structure_keeps_it_beside_its_text(attach, message, data):
    shipped = collect(attach)
    log.info(message)
    assert (shipped[0]["message"], shipped[0].get("data")) == (str(message), data)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"items": 3, "kinds": (int, 1)}, {"items": 3, "kinds": ["<class 'int'>", 1]}),
        (Cart(3, Unprintable()), {"items": 3, "owner": "<Unprintable>"}),
        (deque([float("nan"), 10**5000, 1.5]), ["nan", "<int>", 1.5]),
        ({(1, 2): "a", None: "b", "\udcff": "c"}, {"(1, 2)": "a", "None": "b", "\\udcff": "c"}),
        ({1: "number", "1": "text"}, {"1": "number", "1 (2)": "text"}),
        ([[1]] * 2, [[1], [1]]),
    ],
    ids=["a leaf", "a field", "numbers", "keys", "keys with one text", "a repeat"],
)
def test_only_the_odd_part_of_an_extra_becomes_text(attach, value, expected):
    shipped = collect(attach)
    log.info("hello", extra={"value": value})
    assert json.loads(JsonCodec().encode(shipped[0], None)[0])["extra"]["value"] == expected


def test_very_deep_data_keeps_its_upper_levels(attach):
    shipped, nested = collect(attach), {}
    for level in range(5000):
        nested = {"level": level, "inner": nested}
    log.info("hello", extra={"nested": nested})
    assert shipped[0]["extra"]["nested"]["inner"]["level"] == 4998
    assert "<too deep>" in json.dumps(shipped)


async def test_the_formatter_level_filters_and_channel_are_honoured(attach, sink):
    async with make_sender(sink) as sender:
        handler = attach(sender, "audit", level="INFO")
        handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        handler.addFilter(lambda record: record.msg != "filtered")
        log.debug("too low")
        log.info("filtered")
        log.info("kept")
    assert [(m.channel, m.payload) for m in sink.messages] == [("audit", "INFO kept")]


@pytest.mark.parametrize("why", ["BufferFull", "SenderClosed"])
async def test_a_refusal_is_counted_once_and_does_not_recurse(attach, sink, capsys, why):
    sender = make_sender(sink, max_pending=1)
    sender.enqueue("first", "logs")
    if why == "SenderClosed":
        await sender.aclose()
    handler = attach(sender)
    log.error("refused")
    assert (handler.dropped_count, sender.stats().refused) == (1, 1)
    assert f"dropped 1 log record(s) for 'logs': {why}" in capsys.readouterr().err
    await sender.aclose()


def test_drops_are_said_at_intervals_and_at_the_close(attach, capsys, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("batchsender.logging.time", clock)
    handler = attach(QueueMessageSender())  # which has no handler
    for now in (0, 61):
        clock.monotonic = lambda now=now: now
        for _ in range(100):
            log.info("refused")
    handler.close()
    counts = [line.split()[2] for line in capsys.readouterr().err.splitlines()]
    assert (counts, handler.dropped_count) == (["1", "100", "99"], 200)


def test_a_formatter_that_raises_is_counted_and_not_quoted(attach, sink, capsys):
    handler = attach(make_sender(sink))
    handler.setFormatter(logging.Formatter())
    log.info("%r", Unprintable())
    assert handler.dropped_count == 1
    assert capsys.readouterr().err.endswith("'logs': RuntimeError\n")


def test_what_is_logged_while_making_a_record_does_not_recurse(attach, capsys):
    shipped = collect(attach)

    class Talkative:
        def __str__(self):
            log.warning("inner")
            return "outer"

    log.info("%s", Talkative())
    assert [record["message"] for record in shipped] == ["outer"]
    assert capsys.readouterr().err == "inner\n"


@backends("asyncio", "trio")
@pytest.mark.parametrize("place", ["handler", "task", "thread", "on_failure"])
async def test_what_shipping_logs_goes_to_stderr_and_is_not_shipped(attach, capsys, place):
    def thread(messages):
        log.warning("shipping")

    async def handler(messages):
        thread(messages)

    async def task(messages):
        async with anyio.create_task_group() as group:
            group.start_soon(handler, messages)

    async def on_failure(messages):
        messages[0].reject("no")

    action = {"handler": handler, "task": task, "thread": thread, "on_failure": on_failure}[place]
    async with make_sender(GlobalMessageHandler(action), on_failure=thread) as sender:
        attach(sender)
        log.info("hello")
        assert await sender.wait_for_idle(5)
    assert sender.enqueued_message_count == 1
    assert capsys.readouterr().err.count("shipping\n") == 1


async def test_the_senders_own_lines_are_withheld_from_a_logger_that_it_shares(
    attach, sink, capsys
):
    sender = QueueMessageSender(SenderSettings(shutdown_timeout=100), logger=log)
    sender.add_message_handler(sink)
    sink.raise_error(times=30)  # long enough for a line from the sender's timer
    attach(sender)
    async with sender:
        log.warning("hello")
        await sender.wait_for_idle(1000)
    assert texts(sink) == ["hello"]
    assert capsys.readouterr().err.count("failed attempt(s)") > 1


async def test_withheld_records_are_left_to_another_handler_if_there_is_one(attach, capsys):
    async def ship(messages):
        log.warning("shipping")

    other = logging.handlers.BufferingHandler(10)
    async with make_sender(GlobalMessageHandler(ship)) as sender:
        handler = attach(sender)
        logging.getLogger().addHandler(other)
        log.info("hello")
    logging.getLogger().removeHandler(other)
    assert [record.msg for record in other.buffer] == ["hello", "shipping"]
    assert (handler.withheld_count, capsys.readouterr().err) == (1, "")


async def test_withheld_chatter_that_nothing_shows_is_said_once(attach, capsys):
    async def ship(messages):
        for _ in range(50):
            log.debug("chatter")

    async with make_sender(GlobalMessageHandler(ship)) as sender:
        handler = attach(sender)
        log.info("hello")
    [line] = capsys.readouterr().err.splitlines()
    assert (handler.withheld_count, "withheld 1 log record(s)" in line) == (50, True)


async def test_the_trouble_of_a_sender_that_carries_no_logs_is_shipped(attach, sink):
    gc.collect()  # the LogHandlers of earlier tests
    orders = FakeHandler()
    orders.raise_error()
    sender = QueueMessageSender(name="logs")
    sender.add_message_handler(sink)
    async with sender, make_sender(orders) as other:
        attach(sender)
        await other.send(1, "orders")
    assert "channel 'orders': 1 failed attempt(s)" in texts(sink)[0]


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_two_senders_of_logs_do_not_feed_each_other(attach, capsys, is_wrapped):
    async def ship(messages):
        await anyio.sleep(1)
        log.warning("shipping")

    handler = GlobalMessageHandler(ship)
    async with make_sender(handler) as one, make_sender(handler) as two:
        for sender in (one, two):
            attach(SimpleNamespace(enqueue=sender.enqueue) if is_wrapped else sender)
        log.info("hello")
        await anyio.sleep(10)
    assert (one.enqueued_message_count, two.enqueued_message_count) == (1, 1)
    assert capsys.readouterr().err == "shipping\n" * 2


@pytest.mark.parametrize("interrupted", ["emit", "handler"])
async def test_a_signal_handlers_record_is_shipped_whatever_it_interrupts(attach, interrupted):
    received = []

    class Interrupting:
        def __str__(self):
            if interrupted == "emit":
                signal.raise_signal(signal.SIGUSR1)
            return "hello"

    async def ship(messages):
        if interrupted == "handler" and not received:
            signal.raise_signal(signal.SIGUSR1)
        received.extend(message.payload["message"] for message in messages)

    previous = signal.signal(signal.SIGUSR1, lambda *_: log.info("signal"))
    try:
        async with make_sender(GlobalMessageHandler(ship)) as sender:
            attach(sender)
            log.info("%s", Interrupting())
            await sender.wait_for_idle()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert sorted(received) == ["hello", "signal"]


def test_threads_enqueue_at_the_same_time(attach):
    both_inside = threading.Barrier(2, timeout=10)
    handler = attach(SimpleNamespace(enqueue=lambda payload, channel: both_inside.wait()))
    thread = threading.Thread(target=log.info, args=["theirs"])
    thread.start()
    log.info("ours")
    thread.join()
    assert (handler.dropped_count, handler.withheld_count) == (0, 0)


def blocking(handler, **settings):
    sender = BlockingSender(SenderSettings(**settings), name="logs")
    sender.add_message_handler(handler)
    return sender


def test_the_first_records_of_many_threads_start_a_blocking_sender(attach, sink):
    sender = blocking(sink, linger=100)
    handler = attach(sender, flush_timeout=30)
    threads = [threading.Thread(target=log.info, args=["%d", number]) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    handler.flush()
    assert sorted(texts(sink)) == list("01234567")
    sender.close()


def test_flush_gives_up_on_a_destination_that_is_down(attach, sink):
    sink.raise_error(times=None)
    with blocking(sink) as sender:
        handler = attach(sender, flush_timeout=0.01)
        log.info("hello")
        handler.flush()
        assert sender.pending_message_count == 1
        sink.recover()


def test_its_flush_leaves_a_loss_for_the_programs_own_flush_to_report(attach, sink):
    sink.reject("bad")
    with blocking(sink) as sender:
        sender.enqueue("bad", "logs")
        attach(sender, flush_timeout=30).flush()
        assert (sender.failed_message_count, sender.flush()) == (1, False)


def test_nothing_waits_for_the_sender_during_dict_config():
    program = """
        import logging, logging.config
        from batchsender import BlockingSender, GlobalMessageHandler
        from batchsender._core.blocking import lifecycle
        from batchsender.logging import LogHandler

        async def ship(messages):
            logging.getLogger("client")  # This needs the lock that dictConfig holds.
            print(*(message.payload["message"] for message in messages), sep="\\n")

        def make_a_filter():
            logging.warning("during")
            return logging.Filter()

        lifecycle.START_TIMEOUT = 600
        sender = BlockingSender()
        sender.add_message_handler(GlobalMessageHandler(ship))
        logging.root.addHandler(handler := LogHandler(sender, flush_timeout=600))
        filters = {"chatty": {"()": make_a_filter}, "flushing": {"()": lambda: handler.flush()}}
        logging.config.dictConfig({"version": 1, "filters": filters})
        logging.warning("after")
    """
    assert run_program(program, timeout=30).stdout.split() == ["during", "after"]


def test_a_blocking_sender_of_logs_ships_the_trouble_of_another(attach, sink):
    gc.collect()  # the LogHandlers of earlier tests
    orders = FakeHandler()
    orders.raise_error()
    with blocking(sink) as sender, BlockingSender() as other:
        other.add_message_handler(orders)
        attach(sender)
        other.send(1, "orders")
    assert "channel 'orders': 1 failed attempt(s)" in texts(sink)[0]


@pytest.mark.parametrize("ending", ["", "logging.shutdown(); os._exit(0)"])
def test_a_scripts_records_reach_rabbitmq_as_it_ends(rabbitmq, ending):
    program = f"""
        import logging, os, sys
        from batchsender import BlockingSender, SenderSettings
        from batchsender.handlers.rabbitmq import RabbitMQHandler
        from batchsender.logging import LogHandler

        sender = BlockingSender(SenderSettings(linger=100))
        sender.add_message_handler(RabbitMQHandler(sys.argv[1]))
        handler = LogHandler(sender, sys.argv[2], flush_timeout=30)
        logging.basicConfig(level="DEBUG", format="%(message)s", handlers=[handler])
        logging.debug("one")
        logging.debug("two")
        {ending}
    """
    queue = rabbitmq.declare()
    run_program(program, rabbitmq.url, queue)
    assert rabbitmq.bodies(queue) == [b"one", b"two"]


@pytest.mark.parametrize("spool", ["", "logs.db"])
def test_the_shutdown_of_logging_does_not_start_a_drained_sender_again(tmp_path, spool):
    program = """
        import logging, sys
        from batchsender import BlockingSender, MessageHandler
        from batchsender.logging import LogHandler

        class Destination(MessageHandler):
            async def open(self):
                print("connects")

            async def send_batch(self, messages, channel):
                return messages if sys.argv[1] else []  # a spool keeps them through an outage

        sender = BlockingSender(spool=sys.argv[1] or None)
        sender.add_message_handler(Destination())
        logging.basicConfig(handlers=[LogHandler(sender)])
        logging.warning("hello")
    """
    assert run_program(program, spool and str(tmp_path / spool)).stdout == "connects\n"


def test_records_of_an_async_sender_that_never_started_are_said_at_exit():
    program = """
        import logging
        from batchsender import GlobalMessageHandler, QueueMessageSender
        from batchsender.logging import LogHandler

        sender = QueueMessageSender()
        sender.add_message_handler(GlobalMessageHandler(print))
        logging.basicConfig(handlers=[LogHandler(sender)])
        logging.warning("never started")
    """
    [line] = run_program(program).stderr.splitlines()
    assert "1 message(s) are lost: the sender was never started" in line


@pytest.mark.parametrize(
    "options", [{"sender": print}, {"channel": ""}, {"channel": 10}, {"flush_timeout": -1}]
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(ConfigurationError):
        LogHandler(**{"sender": QueueMessageSender(), **options})


@backends("asyncio", "uvloop")
@pytest.mark.parametrize("destination", ["rabbitmq", "kinesalite"])
async def test_a_real_client_at_debug_feeds_nothing_back(attach, rabbitmq, kinesalite, destination):
    if destination == "rabbitmq":
        server, name, client = rabbitmq, rabbitmq.declare(), RabbitMQHandler(rabbitmq.url)
    else:
        server, name = kinesalite, kinesalite.create_stream()
        client = KinesisHandler(**kinesalite.options)
    sender = make_sender(client)
    handler = attach(sender, name)
    async with sender:
        for number in range(3):
            log.debug("%d", number)
            assert await sender.wait_for_idle(30)
            await asyncio.sleep(0.02)
    logging.getLogger().removeHandler(handler)
    assert [json.loads(body)["message"] for body in server.bodies(name)] == ["0", "1", "2"]
    assert (handler.withheld_count > 0, handler.dropped_count) == (True, 0)
