"""Measure batchsender and its peers. docs/explanation/performance.md has the method."""

import argparse
import os
import platform

from tests.support.queue_services import DRIVERS

from . import (
    aws,
    chart,
    endurance,
    growth,
    idle_channels,
    in_memory,
    jobs,
    kafka,
    kinesis,
    large_messages,
    rabbitmq,
    relay,
    spool,
    steady,
    worker,
)

ALL_DRIVERS = ("memory", *DRIVERS)
FOR_EACH_DRIVER = (idle_channels.idle, large_messages.large)
SUITES = {
    suite.__name__: suite
    for suite in (
        in_memory.task,
        in_memory.threads,
        in_memory.blocking,
        in_memory.latency,
        rabbitmq.rabbitmq,
        kinesis.kinesis,
        kinesis.throttling,
        kafka.kafka,
        steady.steady,
        aws.firehose,
        aws.cloudwatch,
        aws.sns,
        spool.spool,
        worker.worker,
        *FOR_EACH_DRIVER,
        relay.relay,
        jobs.jobs,
        growth.growth,
        growth.memory,
        growth.stall,
        endurance.upkeep,
        endurance.soak,
    )
}

parser = argparse.ArgumentParser(prog="scripts/benchmark.py", description=__doc__)
parser.add_argument(
    "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)"
)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument(
    "--drivers",
    nargs="+",
    choices=ALL_DRIVERS,
    default=ALL_DRIVERS,
    metavar="DRIVER",
    help=f"for idle and large: {', '.join(ALL_DRIVERS)} (default: all)",
)
parser.add_argument("--chart", metavar="FILE.svg", help="draw the comparisons")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
if arguments.rounds < 1:
    parser.error("--rounds must be 1 or more")

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
comparisons = {}
for name in arguments.suites or SUITES:
    drivers = [arguments.drivers] if SUITES[name] in FOR_EACH_DRIVER else []
    comparisons |= SUITES[name](arguments.rounds, *drivers) or {}
if arguments.chart and comparisons:
    chart.draw(comparisons, arguments.chart)
