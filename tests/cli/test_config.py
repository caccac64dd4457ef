"""Options, variables, the TOML file, and what every command has in common."""

import os
import subprocess
import sys

import pytest

from batchsender import SenderSettings

from ..support.helpers import run_program
from ..support.processes import free_ports
from .support import bodies

COMMANDS = ["send", "dispatch", "length", "peek", "retry", "purge", "work", "restart", "migrate"]


def test_an_option_comes_before_a_variable_and_that_before_the_file(cli, tmp_path, monkeypatch):
    text = 'url = "sqlite:///file.db"\nchannel = "file"\nprefix = "test-"\n'
    (tmp_path / "c.toml").write_text(text, "utf-8-sig", newline="\r\n")
    cli("send", "-", "-c", "c.toml", stdin=b"1")
    monkeypatch.setenv("BATCHSENDER_CONFIG", "c.toml")
    monkeypatch.setenv("BATCHSENDER_URL", "sqlite:///variable.db")
    monkeypatch.setenv("BATCHSENDER_CHANNEL", "variable")
    cli("send", "-", stdin=b"2")
    cli("--url", "sqlite:///option.db", "send", "-", "--channel", "option", stdin=b"3")
    for body, name in enumerate(["file", "variable", "option"], 1):
        assert bodies(f"test-{name}", url=f"sqlite:///{name}.db") == [str(body)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"prefx = 'a'", "prefx is not a setting; did you mean prefix?"),
        (b"[worker]\ntrys = 1", "worker.trys is not a setting; did you mean worker.tries?"),
        (b"worker.retry.max_age = 1", "worker.retry.max_age is not a setting"),
        (b"worker.tries = 0", "tries=0 is not valid"),
        (b"worker.max_memory = 'lots'", "'lots' is not a size"),
        (b"weights.a = 0", "weight=0.0 is not valid"),
        (b"options.tabel = 'a'", "tabel"),
        (b"url = 5", "$.url"),
        (b"\nurl = redis://:hunter2@localhost", "line 2"),
        ("url = ''".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(cli, tmp_path, text, complaint):
    (tmp_path / "c.toml").write_bytes(text)
    result = cli("length", "-c", "c.toml")
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert complaint in result.err
    assert "hunter2" not in result.err


def test_the_files_options_are_not_for_another_kind_of_url(cli, tmp_path):
    (tmp_path / "c.toml").write_text("url = 'https://example.com'\noptions.format = 'jsonl'")
    assert cli("send", "-", "-c", "c.toml", "--url", "sqlite:///queue.db", stdin=b"1").code == 0


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["length", "--url", "redis://{}"], 3),
        (["length", "--url", "rediz://{}"], 2),
        (["length", "redis://{}"], 2),
        (["send", "redis://{}"], 2),
        (["work", "redis://{}"], 2),
    ],
)
def test_no_error_shows_a_password(cli, arguments, code):
    place = f":hunter2@127.0.0.1:{free_ports(1)[0]}"
    result = cli(*(argument.format(place) for argument in arguments))
    assert result.code == code
    assert result.err.startswith("Error: ")
    assert "hunter2" not in result.out + result.err


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_and_exit_codes(cli, name):
    result = cli(name, "--help")
    assert result.code == 0
    for text in (f"batchsender {name}", "Exit codes:", "--url", "--channel", "--json"):
        assert text in result.out.partition("\n")[2]


def test_a_sender_passes_over_every_variable_of_the_command_line(monkeypatch):
    from batchsender.cli.work import work

    names = [f"BATCHSENDER_{name}" for name in ("URL", "CHANNEL", "PREFIX", "CONFIG")]
    for name in names + [option.envvar for option in work.params if option.envvar]:
        monkeypatch.setenv(name, "1")
    assert SenderSettings.from_env() == SenderSettings()


def test_without_its_extra_it_says_so_in_one_line():
    program = "import sys, batchsender.cli as c; sys.modules['click'] = None; sys.exit(c.main())"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count(os.linesep)) == (2, 1)
    assert "batchsender[cli]" in result.stderr


def test_a_command_loads_only_what_it_needs():
    program = "import sys, batchsender.cli as c; c.main(['length', '--json']); print(*sys.modules)"
    loaded = set(run_program(program).stdout.split())
    assert "click" in loaded
    assert loaded.isdisjoint({"rich", "watchfiles", "aiohttp", "botocore", "prometheus_client"})
