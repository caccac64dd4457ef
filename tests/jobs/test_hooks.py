import asyncio
import contextvars
import os
import socket
import ssl
import subprocess
import sys
import threading
from itertools import product
from pathlib import Path

import anyio
import anyio.to_thread
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from batchsender import ConfigurationError, DestinationError
from batchsender.jobs import Jobs, RunningJob, attempt, chain
from batchsender.jobs.hooks import MailServer, append_output, email_output, ping, write_output

from ..support.helpers import real_time
from ..support.processes import free_ports
from ..support.smtp import Mailbox
from .support import errors, work

pytestmark = pytest.mark.anyio

LOCAL = MailServer("smtp://localhost")  # never connected to


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def run(text="", *, fails=False, **hooks):
    """One job under sync://."""

    @Jobs("sync://").job(name="report", **hooks)
    async def report():
        sys.stdout.write(text)
        if fails:
            raise KeyError("private")

    if not fails:
        return await report.dispatch()
    with pytest.raises(KeyError):
        return await report.dispatch()


def outputs_of(jobs):
    outputs = []
    jobs.after(lambda job: outputs.append(job.output))
    return outputs


# Any hook.


@real_time
async def test_the_hooks_of_all_jobs_surround_those_of_one():
    jobs, calls = Jobs("sync://"), []
    jobs.before(lambda job: calls.append(1))
    jobs.after(lambda job: calls.append((5, job.result)))
    own = {"before": [lambda job: calls.append(2)], "after": [lambda job: calls.append(4)]}
    await jobs.job(lambda: calls.append(3) or "done", name="job", **own).dispatch()
    assert calls == [1, 2, 3, 4, (5, "done")]


def raises(job):
    raise DestinationError("down")


def exits(job):
    sys.exit(1)


async def exits_on_the_loop(job):
    sys.exit(1)


async def hangs(job):
    await anyio.sleep_forever()


def hangs_in_a_thread(job):
    threading.Event().wait(2)


async def awaits_what_was_cancelled(job):
    future = asyncio.Future()
    future.cancel()
    await future


def fails_as_pytest_does(job):
    pytest.fail("this is no Exception")


BAD_HOOKS = [
    raises,
    exits,
    exits_on_the_loop,
    hangs,
    awaits_what_was_cancelled,
    fails_as_pytest_does,
]


@pytest.mark.parametrize(
    ("hook", "is_plain"), [*product(BAD_HOOKS, [True, False]), (hangs_in_a_thread, False)]
)
async def test_a_bad_hook_is_logged_and_the_job_runs_once(
    jobs, hook, is_plain, caplog, monkeypatch
):
    async def note(job):
        calls.append("next hook")

    def plain():
        calls.append("job")

    async def asynchronous():
        plain()

    monkeypatch.setattr(attempt, "HOOK_SECONDS", 0.05)
    calls = []
    job = jobs.job(plain if is_plain else asynchronous, before=[hook], after=[hook, note])
    await job.dispatch()
    await work(jobs)
    assert (calls, await errors(jobs)) == (["job", "next hook"], [])
    assert caplog.text.count("a hook failed") == 2


@real_time
async def test_a_hook_does_not_swallow_the_callers_cancellation(caplog):
    async def cancel(job):
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await run(after=[cancel])
    assert (scope.cancelled_caught, caplog.text) == (True, "")


async def test_a_hook_cannot_change_what_becomes_of_a_job():
    jobs, got = Jobs("sync://"), []

    @jobs.after
    def meddle(job):
        job.result, job.error = "other", KeyError()
        job.end_chain()

    await chain(jobs.echo.bind("a"), jobs.job(lambda x: got.append(x), name="k").bind()).dispatch()
    assert got == ["a"]


# Output.


async def test_the_output_of_concurrent_jobs_does_not_mix(jobs):
    outputs, together = outputs_of(jobs), threading.Barrier(4, timeout=30)

    def say(word):
        together.wait()
        print(word)
        together.wait()

    @jobs.job
    def plain(word: str):
        for _ in range(3):
            say(word)

    @jobs.job
    async def with_helpers(word: str):
        async def in_a_task():
            await anyio.to_thread.run_sync(together.wait)
            print(word)
            await anyio.to_thread.run_sync(together.wait)

        await in_a_task()
        await asyncio.create_task(in_a_task())
        await asyncio.to_thread(say, word)

    for job, word in zip([plain, with_helpers] * 2, "abcd", strict=True):
        await job.dispatch(word)
    await work(jobs, concurrency=4, batch_size=1)
    assert sorted(outputs) == [f"{word}\n" * 3 for word in "abcd"]


async def test_a_thread_adds_to_the_output_only_if_it_has_the_jobs_context():
    jobs = Jobs("sync://")
    outputs = outputs_of(jobs)

    @jobs.job
    def job():
        run = contextvars.copy_context().run
        for each in ([run, print, "kept"], [contextvars.Context().run, print, "not kept"]):
            thread = threading.Thread(target=each[0], args=each[1:])
            thread.start()
            thread.join()

    await job.dispatch()
    assert outputs == ["kept\n"]


async def test_a_job_inside_another_keeps_its_output_to_itself(capsys):
    jobs, outputs = Jobs("sync://"), []

    @jobs.job(after=[lambda job: outputs.append(job.output)])
    async def outer():
        await jobs.echo.dispatch("inner")
        print("outer")

    await outer.dispatch()
    assert (outputs, capsys.readouterr().out) == (["outer\n"], "inner\nouter\n")


async def test_output_is_kept_once_when_a_library_wraps_stdout(monkeypatch):
    class Wrapper:
        def __init__(self, stream):
            self.write, self.flush = stream.write, stream.flush

    await run(after=[write_output("out")])
    monkeypatch.setattr(sys, "stdout", Wrapper(sys.stdout))
    await run("once", after=[write_output("out")])
    assert Path("out").read_text() == "once"


@pytest.mark.parametrize("length", [1_000_000, 1_000_001, 3_000_000])
@pytest.mark.parametrize("way", [lambda text: print(text, end=""), str], ids=["print", "return"])
async def test_output_has_a_limit(way, length, capsys):
    jobs = Jobs("sync://")
    outputs = outputs_of(jobs)
    await jobs.job(lambda: way("x" * length), name="job").dispatch()
    note = "\n[the rest of the output was cut]\n" if length > 1_000_000 else ""
    assert outputs == ["x" * 1_000_000 + note]


# Files.


@pytest.mark.parametrize(
    ("when", "expected"), [("always", "good\nbad\n"), ("success", "good\n"), ("failure", "bad\n")]
)
async def test_a_hook_can_be_limited_to_success_or_failure(when, expected):
    hook = append_output("logs/out", when=when)
    await run("good", after=[hook])
    await run("", after=[hook])
    await run("bad\n", fails=True, after=[hook])
    assert Path("logs/out").read_text() == expected


async def test_a_hook_that_needs_the_outcome_is_refused_before_a_job():
    with pytest.raises(ConfigurationError, match="register it as after"):
        await run("text", before=[write_output("out")])


async def test_writing_replaces_the_file_whole_and_keeps_its_mode_and_links():
    Path("real").write_text("old")
    Path("real").chmod(0o640)
    Path("link").symlink_to("real")
    with open("link") as reader:
        await run("né", after=[write_output("link")])
        assert (reader.read(), Path("real").read_bytes()) == ("old", "né".encode())
    assert (os.stat("real").st_mode & 0o777, sorted(os.listdir())) == (0o640, ["link", "real"])


async def test_writing_never_replaces_a_special_file(caplog):
    os.mkfifo("pipe")
    await run("text", after=[write_output("pipe")])
    assert (Path("pipe").is_fifo(), "no ordinary file" in caplog.text) == (True, True)


APPENDER = """
import sys
from batchsender.jobs import Jobs, hooks
jobs = Jobs("sync://")
job = jobs.job(lambda: sys.argv[1] * 200_000, name="job", after=[hooks.append_output("out")])
print(flush=True), sys.stdin.read()
for _ in range(20):
    job.dispatch_blocking()
"""


def test_several_processes_append_whole_texts():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", APPENDER, each], **pipes) for each in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(60) for writer in writers] == [0, 0]
    assert sorted(Path("out").read_text().split()) == ["a" * 200_000] * 20 + ["b" * 200_000] * 20


# Pings.


@pytest.fixture
async def site():
    async def answer(request):
        server.seen.append((request.raw_path, request.headers, await request.json()))
        return web.Response(status=server.status, headers={"Location": "/elsewhere"})

    async with RawTestServer(answer) as server:
        server.seen, server.status = [], 200
        server.url = f"http://me:hunter2@127.0.0.1:{server.port}"
        yield server


async def test_a_url_is_pinged_before_and_after(site):
    before, after = ping(f"{site.url}/start"), ping(f"{site.url}/end?a=%2F", headers={"Key": "k"})
    job_id = await run("private", before=[before], after=[after])
    facts = {"job": "report", "id": job_id, "attempt": 1, "error": None}
    assert [(path, body) for path, _, body in site.seen] == [
        ("/start", facts),
        ("/end?a=%2F", facts),
    ]
    headers = site.seen[1][1]
    assert (headers["Key"], headers["Authorization"]) == ("k", "Basic bWU6aHVudGVyMg==")


async def test_a_ping_tells_only_the_type_of_an_error(site):
    await run(fails=True, after=[ping(site.url, when=when) for when in ("success", "failure")])
    assert [body["error"] for _, _, body in site.seen] == ["KeyError"]


async def test_a_207_to_a_ping_is_a_failure(site, caplog):
    site.status = 207
    await run(after=[ping(site.url)])
    assert "answered 207" in caplog.text


async def test_a_ping_follows_no_redirect_and_logs_no_secret(site, caplog):
    site.status, [closed] = 307, free_ports(1)
    urls = [site.url, f"http://me:hunter2@127.0.0.1:{closed}"]
    await run(after=[ping(f"{url}/hunter2?key=hunter2") for url in urls])
    assert len(site.seen) == 1
    assert "answered 307" in caplog.text and "no answer from" in caplog.text
    assert "hunter2" not in caplog.text


# Mail.


def mailing(url, to="ops@example.com", **options):
    return email_output(to, sender="Jobs <jobs@example.com>", server=MailServer(url, **options))


@pytest.fixture(scope="module")
def tls():
    """A server's context, and a client's that trusts it."""
    authority = trustme.CA()
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return server, client


async def test_the_output_and_the_error_are_mailed():
    recipients = ["a@example.com", "Bé <b@example.com>"]
    with Mailbox() as mailbox:
        await run("é" * 2000 + "\n", fails=True, after=[mailing(mailbox.url, recipients)])
    [mail] = mailbox.mails
    assert mailbox.recipients == [["a@example.com", "b@example.com"]]
    assert mail["Subject"] == "Job report failed"
    assert mail.get_content().endswith(f"KeyError: 'private'\n\n{'é' * 2000}\n")


async def test_nothing_in_a_message_chooses_a_path_a_url_or_a_mail_header(site):
    text = "../x\r\nBcc: eve@example.com\r\n\r\n.\r\nRCPT TO:<eve@example.com>\n.\nFrom me\0"
    job = RunningJob(text, "report", text, 1, {"To": text}, text, output=f"{text}\ud800")
    with Mailbox() as mailbox:
        for hook in (mailing(mailbox.url), write_output("{id}"), ping(f"{site.url}/ping")):
            await hook(job)
    [mail] = mailbox.mails
    assert mailbox.recipients == [["ops@example.com"]]
    assert "eve@" not in str(mail.items())
    assert mail.get_content().count(text.replace("\r\n", "\n")) == 2
    assert (os.listdir(), site.seen[0][0]) == (["{id}"], "/ping")


@pytest.mark.parametrize(("scheme", "option"), [("smtp", "tls_context"), ("smtps", "ssl_context")])
@pytest.mark.parametrize("is_trusted", [True, False])
async def test_a_login_needs_a_trusted_certificate(tls, scheme, option, is_trusted, caplog):
    with Mailbox(**{option: tls[0]}) as mailbox:
        url = f"{scheme}://me%40x:p%2Fw@127.0.0.1:{mailbox.port}"
        await run(after=[mailing(url, ssl_context=tls[1] if is_trusted else None)])
    assert (mailbox.logins, len(mailbox.mails)) == ([("me@x", "p/w")] * is_trusted, is_trusted)
    assert ("CERTIFICATE_VERIFY_FAILED" in caplog.text) != is_trusted


@pytest.mark.parametrize(
    ("host", "options", "is_sent"),
    [
        ("me:pw@127.0.0.1", {}, False),
        ("me:pw@mail.test", {}, False),
        ("mail.test", {}, False),
        ("mail.test", {"tls": False}, True),
        ("127.0.0.1", {"tls": True}, False),
    ],
)
async def test_a_server_without_tls_gets_no_password(host, options, is_sent, monkeypatch, caplog):
    look_up = socket.getaddrinfo
    with Mailbox() as mailbox:
        monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: look_up("127.0.0.1", *rest))
        await run(after=[mailing(f"smtp://{host}:{mailbox.port}", **options)])
    assert (mailbox.logins, len(mailbox.mails)) == ([], is_sent)
    assert ("STARTTLS extension not supported" in caplog.text) != is_sent


async def test_a_refused_login_is_logged_without_the_password(tls, caplog):
    with Mailbox(tls_context=tls[0]) as mailbox:
        url = f"smtp://me:wrong-hunter2@127.0.0.1:{mailbox.port}"
        await run(after=[mailing(url, ssl_context=tls[1])])
    assert "SMTPAuthenticationError 535" in caplog.text
    assert "hunter2" not in caplog.text


async def test_one_refused_recipient_of_two_is_logged(caplog):
    with Mailbox() as mailbox:
        await run(after=[mailing(mailbox.url, ["nobody@example.com", "a@example.com"])])
    assert mailbox.recipients == [["a@example.com"]]
    assert "refused 1 recipient" in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        lambda: ping("ftp://me:hunter2@127.0.0.1/"),
        lambda: ping("http://127.0.0.1/{channel}"),
        lambda: write_output("out", when="failed"),
        lambda: write_output("."),
        lambda: append_output(""),
        lambda: append_output(None),
        lambda: MailServer("localhost"),
        lambda: MailServer("smtp://me:hunter2/x@localhost"),
        lambda: MailServer("smtp://me:hunter2é@localhost"),
        lambda: MailServer("smtp://me:hunter2@localhost", tls=False),
        lambda: email_output("a@example.com", sender="a@example.com", server="smtp://localhost"),
        lambda: email_output("a@example.com", sender="jobs", server=LOCAL),
        lambda: email_output([], sender="a@example.com", server=LOCAL),
        lambda: mailing("smtp://localhost", "a@example.com, b@example.com"),
        lambda: mailing("smtp://localhost", "a@example.com\nBcc: b@example.com"),
    ],
)
def test_a_bad_setting_is_refused_when_the_hook_is_made(make):
    with pytest.raises(ConfigurationError) as caught:
        make()
    assert "hunter2" not in str(caught.value)
