"""What `peek`, `show` and the log of `work` tell of jobs."""

import re
import time
from pathlib import Path

import pytest

from ..jobs.support import stored
from .support import publish, publish_failed
from .test_look import HOSTILE

APP = """
from batchsender.jobs import JobRejected, Jobs

jobs = Jobs()

def look_up(order):
    raise LookupError("no such order")

@jobs.job(tries=1)
def charge(order: int, note: str = ""):
    look_up(order)

@jobs.job
def refuse():
    raise JobRejected("")
"""
WORK = ("work", "app:jobs", "--max-idle", 0)


@pytest.fixture(autouse=True)
def app(in_an_empty_folder):
    Path("app.py").write_text(APP)


def cells(line):
    return re.split(r"  +", line)


def test_peek_shows_a_job_with_its_arguments_and_when_it_is_due(cli):
    due = "2030-01-02T09:00+01:00"
    cli("dispatch", "app:jobs", "charge", "order=7", "note=é", "--delay", due)
    _, headings, row = cli("peek").out.splitlines()
    assert cells(headings)[2:] == ["Job", "Arguments", "Due at"]
    assert cells(row)[2:] == ["app.charge", 'order=7, note="é"', "2030-01-02 08:00:00Z"]
    record = cli("peek", "--json").json
    assert (record["job"], record["arguments"]) == ("app.charge", {"order": 7, "note": "é"})
    assert record["due_at"] == 1893571200


def test_what_only_resembles_a_job_is_shown_as_its_payload(cli):
    publish([stored("a"), {"job": "welder"}, {**stored("b"), "version": 99}])
    assert [each.get("job") for each in cli("peek", "--json").records] == ["a", None, None]
    assert '{"job": "welder"}' in cli("peek").out


def test_peek_tells_when_a_job_failed_and_show_tells_where(cli):
    [job_id] = publish([stored("app.charge", order=7)])
    began_at = time.time()
    cli(*WORK)
    record = cli("peek", "--failed", "--json").json
    assert began_at <= record["failed_at"] <= time.time() and "due_at" not in record
    assert cells(cli("peek", "--failed").out.splitlines()[-1])[-2:] == [
        time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(record["failed_at"])),
        "failed 1 attempt(s); last error: LookupError: no such order",
    ]
    heading, inner, outer = cli("show", job_id).out.splitlines()[-3:]
    assert heading == "Traceback, innermost first:"
    assert inner.endswith("app.py:7 in look_up") and outer.endswith("app.py:11 in charge")


def test_a_jobs_text_stays_text_and_cannot_pass_for_a_field(cli):
    error = f"a\nState: pending\nTraceback, innermost first:\nState: pending\n{HOSTILE}"
    [job_id] = publish_failed([stored(HOSTILE, **{HOSTILE: HOSTILE})], error=error)
    shown = cli("show", job_id).out
    for output in (shown, cli("peek", "--failed").out, cli("peek", "--failed", "--json").out):
        assert output.replace("\n", "").isprintable()
        assert output.count(r"[bold]:smile:\u001b[31m\u009b\u202e\r\n[/oops]") >= 3
    assert re.findall(r"^State: +(\w+)", shown, re.MULTILINE) == ["failed"]


def test_the_log_has_a_failures_traceback_once(cli):
    publish([stored("app.charge", order=7)])
    log = cli(*WORK).err
    assert "set 1 message(s) aside" in log
    assert log.count("Traceback") == log.count("in look_up") == 1


@pytest.mark.parametrize(
    ("options", "outcomes"), [([], ["rejected", "succeeded"]), (["--quiet"], ["rejected"])]
)
def test_each_attempt_is_logged_unless_quiet_hides_the_successes(cli, options, outcomes):
    publish([stored("batchsender.noop"), stored("app.refuse")])
    log = cli(*WORK, *options).err
    assert sorted(re.findall(r"attempt 1: (\w+) in [\d.]+ s$", log, re.MULTILINE)) == outcomes
    assert "handled 1 message, set aside 1" in log
