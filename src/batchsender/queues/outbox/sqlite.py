"""The outbox in an application's own SQLite database.

SQLite has one writer at a time, and that is the caller. So missing tables are made on the caller's
connection too. A rollback may remove them again, so nothing is remembered between calls.
"""

import os

from sqlalchemy.schema import CreateIndex, CreateTable

from ..._core.errors import ConfigurationError
from ..drivers.sql.rows import row_of
from ..drivers.sql.tables import FORMAT_COLUMN
from ..prefixes import MARK_VALUE
from .base import Entries, Outbox, different_database, no_transaction
from .clients import Client
from .unique import UniqueWrite


class SQLiteOutbox(Outbox):
    dialect = "sqlite"

    async def _write(self, client: Client, entries: Entries, once: bool) -> dict[str, str]:
        await self._check_the_file(client)
        if _commits_each_statement(client):
            raise no_transaction(client)
        if not entries:
            return {}
        # The insert is tried first. After a look for the table the transaction would hold a read
        # lock, and SQLite would then fail the insert at once if a worker was writing.
        try:
            return await self._insert(client, entries, once)
        except Exception as error:  # Each library has a class of its own.
            if "has no column named" in str(error):
                raise ConfigurationError(
                    f"table {self._tables.messages.name} or {self._tables.marks.name} is not "
                    "batchsender's, or has a later format, and was left alone; choose another "
                    "name with the option table, or upgrade batchsender"
                ) from None
            if "no such table" not in str(error):
                raise
            await self._create_tables(client)
            return await self._insert(client, entries, once)

    async def _check_the_file(self, client: Client) -> None:
        [(_, _, file), *_] = await client.run("PRAGMA database_list")
        theirs = os.fsdecode(file)
        ours = os.path.abspath(self._driver._address.sqlite_path)
        if not (os.path.exists(theirs) and os.path.exists(ours) and os.path.samefile(theirs, ours)):
            raise different_database(theirs or "in memory", ours)

    async def _insert(self, client: Client, entries: Entries, once: bool) -> dict[str, str]:
        """Each statement names the format's column, so that it fails on any other table."""
        messages = f'main."{self._tables.messages.name}"'
        marks = f'main."{self._tables.marks.name}"'
        if self._mark is not None:
            await client.run(
                f"INSERT OR IGNORE INTO {marks} (name, value, {FORMAT_COLUMN}) VALUES (?, ?, NULL)",
                [self._mark, MARK_VALUE],
            )
        if once:
            return await UniqueWrite(client, messages, marks, clock_lead=0).run(entries)
        rows = [row_of(each, channel, failed=False, clock_lead=0) for channel, each in entries]
        await client.run_many(
            f"INSERT INTO {messages} "
            f"({', '.join(rows[0])}, {FORMAT_COLUMN}) VALUES ({'?, ' * len(rows[0])}NULL)",
            [list(row.values()) for row in rows],
        )
        return {}

    async def _create_tables(self, client: Client) -> None:
        for table in (self._tables.messages, self._tables.marks, self._tables.groups):
            statements: list[CreateTable | CreateIndex] = [CreateTable(table, if_not_exists=True)]
            statements += [CreateIndex(index, if_not_exists=True) for index in table.indexes]
            for statement in statements:
                await client.run(str(statement.compile(dialect=self._driver._dialect)))


def _commits_each_statement(client: Client) -> bool:
    """In its default mode, sqlite3 begins a transaction by itself at the first insert."""
    native = client.native
    if native.in_transaction:
        return False
    return native.isolation_level is None or getattr(native, "autocommit", None) is True
