"""`show` and `delete`."""

from datetime import UTC, datetime, timedelta

import pytest

from batchsender.queues import Envelope, Unsupported
from batchsender.queues.drivers.sqlite import SQLiteDriver

from .support import bodies, on_queue, publish, publish_failed
from .test_look import HOSTILE


def put(channel, message_id):
    envelopes = [Envelope(id=message_id, body=b"1")]
    on_queue(lambda queue: queue._call(lambda d: d.put(channel, envelopes, failed=False)))


def refuse(monkeypatch, method, *states):
    real = getattr(SQLiteDriver, method)

    async def refusing(driver, channel, state, message_id):
        if state in states:
            raise Unsupported(f"it cannot {method} those")
        return await real(driver, channel, state, message_id)

    monkeypatch.setattr(SQLiteDriver, method, refusing)


def test_show_finds_a_message_in_any_channel_and_state(cli):
    [failed], [held, pending] = publish_failed([1], "a"), publish([2, 3], "b")
    on_queue(lambda queue: queue.lease("b"))
    shown = [cli("show", each, "--json").json for each in (failed, held, pending)]
    assert [(each["channel"], each["state"], each["payload"]) for each in shown] == [
        ("a", "failed", 1),
        ("b", "in_progress", 2),
        ("b", "pending", 3),
    ]


def test_show_prints_all_of_a_message_as_text(cli):
    due = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    options = {"key": HOSTILE, "headers": {"note": HOSTILE}, "delay": due}
    [message_id] = on_queue(lambda queue: queue.publish([HOSTILE + "x" * 500], "a", **options))
    text = cli("show", message_id).out
    assert all(line.isprintable() for line in text.split("\n"))
    assert text.count(r"[bold]:smile:\u001b[31m\u009b\u202e\r\n[/oops]") == 3
    assert "x" * 500 in text
    assert due.isoformat() in text


@pytest.mark.parametrize("command", ["show", "delete"])
def test_an_id_that_is_not_in_the_chosen_channels_is_named(cli, command):
    [message_id] = publish([1], "a")
    result = cli(command, message_id, "--channel", "b")
    assert result == (1, "", f"Error: no message has the id {message_id}\n")
    assert bodies("a") == ["1"]


def test_delete_removes_that_message_and_no_other(cli):
    failed, pending = publish_failed([1, 2], "a"), publish([3, 4], "b")
    assert cli("delete", failed[0]) == (0, "Deleted 1 failed message from a.\n", "")
    assert cli("delete", pending[1], "--json").json == {
        "deleted": [{"channel": "b", "state": "pending", "count": 1}]
    }
    assert (bodies("a", "failed"), bodies("b")) == (["2"], ["3"])


def test_delete_leaves_what_a_worker_holds(cli):
    [message_id] = publish([1])
    on_queue(lambda queue: queue.lease("default"))
    result = cli("delete", message_id)
    assert (result.code, bodies(state="in_progress")) == (1, ["1"])
    assert "a worker has taken" in result.err


def test_delete_does_not_guess_between_channels_that_share_an_id(cli):
    put("a", "7")
    put("b", "7")
    assert len(cli("show", "7", "--json").records) == 2
    assert "Several channels have that id (a, b)" in cli("delete", "7").err
    assert cli("delete", "7", "--channel", "b").code == 0
    assert (bodies("a"), bodies("b")) == (["1"], [])


def test_delete_leaves_another_environments_message(cli):
    [message_id] = publish([1], prefix="staging-")
    assert (cli("show", message_id).code, cli("delete", message_id).code) == (0, 1)


def test_what_a_service_cannot_search_is_not_called_absent(cli, monkeypatch):
    [failed], [pending] = publish_failed([1]), publish([2])
    refuse(monkeypatch, "find", "pending")
    refuse(monkeypatch, "delete", "pending")
    assert cli("show", failed).code == 0
    for command, method in ("show", "find"), ("delete", "delete"):
        result = cli(command, pending)
        assert result.code == 4
        assert f"pending: it cannot {method} those" in result.err


def test_delete_works_where_a_service_can_delete_but_not_show(cli, monkeypatch):
    [message_id] = publish_failed([1])
    refuse(monkeypatch, "find", "pending", "in_progress", "failed")
    assert (cli("delete", message_id).code, bodies(state="failed")) == (0, [])


def test_a_service_that_cannot_delete_says_so(cli, monkeypatch):
    [message_id] = publish([1])
    refuse(monkeypatch, "delete", "pending")
    assert cli("delete", message_id) == (4, "", "Error: it cannot delete those\n")


def test_delete_takes_one_id(cli):
    assert cli("delete", *publish([1, 2])).code == 2
    assert bodies() == ["1", "2"]
