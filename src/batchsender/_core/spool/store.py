"""One sender's rows in the file. Only its writer's thread comes here."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from time import monotonic

from .backlog import Segment
from .binding import Row, SpooledMessage
from .database import FAILED, READY, THESE, VERSION, Database, as_json, channels_of, insert_messages
from .journal import Note
from .owners import Owner, reap_dead_owners

PROBE_BYTES = 64 * 1024
MOST_READY_ROWS = 50_000  # to take in one transaction, which keeps other processes waiting


class Store:
    def __init__(self, path: str) -> None:
        self.database = Database(path)
        self.holders: dict[str, int] = {}  # by channel, for the messages that this sender accepts
        self._owner: Owner | None = None
        self._taken: list[tuple[int, str]] = []  # holders and their channels, until measured

    def _owner_id(self) -> int:
        if self._owner is None:
            owner = None
            try:
                with self.database.transaction() as connection:
                    owner = Owner(self.database, connection)
            except BaseException:
                if owner is not None:
                    owner.resign()
                raise
            self._owner = owner
        return self._owner.id

    def insert(self, messages: list[SpooledMessage]) -> None:
        channels = [message.channel for message in messages]
        formats = [message._body_format for message in messages]
        if names := set(channels).difference(self.holders):
            owner = self._owner_id()
            with self.database.transaction() as connection:
                holders = {name: _new_holder(connection, name, owner) for name in names}
            self.holders |= holders
        with self.database.connected() as connection:
            rows = insert_messages(
                connection,
                {
                    "channel": channels,
                    "holder": list(map(self.holders.__getitem__, channels)),
                    "id": [message._id for message in messages],
                    "key": [message.key for message in messages],
                    "headers": [message._packed_headers for message in messages],
                    "content_type": [each.content_type for each in formats],
                    "content_encoding": [each.content_encoding for each in formats],
                    "accepted_at": [message._accepted_at for message in messages],
                    "body": [message._body for message in messages],
                },
            )
        for message, row in zip(messages, rows, strict=True):
            message._row = row

    def probe(self) -> None:
        """Raise unless a commit would succeed."""
        self.database.check_room_for(PROBE_BYTES)
        with self.database.connected() as connection:
            connection.execute(f"PRAGMA user_version = {VERSION}")

    def delete(self, rows: list[int]) -> None:
        with self.database.connected() as connection:
            connection.execute(f"DELETE FROM messages WHERE seq IN {THESE}", [as_json(rows)])

    def record(self, notes: Iterable[Note], *, given_up: bool) -> None:
        groups: defaultdict[tuple[int, str | None], list[int]] = defaultdict(list)
        for message, attempts, error in notes:
            groups[attempts, error].append(message._row)
        change = f"holder = {FAILED}, " * given_up + "attempts = attempts + ?, last_error = ?"
        with self.database.transaction() as connection:
            connection.executemany(
                f"UPDATE messages SET {change} WHERE seq IN {THESE}",
                [(attempts, error, as_json(rows)) for (attempts, error), rows in groups.items()],
            )

    def read(
        self, segment: Segment, room: int, room_bytes: int, gone: Container[int], until: float
    ) -> list[Row]:
        """The segment's first rows, but for those that are `gone`. The last may pass the bytes."""
        rows: list[Row] = []
        with self.database.connected() as connection:
            cursor = connection.execute(
                "SELECT seq, id, key, headers, content_type, content_encoding, accepted_at, body "
                "FROM messages WHERE (channel, holder, priority) = (?, ?, 0) "
                "AND seq > ? AND seq <= ? ORDER BY seq",
                [segment.channel, segment.holder, segment.after, segment.last],
            )
            for row in cursor:
                if row[0] not in gone:
                    rows.append(row)
                    room_bytes -= len(row[-1])
                    if len(rows) == room or room_bytes <= 0 or monotonic() > until:
                        break
            cursor.close()
        return rows

    def take_over(self, can_send: Callable[[str], bool]) -> tuple[list[Segment], set[str]]:
        """Take what no live sender holds. Return it, and the channels that had to be left."""
        owner = self._owner_id()
        reap_dead_owners(self.database)
        self.drop_empty_holders()
        with self.database.connected() as connection:
            unowned = "SELECT id, channel FROM holders WHERE owner IS NULL AND expires_at IS NULL"
            orphans = connection.execute(f"{unowned} ORDER BY id").fetchall()
            orphans += [(READY, name) for name in channels_of(connection, READY)]
        # All in one transaction, or two senders could share a channel's backlog and its order.
        if wanted := [(holder, name) for holder, name in orphans if can_send(name)]:
            with self.database.transaction() as connection:
                taken = [(_take(connection, holder, name, owner), name) for holder, name in wanted]
            self._taken += [(holder, name) for holder, name in taken if holder is not None]
        with self.database.connected() as connection:  # a long read, which holds up nobody else
            segments = [_measure(connection, holder, name) for holder, name in self._taken]
        self._taken = []
        return [each for each in segments if each.count], {n for _, n in orphans if not can_send(n)}

    def drop_empty_holders(self) -> None:
        with self.database.connected() as connection:
            empty = connection.execute(
                "SELECT id, channel FROM holders h WHERE ifnull(owner = ?, expires_at IS NULL) "
                "AND NOT EXISTS "
                "(SELECT 1 FROM messages WHERE channel = h.channel AND holder = h.id)",
                [self._owner_id()],
            ).fetchall()
            if empty:
                numbers = as_json([holder for holder, _ in empty])
                connection.execute(f"DELETE FROM holders WHERE id IN {THESE}", [numbers])
        for holder, name in empty:
            if self.holders.get(name) == holder:
                del self.holders[name]

    @property
    def is_owner(self) -> bool:
        return self._owner is not None

    def resign(self) -> None:
        """Leave the rows to whoever comes next."""
        if self._owner is not None:
            self._owner.resign()
        self._owner, self.holders, self._taken = None, {}, []


def _new_holder(connection: sqlite3.Connection, channel: str, owner: int) -> int:
    insert = "INSERT INTO holders (channel, owner) VALUES (?, ?)"
    return connection.execute(insert, [channel, owner]).lastrowid or 0


def _take(connection: sqlite3.Connection, holder: int, channel: str, owner: int) -> int | None:
    """Return the holder that now has the rows, or None if another sender was quicker."""
    if holder != READY:
        take = "UPDATE holders SET owner = ? WHERE id = ? AND owner IS NULL"
        return holder if connection.execute(take, [owner, holder]).rowcount else None
    holder = _new_holder(connection, channel, owner)
    connection.execute(
        "UPDATE messages SET holder = ?, priority = 0 WHERE seq IN (SELECT seq FROM messages "
        f"WHERE channel = ? AND holder = {READY} ORDER BY priority DESC, seq LIMIT ?)",
        [holder, channel, MOST_READY_ROWS],
    )
    return holder


def _measure(connection: sqlite3.Connection, holder: int, channel: str) -> Segment:
    last, count, size = connection.execute(
        "SELECT max(seq), count(*), sum(length(body)) FROM messages "
        "WHERE channel = ? AND holder = ?",
        [channel, holder],
    ).fetchone()
    return Segment(channel, holder, 0, last, count, size)
