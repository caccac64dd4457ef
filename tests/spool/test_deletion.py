"""Files that are deleted or replaced under a running sender."""

import asyncio
import os
import shutil
import subprocess

import pytest

from batchsender import SpoolError, UndeliveredError

from ..support.helpers import make_sender, payloads, until
from .support import (
    QUICK,
    count_rows,
    leave_behind,
    outage,
    query,
    run_until_it_dies,
    start_program,
    what_a_new_start_sends,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def spool(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder/events.db"


def delete(spool, pattern):
    for file in list(spool.parent.glob(pattern)):
        file.unlink()


def restore_a_backup(spool):
    query(spool, f"VACUUM INTO '{spool}.backup'")
    query(f"{spool}.backup", "PRAGMA journal_mode = WAL")
    os.replace(f"{spool}.backup", spool)


LOSSES = {
    "the file": lambda spool: spool.unlink(),
    "the log": lambda spool: delete(spool, "*-wal"),
    "the log's index": lambda spool: delete(spool, "*-shm"),
    "the lock file": lambda spool: delete(spool, "*-owner*"),
    "the folder": lambda spool: shutil.rmtree(spool.parent),
    "a backup": restore_a_backup,
}


async def fill(sender, numbers):
    sender.enqueue_many(numbers[:-1], "events")
    await sender.put(numbers[-1], "events")


@pytest.mark.parametrize("loss", LOSSES)
async def test_a_close_leaves_everything_in_a_new_file(spool, loss):
    await leave_behind(spool, range(50))
    async with make_sender(outage(), spool=spool, max_pending=20, shutdown_timeout=0) as sender:
        await fill(sender, range(50, 100))
        LOSSES[loss](spool)
    assert (await what_a_new_start_sends(spool)).payloads == list(range(100))
    assert os.listdir(spool.parent) == ["events.db"]


@pytest.mark.parametrize("loss", LOSSES)
async def test_a_running_sender_goes_on_in_order(spool, loss):
    sink = outage()
    async with make_sender(sink, spool=spool, ordered=True, max_pending=20, retry=QUICK) as sender:
        await fill(sender, range(100))
        waiting = asyncio.create_task(sender.send(100, "events"))
        await until(lambda: count_rows(spool) == 101)
        LOSSES[loss](spool)
        await sender.put(101, "events")
        sink.recover()
        await asyncio.wait_for(waiting, 20)
    assert sink.payloads == list(range(102))
    assert (sender.failed_message_count, count_rows(spool)) == (0, 0)


async def test_a_put_after_the_deletion_survives_sigkill_with_all_before_it(spool):
    body = """
        await sender.put("before", "events")
        os.unlink(sys.argv[1])
        await sender.put("after", "events")
        die()
    """
    run_until_it_dies(body, spool)
    assert (await what_a_new_start_sends(spool)).payloads == ["before", "after"]


async def test_another_spool_in_its_place_is_sent_too(spool, tmp_path):
    await leave_behind(tmp_path / "other.db", range(100, 200))
    sink = outage()
    async with make_sender(sink, spool=spool, max_pending=20, retry=QUICK) as sender:
        await fill(sender, range(99))
        os.replace(tmp_path / "other.db", spool)
        await sender.put(99, "events")
        sink.recover()
        await until(lambda: len(sink.payloads) >= 200)
    assert sorted(sink.payloads) == list(range(200))


@pytest.mark.parametrize("pattern", ["*", "*-owner*"])
async def test_processes_that_share_the_files_keep_their_own_messages(spool, sink, pattern):
    body = """
        await sender.start()
        await sender.put("before", "events")
        print(flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        await sender.put("after", "events")
        die()
    """
    with start_program(body, spool, stdin=subprocess.PIPE) as other:
        other.stdout.readline()
        async with make_sender(sink, spool=spool, ordered=True) as sender:
            delete(spool, pattern)
            await sender.send("mine", "events")
            await until(lambda: len(list(spool.parent.glob("*-owner*"))) == 2)
            assert sink.payloads == ["mine"]
            other.stdin.close()
            await until(lambda: len(sink.payloads) == 3)
    assert (sink.payloads, count_rows(spool)) == (["mine", "before", "after"], 0)


async def test_a_sender_that_was_taken_for_dead_leaves_no_row_and_counts_no_loss(spool, sink):
    down = outage()
    async with make_sender(down, spool=spool, max_pending=10, retry=QUICK) as sender:
        await fill(sender, range(100))
        delete(spool, "*-owner*")
        async with make_sender(sink, spool=spool) as newcomer:
            await fill(sender, range(100, 200))
            down.recover()
            assert await sender.wait_for_idle(timeout=20)
    assert {*sink.payloads, *down.payloads} == set(range(200))
    assert sender.failed_message_count == newcomer.failed_message_count == count_rows(spool) == 0
    assert sender.enqueued_message_count == len(down.payloads)


async def test_a_close_hands_back_what_is_in_memory_if_no_file_can_be_made(spool, caplog):
    sender = make_sender(outage(), spool=spool, max_pending=30, shutdown_timeout=0)
    await sender.start()
    await fill(sender, range(100))
    shutil.rmtree(spool.parent)
    spool.parent.write_text("a file, where the folder was")
    with pytest.raises(SpoolError):
        await sender.put("refused", "events")
    with pytest.raises(UndeliveredError) as raised:
        await sender.aclose()
    handed_back = payloads(raised.value.messages)
    assert handed_back[:30] == list(range(30))
    assert (sender.failed_message_count, sender.pending_message_count) == (100, 0)
    assert f"{100 - len(handed_back)} message(s) are missing" in caplog.text
    assert "wait in the spool" not in caplog.text


async def test_a_close_hands_back_a_given_up_message_that_no_file_could_keep(spool):
    async def refuse(messages, channel):
        shutil.rmtree(spool.parent)
        spool.parent.touch()
        with pytest.raises(SpoolError):
            await sender.put("refused", "events")
        return [message.reject("no good") for message in messages]

    sender = make_sender(refuse, spool=spool)
    await sender.start()
    await sender.put("bad", "events")
    await until(lambda: sender.failed_message_count)
    with pytest.raises(UndeliveredError) as raised:
        await sender.aclose()
    assert payloads(raised.value.messages) == ["bad"]


async def test_a_foreign_file_in_its_place_is_left_alone_until_it_is_moved(spool, tmp_path):
    async with make_sender(outage(), spool=spool, max_pending=5, shutdown_timeout=0) as sender:
        await fill(sender, range(20))
        (tmp_path / "notes").write_text("notes\n" * 1000)
        os.replace(tmp_path / "notes", spool)
        with pytest.raises(SpoolError, match="not a batchsender spool"):
            await sender.put("refused", "events")
        assert spool.read_text() == "notes\n" * 1000
        spool.unlink()
        await until(lambda: sender.health().spool_error is None)
    assert (await what_a_new_start_sends(spool)).payloads == list(range(20))
