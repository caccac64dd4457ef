"""`length` and `peek`."""

import base64
import json
import signal

import pytest

from batchsender import Format, GzipCodec
from batchsender.queues import Length, Unsupported
from batchsender.queues.drivers.sqlite import SQLiteDriver

from .support import on_queue, publish, publish_failed

HOSTILE = "[bold]:smile:\x1b[31m\x9b\u202e\r\n[/oops]"


def test_length_counts_every_channel(cli):
    publish_failed([1], "a")
    publish([1, 2, 3], "a")
    publish([1], "b")
    on_queue(lambda queue: queue.lease("a"))
    assert cli("length", "--json").json == {
        "a": {"pending": 2, "in_progress": 1, "failed": 1},
        "b": {"pending": 1, "in_progress": 0, "failed": 0},
    }
    assert cli("length", "--channel", "a").out.splitlines()[1].split() == ["a", "2", "1", "1"]


def test_what_a_service_hides_is_not_made_up(cli, monkeypatch):
    async def refuse(*_):
        raise Unsupported("it cannot")

    async def length(*_):
        return Length(1, None, 0)

    for name, method in {"channels": refuse, "peek": refuse, "length": length}.items():
        monkeypatch.setattr(SQLiteDriver, name, method)
    publish([1])
    advice = "On the command line, pass --channel for each"
    assert cli("length") == (4, "", f"Error: it cannot. {advice}\n")
    assert cli("peek", "--channel", "a") == (4, "", "Error: it cannot\n")
    assert cli("length", "--channel", "a").out.split()[-3:] == ["1", "?", "0"]
    assert cli("length", "--channel", "a", "--json").json["a"]["in_progress"] is None


def test_a_watch_shows_rates_until_ctrl_c(start):
    publish([1])
    process = start("length", "--watch", "--interval", 0.05)
    assert "Pending/s" in process.stdout.readline()
    publish([2, 3])
    row = next(line.split() for line in process.stdout if line.split()[:2] == ["default", "3"])
    assert float(row[4].replace(",", "")) > 0
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("", 0)


def test_peek_selects_by_state_and_range(cli):
    [failed] = publish_failed(["x"])
    publish(range(1200))
    on_queue(lambda queue: queue.lease("default"))

    def payloads(*options):
        return [each["payload"] for each in cli("peek", "--json", *options).records]

    assert payloads() == list(range(1, 11))
    assert payloads("--from", 20) == list(range(21, 31))
    assert payloads("--from", 2, "--to", 5000) == list(range(3, 1200))
    assert payloads("--in-progress", "--failed") == [0, "x"]
    record = cli("peek", "--failed", "--json").json
    assert (record["id"], record["attempts"], record["last_error"]) == (failed, 1, "it broke")


def test_peek_unpacks_payloads_and_rounds_no_number(cli):
    publish([{"a": 1}], codec=GzipCodec())
    cli("send", "-", stdin=b"0.10000000000000000000001")
    first, second = cli("peek", "--json").out.splitlines()
    assert json.loads(first)["payload"] == {"a": 1}
    assert '"payload": 0.10000000000000000000001' in second


@pytest.mark.parametrize(
    "body_format",
    [
        Format("application/octet-stream"),
        Format("application/json"),
        Format("text/plain"),
        Format("application/json", "gzip"),
    ],
)
def test_peek_marks_what_it_cannot_decode_and_loses_none_of_it(cli, body_format):
    class Verbatim:
        def encode(self, payload, headers):
            return payload, body_format

    publish([b"\xff\x00{"], codec=Verbatim())
    record = cli("peek", "--json").json
    assert (record["payload"], record["content_type"]) == (None, body_format.content_type)
    assert base64.b64decode(record["payload_base64"]) == b"\xff\x00{"
    assert r"b'\xff\x00{'" in cli("peek").out


def test_users_text_reaches_the_terminal_as_text(cli):
    publish_failed([HOSTILE], "[red]:smile:", error=HOSTILE)
    outputs = [cli("peek", "--failed").out, cli("peek", "--failed", "--json").out]
    for output in [*outputs, cli("retry", HOSTILE).err]:
        assert output.replace("\n", "").isprintable()
        assert r"[bold]:smile:\u001b[31m\u009b\u202e\r\n[/oops]" in output
    assert json.loads(outputs[1])["payload"] == HOSTILE
    assert "[red]:smile:" in cli("length").out


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_is_quiet(start, options):
    publish([1])
    process = start("peek", *options)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)
