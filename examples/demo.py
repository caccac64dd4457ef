"""Ship events from tasks and threads on two weighted channels, then print a summary.

With no destination, it ships to an embedded Kinesis on loopback and reads the events back.
"""

import argparse
import asyncio
import json
import logging
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import botocore.session
import msgspec
from moto.server import create_backend_app
from prometheus_client import CollectorRegistry, generate_latest
from werkzeug.serving import make_server

from batchsender import BatchSenderError, QueueMessageSender
from batchsender.cli.events import Events
from batchsender.handlers.kinesis import KinesisHandler
from batchsender.handlers.rabbitmq import RabbitMQHandler
from batchsender.prometheus import register

NAME = "batchsender-demo"
PATIENCE_SECONDS = 30


def read_events(path):
    """Each event as (line number, bytes). The bytes are the file's own, so no number is rounded."""
    try:
        with path.open("rb") as file:
            events = list(Events(file))
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    if not events:
        sys.exit(f"{path} has no events; put one JSON value on each line.")
    for event in events:
        if event.fault:
            sys.exit(f"{path}: {event.fault}. Nothing was sent.")
    return [(event.place.line, event.body) for event in events]


def invent_events():
    clicks = ({"click": number, "user": f"user-{number % 50}"} for number in range(2000))
    return list(enumerate((json.dumps(click).encode() for click in clicks), 1))


def refuse_oversize(events, handler):
    for number, body in events:
        if len(body) > handler.max_message_bytes - 256:  # room for a partition key
            sys.exit(
                f"An event on line {number} is too large for this destination; split it. "
                "Nothing was sent."
            )


async def ship(bodies, handler):
    async def produce_in_a_task(part):
        for body in part:
            await sender.put(body, "from-tasks", timeout=PATIENCE_SECONDS)

    def produce_in_a_thread(part):
        for body in part:
            sender.put_blocking(body, "from-threads", timeout=PATIENCE_SECONDS)

    sender = QueueMessageSender(name="demo")
    sender.add_message_handler(handler)
    sender.set_channel_weight("from-tasks", 3)
    sender.set_channel_weight("from-threads", 1)
    async with sender:
        await asyncio.gather(
            produce_in_a_task(bodies[0::4]),
            produce_in_a_task(bodies[1::4]),
            asyncio.to_thread(produce_in_a_thread, bodies[2::4]),
            asyncio.to_thread(produce_in_a_thread, bodies[3::4]),
        )
        await wait_while_it_flows(sender)
    return sender


async def wait_while_it_flows(sender):
    sent = None
    while sent != sender.sent_message_count:
        sent = sender.sent_message_count
        if await sender.wait_for_idle(timeout=5):
            return


def print_metrics(sender):
    registry = CollectorRegistry()
    register(sender, registry)
    for line in generate_latest(registry).decode().splitlines():
        if not line.startswith("#") and "_bucket{" not in line:
            print(line)
    print()


def print_summary(sender):
    stats = sender.stats()
    for name, counts in [*sorted(stats.channels.items()), ("total", stats)]:
        print(f"{name:>12}: {counts.enqueued} enqueued, {counts.sent} sent, {counts.failed} failed")


@contextmanager
def embedded_kinesis():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # One request at a time: moto's shards overwrite records that arrive together.
    server = make_server("127.0.0.1", 0, create_backend_app("kinesis"), threaded=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield {
            "endpoint_url": f"http://127.0.0.1:{server.port}",
            "region_name": "us-east-1",
            "aws_access_key_id": "demo",
            "aws_secret_access_key": "demo",
        }
    finally:
        server.shutdown()


def read_back(client):
    for shard in client.list_shards(StreamName=NAME)["Shards"]:
        position = client.get_shard_iterator(
            StreamName=NAME, ShardId=shard["ShardId"], ShardIteratorType="TRIM_HORIZON"
        )["ShardIterator"]
        while (page := client.get_records(ShardIterator=position))["Records"]:
            yield from (record["Data"] for record in page["Records"])
            position = page["NextShardIterator"]


def run(events, handler, with_metrics):
    refuse_oversize(events, handler)
    bodies = [body for _, body in events]
    sender = asyncio.run(ship([msgspec.Raw(body) for body in bodies], handler))  # JSON already
    if with_metrics:
        print_metrics(sender)
    print_summary(sender)
    return bodies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", type=Path, help="JSON or gzip (default: invented clicks)"
    )
    parser.add_argument(
        "--to",
        metavar="DESTINATION",
        help=f"an amqp:// or amqps:// URL (to the queue {NAME}), or a Kinesis stream's name or ARN",
    )
    parser.add_argument("--metrics", action="store_true", help="print the Prometheus metrics too")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(levelname)s %(message)s")
    events = read_events(arguments.file) if arguments.file else invent_events()

    if arguments.to and "://" in arguments.to:
        run(
            events, RabbitMQHandler(arguments.to, routing_key=NAME, declare=True), arguments.metrics
        )
    elif arguments.to:
        run(events, KinesisHandler(arguments.to), arguments.metrics)
    else:
        with embedded_kinesis() as options:
            client = botocore.session.Session().create_client("kinesis", **options)
            client.create_stream(StreamName=NAME, ShardCount=2)
            shipped = Counter(run(events, KinesisHandler(NAME, **options), arguments.metrics))
            stored = Counter(read_back(client))
        missing, extra = (shipped - stored).total(), (stored - shipped).total()
        print(f"   read back: {stored.total()} events, {missing} missing, {extra} extra")
        sys.exit(1 if missing else 0)


if __name__ == "__main__":
    try:
        main()
    except BatchSenderError as error:
        sys.exit(f"{type(error).__name__}: {error}")
