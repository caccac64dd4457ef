"""The outbox example from end to end, while its service and its relays are killed."""

import json
import os
import random
import socket
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import httpx
import pytest

from batchsender.queues import Length, open_queue

from .support.helpers import backends, until
from .support.proxy import Proxy

EXAMPLES = Path(__file__).parents[1] / "examples"
SEED = 1
KILLS = 3  # of the service, and of the relay
ACCOUNTS = [f"account-{number}" for number in range(12)]
RELAY = ["batchsender", "work", "outbox_relay:relay", "--ordered", "--lease", "1"]


@asynccontextmanager
async def running(arguments, ready, environment, **options):
    """From when the program has logged `ready`, until a SIGKILL at the end of the block."""
    command = [sys.executable, "-m", *arguments]
    options.update(cwd=EXAMPLES, env=environment, stdout=subprocess.DEVNULL)
    async with await anyio.open_process(command, **options) as process:
        try:
            log = b""
            async for chunk in process.stderr:
                if ready in (log := log + chunk):
                    break
            assert ready in log, log.decode()
            yield
        finally:
            with suppress(ProcessLookupError):
                process.kill()


async def kill_services(start, chance):
    for _ in range(KILLS):
        async with start():
            await anyio.sleep(chance.uniform(0.3, 1.2))


async def kill_relays(start, chance, kinesalite, rabbitmq):
    """Each one's network stalls before the kill, so that it dies with messages in hand."""
    for _ in range(KILLS):
        async with Proxy(kinesalite.port) as kinesis, Proxy(rabbitmq.port) as broker:
            aws_url = f"http://127.0.0.1:{kinesis.port}"
            amqp_url = f"amqp://guest:guest@127.0.0.1:{broker.port}/"
            async with start(AWS_ENDPOINT_URL=aws_url, AMQP_URL=amqp_url):
                await until(lambda: kinesis.connections and broker.connections)
                await anyio.sleep(chance.uniform(0.1, 0.6))
                kinesis.stall()
                broker.stall()
                await anyio.sleep(0.4)


async def keep_paying(client, chance, answers, is_over):
    """Every third payment overdraws its account, and is rolled back after its publish."""
    while not is_over.is_set():
        for cents in (chance.randint(1, 99), chance.randint(1, 99), -(10**9)):
            path = f"/accounts/{chance.choice(ACCOUNTS)}/payments"
            try:
                answers[(await client.post(path, json={"cents": cents})).status_code] += 1
            except httpx.TransportError:
                answers["cut off"] += 1
            await anyio.sleep(0.03)


def first_arrivals(bodies):
    by_account = defaultdict(list)
    for event in map(json.loads, dict.fromkeys(bodies)):
        by_account[event["account"]].append((event["id"], event["version"], event["cents"]))
    return by_account


@pytest.mark.anyio
@backends("asyncio")
async def test_exactly_the_committed_events_arrive_in_order(postgresql, kinesalite, rabbitmq):
    stream = kinesalite.create_stream(shards=2)
    environment = {**os.environ, **kinesalite.environment, "KINESIS_STREAM": stream}
    environment.update(DATABASE_URL=postgresql.url, AMQP_URL=rabbitmq.url)
    listener = socket.create_server(("127.0.0.1", 0))  # Ours, so that it outlasts each service.
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    answers, is_over = Counter(), anyio.Event()

    def service():
        command = ["uvicorn", "outbox_service:app", "--fd", str(listener.fileno())]
        return running(command, b"running on", environment, pass_fds=[listener.fileno()])

    def relay(**changes):
        return running(RELAY, b"is working on", environment | changes)

    # With no connection kept open, each request may go to either service.
    limits = httpx.Limits(max_keepalive_connections=0)
    client = httpx.AsyncClient(base_url=address, timeout=20, limits=limits, trust_env=False)
    with listener:
        # One service and one relay survive, and race with those that are killed.
        async with service(), relay(), client, open_queue(postgresql.url) as outbox:
            async with anyio.create_task_group() as customers:
                for number in range(4):
                    chance = random.Random(SEED + number)
                    customers.start_soon(keep_paying, client, chance, answers, is_over)
                async with anyio.create_task_group() as killers:
                    killers.start_soon(kill_services, service, random.Random(SEED))
                    killers.start_soon(
                        kill_relays, relay, random.Random(SEED), kinesalite, rabbitmq
                    )
                is_over.set()
            with anyio.fail_after(30):
                for channel in ("analytics", "billing"):
                    while await outbox.length(channel) != Length(0, 0, 0):
                        await anyio.sleep(0.1)

    committed = defaultdict(list)
    payments = "SELECT account, id::text, version, cents FROM payments ORDER BY version"
    for account, *payment in await postgresql.query(payments):
        committed[account].append(tuple(payment))
    assert answers.keys() - {"cut off"} == {201, 409}
    assert sum(map(len, committed.values())) >= answers[201] > len(ACCOUNTS)
    assert first_arrivals(kinesalite.bodies(stream)) == committed
    assert first_arrivals(rabbitmq.bodies("billing")) == committed
