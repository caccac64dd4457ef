"""A sender that the program drops without a close delivers what it has, and then closes."""

import asyncio
import threading

import anyio
import pytest

from batchsender import BlockingSender, SenderSettings
from batchsender.testing import FakeHandler

from ..support.helpers import make_sender, run_program, until

pytestmark = pytest.mark.anyio


class Closable(FakeHandler):
    has_closed = False

    async def aclose(self):
        self.has_closed = True


async def test_a_started_sender_delivers_and_closes():
    sink = Closable()
    sender = make_sender(sink, linger=600)
    await sender.start()
    sender.enqueue("a", "events")
    del sender
    await until(lambda: sink.has_closed)
    assert sink.payloads == ["a"]


async def test_it_outlasts_an_outage_and_says_that_it_is_still_there(caplog):
    sink = Closable()
    sink.raise_error(times=None)
    sender = make_sender(sink, shutdown_timeout=1)
    await sender.start()
    sender.enqueue("a", "events")
    del sender
    await anyio.sleep(100)
    assert "has dropped is still trying to send 1 message(s)" in caplog.text
    sink.recover()
    await until(lambda: sink.has_closed, timeout=100)
    assert sink.payloads == ["a"]


def test_one_that_was_never_started_says_what_it_loses(sink, caplog):
    make_sender(sink).enqueue("a", "events")
    assert "1 message(s) are lost: the sender was never started" in caplog.text


@pytest.mark.parametrize("has_a_spool", [False, True])
def test_a_blocking_sender_delivers_and_ends_its_thread(tmp_path, has_a_spool):
    def has_ended():
        return "batchsender-dropped" not in [thread.name for thread in threading.enumerate()]

    sink, spool = Closable(), tmp_path / "events.db" if has_a_spool else None
    sender = BlockingSender(SenderSettings(linger=600), name="dropped", spool=spool)
    sender.add_message_handler(sink)
    sender.enqueue("a", "events")
    del sender
    asyncio.run(until(has_ended))
    assert (sink.payloads, sink.has_closed) == (["a"], True)


def test_senders_that_their_own_handlers_keep_alive_are_warned_of_once():
    program = """
        from batchsender import BlockingSender, GlobalMessageHandler

        class Tracker:
            def __init__(self):
                self.sender = BlockingSender()
                self.sender.add_message_handler(GlobalMessageHandler(self.ship))

            async def ship(self, messages):
                pass

        for number in range(101):
            Tracker().sender.enqueue(number, "events")
    """
    assert run_program(program).stderr.count("RuntimeWarning: 50 or more senders are running") == 1
