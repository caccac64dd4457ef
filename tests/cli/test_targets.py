"""What MODULE:OBJECT may be, and which queue and channels a command then acts on."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from batchsender.queues import Envelope
from batchsender.queues.drivers.sqlite import SQLiteDriver

from .support import bodies, on_queue, publish, publish_failed, stored

APP = """
import functools, json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypedDict
from batchsender import BlockingSender, GlobalMessageHandler, Message, QueueMessageSender
from batchsender.jobs import Jobs, chain
from batchsender.queues import Worker, open_queue

jobs = Jobs("sqlite:///own.db", queues={"other": "sqlite:///other.db"})
queue = open_queue("sqlite:///own.db")
worker = Worker(queue)
worker.add_message_handler(GlobalMessageHandler(print), "default")
sender, blocking, numbers = QueueMessageSender(), BlockingSender(), [1]
typed = sender.channel("a", int)

@jobs.job
def mail(to): pass
def plain(to): pass
jobs.job(plain)
bound, steps = mail.bind("ann"), chain(mail.bind("ann"), mail.bind("bo"))
partly = functools.partial(mail)
@functools.wraps(mail)
def decorated(*args): pass

class Order(TypedDict):
    n: int
class Handler:
    def send_batch(self, messages, channel): return []
def make(): pass
def make_worker(settings=None): pass
def make_typed(url) -> Worker: pass
def make_quietly(url): return Worker(queue)
def make_handler(url): return GlobalMessageHandler(print)
def two(messages, channel): pass
def one(message: Message): pass
def number(n: "int | None"): pass
def order(order: Order): pass
def payloads(orders: list[dict]): pass
def lazy(messages): yield

def listed(batch: list[Message[int]], verbose=False): pass
def loose(batch: "Annotated[Sequence[Any], 1] | None" = None): pass
def starred(*args): pass
def optional(messages=()): pass
"""
COMMANDS = [
    ["length"],
    ["length", "--watch"],
    ["peek"],
    ["retry"],
    ["purge", "--failed", "--yes"],
    ["restart"],
    ["show", "1"],
    ["delete", "1"],
]
OWN = "sqlite:///own.db"


@pytest.fixture(autouse=True)
def app(in_an_empty_folder):
    Path("app.py").write_text(APP)


def fail_in(url, *channels):
    async def fail(queue):
        for channel in channels:
            ids.extend(await queue.publish([channel], channel))
            await queue.set_aside(channel, await queue.lease(channel))

    ids = []
    on_queue(fail, url)
    return ids


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        *[
            (name, "is a single job; name the Jobs that it belongs to, app:jobs")
            for name in ("mail", "plain", "partly", "decorated", "mail.function", "mail.dispatch")
        ],
        ("bound", "is a job with its arguments; name the Jobs that it belongs to, app:jobs"),
        ("steps", "app:jobs"),
        ("jobs.worker", "is a method of a Jobs"),
        ("queue", "give the queue as --url"),
        *[(name, "is a sender") for name in ("sender", "blocking", "typed")],
        ("Handler", "is a class; make an instance"),
        ("json", "is a module"),
        ("numbers", "is of type list"),
        ("make", "must take one argument"),
        ("two", "must take one argument"),
        ("make_worker", "call it in its module"),
        ("make_typed", "call it in its module"),
        *[(name, "take a list[Message]") for name in ("one", "number", "order", "payloads")],
        ("lazy", "yields"),
    ],
)
def test_work_refuses_what_is_no_handler_before_it_leases(cli, name, complaint):
    publish([1])
    result = cli("work", f"app:{name}", "--max-idle", 0)
    assert result.code == 2
    assert complaint in result.err
    assert [each.attempts for each in stored()] == [0]


@pytest.mark.parametrize("name", ["make_quietly", "make_handler"])
def test_a_factory_that_looks_like_a_handler_removes_no_message(cli, name):
    publish([1])
    result = cli("work", f"app:{name}", "--once")
    assert f"app:{name} is no handler, but makes a" in result.err
    assert [each.attempts for each in stored()] == [0]


@pytest.mark.parametrize("name", ["listed", "loose", "starred", "optional"])
def test_work_takes_any_function_that_can_take_a_list_of_messages(cli, name):
    publish([1])
    assert (cli("work", f"app:{name}", "--once").code, bodies()) == (0, [])


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_queue_that_does_not_exist_is_named_and_not_made(cli, command):
    name, *rest = command
    for target, file in ([], "queue.db"), (["app:jobs"], "own.db"):
        result = cli(name, *target, *rest)
        assert (result.code, result.out, os.listdir()) == (2, "", ["app.py"])
        assert f"{file} does not exist" in result.err


def test_a_mistyped_channel_gets_a_suggestion(cli):
    publish([1], "orders")
    assert "Did you mean 'orders'?" in cli("length", "--channel", "ordrs").err
    assert cli("length", "--channel", "orders").err == cli("length", "--channel", "mail").err == ""


def test_another_programs_database_is_not_taken_for_a_queue(cli):
    with closing(sqlite3.connect("queue.db")) as database:
        database.execute("CREATE TABLE users (name)")
        assert cli("restart").code != 0
        assert database.execute("SELECT name FROM sqlite_master").fetchall() == [("users",)]


@pytest.mark.parametrize(
    ("target", "channels"),
    [("jobs", ["default", "slow"]), ("worker", ["default"]), ("queue", ["default", "slow", "z"])],
)
def test_a_target_gives_its_queue_and_the_channels_that_it_serves(cli, target, channels):
    target = f"app:{target}"
    publish_failed([1])
    fail_in(OWN, "default", "slow", "z")
    assert list(cli("length", target, "--json").json) == channels
    assert [
        each["payload"] for each in cli("peek", target, "--failed", "--json").records
    ] == channels
    assert list(cli("purge", target, "--failed", "--yes", "--json").json["purged"]) == channels
    assert bodies(state="failed") == ["1"]


def test_a_url_chooses_among_the_queues_of_jobs(cli):
    fail_in("sqlite:///other.db", "slow")
    assert cli("length", "app:jobs", "--url", "other", "--json").json["slow"]["failed"] == 1


def test_restart_and_migrate_reach_the_targets_queue(cli):
    assert (cli("migrate", "app:jobs").code, cli("restart", "app:jobs").code) == (0, 0)
    assert on_queue(lambda queue: queue.restart_mark(), OWN)
    assert not Path("queue.db").exists()


def test_retry_takes_a_target_before_its_ids(cli):
    first, _ = fail_in(OWN, "default", "slow")
    assert cli("retry", "app:jobs", first, "--json").json["retried"] == {"default": 1}
    assert cli("retry", "app:jobs", "--json").json["retried"] == {"slow": 1}
    assert "there is no module ap" in cli("retry", "ap:jobs", "--all").err


@pytest.mark.parametrize("foreign_id", ["order:first", "email:welcome", "app:jobs"])
def test_retry_still_takes_an_id_that_looks_like_a_target(cli, foreign_id):
    envelopes = [Envelope(id=foreign_id, body=b"1"), Envelope(id="another", body=b"2")]
    on_queue(lambda queue: queue._call(lambda d: d.put("default", envelopes, failed=True)))
    assert (cli("retry", foreign_id).code, bodies()) == (0, ["1"])


@pytest.mark.parametrize(
    "command", [["length"], ["peek", "--failed"], ["retry"], ["purge", "--failed", "--yes"]]
)
def test_an_odd_channel_name_is_mentioned_once_and_the_rest_are_served(cli, monkeypatch, command):
    async def channels(_):
        return ["events\n", "orders"]

    publish_failed([1], "orders")
    monkeypatch.setattr(SQLiteDriver, "channels", channels)
    result = cli(*command)
    assert (result.code, result.err.count(r"Skipped 'events\n'")) == (0, 1)
    assert "orders" in result.out


def test_an_odd_channel_that_is_asked_for_stops_the_command_before_it_acts(cli):
    publish_failed([1], "a")
    assert cli("retry", "--channel", "a", "--channel", "b\n").code == 2
    assert bodies("a", "failed") == ["1"]
