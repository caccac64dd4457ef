"""Real uWSGI, whose forks run no hooks, and real RQ, whose jobs end by os._exit()."""

import asyncio
import sys

import httpx
import pytest
import rq

from ..support.helpers import until
from ..support.processes import Server, free_ports
from ..support.redis import RedisServer
from ..support.scripts import PRELUDE, Script

SERVICE = f"""{PRELUDE}
def store(messages):
    with open("arrived", "a") as file:
        file.write("".join(f"{{message.payload}}\\n" for message in messages))

def application(environ, respond):
    sender.enqueue(environ["QUERY_STRING"], "events")
    respond("200 OK", [("Content-Length", "0")])
    return []

sender = make(store, spool=os.environ["SPOOL"] or None)
sender.enqueue(10, "events")  # The master forks straight after this.
"""


@pytest.mark.parametrize(("threads", "spool"), [(1, ""), (3, "events.db")])
def test_uwsgi_loses_nothing_as_it_reloads_and_stops_its_workers(
    tmp_path, monkeypatch, threads, spool
):
    monkeypatch.setenv("SPOOL", spool)
    (tmp_path / "service.py").write_text(SERVICE)
    [port], log = free_ports(1), tmp_path / "uwsgi.log"
    command = [sys.executable, "-c", "import pyuwsgi; pyuwsgi.run()", "--module=service"]
    command += [f"--http-socket=127.0.0.1:{port}", "--master", "--master-fifo=commands"]
    command += ["--processes=2", f"--threads={threads}", "--enable-threads", "--need-app"]
    server = Server(command, port, log, cwd=tmp_path)
    try:
        with httpx.Client(timeout=30, trust_env=False, headers={"Connection": "close"}) as client:
            for number in range(10):
                client.get(f"http://127.0.0.1:{port}/?{number}").raise_for_status()
                if number == 4:
                    reload_the_workers(tmp_path, log)
        (tmp_path / "commands").write_text("q")  # This is a graceful stop.
        assert server.process.wait(60) == 0
    finally:
        server.kill()
    assert "Traceback" not in log.read_text()
    assert sorted(map(int, (tmp_path / "arrived").read_text().split())) == list(range(11))


def reload_the_workers(folder, log):
    (folder / "commands").write_text("w")
    asyncio.run(until(lambda: log.read_text().count("Respawned uWSGI worker") == 2, timeout=60))


def test_the_events_of_rq_jobs_arrive(tmp_path):
    (tmp_path / "tasks.py").write_text(f"{PRELUDE}\ndef track(n): enqueue(make(), [n])")
    # The worker has not imported the library, so only each job's own process does.
    source = """
        import redis, rq, sys
        connection = redis.Redis.from_url(sys.argv[1])
        # RQ's listener for commands can take a minute to stop, and plays no part here.
        rq.Worker.subscribe = lambda worker: None
        rq.Worker(["default"], connection=connection).work(burst=True, logging_level="ERROR")
    """
    with RedisServer(tmp_path) as server:
        for number in range(3):
            rq.Queue(connection=server.client).enqueue("tasks.track", number)
        Script(tmp_path, source, server.url, before="").delivered_quietly(range(3))
