"""Files that cannot be used, and disks that fill."""

import json
import os
import shutil
import sqlite3
import stat
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchsender import (
    ConfigurationError,
    DiskFull,
    EncodeError,
    InvalidMessage,
    QueueMessageSender,
    SenderSettings,
    SpoolError,
    UndeliveredError,
)

from ..support.helpers import make_sender, payloads, until
from .support import leave_behind, outage, query, start_program, what_a_new_start_sends

pytestmark = pytest.mark.anyio


def other_database(path):
    query(path, "CREATE TABLE messages (text)")


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text('{"event": 1}\n' * 500),
        lambda path: path.write_text("\n"),
        other_database,
    ],
    ids=["text", "one byte", "another database"],
)
async def test_a_file_that_is_not_a_spool_is_named_and_left_alone(spool, sink, make):
    make(spool)
    before = spool.read_bytes(), spool.stat().st_mode
    sender = make_sender(sink, spool=spool)
    with pytest.raises(SpoolError, match=r"events\.db' is not a batchsender spool"):
        await sender.start()
    with pytest.raises(SpoolError):
        sender.enqueue("a", "events")
    assert (spool.read_bytes(), spool.stat().st_mode) == before
    assert os.listdir(spool.parent) == ["events.db"]


async def test_a_newer_format_is_named_and_left_alone(spool, sink):
    await leave_behind(spool, ["a"])
    query(spool, "PRAGMA user_version = 2")
    before = spool.read_bytes()
    with pytest.raises(SpoolError, match=r"format version 2.*upgrade"):
        await make_sender(sink, spool=spool).start()
    assert spool.read_bytes() == before


async def test_a_file_of_format_1_opens_whole(spool):
    with closing(sqlite3.connect(spool)) as connection:
        connection.executescript(Path(__file__).with_name("format_1.sql").read_text())
    messages = (await what_a_new_start_sends(spool)).messages
    assert payloads(messages) == [b"\x00\xff", "text", {"a": [1]}, {"zipped": True}]
    assert (messages[0].key, messages[0].headers) == ("k", {"h": 1})
    assert query(spool, "SELECT body, last_error FROM messages") == [(b"bad", "no good")]


async def test_a_start_succeeds_once_the_missing_folder_is_made(tmp_path, sink):
    sender = make_sender(sink, spool=tmp_path / "folder/events.db")
    sender.enqueue("early", "events")
    with pytest.raises(SpoolError, match="check that its folder exists"):
        await sender.start()
    (tmp_path / "folder").mkdir()
    async with sender:
        sender.enqueue("late", "events")
    assert sink.payloads == ["early", "late"]


async def test_a_close_hands_back_what_the_spool_could_not_take(spool):
    spool.mkdir()
    sender = make_sender(outage(), spool=spool)
    sender.enqueue("precious", "events")
    with pytest.raises(UndeliveredError, match="the spool did not take it") as raised:
        await sender.aclose(timeout=0.05)
    assert payloads(raised.value.messages) == ["precious"]
    assert (sender.failed_message_count, sender.pending_message_count) == (1, 0)


async def test_the_files_are_private_to_their_owner(spool):
    spool.touch(0o666)
    async with make_sender(outage(), spool=spool, shutdown_timeout=0) as sender:
        await sender.put("secret", "events")
        modes = [stat.S_IMODE(file.stat().st_mode) for file in spool.parent.iterdir()]
    assert modes == [0o600] * 4
    assert os.listdir(spool.parent) == ["events.db"]


async def test_making_a_sender_touches_no_file(spool, sink):
    make_sender(sink, spool=spool)
    assert not spool.exists()


async def test_a_copy_of_a_closed_spool_is_complete(spool, tmp_path):
    await leave_behind(spool, range(100))
    copy = shutil.copy(spool, tmp_path / "a copy?#.db")
    assert (await what_a_new_start_sends(copy)).payloads == list(range(100))


async def test_a_disk_that_takes_no_more_refuses_clearly_and_recovers(spool):
    body = """
        import json, resource
        await sender.start()
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, resource.RLIM_INFINITY))
        accepted, errors = [], []
        try:
            for n in range(1000):
                await sender.put(f"{n:10000}", "events")
                accepted.append(n)
        except SpoolError as error:
            errors += [str(error), sender.health().is_flowing]
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        while not sender.health().spool_error is None:
            await asyncio.sleep(0.01)
        await sender.put("1000", "events")
        print(json.dumps([[*accepted, 1000], *errors]), flush=True)
        die()
    """
    with start_program(body, spool) as program:
        accepted, error, was_flowing = json.loads(program.stdout.read())
    assert "not full" in error and not was_flowing
    assert list(map(int, (await what_a_new_start_sends(spool)).payloads)) == accepted


@pytest.fixture
def room_for_pages(monkeypatch):
    """SQLite's own page limit, which fails as a full disk does and needs no privileges."""
    connect, connections = sqlite3.connect, []

    def remember(*args, **options):
        connections.append(connect(*args, **options))
        return connections[-1]

    monkeypatch.setattr(sqlite3, "connect", remember)
    return lambda pages: connections[0].execute(f"PRAGMA max_page_count = {pages}")


async def test_what_enqueue_accepted_on_a_full_disk_is_written_when_there_is_room(
    spool, room_for_pages, caplog
):
    async with make_sender(outage(), spool=spool, shutdown_timeout=0) as sender:
        room_for_pages(20)
        sender.enqueue_many([b"x" * 1000] * 1000, "events")
        await until(lambda: sender.health().spool_error)
        with pytest.raises(DiskFull, match="free some space"):
            sender.enqueue("refused", "events")
        room_for_pages(10_000)
    assert "the spool takes no messages: the disk that holds" in caplog.text
    assert len((await what_a_new_start_sends(spool)).payloads) == 1000


async def test_a_full_disk_does_not_keep_accepted_messages_from_being_sent(spool, room_for_pages):
    sink = outage()
    async with make_sender(sink, spool=spool, max_pending=100) as sender:
        room_for_pages(20)
        sender.enqueue_many([b"x" * 1000] * 1000, "events")
        await until(lambda: sender.health().spool_error)
        sink.recover()
        assert await sender.wait_for_idle(timeout=20)
    assert len(sink.payloads) == 1000


@pytest.mark.parametrize(
    ("payload", "options", "error"),
    [
        (object(), {}, EncodeError),
        ("\udc80", {}, EncodeError),
        ("a", {"key": "\udc80"}, InvalidMessage),
        ("a", {"headers": {"h": object()}}, EncodeError),
    ],
)
def test_what_cannot_be_stored_raises_at_enqueue(spool, sink, payload, options, error):
    sender = make_sender(sink, spool=spool)
    with pytest.raises(error):
        sender.enqueue(payload, "events", **options)
    assert sender.enqueued_message_count == 0


@pytest.mark.parametrize("path", ["", ":memory:", 5])
def test_a_spool_must_be_a_file(path):
    with pytest.raises(ConfigurationError, match="name a file"):
        QueueMessageSender(spool=path)


def test_a_spool_drops_nothing(spool):
    with pytest.raises(ConfigurationError, match="leave it at 'raise'"):
        QueueMessageSender(SenderSettings(when_full="drop_oldest"), spool=spool)


async def test_a_spool_stops_short_of_filling_its_disk_and_recovers_by_sending(spool, monkeypatch):
    def small_disk(path):
        used = sum(file.stat().st_size for file in spool.parent.iterdir())
        return SimpleNamespace(total=8_000_000, free=8_000_000 - used)

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    sink, accepted = outage(), 0
    async with make_sender(sink, spool=spool) as sender:
        with pytest.raises(DiskFull):
            for _ in range(100):
                await sender.put(b"x" * 100_000, "events")
                accepted += 1
        assert small_disk(spool).free > 1_000_000
        sink.recover()
        await until(lambda: not sender.pending_message_count and not sender.health().spool_error)
        await sender.send("more", "events")
    assert len(sink.payloads) == accepted + 1 > 40


@pytest.mark.timeout(30)
def test_a_put_fails_at_once_if_the_spools_thread_cannot_start(tmp_path, sink, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    sender = make_sender(sink, spool=tmp_path / "events.db")
    with monkeypatch.context() as patch, pytest.raises(SpoolError, match="thread did not start"):
        patch.setattr(threading.Thread, "start", refuse)
        sender.put_blocking(1, "orders")
    assert sender.pending_message_count == 0
