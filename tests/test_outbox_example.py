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

from .support.helpers import backends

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


async def kill_again_and_again(start, chance):
    for _ in range(KILLS):
        async with start():
            await anyio.sleep(chance.uniform(0.4, 1.2))


async def pay_for_ever(client, chance, answers):
    """Every third payment overdraws its account, and is rolled back after its publish."""
    while True:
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
    answers = Counter()

    def service():
        command = ["uvicorn", "outbox_service:app", "--fd", str(listener.fileno())]
        return running(command, b"running on", environment, pass_fds=[listener.fileno()])

    def relay():
        return running(RELAY, b"is working on", environment)

    with listener:
        async with (
            httpx.AsyncClient(base_url=address, timeout=20, trust_env=False) as client,
            anyio.create_task_group() as customers,
        ):
            for number in range(8):
                customers.start_soon(pay_for_ever, client, random.Random(SEED + number), answers)
            async with anyio.create_task_group() as killers:
                killers.start_soon(kill_again_and_again, service, random.Random(SEED))
                killers.start_soon(kill_again_and_again, relay, random.Random(-SEED - 1))
            customers.cancel_scope.cancel()

    async with open_queue(postgresql.url) as outbox, relay():
        with anyio.fail_after(30):
            for channel in ("analytics", "billing"):
                while await outbox.length(channel) != Length(0, 0, 0):
                    await anyio.sleep(0.1)

    committed = defaultdict(list)
    payments = "SELECT account, id::text, version, cents FROM payments ORDER BY version"
    for account, *payment in await postgresql.query(payments):
        committed[account].append(tuple(payment))
    assert answers.keys() == {201, 409, "cut off"}
    assert sum(map(len, committed.values())) >= answers[201] > len(ACCOUNTS)
    assert first_arrivals(kinesalite.bodies(stream)) == committed
    assert first_arrivals(rabbitmq.bodies("billing")) == committed
