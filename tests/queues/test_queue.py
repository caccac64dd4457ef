"""What `Queue` does for every driver."""

import gc
import sys
from datetime import timedelta

import anyio
import psutil
import pytest

from batchsender import ConfigurationError, EncodeError, InvalidMessage
from batchsender.queues import Length, QueueError, delivery, open_queue
from batchsender.queues.drivers.memory import MemoryDriver
from batchsender.queues.envelope import unpack

from ..support.helpers import make_sender, run_program

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("url", ["", "queue.db", "kafka://user:hunter2@host", None])
def test_an_unknown_url_lists_the_known_ones(url):
    with pytest.raises(ConfigurationError, match="sqlite://, memory://") as raised:
        open_queue(url)
    assert "hunter2" not in str(raised.value)


def test_an_unknown_option_is_named():
    with pytest.raises(ConfigurationError, match="'tabel'"):
        open_queue("memory://", tabel="jobs")


def test_a_driver_plugs_in_by_entry_point(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from batchsender.queues.drivers.memory import MemoryDriver\n"
        "class Mine(MemoryDriver): max_batch_messages = 7"
    )
    (about := tmp_path / "mine-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: mine\nVersion: 1")
    (about / "entry_points.txt").write_text("[batchsender.drivers]\nmine = mine:Mine")
    program = "from batchsender.queues import *; print(open_queue('mine://').max_batch_messages)"
    assert run_program(program, python=sys.executable, cwd=tmp_path).stdout == "7\n"


async def test_an_error_shows_no_password(monkeypatch):
    async def fail(*args):
        raise OSError("cannot reach user:p%40ss or user:p@ss")

    monkeypatch.setattr(MemoryDriver, "length", fail)
    with pytest.raises(QueueError, match=r"user:\*\*\* or user:\*\*\*$"):
        await open_queue("memory://user:p%40ss@host").length("events")


async def test_a_service_that_never_answers_hangs_nothing(monkeypatch):
    monkeypatch.setattr(MemoryDriver, "length", lambda *args: anyio.sleep_forever())
    with pytest.raises(QueueError, match="no answer within 30 s"):
        await open_queue("memory://").length("events")


@pytest.mark.parametrize(
    "asked",
    [
        {"delay": -1},
        {"delay": "5"},
        {"ttl": float("nan")},
        {"priority": 101},
        {"priority": 1.5},
        {"delay": timedelta(minutes=2), "ttl": 60},
    ],
)
def test_a_delivery_that_makes_no_sense_is_refused(asked):
    with pytest.raises(InvalidMessage, match=next(iter(asked))):
        delivery(**asked)


@pytest.mark.parametrize(
    ("channel", "options", "error"),
    [
        ("a\nb", {}, InvalidMessage),
        ("a" * 201, {}, InvalidMessage),
        ("a", {"key": "\udc80"}, InvalidMessage),
        ("a", {"headers": {"h": object()}}, EncodeError),
        ("a", {"headers": {"batchsender-priority": "high"}}, InvalidMessage),
    ],
)
def test_what_a_queue_cannot_store_raises_at_enqueue(channel, options, error):
    with pytest.raises(error):
        make_sender(open_queue("memory://")).enqueue("x", channel, **options)


def test_an_envelope_of_format_1_opens_whole():
    stored = (
        b'{"batchsender":1,"id":"i","content_type":"application/json","content_encoding":"gzip",'
        b'"key":"k","headers_msgpack":"gaFoxAH/","attempts":2,"last_error":"e","priority":3,'
        b'"due_at":4.5,"expires_at":6.5,"base64":"H4sIAAAAAAAAA4uOBQApu0wNAgAAAA=="}'
    )
    each = unpack(stored, "unused")
    assert (each.id, each.payload, each.key, each.headers) == ("i", [], "k", {"h": b"\xff"})
    assert (each.attempts, each.last_error, each.priority) == (2, "e", 3)
    assert (each.due_at, each.expires_at) == (4.5, 6.5)


def test_an_envelope_with_impossible_attempts_is_damaged():
    stored = b'{"batchsender":1,"id":"i","content_type":"text/plain","attempts":-3}'
    assert unpack(stored, "bare").damage == "its envelope is damaged"


async def with_failures(count):
    queue = open_queue("memory://")
    await queue.publish(range(count), "events")
    while leased := await queue.lease("events", 1000):
        await queue.set_aside("events", leased)
    return queue


@pytest.fixture
def lagging_counts(monkeypatch):
    async def length(self, channel):
        return Length(0, 0, 0)

    monkeypatch.setattr(MemoryDriver, "length", length)
    monkeypatch.setattr(MemoryDriver, "has_exact_length", False)


async def test_a_count_that_lags_hides_no_failed_message(lagging_counts):
    assert len(await (await with_failures(2500)).retry("events")) == 2500
    assert len(await (await with_failures(2500)).retry("events", limit=1200)) == 1200
    assert await (await with_failures(2500)).purge_failed("events") == 2500


async def test_a_retry_ends_though_its_messages_fail_again_at_once(lagging_counts, monkeypatch):
    queue, retry = await with_failures(5), MemoryDriver.retry

    async def retry_and_fail(self, channel, ids, limit):
        retried = await retry(self, channel, ids, limit)
        await queue.set_aside(channel, await queue.lease(channel, limit))
        return retried

    monkeypatch.setattr(MemoryDriver, "retry", retry_and_fail)
    assert len(await queue.retry("events")) == 5


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_queue_keeps_nothing_open_for_loops_that_have_ended(tmp_path, backend):
    queue = open_queue(f"sqlite:///{tmp_path}/queue.db")
    for _ in range(10):
        anyio.run(queue.publish, ["a"], "events", backend=backend)
        gc.collect()
    assert sum(str(tmp_path) in each.path for each in psutil.Process().open_files()) < 10
