"""A ledger that announces each payment if, and only if, its transaction commits.

In this folder, with DATABASE_URL set to a PostgreSQL database, each in a terminal of its own:

    uvicorn outbox_service:app
    batchsender work outbox_relay:relay --ordered
    curl localhost:8000/accounts/ada/payments --json '{"cents": 500}'

The service needs only its database. It goes on while Kinesis, RabbitMQ or the relay is down.
"""

import os
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import asyncpg
from fastapi import Body, FastAPI, HTTPException, Path, Request

from batchsender.queues import open_queue

DATABASE_URL = os.environ.get("DATABASE_URL", "postgresql://localhost/ledger")
TABLES = """
CREATE TABLE IF NOT EXISTS accounts (name text PRIMARY KEY, balance bigint, version bigint);
CREATE TABLE IF NOT EXISTS payments (id uuid PRIMARY KEY, account text, version bigint, cents int);
"""
CHANGE_THE_BALANCE = """
INSERT INTO accounts VALUES ($1, $2, 1) ON CONFLICT (name)
DO UPDATE SET balance = accounts.balance + $2, version = accounts.version + 1
RETURNING balance, version
"""

outbox = open_queue(DATABASE_URL)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with asyncpg.create_pool(DATABASE_URL, min_size=1) as pool:
        await pool.execute(TABLES)
        yield {"pool": pool}


app = FastAPI(lifespan=lifespan)


@app.post("/accounts/{account}/payments", status_code=201)
async def pay(
    request: Request,
    account: Annotated[str, Path(pattern=r"^[a-z0-9-]{1,40}$")],
    cents: Annotated[int, Body(embed=True, ge=-(10**9), le=10**9)],
) -> dict[str, Any]:
    async with request.state.pool.acquire() as connection, connection.transaction():
        # This locks the account's row, so its events enter the outbox in the order of its commits.
        balance, version = await connection.fetchrow(CHANGE_THE_BALANCE, account, cents)
        event = {"id": uuid.uuid4(), "account": account, "version": version, "cents": cents}
        await connection.execute("INSERT INTO payments VALUES ($1, $2, $3, $4)", *event.values())
        for channel in ("analytics", "billing"):
            await outbox.publish([event], channel, key=account, connection=connection)
        if balance < 0:  # The rollback takes the events back too.
            raise HTTPException(409, "the account would be overdrawn")
    return event
