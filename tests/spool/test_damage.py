"""A file with damaged pages is kept aside, and what can be read of it is sent."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from batchsender import JsonCodec, SpoolError
from batchsender.testing import FakeHandler

from ..support.helpers import make_sender, until
from .support import (
    QUICK,
    count_rows,
    leave_behind,
    outage,
    query,
    run_until_it_dies,
    what_a_new_start_sends,
)

pytestmark = pytest.mark.anyio

PAGE = 4096
EVENTS = [f"<{number:04}>".ljust(200) for number in range(1000)]


def overwrite(path, offset, data=bytes(PAGE)):
    """In another process, since closing a file would drop this one's locks on it."""
    code = f"f = open({str(path)!r}, 'r+b'); f.seek({offset}); f.write({data!r}); f.close()"
    subprocess.run([sys.executable, "-Sc", code], check=True)


def zero_the_page_with(spool, event):
    """Return the events that were on it."""
    data = subprocess.check_output(["cat", spool])
    start = data.rindex(event.encode()) // PAGE * PAGE
    overwrite(spool, start)
    return [each for each in EVENTS if each.encode() in data[start : start + PAGE]]


def checkpoint(spool):
    assert query(spool, "PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]


def kept_aside(spool):
    return [file for file in spool.parent.glob("*-damaged-*") if not file.name.endswith("-wal")]


async def test_a_damaged_page_costs_only_its_own_messages(spool, caplog):
    await leave_behind(spool, EVENTS)
    lost = zero_the_page_with(spool, EVENTS[500])
    damaged = spool.read_bytes()
    sent = (await what_a_new_start_sends(spool)).payloads
    assert sent == [event for event in EVENTS if event not in lost]
    assert f"{len(sent)} message(s) were salvaged, and at least {len(lost)} could" in caplog.text
    assert [file.read_bytes() for file in kept_aside(spool)] == [damaged]
    assert count_rows(spool) == 0


@pytest.mark.parametrize("filler", [bytes(PAGE), b"\xc1\x0d" * (PAGE // 2)], ids=["zeros", "junk"])
@pytest.mark.parametrize("part", ["header", "schema", "messages", "messages_by_holder", "holders"])
async def test_damage_outside_the_rows_costs_nothing(spool, part, filler):
    await leave_behind(spool, EVENTS, key="k", headers={"h": 1})
    roots = dict(query(spool, "SELECT name, (rootpage - 1) * 4096 FROM sqlite_master"))
    offset = (roots | {"header": 0, "schema": 2500})[part]
    overwrite(spool, offset, filler[: PAGE - offset % PAGE])
    sink = await what_a_new_start_sends(spool)
    assert sink.payloads == EVENTS
    assert (sink.messages[-1].key, sink.messages[-1].headers) == ("k", {"h": 1})
    assert len(kept_aside(spool)) == 1


async def test_an_empty_spool_with_no_header_is_made_again(spool):
    await what_a_new_start_sends(spool)
    overwrite(spool, 0)
    await leave_behind(spool, ["new"])
    assert (await what_a_new_start_sends(spool)).payloads == ["new"]


@pytest.mark.parametrize("is_last", [False, True])
async def test_a_message_with_a_damaged_overflow_page_is_not_sent_in_part(spool, is_last):
    await leave_behind(spool, [[letter * 20_000] for letter in "abc"], codec=JsonCodec())
    data = spool.read_bytes()
    pages = [data[start : start + PAGE] for start in range(0, len(data), PAGE)]
    page = next(p for p in pages if p[4:99] == b"b" * 95 and (p[:4] == bytes(4)) == is_last)
    overwrite(spool, pages.index(page) * PAGE)
    sink = FakeHandler(codec=JsonCodec())
    async with make_sender(sink, spool=spool, ordered=True):
        pass
    assert [json.loads(each) for each in sink.payloads] == [["a" * 20_000], ["c" * 20_000]]


async def test_a_file_that_was_cut_short_gives_what_is_left(spool):
    await leave_behind(spool, EVENTS)
    os.truncate(spool, spool.stat().st_size // 2 + 100)
    whole_pages = spool.read_bytes()[: spool.stat().st_size // PAGE * PAGE]
    left = [event for event in EVENTS if event.encode() in whole_pages]
    assert (await what_a_new_start_sends(spool)).payloads == left
    assert len(left) > 400


@pytest.mark.parametrize("offset", [0, 40 * PAGE], ids=["header", "frame"])
async def test_commits_after_a_damaged_part_of_the_log_are_sent(spool, offset):
    body = "for n in range(100): await sender.put(n, 'events')\ndie()"
    run_until_it_dies(body, spool)
    overwrite(f"{spool}-wal", offset)
    assert (await what_a_new_start_sends(spool)).payloads == list(range(100))


async def test_a_salvage_keeps_what_was_given_up_and_revives_nothing_that_was_sent(spool):
    async def refuse_one(messages, channel):
        return [each.reject("no good") for each in messages if each.payload == EVENTS[7]]

    await leave_behind(spool, EVENTS)
    async with make_sender(refuse_one, spool=spool):
        pass
    overwrite(spool, 0)
    assert (await what_a_new_start_sends(spool)).payloads == []
    assert query(spool, "SELECT holder, last_error FROM messages") == [(-1, "no good")]


async def test_a_repair_that_a_crash_cut_short_is_finished(spool):
    await leave_behind(spool, EVENTS)
    spool.rename(f"{spool}-damaged")
    assert (await what_a_new_start_sends(spool)).payloads == EVENTS
    assert len(kept_aside(spool)) == 1


@pytest.mark.parametrize("sql", ["PRAGMA application_id = 7", "PRAGMA user_version = 2"])
async def test_a_damaged_file_that_is_foreign_or_newer_is_left_alone(spool, sink, sql):
    await leave_behind(spool, EVENTS)
    query(spool, sql)
    overwrite(spool, 100, bytes(PAGE - 100))
    before = spool.read_bytes()
    with pytest.raises(SpoolError, match="left as it is"):
        await make_sender(sink, spool=spool).start()
    assert (os.listdir(spool.parent), spool.read_bytes()) == (["events.db"], before)


async def test_a_close_replaces_damaged_rows_from_memory(spool):
    async with make_sender(outage(), spool=spool, shutdown_timeout=0) as sender:
        sender.enqueue_many(EVENTS[:-1], "events")
        await sender.put(EVENTS[-1], "events")
        checkpoint(spool)
        zero_the_page_with(spool, EVENTS[500])
    assert (await what_a_new_start_sends(spool)).payloads == EVENTS


async def test_senders_that_share_a_damaged_file_each_go_on_with_their_own(spool):
    sinks = [outage(), outage()]
    first, second = (
        make_sender(sink, spool=spool, ordered=True, max_pending=20, retry=QUICK) for sink in sinks
    )
    async with first, second:
        first.enqueue_many(EVENTS[:-1], "events")
        await first.put(EVENTS[-1], "events")
        second.enqueue_many(range(99), "events")
        await second.put(99, "events")
        checkpoint(spool)
        lost = zero_the_page_with(spool, EVENTS[500])
        sinks[0].recover()
        assert await first.wait_for_idle(timeout=20)
        await second.put(100, "events")
        sinks[1].recover()
        assert await second.wait_for_idle(timeout=20)
    assert sinks[0].payloads == [event for event in EVENTS if event not in lost]
    assert sinks[1].payloads == list(range(101))
    assert (first.failed_message_count, second.failed_message_count) == (len(lost), 0)
    assert (count_rows(spool), len(kept_aside(spool))) == (0, 1)


async def test_a_salvage_with_no_room_waits_for_it(spool, monkeypatch):
    await leave_behind(spool, EVENTS)
    overwrite(spool, 0)
    sink = FakeHandler()
    sender = make_sender(sink, spool=spool, ordered=True)
    usage = shutil.disk_usage(spool)._replace(free=0)
    with monkeypatch.context() as patch, pytest.raises(SpoolError, match="free some space"):
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        await sender.start()
    async with sender:
        await until(lambda: sink.payloads == EVENTS)
