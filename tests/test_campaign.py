"""The short form of the fault campaign, and proof that its checks can fail."""

import asyncio
import itertools
import os
import re
import subprocess
import sys
from argparse import Namespace

import pytest

from batchsender.queues import open_queue
from campaign.audit import Record, audit
from campaign.channels import CHANNELS, Channel
from campaign.conductor import Conductor, Stopped
from campaign.plan import KINDS, plan
from campaign.supervisor import Supervisor
from campaign.workers import audit as worker_audit
from campaign.workers import conductor as worker_conductor
from campaign.workers.fleet import Fleet
from campaign.workers.program import BAD_KINDS, Program
from campaign.workers.program import CHANNELS as WORKER_CHANNELS
from campaign.workers.traffic import Traffic

from .support.kinesis import client_options
from .support.processes import free_ports
from .support.queue_services import Service
from .test_docs import ROOT

ORDERED = Channel("orders", "classic", ordered=True)


def run_campaign(folder, *arguments):
    command = [sys.executable, "-m", "campaign", *map(str, arguments)]
    environment = {**os.environ, "TMPDIR": str(folder)}
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)


def figures(output, label):
    """The numbers on the first line that has this label."""
    line = re.search(rf"^[ \d]*{label}(?: \+ [A-Za-z ]+)? +(\d.*)", output, re.MULTILINE)
    return [float(word.replace(",", "")) for word in line[1].split()]


@pytest.mark.timeout(600)
def test_every_kind_of_fault_strikes_a_flow_and_nothing_is_lost(tmp_path):
    result = run_campaign(tmp_path, "--messages", 10_000, "--faults", len(KINDS))
    assert result.returncode == 0, result.stdout + result.stderr
    for kind in KINDS:
        assert figures(result.stdout, kind)[0] > 0
    for channel in CHANNELS:
        accepted, delivered, *_ = figures(result.stdout, channel.name)
        assert accepted == delivered > 0
    assert figures(result.stdout, "total")[0] >= 10_000


@pytest.mark.timeout(600)
def test_without_a_spool_a_producer_killed_in_an_outage_fails_the_audit(tmp_path):
    def begins_so(seed):
        [fault] = plan(seed, 1)
        return str(fault) == "stall Kinesis + kill producer" and 1 < fault.seconds < 1.5

    seed = next(filter(begins_so, itertools.count()))
    result = run_campaign(tmp_path, "--no-spool", "--seed", seed, "--messages", 1, "--faults", 1)
    assert result.returncode == 1
    assert re.search(r"Failed: [\d,]+ lost", result.stderr), result.stdout + result.stderr


@pytest.mark.parametrize(
    ("scheme", "patience", "reason"),
    [("amqp", 3, "a hang: no progress for 3 s"), ("wrong", 60, "ended with status 1")],
)
def test_a_producer_that_sends_nothing_stops_the_campaign(tmp_path, scheme, patience, reason):
    async def run():
        [port] = free_ports(1)
        async with Supervisor(
            tmp_path / "producer.log",
            amqp_url=f"{scheme}://127.0.0.1:{port}/",
            kinesis_options=client_options(port),
            spool=None,
            rate=100,
        ) as producer:
            await Conductor(producer, None, None, None, patience).run([], messages=1)

    with pytest.raises(Stopped, match=reason):
        asyncio.run(run())


def arrivals(*numbers):
    return [(f"id-{number}", ORDERED.body(number)) for number in numbers]


@pytest.mark.parametrize(
    ("arrived", "failures"),
    [
        (arrivals(0, 2, 2), {"lost": 1}),
        (arrivals(0, 2, 1), {"out_of_order": 1}),
        (arrivals(0, 1, 2, 4), {"corrupt": 1}),
        ([*arrivals(0, 1), ("id-2", ORDERED.body(2)[:-1])], {"corrupt": 1, "lost": 1}),
        ([*arrivals(0, 1, 2), ("another", ORDERED.body(2))], {"wrong_id": 1}),
        ([*arrivals(0, 1), ("id-1", ORDERED.body(2))], {"wrong_id": 1}),
    ],
)
def test_the_audit_finds_each_broken_promise(arrived, failures):
    assert audit(ORDERED, Record(offered=4, accepted={0, 1, 2}), arrived).failures == failures


def test_a_message_given_up_fails_the_audit_even_if_it_arrived():
    record = Record(offered=1, accepted={0}, given_up=1)
    assert audit(ORDERED, record, arrivals(0)).failures == {"given_up": 1}


def test_copies_and_messages_in_doubt_are_counted_and_allowed():
    result = audit(ORDERED, Record(offered=5, accepted={0, 1, 2}), arrivals(0, 1, 0, 1, 2, 3))
    assert (result.delivered, result.duplicated, result.in_doubt) == (3, 2, 1)
    assert result.failures == {}


def test_the_seed_decides_the_faults():
    assert plan(1, 100) == plan(1, 100) != plan(2, 100)


def test_workers_under_every_kind_of_fault_set_aside_only_the_bad_messages(tmp_path):
    options = ("--drivers", "redis", "--seconds", 1, "--lease", 0.3, "--patience", 20)
    result = run_campaign(tmp_path, "--workers", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    row = worker_audit.Audit(*figures(result.stdout, "redis"))
    assert row.faults >= len(worker_conductor.KINDS)
    assert row.set_aside == len(BAD_KINDS) * len(WORKER_CHANNELS)
    assert row.handled == row.accepted - row.set_aside > 100


async def audit_of_a_worker(kind, mistake):
    """It does the right thing with each message, but for the first job of that kind."""
    history = worker_audit.History()

    async def right(channel, envelope, number):
        if history.offered[number] in BAD_KINDS:
            await queue.set_aside(channel, [envelope], error="bad")
        else:
            history.hear("a process", "done", number)
            await queue.acknowledge(channel, [envelope])

    async with open_queue("memory://") as queue:
        program = Program(queue, lease=0.01, outage_file="unused")
        traffic = Traffic(history, queue, program, lease=0.01, rate=1)
        await traffic.publish_the_bad()
        program.jobs.close()
        for channel in WORKER_CHANNELS:
            for envelope in await queue.lease(channel, 100):
                payload = envelope.payload.get("args", envelope.payload)
                if mistake and channel == "jobs" and payload["kind"] == kind:
                    await getattr(queue, mistake)(channel, [envelope])
                    mistake = None
                else:
                    await right(channel, envelope, payload["number"])
        await traffic.read_back()
    return worker_audit.audit(history)


@pytest.mark.parametrize(
    ("kind", "mistake", "failures"),
    [
        (None, None, {}),
        ("quick", "acknowledge", {"lost": 1}),
        ("quick", "release", {"stuck": 1}),
        ("quick", "extend", {"stuck": 1, "lost": 1}),  # It is counted, but cannot be read back.
        ("quick", "set_aside", {"wrongly_set_aside": 1}),
        ("kills", "release", {"stuck": 1, "not_set_aside": 1}),
        ("fails", "acknowledge", {"lost": 1, "not_set_aside": 1}),
    ],
)
def test_the_audit_of_workers_finds_each_mistake_in_the_queue(kind, mistake, failures):
    assert asyncio.run(audit_of_a_worker(kind, mistake)).failures == failures


@pytest.mark.parametrize(
    ("events", "failures"),
    [
        (["a began", "a began", "a ended", "a ended"], {"twice_at_once": 1}),
        (["a began", "a ended", "a began", "a ended"], {}),
        (["a began", "b began", "a ended", "b ended"], {}),
    ],
)
def test_only_two_runs_at_once_in_one_process_fail_the_audit(events, failures):
    history = worker_audit.History()
    for each in events:
        history.hear(*each.split(), 7)
    assert worker_audit.audit(history).failures == failures


def test_workers_that_end_unasked_and_handle_nothing_fail_the_audit(tmp_path):
    history, service = worker_audit.History(), Service("wrong://")
    arguments = Namespace(seed=1, seconds=1, lease=0.1, patience=0.1)

    async def run(log):
        options = {"url": service.url, "options": {}, "lease": 1, "outage_file": "unused"}
        async with Fleet(history, log, **options) as fleet:
            conductor = worker_conductor.Conductor(
                history, fleet, service, None, None, log, arguments
            )
            await conductor.inflict_faults()
            while not history.crashes:
                await asyncio.sleep(0.01)

    with (tmp_path / "workers.log").open("w") as log:
        asyncio.run(run(log))
    assert list(worker_audit.audit(history).failures) == ["crashes", "hangs"]
