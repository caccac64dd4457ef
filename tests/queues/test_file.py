import errno
import os
import stat
import sys
import threading
import time

import anyio
import pytest

from batchsender import ConfigurationError, InvalidMessage
from batchsender.queues import ABANDONED, Length, QueueError, open_queue
from batchsender.testing import QueueContract

from ..support.helpers import backend_options, backends

pytestmark = pytest.mark.anyio

take = QueueContract().take


@pytest.fixture
def anyio_backend(request):
    return backend_options(getattr(request, "param", "asyncio"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "a 100% queue"


@pytest.fixture
def root(folder):
    return folder / "batchsender-queue"


@pytest.fixture
def url(folder):
    return f"{folder.as_uri()}?quiet_seconds=0"


@pytest.fixture
async def queue(url):
    async with open_queue(url) as queue:
        yield queue


@pytest.fixture
def pending(root):
    (pending := root / "channels/events/pending").mkdir(parents=True)
    return pending


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def refuse(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class TestFile(QueueContract):
    @pytest.fixture
    def publish_bare(self, root):
        async def drop(channel, text):
            write(root / "channels" / channel / "pending" / os.urandom(4).hex(), text.encode())

        return drop


async def test_no_name_escapes_or_collides_even_where_case_is_ignored(tmp_path, root, queue):
    channels = ["a", "A", "%41", ".", "..", "../../../x", "/x", "a.", "é", "e\u0301", "a\\b"]
    for channel in channels:
        await queue.publish([channel], channel)
    assert len({name.lower() for name in os.listdir(root / "channels")}) == len(channels)
    assert {*tmp_path.glob("*"), *tmp_path.glob("*/*")} == {root.parent, root}
    assert await queue.channels() == sorted(channels)
    assert [(await take(queue, 1, channel))[0].payload for channel in channels] == channels


async def test_a_name_too_long_for_a_folder_is_refused(queue):
    with pytest.raises(InvalidMessage, match="too long"):
        await queue.publish(["a"], "A" * 86)


async def test_an_id_is_never_a_path(root, pending, queue):
    for name in "ab":
        write(pending / name, b'{"batchsender":1,"id":"../x","content_type":"text/plain"}')
    await queue.set_aside("events", await take(queue, 2), error="no")
    assert await queue.retry("events", ["../x"]) == ["../x", "../x"]
    assert list(root.rglob("x*")) == []


@backends("asyncio", "trio")
async def test_everything_is_private(folder, queue):
    await queue.publish(range(3), "events")
    await queue.publish(["a"], "events", delay=60)
    await queue.set_aside("events", (await take(queue, 2))[:1])
    await queue.request_restart()
    modes = {stat.filemode(path.stat().st_mode) for path in [folder, *folder.rglob("*")]}
    assert modes == {"drwx------", "-rw-------"}


async def test_another_user_may_look_but_not_write(queue, monkeypatch):
    await queue.publish(["a"], "events")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ConfigurationError, match="run as that user"):
        await queue.lease("events")
    assert await queue.length("events") == Length(1, 0, 0)


async def test_other_things_in_the_folder_are_left_alone(folder, root, queue):
    for path in ("events/pending/a", "format", "channels/mine/failed/a"):
        write(folder / path, b"mine")
    write(root / "channels/events/failed/notes.txt", b"mine")
    before = contents(folder)
    await queue.publish(["a"], "events")
    await queue.set_aside("events", await queue.lease("events", 10))
    assert (await queue.purge_failed("events"), await queue.channels()) == (1, ["events"])
    assert before.items() <= contents(folder).items()


async def test_looking_at_a_missing_folder_does_not_make_it(folder, queue):
    assert (await queue.channels(), await queue.peek("a")) == ([], [])
    assert (await queue.retry("a", ["id"]), await queue.purge_failed("a")) == ([], 0)
    assert (await queue.find("a", "failed", "id"), await queue.waiting_since("a")) == (None, None)
    assert (await queue.delete("a", "pending", "id"), await queue.restart_mark()) == (0, None)
    assert (await queue.length("a"), await queue.exists()) == (Length(0, 0, 0), False)
    assert not folder.exists()
    await queue.glance(["a"])
    assert await queue.exists()


async def test_a_dropped_file_is_pending_under_the_id_that_it_keeps(pending, queue):
    write(pending / "a.json", b"\xff")
    [seen] = await queue.peek("events")
    assert await queue.length("events") == Length(1, 0, 0)
    [leased] = await take(queue, 1, seconds=0.05)
    [again] = await take(queue, 1)
    assert (leased.id, again.id, again.body, again.attempts) == (seen.id, seen.id, b"\xff", 2)


async def test_a_dropped_file_waits_until_it_has_been_quiet(folder, pending):
    write(pending / "a", b"half")
    async with open_queue(folder.as_uri(), quiet_seconds=3600) as patient:
        assert await patient.lease("events") == []
    async with open_queue(folder.as_uri(), quiet_seconds=0.1) as queue:
        assert (await take(queue, 1))[0].body == b"half"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who has a file open")
async def test_a_dropped_file_waits_while_its_writer_has_it_open(pending, queue):
    with open(pending / "a", "wb", buffering=0) as file:
        file.write(b"half")
        assert await queue.lease("events") == []
        file.write(b" and half")
    assert (await take(queue, 1))[0].body == b"half and half"


async def test_unfinished_files_links_pipes_and_folders_are_no_messages(tmp_path, pending, queue):
    for path in (tmp_path / "secret", pending / ".a", pending / "a.TMP", pending / "folder/a"):
        write(path, b"no")
    (pending / "link").symlink_to(tmp_path / "secret")
    os.mkfifo(pending / "pipe")
    assert (await queue.lease("events"), await queue.length("events")) == ([], Length(0, 0, 0))
    assert len(os.listdir(pending)) == 5


async def test_a_huge_dropped_file_is_set_aside_unread_and_whole(root, pending, queue):
    with open(pending / "huge", "wb") as file:
        file.truncate(2**33)
    assert await queue.lease("events") == []
    assert "over 64 MiB" in (await queue.peek("events", "failed"))[0].last_error
    assert [path.stat().st_size for path in root.rglob("*.dropped")] == [2**33]


async def test_a_lease_lists_only_the_front_of_a_long_queue(root, queue, monkeypatch):
    for number in range(2000):
        at = str(1_700_000_000_000_000 + number * 1000)
        branch = f"channels/events/ready/100/{at[:5]}/{at[5:8]}/{at[8:11]}"
        write(root / branch / f"{at}-{number:016x}.p0.a0", b"%d" % number)
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(listdir(path)) or listdir(path))
    assert [each.body for each in await queue.lease("events", 2)] == [b"0", b"1"]
    assert 0 < len(listed) < 200


async def test_an_emptied_channel_leaves_no_files_or_branches(root, queue):
    await queue.publish(range(3), "events", delay=0.01)
    await queue.acknowledge("events", await take(queue, 3))
    assert await queue.lease("events") == []
    assert [*root.glob("channels/events/*/*"), *root.glob("drafts/*")] == []


async def test_rivals_that_race_for_each_message_share_them_exactly(url, queue):
    taken = []

    async def compete():
        async with open_queue(url) as rival:
            while len(taken) < 150:
                leased = await rival.lease("events", 2)
                await rival.release("events", [each for each in leased if each.attempts == 1])
                await rival.acknowledge("events", [each for each in leased if each.attempts > 1])
                taken.extend(each.payload for each in leased if each.attempts > 1)

    with anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(compete)
            for start in range(0, 150, 5):
                await queue.publish(range(start, start + 5), "events")
    assert sorted(taken) == list(range(150))


@pytest.mark.parametrize("call", ["fsync", "replace"])
async def test_a_full_disk_loses_nothing_and_leaves_no_draft(root, queue, monkeypatch, call):
    await queue.publish(["a"], "events")
    leased = await take(queue, 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        with pytest.raises(QueueError, match="No space"):
            await queue.publish(["b"], "events")
        with pytest.raises(QueueError, match="No space"):
            await queue.set_aside("events", leased, error="no")
    await queue.set_aside("events", leased, error="no")
    assert await queue.length("events") == Length(0, 0, 1)
    assert os.listdir(root / "drafts") == []


async def test_drafts_of_dead_writers_are_removed(root, queue):
    for name in ("old", "new"):
        write(root / f"drafts/{name}.draft", b"half")
    os.utime(root / "drafts/old.draft", (0, 0))
    await queue.lease("events")
    assert os.listdir(root / "drafts") == ["new.draft"]


async def test_format_1_opens_whole(root, queue):
    at, branch, unique = "1700000000000000", "17000/000/000", "0123456789abcde"
    for path, payload in {
        f"ready/095/{branch}/{at}-{unique}0.p5.a0": 0,
        f"ready/100/{branch}/{at}-{unique}1.p0.a1.abandoned": 1,
        f"delayed/{branch}/{at}-for-{at}-{unique}2.p0.a2": 2,
        f"in_progress/{at}-{unique}f/{at}-{unique}3.p0.a3": 3,
        f"failed/{branch}/{at}-{unique}4.p-1.a4": 4,
    }.items():
        body = b'{"batchsender":1,"id":"m","content_type":"application/json","text":"%d"}'
        write(root / "channels/%45vents" / path, body % payload)
    write(root / f"channels/%45vents/ready/100/{branch}/{at}-{unique}5.p0.a0.dropped", b"5")
    write(root / "format", b"1\n")
    write(root / "marks/restart", b"abc")
    assert (await queue.channels(), await queue.restart_mark()) == (["Events"], "abc")
    assert await queue.retry("Events") == ["m"]
    found = [(e.payload, e.attempts, e.last_error) for e in await take(queue, 6, "Events")]
    assert found[:3] == [(0, 1, None), (1, 2, ABANDONED), (2, 3, None)]
    assert found[3:] == [(3, 4, ABANDONED), (b"5", 1, None), (4, 1, None)]


async def test_absurd_numbers_in_a_name_or_an_envelope_stop_nothing(root, pending, queue):
    front = root / "channels/events/ready/100/17000/000/000"
    for number, rest in enumerate(("p0.a" + "9" * 217, "p-" + "9" * 200 + ".a0", "p999.a-7")):
        write(front / f"1700000000000000-{number:016x}.{rest}", b"%d" % number)
    write(pending / "a", b'{"batchsender":1,"id":"m","content_type":"text/plain","due_at":1e308}')
    await queue.release("events", await take(queue, 3), error="no")
    await queue.acknowledge("events", leased := await take(queue, 3))
    assert [each.body for each in leased] == [b"2", b"0", b"1"]
    length = await queue.length("events")
    assert (length.pending + length.failed, length.in_progress) == (1, 0)


async def test_deaths_are_counted_under_names_that_format_1_allows(root, pending, queue):
    write(pending / "a", b"\xff")
    seen = [(await take(queue, 1, seconds=0.02))[0] for _ in range(4)]
    assert [each.deaths for each in seen] == [0, 1, 2, 3]
    assert {(each.id, each.body) for each in seen} == {(seen[0].id, b"\xff")}
    assert [path.name for path in root.rglob("*.p0.*")] == [f"{seen[0].id}.p0.a4"]


async def test_an_abandoned_message_is_leased_on_a_full_disk(queue, monkeypatch):
    await queue.publish(["a"], "events")
    await take(queue, 1, seconds=0.01)
    monkeypatch.setattr(os, "fsync", refuse)
    await queue.acknowledge("events", leased := await take(queue, 1))
    assert (leased[0].deaths, await queue.length("events")) == (1, Length(0, 0, 0))


async def test_a_late_acknowledgement_finds_a_retried_message_and_spares_its_namesake(
    pending, queue
):
    same = b'{"batchsender":1,"id":"m","content_type":"text/plain"}'
    write(pending / "a", same)
    stale = await take(queue, 1, seconds=0.01)
    await queue.set_aside("events", await take(queue, 1), error="no")
    await queue.retry("events")
    write(pending / "a", same)
    for _ in range(2):
        await queue.acknowledge("events", stale)
    assert [each.last_error for each in await queue.peek("events")] == [None]


async def test_a_renewal_does_not_wait_behind_writes_that_hang(queue, monkeypatch):
    await queue.publish(["a"], "events")
    leased, disk_answers = await take(queue, 1), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: disk_answers.wait(20))
    async with anyio.create_task_group() as tasks:
        for _ in range(10):
            tasks.start_soon(queue.publish, ["b"], "events")
        await anyio.wait_all_tasks_blocked()
        assert await queue.extend("events", leased, timeout=5) == []
        disk_answers.set()


async def test_a_glance_lists_few_idle_channels_and_misses_no_message(root, queue, monkeypatch):
    names = [f"c{number}" for number in range(1000)]
    assert await queue.glance(names) == []
    await queue.publish(["a"], "c900")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert await queue.glance(names) == ["c900"]
    assert len(listed) < 500
    write(root / "channels/c99/pending/a", b"dropped")
    with anyio.fail_after(10):
        while await queue.glance(names) != ["c99", "c900"]:
            pass


async def test_a_glance_passes_over_what_no_lease_would_take(root, pending, queue):
    write(pending / "a.tmp", b"half")
    write(root / f"channels/events/in_progress/{0:016}-{0:016}/notes.txt", b"mine")
    assert await queue.glance(["events"]) == []


async def test_a_backlog_is_listed_again_only_where_it_has_changed(root, queue, monkeypatch):
    for number in range(60):
        at = str(1_700_000_000_000_000 + number * 5000)
        write(root / f"channels/events/ready/100/17000/000/{at[8:11]}/{at}-{0:016}.p0.a0", b"")
    await anyio.sleep(0.02)  # a tick of the file system's clock
    later, listed, listdir = time.time_ns() + 10**10, [], os.listdir
    monkeypatch.setattr(time, "time_ns", lambda: later)
    assert await queue.length("events") == Length(60, 0, 0)
    await take(queue, 1)
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(listdir(path)) or listdir(path))
    assert await queue.length("events") == Length(59, 1, 0)
    assert len(listed) < 40


async def test_a_peek_is_bounded_in_bytes(pending, queue):
    for name in "abc":
        write(pending / name, bytes(9 * 2**20))
    assert len(await queue.peek("events")) == 2


async def test_a_newer_format_is_left_alone(root, queue):
    write(root / "format", b"2\n")
    for call in (queue.lease, queue.length, lambda channel: queue.publish(["a"], channel)):
        with pytest.raises(ConfigurationError, match="upgrade batchsender"):
            await call("events")
    assert contents(root) == {root / "format": b"2\n"}


async def test_a_file_in_the_folders_place_is_left_alone(folder, queue):
    write(folder, b"mine")
    with pytest.raises(ConfigurationError, match="give the URL of a folder"):
        await queue.publish(["a"], "events")
    assert folder.read_bytes() == b"mine"


async def test_a_folder_can_be_relative(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with open_queue("file://./here") as queue:
        await queue.publish(["a"], "events")
    assert os.listdir(tmp_path) == ["here"]


@pytest.mark.parametrize("rest", ["", "folder", "me:hunter2@host/a", "/a?b=hunter2", "/a%00"])
def test_a_bad_url_is_refused_without_being_quoted(rest):
    with pytest.raises(ConfigurationError) as caught:
        open_queue(f"file://{rest}")
    assert "hunter2" not in str(caught.value)
