"""`Driver.put_once`, in the caller's transaction. A key stays locked until that ends."""

import time

from ..drivers.sql.rows import id_of, row_of
from ..drivers.sql.tables import DELAYED, FAILED, FORMAT_COLUMN, LEASED, READY
from ..envelope import Envelope
from ..unique import Pointer, pointer_to
from .base import Entries
from .clients import Client


class UniqueWrite:
    """One call's writes on one client. `messages` and `marks` are the tables' quoted names."""

    def __init__(self, client: Client, messages: str, marks: str, clock_lead: float) -> None:
        self._client = client
        self._messages = messages
        self._marks = marks
        self._clock_lead = clock_lead

    async def run(self, entries: Entries) -> dict[str, str]:
        """For each that was not stored, return the id of the message that holds its key."""
        holders = {}
        # The driver locks keys in this order too, so that no two writes wait for each other.
        for channel, envelope in sorted(entries, key=lambda entry: entry[1].key or ""):
            if envelope.key is not None and (holder := await self._lock_and_find(envelope.key)):
                holders[envelope.id] = holder
            else:
                await self._insert(channel, envelope)
        return holders

    async def _lock_and_find(self, key: str) -> str | None:
        [[mark]] = await self._client.run(
            f"INSERT INTO {self._marks} AS mark (name, value, {FORMAT_COLUMN}) "
            "VALUES (?, 'new', NULL) ON CONFLICT (name) DO UPDATE SET value = mark.value "
            "RETURNING value",
            [key],
        )
        pointer = Pointer.parse(mark)
        find = f"SELECT id FROM {self._messages} WHERE seq = ?"
        if self._client.dialect == "postgresql":
            # Workers skip a locked row. So a job that waits cannot start before the commit, and
            # miss the changes for which it was dispatched again. SQLite's write lock does the same.
            lock = f"{find} AND state IN ({READY}, {DELAYED}) FOR SHARE"
            await self._client.run(lock, [pointer.seq])
        rows = await self._client.run(
            f"{find} AND state != {FAILED} "
            f"AND (state = {LEASED} OR expires_at IS NULL OR expires_at > ?)",
            [pointer.seq, time.time()],
        )
        ids = [id_of(pointer.seq, bytes(stored)) for [stored] in rows if stored]
        return next(filter(pointer.names, ids), None)

    async def _insert(self, channel: str, envelope: Envelope) -> None:
        row = row_of(envelope, channel, False, self._clock_lead)
        [[seq]] = await self._client.run(
            f"INSERT INTO {self._messages} ({', '.join(row)}, {FORMAT_COLUMN}) "
            f"VALUES ({'?, ' * len(row)}NULL) RETURNING seq",
            list(row.values()),
        )
        if envelope.key is not None:
            await self._client.run(
                f"UPDATE {self._marks} SET value = ? WHERE name = ? RETURNING name",
                [pointer_to(seq, envelope.id, time.time() + self._clock_lead), envelope.key],
            )
