"""The SQL for one sender's rows in the file."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from time import monotonic

from .backlog import Segment
from .binding import Row, SpooledMessage
from .database import Database
from .journal import FailureRecord
from .owners import Owner, reap_dead_owners
from .schema import FAILED, JSON_LIST, READY, VERSION, as_json, channels_of, insert_messages

PROBE_BYTES = 64 * 1024
#: The most ready rows of a channel to take in one transaction, which keeps other processes waiting.
MOST_READY_ROWS = 50_000


class Store:
    """Owns the database, and this sender's owner and holders. Only the writer thread uses it."""

    def __init__(self, path: str) -> None:
        self.database = Database(path)
        #: By channel, the holder of the messages that this sender accepts.
        self.holders: dict[str, int] = {}
        self._owner: Owner | None = None
        #: The holders that were taken over, with their channels. If measuring them fails, they
        #: stay here for the next takeover.
        self._unmeasured: list[tuple[int, str]] = []

    def _owner_id(self) -> int:
        """Become an owner, if this sender is not one yet."""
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

    def insert(self, messages: list[SpooledMessage]) -> range:
        """Return the `seq` of each new row."""
        channels = [message.channel for message in messages]
        formats = [message._body_format for message in messages]
        if names := set(channels).difference(self.holders):
            owner = self._owner_id()
            with self.database.transaction() as connection:
                holders = {name: _new_holder(connection, name, owner) for name in names}
            self.holders |= holders
        with self.database.connected() as connection:
            return insert_messages(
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

    def probe(self) -> None:
        """Raise unless a commit would succeed."""
        self.database.check_room_for(PROBE_BYTES)
        with self.database.connected() as connection:
            connection.execute(f"PRAGMA user_version = {VERSION}")

    def delete(self, rows: list[int]) -> None:
        with self.database.connected() as connection:
            connection.execute(f"DELETE FROM messages WHERE seq IN {JSON_LIST}", [as_json(rows)])

    def record_failures(self, records: Iterable[FailureRecord], *, given_up: bool) -> None:
        groups: defaultdict[tuple[int, str | None], list[int]] = defaultdict(list)
        for message, attempts, error in records:
            groups[attempts, error].append(message._row)
        change = "attempts = attempts + ?, last_error = ?"
        if given_up:
            change = f"holder = {FAILED}, {change}"
        with self.database.transaction() as connection:
            connection.executemany(
                f"UPDATE messages SET {change} WHERE seq IN {JSON_LIST}",
                [(attempts, error, as_json(rows)) for (attempts, error), rows in groups.items()],
            )

    def read(
        self, segment: Segment, room: int, room_bytes: int, skip: Container[int], deadline: float
    ) -> list[Row]:
        """The segment's first rows that are not in `skip`. The last may pass `room_bytes`."""
        rows: list[Row] = []
        with self.database.connected() as connection:
            cursor = connection.execute(
                "SELECT seq, id, key, headers, content_type, content_encoding, accepted_at, body "
                "FROM messages WHERE (channel, holder, priority) = (?, ?, 0) "
                "AND seq > ? AND seq <= ? ORDER BY seq",
                [segment.channel, segment.holder, segment.after, segment.last],
            )
            for row in cursor:
                if row[0] not in skip:
                    rows.append(row)
                    room_bytes -= len(row[-1])
                    if len(rows) == room or room_bytes <= 0 or monotonic() > deadline:
                        break
            cursor.close()
        return rows

    def take_over(self, can_send: Callable[[str], bool]) -> tuple[list[Segment], set[str]]:
        """Take what no live sender holds. Return it, and the channels that it cannot send."""
        owner = self._owner_id()
        reap_dead_owners(self.database)
        self._drop_empty_holders()
        with self.database.connected() as connection:
            unowned = "SELECT id, channel FROM holders WHERE owner IS NULL AND expires_at IS NULL"
            orphans = connection.execute(f"{unowned} ORDER BY id").fetchall()
            orphans += [(READY, name) for name in channels_of(connection, READY)]
        # It is one transaction. Otherwise two senders could split a channel, and lose its order.
        if wanted := [(holder, name) for holder, name in orphans if can_send(name)]:
            with self.database.transaction() as connection:
                taken = [(_take(connection, holder, name, owner), name) for holder, name in wanted]
            self._unmeasured += [(holder, name) for holder, name in taken if holder is not None]
        # Measuring is slow, so it is outside the transaction, where it holds up nobody else.
        with self.database.connected() as connection:
            segments = [_measure(connection, holder, name) for holder, name in self._unmeasured]
        self._unmeasured = []
        unsendable = {name for _, name in orphans if not can_send(name)}
        return [segment for segment in segments if segment.count], unsendable

    def _drop_empty_holders(self) -> None:
        """Only this sender's own, and those that have neither an owner nor a worker's lease."""
        with self.database.connected() as connection:
            empty = connection.execute(
                "SELECT id, channel FROM holders h WHERE ifnull(owner = ?, expires_at IS NULL) "
                "AND NOT EXISTS "
                "(SELECT 1 FROM messages WHERE channel = h.channel AND holder = h.id)",
                [self._owner_id()],
            ).fetchall()
            if empty:
                numbers = as_json([holder for holder, _ in empty])
                connection.execute(f"DELETE FROM holders WHERE id IN {JSON_LIST}", [numbers])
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
        self._owner = None
        self.holders = {}
        self._unmeasured = []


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
