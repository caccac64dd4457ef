"""What `send` does with destinations, pipes and signals."""

import json
import os
import pty
import signal
from contextlib import suppress

import pytest

from ..support.processes import free_ports
from .support import bodies, numbers, receiver, wait_until


def test_more_than_the_buffer_holds_arrives_in_order(cli):
    result = cli("send", "-", "--json", stdin=numbers(12_000))
    assert (result.code, result.json["sent"], result.json["not_sent"]) == (0, 12_000, [])
    assert bodies() == numbers(12_000).decode().split()


def test_each_key_keeps_its_order_on_kinesis(cli, kinesalite, monkeypatch):
    for name, value in kinesalite.environment.items():
        monkeypatch.setenv(name, value)
    stream = kinesalite.create_stream(shards=2)
    lines = "\n".join(json.dumps({"user": n % 5, "n": n}) for n in range(40)).encode()
    assert cli("send", "-", "--url", f"kinesis://{stream}", "--key", "user", stdin=lines).code == 0
    records = [r for r in kinesalite.records(stream) if r["PartitionKey"] == "3"]
    assert [json.loads(record["Data"])["n"] for record in records] == list(range(3, 40, 5))


def test_the_file_gives_an_http_destination_its_options(cli, tmp_path):
    (tmp_path / "c.toml").write_text("options.envelope = true")
    with receiver(lambda values: 200) as (url, accepted):
        cli("send", "-", "--url", url, "-c", "c.toml", "--key", "k", stdin=b'{"k": "a"}')
    assert [(each["key"], each["payload"]) for each in accepted] == [("a", {"k": "a"})]


def test_a_line_that_the_destination_refuses_is_named(cli):
    with receiver(lambda values: 413 if 3 in values else 200) as (url, accepted):
        result = cli("send", "-", "--url", url, "--json", stdin=numbers(5))
    assert result.code == 1
    assert "line 3 was refused" in result.err
    assert result.json["sent"] == len(accepted)
    spans = [range(first, (last or 5) + 1) for first, last in result.json["not_sent"]]
    assert sorted(accepted + [number for span in spans for number in span]) == [1, 2, 3, 4, 5]


def test_an_indented_value_that_was_not_sent_is_named_to_its_last_line(cli):
    with receiver(lambda values: 503) as (url, _):
        result = cli("send", "-", "--url", url, "--timeout", 0.3, stdin=b'\n{\n  "a": 1\n}\n')
    assert result.out == "Sent 0 messages.\nNot sent: lines 2 to 4.\n"


@pytest.mark.parametrize("scheme", ["http", "redis"])
def test_a_dead_destination_ends_it_and_shows_no_password(cli, scheme):
    url = f"{scheme}://user:hunter2@127.0.0.1:{free_ports(1)[0]}/"
    result = cli("send", "-", "--url", url, "--timeout", 0.3, stdin=numbers(6000))
    assert (result.code, result.out) == (3, "Sent 0 messages.\nNot sent: lines 1 to the end.\n")
    assert "took nothing for 0.3 s" in result.err
    assert "hunter2" not in result.err
    assert "Traceback" not in result.err
    assert result.err.splitlines()[-1].startswith("Error: ")


def test_a_file_that_is_no_queue_ends_it_at_once(cli, tmp_path):
    (tmp_path / "queue.db").write_text("notes" * 100)
    result = cli("send", "-", "--timeout", 600, stdin=numbers(3))
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert "is not a batchsender spool or queue" in result.err


def test_a_request_with_no_answer_is_neither_sent_nor_unsent(cli):
    with receiver(lambda values: None if 700 in values else 200) as (url, accepted):
        result = cli("send", "-", "--url", url, "--timeout", 1, "--json", stdin=numbers(2000))
    [[first, last]] = result.json["unknown"]
    assert (result.code, result.json["sent"]) == (3, len(accepted))
    assert len(accepted) + 1 == first <= 700 <= last
    assert result.json["not_sent"] == [[last + 1, 2000]]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_pipes_lines_are_sent_as_they_come_until_a_signal(start, number, code):
    process = start("send", "-")
    for count in (1, 2):
        print(count, file=process.stdin, flush=True)
        wait_until(lambda: len(bodies()) == count)  # noqa: B023
    process.send_signal(number)
    assert process.wait(30) == code
    assert process.communicate() == ("Sent 2 messages.\nNot sent: lines 3 to the end.\n", "")


def test_a_signal_amid_a_file_leaves_an_exact_summary(start, tmp_path):
    (tmp_path / "many").write_bytes(numbers(1_000_000))
    with receiver(lambda values: 200) as (url, accepted):
        process = start("send", "many", "--url", url, "--json")
        wait_until(lambda: accepted)
        process.terminate()
        summary = json.loads(process.communicate()[0])
    assert accepted == list(range(1, summary["sent"] + 1))
    assert (summary["not_sent"], summary["unknown"]) == ([[len(accepted) + 1, None]], [])


def test_a_terminal_shows_a_progress_bar(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    (tmp_path / "some").write_bytes(numbers(1234))
    screen, terminal = pty.openpty()
    process = start("send", "some", stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, suppress(OSError):
        while piece := file.read(4096):
            shown += piece
    assert b"1,234 sent" in shown
    assert b"100%" in shown
    assert process.communicate()[0] == "Sent 1,234 messages.\n"
