"""BlockingSender with a spool."""

import signal

import pytest

from batchsender import BlockingSender, SpoolError

from ..support.scripts import Script

OUTAGE = """
def fail(messages):
    raise ConnectionError

sender = make(fail, spool="events.db", shutdown_timeout=600)  # Script would not wait that long
"""

USES = {
    "enqueue": lambda sender: sender.enqueue("a", "events"),
    "enqueue_many": lambda sender: sender.enqueue_many(["a"], "events"),
    "put": lambda sender: sender.put("a", "events"),
    "send": lambda sender: sender.send("a", "events"),
    "flush": lambda sender: sender.flush(),
    "start": lambda sender: sender.start(),
}


def test_a_script_exits_during_an_outage_and_the_next_run_sends_its_messages(tmp_path):
    script = Script(tmp_path, OUTAGE + "enqueue(sender)")
    assert (script.status, script.arrived) == (0, [])
    assert "gave up" not in script.errors
    Script(tmp_path, "make(spool='events.db').start()").delivered_quietly(range(10))


def test_what_put_returned_for_survives_sigkill(tmp_path):
    source = "for n in range(10): sender.put(n, 'events')\nsignal.raise_signal(signal.SIGKILL)"
    assert Script(tmp_path, OUTAGE + source).status == -signal.SIGKILL
    Script(tmp_path, "assert make(spool='events.db').flush(30)").delivered_quietly(range(10))


def test_a_pools_workers_and_their_parent_share_a_spool(tmp_path):
    source = """
        from multiprocessing import get_context
        sender = make(spool="events.db")

        def task(number):
            sender.enqueue(number, "events")

        enqueue(sender, range(5))
        with get_context("fork").Pool(2) as pool:
            pool.map(task, range(5, 10))
    """
    Script(tmp_path, source).delivered_quietly(range(10))


@pytest.mark.parametrize("use", USES)
def test_a_file_that_is_not_a_spool_raises_until_it_is_moved(tmp_path, sink, use):
    file = tmp_path / "notes.txt"
    file.write_text("not a spool\n" * 100)
    sender = BlockingSender(spool=file)
    sender.add_message_handler(sink)
    for _ in range(2):
        with pytest.raises(SpoolError, match=r"notes\.txt"):
            USES[use](sender)
    assert (sender.enqueued_message_count, file.read_text()) == (0, "not a spool\n" * 100)

    file.unlink()
    sender.send("b", "events")
    sender.close()
    assert sink.payloads == ["b"]
