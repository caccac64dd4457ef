"""`work` with the routes of a TOML file."""

import uuid
from pathlib import Path

import pika
import pytest

from ..jobs.relay import rest_service
from .support import bodies, on_queue, publish, stored, wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/relay.toml"
WORK = ("work", "-c", "relay.toml", "--max-idle", 0.2)


def write_route(top="", **fields):
    lines = [f"{name} = {value!r}" for name, value in {"id": "r", **fields}.items()]
    Path("relay.toml").write_text("\n".join([top, "[[routes]]", *lines]))


def test_the_example_relays_rabbitmq_to_rest_and_kinesis(start, rabbitmq, kinesalite, monkeypatch):
    outbox, stream, team = rabbitmq.declare(), kinesalite.create_stream(), uuid.uuid4().hex
    destinations = ["api/high/users/v1/a b", "events/click", f"reports/{team}", "nowhere"] * 50
    with rabbitmq.channel() as channel:
        channel.confirm_delivery()
        for n, destination in enumerate(destinations):
            headers = {"destination": destination, "tenant": "acme"}
            properties = pika.BasicProperties("text/csv", headers=headers, message_id=f"id-{n}")
            channel.basic_publish("", outbox, str(n), properties)
    for name, value in {**kinesalite.environment, "BATCHSENDER_URL": rabbitmq.url}.items():
        monkeypatch.setenv(name, value)

    def accepted():
        return [each for each in service.requests if getattr(each, "status", None) == 200]

    with rest_service() as service:
        service.status = lambda request: 503 if len(service.requests) <= 30 else 200
        text = EXAMPLE.read_text().replace("http://localhost:8000", service.url)
        Path("relay.toml").write_text(text.replace("kinesis://events", f"kinesis://{stream}"))
        worker = start("work", "-c", "relay.toml", "--channel", outbox, "--tries", 1)
        wait_until(lambda: len(accepted()) >= 50 and len(kinesalite.bodies(stream)) >= 50)
        wait_until(lambda: on_queue(lambda q: q.length(outbox), rabbitmq.url).failed == 50)
        worker.terminate()
        log = worker.communicate(timeout=60)[1]

    assert worker.returncode == 0
    assert "Events for analytics" in log
    assert "no route matches 'nowhere'" in log
    assert {(each.path, each.headers["Content-Type"]) for each in accepted()} == {
        ("/users/v1/a%20b?priority=high", "text/csv")
    }
    arrivals = [
        [(each.headers["Idempotency-Key"], each.body) for each in accepted()],
        [(each["PartitionKey"], each["Data"]) for each in kinesalite.records(stream)],
        [(each.message_id, body) for each, body in rabbitmq.drain(f"reports-{team}")],
    ]
    for first, arrived in enumerate(arrivals):
        assert sorted(arrived) == sorted((f"id-{n}", b"%d" % n) for n in range(first, 200, 4))


def test_one_worker_follows_the_routes_and_runs_their_jobs(cli):
    Path("app.py").write_text(
        "from batchsender.jobs import Jobs\njobs = Jobs()\n"
        "@jobs.job\ndef add(a: int, b: int): print(a + b)"
    )
    write_route(pattern="sum/{a}", job="add")
    for limit in ([], ["--channel", "sum/1"]):
        publish([{"b": 2}], "sum/1")
        assert cli(*WORK, "app:jobs", *limit)[:2] == (0, "3\n")


def test_with_no_module_a_route_runs_a_program_and_leaves_other_jobs_alone(cli):
    write_route('programs = ["touch"]\nchannel = "run/touch"', pattern="run/{program}", job="exec")
    publish([{"args": ["made"]}], "run/touch")
    publish(["another program's"], "default")
    assert cli(*WORK).code == 0
    assert Path("made").exists()
    assert len(stored("default")) == 1


def test_a_route_to_the_workers_own_queue_keeps_its_prefix(cli):
    write_route('channel = "in-eu"', pattern="in-{region}", channel="out-{region}")
    publish([1], "in-eu", prefix="test-")
    assert cli(*WORK, "--prefix", "test-").code == 0
    assert bodies("out-eu", prefix="test-") == ["1"]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({}, "leads nowhere"),
        ({"to": "memory://", "job": "echo"}, "keep one"),
        ({"job": "mail"}, "no job(s) match 'mail'"),
        ({"channel": "out"}, "name the channels to read"),
        ({"chanel": "out"}, "did you mean routes.channel?"),
        ({"to": "http://u:hunter2@{a}/"}, "route 'r': the URL is not valid"),
        ({"to": 1}, "$.routes[0].to"),
    ],
)
def test_a_wrong_route_stops_the_worker_before_it_starts(cli, fields, complaint):
    write_route(pattern="{a}", **fields)
    result = cli(*WORK)
    assert result.code == 2
    assert complaint in result.err
    assert "hunter2" not in result.err


def test_work_needs_a_module_or_routes_and_never_ignores_routes(cli):
    assert "[[routes]]" in cli("work").err
    write_route(pattern="a", to="memory://")
    assert "would not follow the routes" in cli(*WORK, "builtins:print").err


REPLIES = """
from batchsender.jobs import Jobs
from batchsender.jobs.routes import RouteReply

jobs = Jobs()

@jobs.job
def record(reply: RouteReply):
    print(reply.status, reply.message.json())
"""


def test_a_route_in_a_file_passes_its_reply_to_a_job(cli):
    Path("app.py").write_text(REPLIES)
    publish([{"order": 7}], "inbox")
    with rest_service() as service:
        service.status = lambda request: 404
        write_route(pattern="inbox", to=service.url, reply_job="record", reply_statuses=[404])
        result = cli("work", "app:jobs", "-c", "relay.toml", "--max-messages", 2)
    assert (result.code, result.out) == (0, "404 {'order': 7}\n")


@pytest.mark.parametrize(
    ("target", "name", "reason"),
    [
        ([], "record", "name its MODULE:JOBS"),
        (["app:jobs"], "{name}", "no message may choose it"),
        (["app:jobs"], "rekord", "no job(s) match 'rekord'"),
    ],
)
def test_a_reply_job_must_be_one_known_job(cli, target, name, reason):
    Path("app.py").write_text(REPLIES)
    write_route(pattern="{name}", to="http://127.0.0.1/", reply_job=name)
    result = cli(*WORK, *target)
    assert result.code == 2 and reason in result.err
