import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import psutil
import pytest

from batchsender import ConfigurationError, InvalidMessage
from batchsender.jobs import JobRejected, Jobs, chain
from batchsender.jobs.builtin import ProgramFailed
from batchsender.queues import Length

from ..support.helpers import real_time, until
from .support import errors, work

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def output_of(program, *args, allowed=None):
    jobs, outputs = Jobs("sync://", programs=allowed or [program]), []
    jobs.after(lambda job: outputs.append(job.output))
    await jobs.exec.dispatch(program, args)
    return outputs[0]


def script(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{text}\n")
    Path(path).chmod(0o755)


def noted_pids():
    return [int(pid) for pid in Path("pids").read_text().split()] if Path("pids").exists() else []


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


async def test_echo_prints_text_that_no_terminal_obeys_and_hands_it_on(jobs, capsys):
    got = []
    keep = jobs.job(lambda text: got.append(text), name="keep")
    await chain(jobs.echo.bind("é\x1b[2J"), keep.bind()).dispatch()
    await work(jobs)
    assert (capsys.readouterr().out, got) == ("é\\x1b[2J\n", ["é\x1b[2J"])


def test_a_short_name_finds_a_built_in_job_unless_the_user_has_one(jobs):
    assert (jobs.find("echo"), jobs.find("exec")) == (jobs.echo, jobs.exec)
    mine = [jobs.job(lambda: None, name=name) for name in ("echo", "shop.exec")]
    assert [jobs.find("echo"), jobs.find("exec")] == mine
    assert jobs.find("batchsender.exec") is jobs.exec


async def test_no_program_is_allowed_by_default(jobs):
    await jobs.exec.dispatch("touch", ["made"])
    await work(jobs)
    [failed] = await jobs.queue.peek("default", "failed", 0, 10)
    assert "program 'touch' is not allowed" in failed.last_error
    assert (failed.attempts, os.listdir()) == (1, [])


@pytest.mark.parametrize(
    "name", ["./sh", "/bin/sh", "sh ", "SH", "\u0455h", "sh -c id", "", "bin/../bin/tool", "tool"]
)
async def test_a_program_must_be_spelled_as_it_is_listed(name):
    script("bin/tool", "true")
    with pytest.raises(JobRejected, match="is not allowed"):
        await output_of(name, allowed=["sh", "bin/tool"])


async def test_the_working_directory_is_not_searched_even_if_path_says_so(monkeypatch):
    script("echo", "echo impostor")
    monkeypatch.setenv("PATH", f".::{os.environ['PATH']}")
    assert await output_of("echo", "real") == "real\n"


@pytest.mark.parametrize("entry", ["./echo", Path("./echo")])
async def test_a_relative_path_is_fixed_when_it_is_listed(entry, capsys):
    script("echo", "echo listed")
    script("other/echo", "echo impostor")
    jobs = Jobs("sync://")
    jobs.programs = [entry]
    os.chdir("other")
    await jobs.exec.dispatch(str(entry))
    assert (capsys.readouterr().out, jobs.programs) == ("listed\n", (str(entry),))


@pytest.mark.parametrize("programs", ["sh", None, [""], [1], [["sh", "-c"]], ["a\0"]])
def test_a_bad_list_of_programs_is_refused(programs):
    with pytest.raises(ConfigurationError, match="programs"):
        Jobs("sync://", programs=programs)


def test_arguments_must_be_a_list(jobs):
    with pytest.raises(InvalidMessage, match="args"):
        jobs.exec.bind("ls", "-l")


@real_time
async def test_arguments_meet_no_shell():
    words = ["a b", "$(touch made)", "; touch made", "*", "", "é"]
    assert await output_of("printf", "%s\n", *words) == "\n".join(words) + "\n"
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("program", "argument", "reason"),
    [
        ("./absent", "", "missing or not executable"),
        ("./text", "", "cannot start"),
        ("true", "a\0b", "NUL"),
        ("true", "x" * 200_000, "cannot start"),
    ],
    ids=["absent", "no-program", "nul", "too-long"],
)
async def test_what_can_never_start_is_rejected(program, argument, reason):
    Path("text").write_text("true")
    Path("text").chmod(0o755)
    with pytest.raises(JobRejected, match=reason):
        await output_of(program, argument)


async def test_the_output_has_both_streams_and_survives_bad_bytes():
    assert await output_of("sh", "-c", r"echo a; echo b >&2; printf '\377'") == "a\nb\n\ufffd"


async def test_long_output_is_cut_and_the_program_still_ends(capsys):
    output = await output_of("sh", "-c", "yes | head -c 5000000 && touch ended")
    assert output == "y\n" * 500_000 + "\n[the rest of the output was cut]\n"
    assert (len(capsys.readouterr().out), os.listdir()) == (len(output), ["ended"])


async def test_the_program_does_not_learn_the_queues_password(monkeypatch):
    monkeypatch.setenv("BATCHSENDER_URL", "redis://:hunter2@127.0.0.1")
    monkeypatch.setenv("COLOUR", "blue")
    assert await output_of("sh", "-c", 'echo "$BATCHSENDER_URL/$COLOUR"') == "/blue\n"


async def test_a_failing_program_uses_its_tries_and_its_output_reaches_hooks(jobs):
    jobs.programs, outputs = ["sh"], []
    jobs.after(lambda job: outputs.append(job.output))
    await jobs.exec.options(tries=2).dispatch("sh", ["-c", "echo private; exit 3"])
    await work(jobs)
    [error] = await errors(jobs)
    assert error.endswith("sh exited with status 3")
    assert outputs == ["private\n"] * 2


async def test_a_program_that_is_killed_has_failed():
    with pytest.raises(ProgramFailed, match="died of signal 9"):
        await output_of("sh", "-c", "kill -9 $$")


@real_time
async def test_the_timeout_kills_the_program_and_its_children():
    jobs = Jobs("sync://", programs=["sh"])
    stubborn = "trap '' TERM; sleep 100 & echo $$ $! > pids; wait"
    seconds = 0.1
    while not noted_pids():  # a busy machine needs longer to get that far
        with pytest.raises(TimeoutError):
            await jobs.exec.options(timeout=seconds).dispatch("sh", ["-c", stubborn])
        seconds *= 2
    await until(lambda: not any(map(is_running, noted_pids())))


async def test_what_a_program_leaves_behind_is_killed():
    child = int(await output_of("sh", "-c", "sleep 100 & echo $!"))
    await until(lambda: not is_running(child))


async def test_a_daemon_that_keeps_the_pipe_does_not_hold_up_the_job():
    start = "import subprocess as s; print(s.Popen(['sleep', '100'], start_new_session=True).pid)"
    daemon = int(await output_of(sys.executable, "-c", start))
    assert is_running(daemon)
    os.kill(daemon, signal.SIGKILL)


WORKER = """
import asyncio
from batchsender.jobs import Jobs
asyncio.run(Jobs("sqlite:///queue.db", programs=["sh"]).worker().run())
"""
# `cat` would never end if it had the worker's stdin.
UNTIL_TOLD = "cat; sleep 100 & echo $$ $! > pids; until [ -e go ]; do sleep 0.02; done; touch ended"


@pytest.fixture
async def busy(in_a_folder):
    """A worker process in the middle of a program, and its queue."""
    jobs = Jobs("sqlite:///queue.db")
    await jobs.exec.dispatch("sh", ["-c", UNTIL_TOLD])
    jobs.close()
    command = [sys.executable, "-c", WORKER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as worker:
        try:
            await until(noted_pids, timeout=60)
            yield worker, jobs.queue
        finally:
            worker.kill()
            for pid in filter(is_running, noted_pids()):
                os.kill(pid, signal.SIGKILL)
            await jobs.queue.aclose()


async def test_a_signal_to_the_workers_group_lets_the_program_finish(busy):
    worker, queue = busy
    os.killpg(worker.pid, signal.SIGTERM)
    await anyio.sleep(0.2)
    Path("go").touch()
    assert (worker.wait(30), Path("ended").exists()) == (0, True)
    assert await queue.length("default") == Length(0, 0, 0)


async def test_a_second_signal_kills_the_program_and_releases_the_job(busy):
    worker, queue = busy
    worker.send_signal(signal.SIGINT)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    await until(lambda: not any(map(is_running, noted_pids())))
    assert await queue.length("default") == Length(1, 0, 0)
