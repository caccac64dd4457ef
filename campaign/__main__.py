"""Send numbered messages through faults, then audit them. The manual has the method."""

import argparse
import asyncio
import os
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support.kinesis import Kinesalite, client_options
from tests.support.proxy import Proxy
from tests.support.queue_services import DRIVERS
from tests.support.rabbitmq import RabbitMQ

from .audit import audit, read_back
from .channels import CHANNELS
from .conductor import Conductor, Stopped
from .plan import plan
from .scenario import draw
from .simulation import simulate
from .supervisor import Supervisor
from .workers.run import run_all

SECONDS_PER_FAULT = 5  # roughly; it sets the rate that spreads the messages over the faults


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/campaign.py", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults (default: 1)")
    parser.add_argument(
        "--messages", type=int, default=1_000_000, help="at least (default: 1000000)"
    )
    parser.add_argument("--faults", type=int, default=100, help="(default: 100)")
    parser.add_argument(
        "--patience", type=int, default=60, help="seconds that make a hang (default: 60)"
    )
    parser.add_argument("--no-spool", action="store_true", help="to see the audit find losses")
    parser.add_argument(
        "--simulate",
        type=int,
        metavar="COUNT",
        help="instead, run this many seeds of the simulation in virtual time, from --seed on",
    )
    workers = parser.add_argument_group("the campaign for workers")
    workers.add_argument("--workers", action="store_true", help="run it, instead of the sender's")
    workers.add_argument(
        "--drivers",
        nargs="+",
        choices=DRIVERS,
        default=DRIVERS,
        metavar="DRIVER",
        help=f"{', '.join(DRIVERS)} (default: all)",
    )
    workers.add_argument(
        "--seconds", type=int, default=45, help="of faults for each driver (default: 45)"
    )
    workers.add_argument(
        "--lease", type=float, default=2, help="seconds; faults and delays scale (default: 2)"
    )
    arguments = parser.parse_args()
    others = ("messages", "faults", "no_spool", "simulate")
    for name in others if arguments.workers else ("drivers", "seconds", "lease"):
        if getattr(arguments, name) != parser.get_default(name):
            verb = "does not go with" if arguments.workers else "needs"
            parser.error(f"--{name.replace('_', '-')} {verb} --workers")
    if arguments.workers and not 0.1 <= arguments.lease <= arguments.patience / 10:
        parser.error("--lease must be from 0.1 to a tenth of --patience")
    for name in ("messages", "faults", "patience", "simulate", "seconds"):
        if getattr(arguments, name) is not None and getattr(arguments, name) < 1:
            parser.error(f"--{name} must be 1 or more")
    return arguments


def make_destinations(broker, kinesalite):
    for channel in CHANNELS:
        if channel.queue_type:
            broker.declare(channel.name, x_queue_type=channel.queue_type)
        else:
            kinesalite.create_stream(channel.name, shards=2)
    broker.declare()  # 3.10 can lose its newest declaration when killed


async def send_through_faults(arguments, folder, broker, kinesalite):
    """Return the producer's records, and what stopped it early, if anything did."""
    async with (
        Proxy(broker.port) as amqp_proxy,
        Proxy(kinesalite.port) as kinesis_proxy,
        Supervisor(
            folder / "producer.log",
            amqp_url=f"amqp://127.0.0.1:{amqp_proxy.port}/",
            kinesis_options=client_options(kinesis_proxy.port),
            spool=None if arguments.no_spool else str(folder / "spool.db"),
            rate=max(500, arguments.messages / (arguments.faults * SECONDS_PER_FAULT)),
        ) as producer,
    ):
        conductor = Conductor(producer, broker, amqp_proxy, kinesis_proxy, arguments.patience)
        try:
            await conductor.run(plan(arguments.seed, arguments.faults), arguments.messages)
        except Stopped as reason:
            return producer.records, [str(reason)]
    return producer.records, []


def print_table(audits):
    fields = next(iter(audits.values()))._fields
    print(f"\n{'':18}", *(f"{field.replace('_', ' '):>{max(len(field), 9)}}" for field in fields))
    for name, row in audits.items():
        print(f"{name:18}", *(f"{n:{max(len(field), 9)},}" for field, n in row._asdict().items()))


def simulate_many(seeds):
    events = calls = failed = 0
    with ProcessPoolExecutor() as pool:
        for seed, report in zip(seeds, pool.map(simulate, seeds, chunksize=5), strict=True):
            events += report.events
            calls += report.calls
            if report.faults:
                failed += 1
                print(f"Seed {seed}: {'; '.join(report.faults)}\n  {draw(seed)}", flush=True)
    print(f"{len(seeds):,} seeds, {events:,} messages, {calls:,} calls; {failed} failed.")
    return failed


def run_for_the_sender(arguments, folder):
    with RabbitMQ(folder) as broker, Kinesalite(folder) as kinesalite:
        make_destinations(broker, kinesalite)
        records, failures = asyncio.run(send_through_faults(arguments, folder, broker, kinesalite))
        audits = {
            channel.name: audit(
                channel, records[channel.name], read_back(channel, broker, kinesalite)
            )
            for channel in CHANNELS
        }
    return audits, failures


def main():
    arguments, began = parse_arguments(), time.monotonic()
    if arguments.simulate:
        sys.exit(simulate_many(range(arguments.seed, arguments.seed + arguments.simulate)) > 0)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    folder = Path(tempfile.mkdtemp(prefix="batchsender-campaign-"))
    print(f"Seed {arguments.seed}. Logs are in {folder}, which is kept on failure.", flush=True)
    if arguments.workers:
        audits, failures = asyncio.run(run_all(arguments, folder))
    else:
        audits, failures = run_for_the_sender(arguments, folder)
    if rows := list(audits.values()):
        total = rows[0]._make(map(sum, zip(*rows, strict=True)))
        print_table({**audits, "total": total})
        failures += [f"{n:,} {name.replace('_', ' ')}" for name, n in total.failures.items()]
    if failures:
        sys.exit(f"\nFailed: {'; '.join(failures)}")
    shutil.rmtree(folder)
    print(f"\nPassed in {time.monotonic() - began:.0f} s: none lost and no hang.")


if __name__ == "__main__":
    main()
