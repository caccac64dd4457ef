"""Insert events into PostgreSQL in bulk, although some of them break a constraint.

    python examples/bulk_insert.py postgresql://localhost/test earthquakes.jsonl

Each line of the file is a GeoJSON feature, as the U.S. Geological Survey publishes earthquakes.
One bad row fails a whole statement. The handler does nothing about that: the sender finds the bad
rows, and delivers the rest.
"""

import asyncio
import json
import sys

import asyncpg

from batchsender import GlobalMessageHandler, QueueMessageSender

CREATE = "CREATE TABLE IF NOT EXISTS quakes (id text PRIMARY KEY, mag real CHECK (mag >= 0))"
# Delivery is at least once, so a row that comes again must do no harm.
INSERT = "INSERT INTO quakes SELECT * FROM unnest($1::text[], $2::real[]) ON CONFLICT DO NOTHING"


def inserter(pool):
    async def insert(messages):
        ids = [message.payload["id"] for message in messages]
        magnitudes = [message.payload["properties"]["mag"] for message in messages]
        await pool.execute(INSERT, ids, magnitudes)

    return GlobalMessageHandler(insert)


def report(messages):
    for message in messages:
        print("not inserted:", message.payload["id"])


async def main(url, path):
    async with asyncpg.create_pool(url, min_size=1, max_size=8) as pool:
        await pool.execute(CREATE)
        sender = QueueMessageSender(on_failure=report)
        sender.add_message_handler(inserter(pool), "quakes")
        # The bad rows are retried until the close, which then hands them to `report`.
        async with sender:
            with open(path, encoding="utf-8-sig") as lines:
                for line in filter(str.strip, lines):
                    await sender.put(json.loads(line), "quakes")
    print(sender.sent_message_count, "inserted")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
