"""docs/reference/cli.md and examples/deploy, run as they are shipped."""

import getpass
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from .support import bodies, numbers, wait_until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "examples/deploy"

# The first batch with the number 1,000 stays in its worker's hands, and says whose they are.
TRAP = """
import os, time
_handle = handle

def handle(messages):
    if any(message.payload == 1000 and not message.retry_count for message in messages):
        os.symlink(str(os.getpid()), "trapped")
        time.sleep(600)
    _handle(messages)
"""


def test_the_manuals_commands_print_what_it_says(on_the_path):
    page = (ROOT / "docs/reference/cli.md").read_text()
    for name, content in re.findall(r'```\w+ title="(.+?)"\n(.*?)```', page, re.DOTALL):
        Path(name).write_text(content)
    sessions = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", sessions, re.MULTILINE)
    assert len(steps) == page.count("\n$ ")
    for command, expected in steps:
        result = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=60)
        pattern = ".*".join(map(re.escape, expected.split("...")))
        assert re.fullmatch(pattern, result.stdout), (command, result.stdout, result.stderr)
        assert result.returncode == 0 or "oops" in command


@pytest.fixture
def supervisord(on_the_path, monkeypatch):
    monkeypatch.setenv("BATCHSENDER_LEASE", "2")
    with tempfile.TemporaryDirectory() as folder:  # short enough for the path of a socket
        shutil.copytree(DEPLOY, folder, dirs_exist_ok=True)
        monkeypatch.chdir(folder)
        Path("app.py").write_text(Path("app.py").read_text() + TRAP)
        command = [sys.executable, "-m", "supervisor.supervisord", "-n", "-c", "supervisord.conf"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        try:
            yield
        finally:
            # Not SIGTERM, which a worker misses if supervisord is forking it just then.
            process.send_signal(signal.SIGSTOP)
            for worker in psutil.Process(process.pid).children():
                worker.kill()
            process.kill()
            process.wait(60)


def test_workers_under_supervisord_lose_nothing(cli, supervisord):
    def logs():
        return [path.read_text() for path in Path().glob("worker-*.log")]

    def is_drained():
        return not any(any(each.values()) for each in cli("length", "--json").json.values())

    def restart_is_heard():  # a worker that is only just starting has the new code, and stays
        if not (is_heard := all("stopped: restart" in log for log in logs())):
            assert cli("restart").code == 0
        return is_heard

    assert cli("send", "-", stdin=numbers(1200)).code == 0
    wait_until(lambda: os.path.islink("trapped"))
    victim = int(os.readlink("trapped"))
    os.unlink("trapped")
    os.kill(victim, signal.SIGKILL)
    wait_until(restart_is_heard)
    assert cli("send", "-", stdin=numbers(1500)[len(numbers(1200)) :]).code == 0
    wait_until(is_drained)

    assert set(Path("handled.jsonl").read_bytes().split()) == set(numbers(1500).split())
    assert bodies(state="failed") == []
    assert len(logs()) == 3
    assert "".join(logs()).count("stopped: max_messages") >= 3
    history = Path("supervisord.log").read_text()
    assert history.count("terminated by SIGKILL") == history.count("not expected") == 1


@pytest.fixture
def unit(on_the_path, tmp_path):
    shutil.copytree(DEPLOY, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "batchsender-worker@.service"
    text = file.read_text().replace("/srv/app/.venv/bin/batchsender", str(on_the_path))
    file.write_text(text.replace("User=app", f"User={getpass.getuser()}"))
    return file


def test_the_systemd_units_command_runs(unit):
    command = re.search(r"ExecStart=(.*)", unit.read_text())[1].split()
    assert subprocess.run([*command, "--max-idle", "0"], capture_output=True).returncode == 0


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="this system has no systemd")
def test_systemd_accepts_the_unit(unit):
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0
    assert "batchsender" not in result.stdout + result.stderr
