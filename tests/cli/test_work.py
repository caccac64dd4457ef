"""`work` and `restart`."""

import signal
import socket
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from batchsender.queues import WorkerSettings

from ..support.processes import free_ports
from .support import bodies, publish, stored, wait_until

APP = """
from batchsender import GlobalMessageHandler
from batchsender.queues import Worker, WorkerSettings, open_queue

seen = []

def handle(messages):
    seen.extend(message.payload for message in messages)

async def fail(messages):
    raise ValueError("no\\x1b[2J")

handler = GlobalMessageHandler(handle)
worker = Worker(open_queue("sqlite:///own.db", prefix="own-"), WorkerSettings(tries=7, lease=8))
worker.add_message_handler(handler)
"""

PRINTING_APP = """
import pathlib, time

def handle(messages):
    print("{0} began", flush=True)
    while pathlib.Path("hold").exists():
        time.sleep(0.01)
    print("{0} ended", flush=True)
"""


@pytest.fixture(autouse=True)
def app(in_an_empty_folder):
    Path("app.py").write_text(APP)
    return lambda: sys.modules["app"]


@pytest.mark.parametrize("name", ["handle", "handler"])
def test_it_runs_a_function_or_a_handler_on_the_chosen_channels(cli, app, name):
    for channel in "abc":
        publish([channel], channel)
    result = cli("work", f"app:{name}", "--channel", "a", "--channel", "c", "--max-messages", 2)
    assert (result.code, result.out, sorted(app().seen)) == (0, "", ["a", "c"])
    assert "handled 2 messages, set aside 0" in result.err
    assert (bodies("a"), bodies("b")) == ([], ["b"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [(["--once"], "max_messages"), (["--max-memory", 1], "max_memory")],
)
def test_a_limit_is_a_clean_stop(cli, options, reason):
    publish(range(1000))
    result = cli("work", "app:handle", "--json", *options)
    assert (result.code, result.json) == (0, {"stopped": reason})
    assert 0 < len(bodies()) < 1000


@pytest.mark.parametrize("options", [["--ordered"], ["-c", "ordered.toml"]])
def test_ordered_keeps_a_key_behind_its_retry(cli, options):
    Path("ordered.toml").write_text("[worker]\nordered = true")
    Path("flaky.py").write_text(
        "def handle(messages):\n"
        "    if messages[0].payload == 0 and not messages[0].retry_count:\n"
        "        return messages\n"
        "    print(*[message.payload for message in messages], end=' ')"
    )
    publish(range(150))
    result = cli("work", "flaky:handle", "--max-idle", 0.5, *options)
    assert (result.code, result.out.split()) == (0, list(map(str, range(150))))


def test_ordered_is_refused_for_a_queue_that_cannot_keep_order(cli):
    result = cli("work", "app:handle", "--ordered", "--url", f"file://{Path.cwd()}/queue")
    assert result.code == 4 and "cannot keep the order" in result.err


def test_ordered_is_refused_for_jobs(cli):
    Path("tasks.py").write_text("from batchsender.jobs import Jobs\njobs = Jobs('memory://')")
    result = cli("work", "tasks:jobs", "--ordered")
    assert result.code == 2 and "use a chain" in result.err


def test_a_worker_keeps_its_own_queue_unless_one_is_given(cli, app):
    publish(["own"], "own-a", url="sqlite:///own.db")
    publish(["prefix"], "new-a", url="sqlite:///own.db")
    publish(["url"], "own-a")
    cli("work", "app:worker", "--once")
    cli("work", "app:worker", "--once", "--prefix", "new-")
    assert app().seen == ["own", "prefix"]
    del sys.modules["app"]
    cli("work", "app:worker", "--once", "--url", "sqlite:///queue.db")
    assert app().seen == ["url"]


def test_settings_come_from_options_variables_the_file_and_the_worker(cli, app, monkeypatch):
    Path("c.toml").write_text("[worker]\nlease = 1\nconcurrency = 1\nmax_memory = 2\nmax_idle = 9")
    monkeypatch.setenv("BATCHSENDER_CONCURRENCY", "2")
    monkeypatch.setenv("BATCHSENDER_MAX_MEMORY", "5")
    cli("work", "app:worker", "-c", "c.toml", "--max-memory", "1.5GB", "--max-idle", 0)
    assert app().worker.settings == WorkerSettings(
        tries=7, lease=1, concurrency=2, max_memory=3 * 2**29, max_idle=0
    )


def test_a_retry_delay_that_the_file_leaves_out_is_a_workers_default(cli, app):
    Path("c.toml").write_text("[worker]\nretry = { initial_delay = 2 }")
    cli("work", "app:worker", "-c", "c.toml", "--max-idle", 0)
    retry = app().worker.settings.retry
    assert (retry.initial_delay, retry.max_delay) == (2, WorkerSettings().retry.max_delay)


def test_the_files_weights_share_a_workers_time(cli, app):
    Path("c.toml").write_text("weights = {b = 1e6, a = 1}\nworker = {batch_size = 1}")
    for channel in "ab":
        publish([channel] * 20, channel)
    cli("work", "app:handle", "-c", "c.toml", "--max-messages", 20, "--concurrency", 1)
    assert app().seen.count("b") >= 18


def test_a_handlers_error_is_logged_as_text_and_uses_up_its_tries(cli):
    publish([1])
    result = cli("work", "app:fail", "--tries", 1, "--once")
    assert r"ValueError: no\u001b[2J" in result.err
    assert "\x1b" not in result.err
    assert [each.attempts for each in stored(state="failed")] == [1]


@pytest.mark.parametrize(
    ("target", "complaint"),
    [
        ("app", "is not MODULE:OBJECT"),
        ("app.py:handle", "is not MODULE:OBJECT"),
        ("ap:handle", "there is no module ap in"),
        ("app:handel", "app has no handel"),
        ("broken:handle", 'broken.py", line 1'),
        ("broken:handle", "importing broken failed: ModuleNotFoundError: No module named 'absent'"),
    ],
)
def test_a_wrong_target_is_explained(cli, target, complaint):
    Path("broken.py").write_text("import absent")
    result = cli("work", target)
    assert result.code == 2
    assert complaint in result.err
    assert "importlib" not in result.err


def test_a_metrics_port_that_is_taken_is_explained(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("work", "app:handle", "--metrics-port", taken.getsockname()[1])
    assert result.code == 2
    assert "use another --metrics-port" in result.err


def test_it_serves_metrics_on_loopback_until_a_restart(cli, start):
    [port] = free_ports(1)
    publish([1, 2])
    process = start("work", "app:handle", "--metrics-port", port)
    wait_until(lambda: not bodies())
    url, line = (
        f"http://127.0.0.1:{port}/metrics",
        'handled_total{channel="default",worker="worker"} 2',
    )
    wait_until(lambda: line in httpx.get(url, trust_env=False).text)
    assert {each.laddr.ip for each in psutil.Process(process.pid).net_connections()} == {
        "127.0.0.1"
    }
    assert cli("restart").code == 0
    assert process.wait(30) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_work_in_hand(start, number):
    Path("app.py").write_text(PRINTING_APP.format("it"))
    Path("hold").touch()
    publish([1])
    process = start("work", "app:handle")
    assert process.stdout.readline() == "it began\n"
    process.send_signal(number)
    Path("hold").unlink()
    assert (process.stdout.read(), process.wait()) == ("it ended\n", 0)
    assert bodies() == bodies(state="in_progress") == []


def test_a_reload_finishes_the_work_and_survives_a_syntax_error(start):
    def wait_for(text):
        assert any(text in line for line in process.stderr)

    Path("app.py").write_text(PRINTING_APP.format("old"))
    Path("hold").touch()
    publish([1])
    process = start("work", "app:handle", "--reload")
    assert process.stdout.readline() == "old began\n"
    Path("app.py").write_text("def handle(")
    wait_for("app.py has changed")
    Path("hold").unlink()
    wait_for("SyntaxError")
    wait_for("starts again when a file changes")
    Path("app.py").write_text(PRINTING_APP.format("new"))
    publish([2])
    lines = [process.stdout.readline() for _ in range(3)]
    assert lines == ["old ended\n", "new began\n", "new ended\n"]
    process.send_signal(signal.SIGINT)
    assert (process.stdout.read(), process.wait()) == ("", 0)
