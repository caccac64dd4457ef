"""The SQL for one sender's rows in the file."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from ..errors import SpoolError
from .backlog import Segment
from .binding import Row, SpooledMessage, size_in_rows
from .database import Database, writing
from .faults import NeedsRepair
from .journal import FailureRecord
from .owners import Owner, reap_dead_owners, remove_owner
from .salvage import Shift, inspect
from .schema import (
    FAILED,
    JSON_LIST,
    OWNER_EXISTS,
    READY,
    VERSION,
    as_json,
    channels_of,
    insert_messages,
)

PROBE_BYTES = 64 * 1024
#: The least time between two integrity checks that missing rows have prompted.
INTEGRITY_SECONDS = 10.0
#: The most ready rows of a channel to take in one transaction, which keeps other processes waiting.
MOST_READY_ROWS = 50_000


class Store:
    """Owns the database, and this sender's owner and holders. Only the writer thread uses it."""

    def __init__(self, path: str) -> None:
        self.database = Database(path)
        #: By channel, the holder of the messages that this sender accepts.
        self.holders: dict[str, int] = {}
        #: The channel of each holder that it has, including those that it took over.
        self.held: dict[int, str] = {}
        #: The highest `seq` that it has written or taken over.
        self.highest_row = 0
        self._check_integrity_at = 0.0
        self._owner: Owner | None = None
        #: The holders that were taken over. If measuring them fails, they stay here for the next
        #: takeover.
        self._unmeasured: list[int] = []

    # Being an owner.

    @property
    def is_owner(self) -> bool:
        return self._owner is not None

    def _owner_id(self) -> int:
        """Become an owner, if this sender is not one yet."""
        if self._owner is None:
            inspect(self.database)
            with self._new_owner(self.database) as (_, owner):
                return owner
        return self._owner.id

    @contextmanager
    def _new_owner(self, database: Database) -> Iterator[tuple[sqlite3.Connection, int]]:
        """A transaction, whose commit makes this sender a new owner in the database."""
        owner = None
        try:
            with database.transaction() as connection:
                owner = Owner(database, connection)
                yield connection, owner.id
        except BaseException:
            if owner is not None:
                owner.resign()
            raise
        if self._owner is not None:
            self._owner.resign()
        self._owner = owner
        self.database = database
        database.is_pinned = True

    def check_files(self) -> None:
        """Raise NeedsRepair if a file was deleted or replaced."""
        if self._owner is not None:
            self.database.check_in_place()
            with self.database.connected() as connection:
                self._check_owner(connection)
                if not self._owner.has_its_lock_file():
                    raise NeedsRepair("the sender's lock file was deleted or replaced")

    def _check_owner(self, connection: sqlite3.Connection) -> None:
        [[exists]] = connection.execute(f"SELECT {OWNER_EXISTS}", [self._owner_id()])
        if not exists:
            raise NeedsRepair("another process took this sender for dead")

    def rejoin(
        self,
        database: Database,
        shift: Shift,
        messages: list[SpooledMessage],
        undeleted: Collection[int],
    ) -> dict[int, int]:
        """Take this sender's holders back, and make its rows agree with what it has in memory.

        Return the new id of each holder, except those that another sender has taken over.
        """
        holders = {}
        with self._new_owner(database) as (connection, owner):
            if database is not self.database:  # A holder with no rows left was not copied.
                connection.executemany(
                    "INSERT OR IGNORE INTO holders (id, channel) VALUES (?, ?)",
                    [(holder + shift.holders, name) for holder, name in self.held.items()],
                )
            elif self._owner is not None:
                remove_owner(connection, self._owner.id)
            for holder, name in self.held.items():
                if _take(connection, holder + shift.holders, name, owner):
                    holders[holder] = holder + shift.holders
            kept = [message for message in messages if message._holder in holders]
            columns = _columns_of(kept)
            columns["seq"] = [message._row + shift.rows for message in kept]
            columns["holder"] = [holders[message._holder] for message in kept]
            connection.executemany(
                f"INSERT OR IGNORE INTO messages ({', '.join(columns)}) "
                f"VALUES ({', '.join('?' * len(columns))})",
                zip(*columns.values(), strict=True),
            )
            connection.execute(
                f"DELETE FROM messages WHERE seq IN {JSON_LIST} AND +holder IN {JSON_LIST}",
                [as_json([row + shift.rows for row in undeleted]), as_json([*holders.values()])],
            )
        self.held = {new: self.held[old] for old, new in holders.items()}
        self.holders = {name: holders[old] for name, old in self.holders.items() if old in holders}
        self._unmeasured = [holders[old] for old in self._unmeasured if old in holders]
        self.highest_row += shift.rows
        return holders

    def release_adopted(self) -> None:
        """Leave what was taken over to other senders. With no rows of its own, it resigns."""
        if not self.holders:
            self.resign()
        elif adopted := list(self.held.keys() - self.holders.values()):
            with self.database.connected() as connection:
                connection.execute(
                    f"UPDATE holders SET owner = NULL WHERE owner = ? AND id IN {JSON_LIST}",
                    [self._owner_id(), as_json(adopted)],
                )
            self.held = {holder: name for name, holder in self.holders.items()}
            self._unmeasured = []

    def resign(self) -> None:
        """Leave the rows to whoever comes next."""
        if self._owner is not None:
            # If this fails, running senders take over only after the grace period.
            with suppress(SpoolError):
                self.database.check_in_place()
                with self.database.without_waiting() as connection, writing(connection):
                    remove_owner(connection, self._owner.id)
            self._owner.resign()
        self._owner = None
        self.database.is_pinned = False
        self.holders = {}
        self.held = {}
        self.highest_row = 0
        self._unmeasured = []

    # Rows.

    def insert(self, messages: list[SpooledMessage]) -> range:
        """Return the `seq` of each new row."""
        owner = self._owner_id()
        self.database.check_room_for(size_in_rows(messages))
        columns = _columns_of(messages)
        if names := set(columns["channel"]).difference(self.holders):
            with self.database.transaction() as connection:
                self._check_owner(connection)
                holders = {name: _new_holder(connection, name, owner) for name in names}
            self.holders |= holders
            self.held |= {holder: name for name, holder in holders.items()}
        columns["holder"] = list(map(self.holders.__getitem__, columns["channel"]))
        with self.database.connected() as connection:
            rows = insert_messages(connection, columns, owner)
            if not rows:
                self._check_owner(connection)
        self.highest_row = rows[-1]
        return rows

    def probe(self) -> None:
        """Raise unless a commit would succeed."""
        self.database.check_room_for(PROBE_BYTES)
        with self.database.connected() as connection:
            connection.execute(f"PRAGMA user_version = {VERSION}")

    def delete(self, rows: list[int]) -> None:
        with self.database.connected() as connection:
            delete = f"DELETE FROM messages WHERE seq IN {JSON_LIST} AND {OWNER_EXISTS}"
            if not connection.execute(delete, [as_json(rows), self._owner_id()]).rowcount:
                self._check_owner(connection)

    def delete_replaced(self, resubmitted: list[SpooledMessage]) -> None:
        """Delete the failed rows that these messages, now written or sent, take the place of."""
        ids: defaultdict[str, list[str]] = defaultdict(list)
        for message in resubmitted:
            ids[message.channel].append(message.id)
        # Their own rows may have failed again already, and those must stay.
        before = min((each._row for each in resubmitted if each._row > 0), default=2**62)
        with self.database.transaction() as connection:
            connection.executemany(
                f"DELETE FROM messages WHERE channel = ? AND holder = {FAILED} AND seq < ? "
                f"AND id IN {JSON_LIST}",
                [(channel, before, as_json(some)) for channel, some in ids.items()],
            )

    def count_given_up(self) -> int:
        with self.database.connected() as connection:
            query = f"SELECT count(*) FROM messages WHERE holder = {FAILED} AND channel = ?"
            channels = channels_of(connection, FAILED)
            return sum(connection.execute(query, [name]).fetchone()[0] for name in channels)

    def record_failures(self, records: Iterable[FailureRecord], *, given_up: bool) -> None:
        groups: defaultdict[tuple[int, str | None], list[int]] = defaultdict(list)
        for message, attempts, error in records:
            groups[attempts, error].append(message._row)
        change = "attempts = attempts + ?, last_error = ?"
        failed_at = [time.time()] if given_up else []
        if given_up:  # A queue shows the `due_at` of a failed row as the time of its failure.
            change = f"holder = {FAILED}, due_at = ?, {change}"
        with self.database.transaction() as connection:
            self._check_owner(connection)
            connection.executemany(
                f"UPDATE messages SET {change} WHERE seq IN {JSON_LIST}",
                [(*failed_at, *history, as_json(rows)) for history, rows in groups.items()],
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
                    room_bytes -= len(row[-1]) + len(row[2] or "") + len(row[3] or "")
                    if len(rows) == room or room_bytes <= 0 or monotonic() > deadline:
                        break
            cursor.close()
            if not rows and segment.count:  # Find out why, before they are counted as missing.
                self.check_files()
                if monotonic() >= self._check_integrity_at:
                    self._check_integrity_at = monotonic() + INTEGRITY_SECONDS
                    self.database.check_integrity()
        return rows

    # Taking over.

    def take_over(
        self, can_send: Callable[[str], bool], *, with_grace: bool
    ) -> tuple[list[Segment], set[str]]:
        """Take what no live sender holds. Return it, and the channels that it cannot send."""
        owner = self._owner_id()
        reap_dead_owners(self.database, with_grace=with_grace)
        self._drop_empty_holders()
        with self.database.connected() as connection:
            orphans = connection.execute(
                "SELECT id, channel FROM holders "
                "WHERE owner IS NULL AND ifnull(expires_at, 0) <= ? ORDER BY id",
                [time.time()],
            ).fetchall()
            orphans += [(READY, name) for name in channels_of(connection, READY)]
        # It is one transaction. Otherwise two senders could split a channel, and lose its order.
        if wanted := [(holder, name) for holder, name in orphans if can_send(name)]:
            with self.database.transaction() as connection:
                self._check_owner(connection)
                taken = [(_take(connection, holder, name, owner), name) for holder, name in wanted]
            held = {holder: name for holder, name in taken if holder is not None}
            self.held |= held
            self._unmeasured += held
        # Measuring is slow, so it is outside the transaction, where it holds up nobody else.
        with self.database.connected() as connection:
            segments = [_measure(connection, each, self.held[each]) for each in self._unmeasured]
        self._unmeasured = []
        self.highest_row = max([self.highest_row, *(each.last or 0 for each in segments)])
        unsendable = {name for _, name in orphans if not can_send(name)}
        return [segment for segment in segments if segment.count], unsendable

    def measure_again(self, segments: list[Segment]) -> None:
        """Have the next takeover return them again."""
        self._unmeasured += [segment.holder for segment in segments]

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
            self.held.pop(holder, None)
            if holder in self._unmeasured:
                self._unmeasured.remove(holder)
            if self.holders.get(name) == holder:
                del self.holders[name]


def _columns_of(messages: list[SpooledMessage]) -> dict[str, list[Any]]:
    formats = [message._body_format for message in messages]
    return {
        "channel": [message.channel for message in messages],
        "id": [message._id for message in messages],
        "key": [message.key for message in messages],
        "headers": [message._packed_headers for message in messages],
        "content_type": [each.content_type for each in formats],
        "content_encoding": [each.content_encoding for each in formats],
        "accepted_at": [message._accepted_at for message in messages],
        "body": [message._body for message in messages],
    }


def _new_holder(connection: sqlite3.Connection, channel: str, owner: int) -> int:
    insert = "INSERT INTO holders (channel, owner) VALUES (?, ?)"
    return connection.execute(insert, [channel, owner]).lastrowid or 0


def _take(connection: sqlite3.Connection, holder: int, channel: str, owner: int) -> int | None:
    """Return the holder that now has the rows, or None if another sender was quicker."""
    if holder != READY:
        # A worker's lease that has ended may hold rows with a priority, which a read would miss.
        connection.execute(
            "UPDATE messages SET priority = 0 WHERE channel = :channel AND holder = :holder "
            "AND priority != 0 AND (SELECT expires_at FROM holders WHERE id = :holder)",
            {"channel": channel, "holder": holder},
        )
        take = "UPDATE holders SET owner = ?, expires_at = NULL WHERE id = ? AND owner IS NULL"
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
