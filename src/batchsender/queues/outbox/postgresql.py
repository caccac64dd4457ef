"""The outbox in PostgreSQL.

A statement that fails spoils the caller's whole transaction. So each call first asks where the
connection leads, with a query that cannot fail, and inserts only if that is the queue's table.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._core.errors import InvalidMessage
from ..connection import Connection
from ..drivers.sql.rows import row_of
from ..drivers.sql.tables import FORMAT_COLUMN
from .base import Entries, Outbox, different_database, no_transaction
from .clients import Client
from .locating import Location, Locator
from .unique import UniqueWrite

_ROW_BYTES = 1000  # allowed for each row's other columns
_IDLE = 0  # libpq's status of a connection that has no transaction
_BAD_VALUE = ("22", "23")  # the classes of SQLSTATE whose details quote the row


class PostgreSQLOutbox(Outbox):
    """Remembers where the queue's table was last found, and checks that in every call."""

    dialect = "postgresql"

    def __init__(self, connection: Connection, mark: str | None) -> None:
        super().__init__(connection, mark)
        self._locator = Locator(connection, self._driver, mark)
        self._known: Location | None = None
        self._types = {
            column.name: column.type.compile(self._driver._dialect).partition(" COLLATE")[0]
            for column in self._tables.messages.columns
        }

    async def _write(self, client: Client, entries: Entries, once: bool) -> dict[str, str]:
        location = self._known
        seen, server_time = await self._locator.look(client, location)
        clock_lead = server_time - time.time()
        if not _is_in_a_transaction(client.native):  # The look has begun any implicit one.
            raise no_transaction(client)
        if location is None or seen != location:
            location = self._known = await self._locator.find_the_queue(client)
        if seen.database != location.database:
            raise different_database(str(seen.database), str(location.database))
        with _without_the_values():
            if once:
                schema = location.table.rpartition(".")[0]
                marks = f'{schema}."{self._tables.marks.name}"'
                return await UniqueWrite(client, location.table, marks, clock_lead).run(entries)
            for batch in _in_batches(entries, self._driver.max_batch_bytes):
                rows = [row_of(each, channel, False, clock_lead) for channel, each in batch]
                await self._insert(client, location.table, rows)
        return {}

    async def _insert(self, client: Client, table: str, rows: list[dict[str, Any]]) -> None:
        """An array for each column makes one statement for any number of rows."""
        names = ", ".join(rows[0])
        arrays = ", ".join(f"CAST(? AS {self._types[name]}[])" for name in rows[0])
        statement = (
            f"WITH added AS (INSERT INTO {table} ({names}, {FORMAT_COLUMN}) SELECT {names}, NULL "
            f"FROM unnest({arrays}) WITH ORDINALITY AS given ({names}, place) ORDER BY place) "
            "SELECT 1"  # To fetch a row makes psycopg wait for the outcome, even in a pipeline.
        )
        await client.run(statement, [[row[name] for row in rows] for name in rows[0]])


@contextmanager
def _without_the_values() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Other errors keep their class, since callers retry their transactions by it.
        cause = getattr(error, "orig", None) or error.__cause__ or error
        code = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) or ""
        if not code.startswith(_BAD_VALUE):
            raise
        reason = str(cause).partition("\n")[0]
        raise InvalidMessage(f"PostgreSQL refused a message ({reason}); roll back") from None


def _is_in_a_transaction(native: Any) -> bool:
    if hasattr(native, "is_in_transaction"):  # asyncpg
        return bool(native.is_in_transaction())
    if hasattr(native, "info"):  # psycopg 2 and 3
        return bool(native.info.transaction_status != _IDLE)
    return not native.autocommit


def _in_batches(entries: Entries, most_bytes: int) -> Iterator[Entries]:
    """PostgreSQL drops a connection that sends it 1 GB in one statement."""
    batch: Entries = []
    size = 0
    for channel, envelope in entries:
        batch.append((channel, envelope))
        size += len(envelope.body) + _ROW_BYTES
        if size >= most_bytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
