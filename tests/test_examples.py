import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from .support.helpers import backends, until
from .support.processes import Server, free_ports
from .support.sql import PostgreSQL

EXAMPLES = Path(__file__).parents[1] / "examples"


def demo(*arguments, **environment):
    return subprocess.run(
        [sys.executable, EXAMPLES / "demo.py", *arguments],
        capture_output=True,
        text=True,
        timeout=60,
        env={**os.environ, **environment},
    )


def test_the_demo_needs_no_account_and_no_server():
    result = demo()
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "  from-tasks: 1000 enqueued, 1000 sent, 0 failed",
        "from-threads: 1000 enqueued, 1000 sent, 0 failed",
        "       total: 2000 enqueued, 2000 sent, 0 failed",
        "   read back: 2000 events, 0 missing, 0 extra",
    ]


def test_the_bulk_insert_stores_every_good_row_and_names_the_bad_ones(tmp_path):
    magnitudes = [-1 if number % 40 == 7 else 1 for number in range(2000)]
    events = [{"id": str(n), "properties": {"mag": mag}} for n, mag in enumerate(magnitudes)]
    file = tmp_path / "events.jsonl"
    file.write_text("\n".join(map(json.dumps, events)))
    with PostgreSQL() as server:
        command = [sys.executable, EXAMPLES / "bulk_insert.py", server.url, file]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert asyncio.run(server.query("SELECT count(*) FROM quakes")) == [(1950,)]
    *complaints, summary = result.stdout.splitlines()
    assert sorted(int(line.split()[-1]) for line in complaints) == list(range(7, 2000, 40))
    assert summary == "1950 inserted"


def test_the_demo_ships_a_file_as_windows_saves_it_to_rabbitmq(rabbitmq, tmp_path):
    file = tmp_path / "events.jsonl"
    file.write_text('{"n": 1.10}\r\n\r\n {"text": "é\u2028"} \r\nnull', "utf-8-sig", newline="")
    result = demo(file, "--to", rabbitmq.url)
    assert result.returncode == 0, result.stderr
    bodies = sorted(body.decode() for body in rabbitmq.bodies("batchsender-demo"))
    assert bodies == ["null", '{"n": 1.10}', '{"text": "é\u2028"}']


def test_the_demo_ships_to_a_named_stream_and_prints_metrics_on_request(kinesalite):
    stream = kinesalite.create_stream()
    result = demo("--to", stream, "--metrics", **kinesalite.environment)
    assert result.returncode == 0, result.stderr
    assert len(set(kinesalite.bodies(stream))) == 2000
    sent = 'batchsender_messages_sent_total{channel="from-threads",sender="demo"} 1000'
    assert sent in result.stdout
    assert result.stdout.endswith("total: 2000 enqueued, 2000 sent, 0 failed\n")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b"{}\n\n{oops}\n", "line 3 is not JSON"), ("{}".encode("utf-16"), "not UTF-8")],
)
def test_the_demo_names_what_is_wrong_with_a_file(tmp_path, content, complaint):
    (tmp_path / "events.jsonl").write_bytes(content)
    result = demo(tmp_path / "events.jsonl")
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr


@pytest.mark.anyio
@backends("asyncio")
async def test_the_service_drains_every_accepted_event_on_sigterm(rabbitmq, tmp_path):
    async def post_until_refused(path):
        async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
            for number in numbers:
                try:
                    response = await client.post(f"/{path}", json={"n": number})
                except httpx.TransportError:
                    return
                assert response.status_code == 202
                accepted[path].add(number)

    [port] = free_ports(1)
    url, numbers = f"http://127.0.0.1:{port}", itertools.count()
    accepted = {"clicks": set(), "orders": set()}
    command = [sys.executable, "-m", "uvicorn", "fastapi_service:app", "--port", str(port)]
    # With a long linger, events are certain to be waiting when the signal comes.
    environment = {"AMQP_URL": rabbitmq.url, "BATCHSENDER_LINGER": "60"}
    service = Server(
        command, port, tmp_path / "log", cwd=EXAMPLES, env={**os.environ, **environment}
    )
    try:
        load = asyncio.gather(*(post_until_refused(path) for path in [*accepted] * 4))
        await until(lambda: min(map(len, accepted.values())) > 550 or load.done(), timeout=60)
        metrics = httpx.get(f"{url}/metrics", trust_env=False).text
        service.process.send_signal(signal.SIGTERM)
        await load
        service.process.wait(timeout=20)
    finally:
        service.kill()

    assert 'batchsender_pending_messages{channel="orders",sender="web"}' in metrics
    assert "Application shutdown complete" in (tmp_path / "log").read_text()
    for queue, expected in accepted.items():
        arrived = [json.loads(body)["n"] for body in rabbitmq.bodies(queue)]
        assert expected <= set(arrived)
        assert len(arrived) == len(set(arrived))
