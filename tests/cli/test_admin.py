"""`retry`, `purge` and `migrate`."""

import asyncio
import os
import sqlite3
from contextlib import closing

import click
import pytest

from batchsender import GlobalMessageHandler, QueueMessageSender

from .support import bodies, publish, publish_failed


def test_retry_takes_a_hundred_over_all_channels_unless_told_otherwise(cli):
    publish_failed(range(70), "a")
    publish_failed(range(170), "b")
    assert cli("retry").out == "Retried 100 failed messages (a: 70, b: 30). Still failed: 140.\n"
    assert cli("retry", "--limit", 5, "--json").json["retried"] == {"b": 5}
    assert cli("retry", "--all", "--channel", "a", "--json").json["retried"] == {}
    assert cli("retry", "--all", "--json").json["retried"] == {"b": 135}
    assert len(bodies("b")) == 170


def test_retry_finds_ids_in_any_channel_and_names_the_unknown(cli):
    a, b = publish_failed([1, 2], "a"), publish_failed([3], "b")
    result = cli("retry", a[1], "nope", b[0])
    assert (result.code, result.err) == (1, "Error: no failed message has the id nope\n")
    assert (bodies("a"), bodies("b")) == (["2"], ["3"])


def test_a_spools_failed_messages_can_be_seen_and_sent_again(cli):
    async def run_a_sender(action, payloads):
        sender = QueueMessageSender(spool="spool.db")
        sender.add_message_handler(GlobalMessageHandler(action))
        async with sender:
            sender.enqueue_many(payloads, "a")
            await sender.wait_for_idle(30)

    asyncio.run(run_a_sender(lambda messages: [each.reject("no") for each in messages], [{"n": 1}]))
    url, seen = ("--url", "sqlite:///spool.db"), []
    assert cli("peek", "--failed", "--json", *url).json["payload"] == {"n": 1}
    assert cli("retry", *url).code == 0
    asyncio.run(run_a_sender(seen.extend, []))
    assert [message.payload for message in seen] == [{"n": 1}]


@pytest.mark.parametrize(
    ("options", "answer", "code", "left"),
    [([], b"y\n", 0, 0), ([], b"\n", 1, 2), ([], None, 2, 2), (["--yes"], None, 0, 0)],
)
def test_purge_deletes_only_what_was_agreed(cli, options, answer, code, left):
    publish_failed([1, 2])
    publish([3])
    result = cli("purge", "--failed", *options, stdin=answer or b"y\n", terminal=bool(answer))
    assert (result.code, len(bodies(state="failed")), bodies()) == (code, left, ["3"])
    assert "2 failed messages (default: 2)" in (result.out if options else result.err)


def test_purge_asks_again_if_more_fail_meanwhile(cli, monkeypatch):
    def confirm(question, err):
        questions.append(question)
        publish_failed([2])
        return len(questions) == 1

    questions = []
    publish_failed([1])
    monkeypatch.setattr(click, "confirm", confirm)
    assert cli("purge", "--failed", terminal=True).code == 1
    assert "Delete 2 failed messages" in questions[1]
    assert len(bodies(state="failed")) == 3


@pytest.mark.parametrize("options", [["--yes"], ["--failed", "--yes", "--channel", ""]])
def test_an_unclear_purge_deletes_nothing(cli, options):
    publish_failed([1])
    assert cli("purge", *options).code == 2
    assert bodies(state="failed") == ["1"]


def test_the_printed_ddl_makes_what_migrate_makes(cli):
    def names(file, script=""):
        with closing(sqlite3.connect(file)) as connection:
            connection.executescript(script)
            return sorted(connection.execute("SELECT name FROM sqlite_master"))

    ddl = cli("migrate", "--print").out
    assert os.listdir() == []
    assert cli("migrate").code == 0
    assert names("queue.db") == names("other.db", ddl) != []
