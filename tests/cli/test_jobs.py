"""`dispatch`, and `work` on a Jobs."""

import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from ..support.processes import free_ports
from .support import stored

APP = """
from dataclasses import dataclass
from datetime import date
from batchsender.jobs import Jobs, current_job

jobs = Jobs({url!r}, queues={{"mail": "sqlite:///mail.db"}}, dispatch_timeout=0.5)

@dataclass
class Order:
    total: int

@jobs.job
def show(zip: str = "", name: str | None = "", day: date | None = None, n: int = 0,
         order: Order | None = None, data: bytes = b"", loose=None):
    print([value for value in (zip, name, day, n, order, data, loose) if value])

@jobs.job
def tags(**counts: int):
    print(counts, dict(current_job().headers), current_job().transaction_id)

@jobs.job
async def parent():
    await show.dispatch(zip="child")

@jobs.job
def divide(by: int):
    1 / by
"""
OWN = {"url": "sqlite:///own.db"}
DRAIN = ("--max-idle", 0.2)


@pytest.fixture
def run(cli):
    """Each command imports the program afresh, as a process of its own would."""

    def run(command, *arguments, own=OWN["url"]):
        Path("app.py").write_text(APP.format(url=own))
        sys.modules.pop("app", None)
        return cli(command, "app:jobs", *arguments)

    return run


def test_a_dispatched_job_is_run_from_the_jobs_own_queue(run):
    said = run("dispatch", "show", "zip=007", "--json").json
    assert said == {"id": stored(**OWN)[0].id, "job": "app.show", "state": "pending"}
    assert run("work", *DRAIN)[:2] == (0, "['007']\n")
    assert not Path("queue.db").exists()


@pytest.mark.parametrize(
    ("argument", "shown"),
    [
        ("name=null", "'null'"),
        ("zip=a=b", "'a=b'"),
        ('zip="1"', "'\"1\"'"),
        ("n=7", "7"),
        ("day=2030-01-02", "datetime.date(2030, 1, 2)"),
        ("day=null", ""),
        ('order={"total": 5}', "Order(total=5)"),
        ("data=abcd", "b'abcd'"),
        ("loose=[1]", "[1]"),
        ("loose=007", "'007'"),
    ],
)
def test_a_value_becomes_its_annotated_type(run, argument, shown):
    assert run("dispatch", "app.show", argument, own="sync://").out.startswith(f"[{shown}]\nRan ")


def test_other_keywords_headers_and_the_transaction_reach_the_job(run):
    result = run(
        "dispatch", "tags", "a=1", "--header", "h=1", "--transaction-id", "t", own="sync://"
    )
    assert result.out.startswith("{'a': 1} {'h': '1'} t\n")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["nothing"], "use one of: "),
        (["divide"], "'by' is missing"),
        (["divide", "by=x"], "Expected `int`"),
        (["divide", "by=1", "to=2"], "no parameter 'to'"),
        (["divide", "by=1", "by=2"], "given twice"),
        (["divide", "1"], "KEY=VALUE"),
        (["tags", "a=x"], "Expected `int`"),
        (["show", "--channel", "other"], "no worker would serve"),
        (["show", "--priority", "101"], "-100 to 100"),
    ],
)
def test_a_wrong_dispatch_stores_nothing(run, arguments, complaint):
    result = run("dispatch", *arguments)
    assert (result.code, result.out, stored(**OWN)) == (2, "", [])
    assert complaint in result.err


def test_the_options_are_stored_with_the_job(run):
    options = ["--channel", "slow", "--delay", 600, "--ttl", 1200, "--priority", -5, "--tries", 2]
    assert run("dispatch", "show", *options).code == 0
    [job] = stored("slow", **OWN)
    assert (job.priority, job.payload["tries"]) == (-5, 2)
    assert time.time() < job.due_at < job.expires_at


def test_a_workers_channel_does_not_redirect_a_dispatch(run, monkeypatch):
    monkeypatch.setenv("BATCHSENDER_CHANNEL", "slow")
    run("dispatch", "show")
    assert len(stored("default", **OWN)) == 1


@pytest.mark.parametrize("place", [("--url", "sqlite:///other.db"), ("--prefix", "staging-")])
def test_jobs_that_jobs_dispatch_follow_a_url_or_prefix(run, place):
    run("dispatch", "parent", *place)
    assert run("work", *DRAIN).out == ""
    assert run("work", *DRAIN, *place).out == "['child']\n"


def dispatch_from_the_program(own):
    exec(APP.format(url=own) + "show.dispatch_blocking(n=1); jobs.close()", {"__name__": "app"})


@pytest.mark.parametrize(
    ("own", "variables", "queue"),
    [
        (None, {}, {}),
        (None, {"URL": "sqlite:///other.db"}, {"url": "sqlite:///other.db"}),
        (None, {"PREFIX": "staging-"}, {"prefix": "staging-"}),
        (OWN["url"], {"PREFIX": "staging-"}, {**OWN, "prefix": "staging-"}),
    ],
)
def test_the_program_and_its_worker_read_the_same_variables(
    run, monkeypatch, own, variables, queue
):
    for name, value in variables.items():
        monkeypatch.setenv(f"BATCHSENDER_{name}", value)
    dispatch_from_the_program(own)
    assert len(stored(**queue)) == 1
    result = run("work", *DRAIN, own=own)
    assert result.out == "[1]\n"
    assert "Warning" not in result.err


@pytest.mark.parametrize(
    ("arguments", "variables", "difference"),
    [
        ([], {"URL": "sqlite:///hunter2.db"}, "URL"),
        (["--url", "sqlite:///hunter2.db"], {}, "URL"),
        (["--prefix", ""], {"PREFIX": "staging-"}, "prefix"),
    ],
)
def test_a_command_that_leaves_the_programs_queue_says_so(
    run, monkeypatch, arguments, variables, difference
):
    for name, value in variables.items():
        monkeypatch.setenv(f"BATCHSENDER_{name}", value)
    complaint = run("dispatch", "show", *arguments).err
    assert f"another {difference} than app:jobs" in complaint
    assert "hunter2" not in complaint


def test_a_worker_of_jobs_that_leaves_their_queue_says_so(cli):
    Path("app.py").write_text(APP.format(**OWN) + "worker = jobs.worker()")
    result = cli("work", "app:worker", "--max-idle", 0, "--url", "sqlite:///other.db")
    assert "another URL than app:worker" in result.err


def test_the_variable_may_be_the_name_of_a_queue_or_is_named_as_wrong(run, monkeypatch):
    monkeypatch.setenv("BATCHSENDER_URL", "mail")
    run("dispatch", "show", own=None)
    assert len(stored(url="sqlite:///mail.db")) == 1
    monkeypatch.setenv("BATCHSENDER_URL", "mial")
    assert "BATCHSENDER_URL is not valid" in run("dispatch", "show", own=None).err


def test_a_url_may_be_the_name_of_a_queue(run):
    run("dispatch", "parent", "--url", "mail")
    assert len(stored(url="sqlite:///mail.db")) == 1
    assert run("work", *DRAIN, "--url", "mail").code == 0
    assert [job.payload["job"] for job in stored(**OWN)] == ["app.show"]


def test_a_channel_limits_the_worker(run):
    run("dispatch", "show", "n=1")
    run("dispatch", "show", "n=2", "--channel", "slow")
    assert run("work", *DRAIN, "--channel", "slow").out == "[2]\n"
    assert "use one of: default, slow" in run("work", "--channel", "slwo").err


def test_the_file_says_which_programs_may_run(run):
    Path("allow.toml").write_text('programs = ["touch"]')
    touch = ("exec", "program=touch", 'args=["made"]')
    run("dispatch", *touch)
    run("work", *DRAIN)
    assert not Path("made").exists()
    run("dispatch", *touch)
    run("work", *DRAIN, "-c", "allow.toml")
    assert Path("made").exists()


def test_with_sync_a_jobs_error_is_the_exit_code(run):
    result = run("dispatch", "divide", "by=0", "--url", "sync://")
    assert (result.code, result.out) == (1, "")
    assert "app.py" in result.err
    assert "job app.divide failed: ZeroDivisionError" in result.err


def test_with_sync_json_is_all_that_goes_to_stdout(run):
    result = run("dispatch", "show", "n=1", "--json", own="sync://")
    assert (result.json["state"], result.err) == ("done", "[1]\n")


def test_a_delay_may_be_a_time_that_has_a_zone(run):
    due = datetime.now(UTC) + timedelta(days=1)
    assert run("dispatch", "show", "--delay", due.isoformat()).code == 0
    assert "with its zone" in run("dispatch", "show", "--delay", "2030-01-02T09:00").err
    assert [each.due_at for each in stored(**OWN)] == [pytest.approx(due.timestamp(), abs=0.1)]


def test_sync_has_no_stored_queue(run, cli):
    results = [run("work", own="sync://"), run("work", "--url", "sync://")]
    results += [cli(name, "--url", "sync://") for name in ("length", "peek", "retry", "restart")]
    for result in results:
        assert result.code == 4
        assert result.err.endswith("there is no stored queue\n")


def test_a_queue_that_is_down_is_the_exit_code(run):
    result = run("dispatch", "show", own=f"redis://127.0.0.1:{free_ports(1)[0]}")
    assert (result.code, result.out) == (3, "")


def test_a_unique_job_at_a_time_is_stored_once(run):
    moment = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    options = ("--unique", "7", "--at", moment.isoformat())
    first = run("dispatch", "show", *options, "--json").json["id"]
    assert run("dispatch", "show", *options)[:2] == (0, f"app.show waits or runs as {first}.\n")
    assert [(each.id, each.due_at) for each in stored(**OWN)] == [(first, moment.timestamp())]
