"""The SQLite file behind a spool or a queue: its format, its one connection, and its errors."""

import errno
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any
from weakref import WeakSet

import msgspec

from ..errors import ConfigurationError, DiskFull, SpoolError

APPLICATION_ID = int.from_bytes(b"bsnd")
VERSION = 1
BUSY_SECONDS = 10.0
RESERVED_BYTES = 16 * 1024 * 1024
MOST_ROWS = 2048  # in one insert, which may have 32,766 values

# A message's holder is one of these, or the id of a row in `holders`.
READY, FAILED, DELAYED = 0, -1, -2
THESE = "(SELECT value FROM json_each(?))"  # takes as_json(values), of any length

SCHEMA = (
    """CREATE TABLE messages (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        channel TEXT NOT NULL,
        holder INTEGER NOT NULL, -- 0: ready, -1: failed, -2: delayed, or a holders.id
        priority INTEGER NOT NULL DEFAULT 0,
        id TEXT NOT NULL,
        key TEXT,
        headers BLOB, -- MessagePack
        content_type TEXT NOT NULL,
        content_encoding TEXT,
        accepted_at REAL NOT NULL, -- Unix time, like the next two
        due_at REAL,
        expires_at REAL,
        attempts INTEGER NOT NULL DEFAULT 0,
        last_error TEXT,
        body BLOB NOT NULL
    )""",
    "CREATE INDEX messages_by_holder ON messages (channel, holder, priority DESC)",
    "CREATE INDEX delayed_messages ON messages (channel, due_at) WHERE holder = -2",
    """CREATE TABLE holders ( -- a sender's messages of one channel, or a worker's lease
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        channel TEXT NOT NULL,
        owner INTEGER, -- the sender, while it lives
        expires_at REAL -- only for a lease
    )""",
    "CREATE TABLE owners (id INTEGER PRIMARY KEY AUTOINCREMENT) -- each locks FILE-owner<id>",
    """CREATE TABLE members ( -- of groups of jobs, those that are done
        name TEXT NOT NULL,
        member INTEGER NOT NULL,
        result BLOB NOT NULL,
        PRIMARY KEY (name, member)
    )""",
    "CREATE TABLE marks (name TEXT PRIMARY KEY, value TEXT NOT NULL) -- such as the last restart",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_SMALLEST_DATABASE = 512  # SQLite takes a file of one byte for an empty one, and overwrites it


class WrongFile(SpoolError, ConfigurationError):
    """No waiting will help."""


class Database:
    """Opens when first used. Any thread may use it, one at a time."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.RLock()
        self._room, self._room_known_until = 0, 0.0
        with _fork_lock:
            _databases.add(self)

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                self._connection = self._connection or self._connect()
                yield self._connection
            except (sqlite3.Error, OSError) as error:
                raise self._explain(error) from error

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.connected() as connection, writing(connection):
            yield connection

    def size(self) -> int:
        with self.connected() as connection:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return int(connection.execute(query).fetchone()[0])

    def check_room_for(self, size: int) -> None:
        """To delete takes room too, so a file that filled its disk could never be emptied."""
        self._room -= 2 * size  # in the log, and then in the file
        if self._room < 0 or time.monotonic() > self._room_known_until:
            if self._measure_room() < 2 * size:
                self.shrink()
            self._room, self._room_known_until = (
                self._measure_room() - 2 * size,
                time.monotonic() + 1,
            )
            if self._room < 0:
                raise self._disk_full()

    def _measure_room(self) -> int:
        with self.connected():
            disk, log = shutil.disk_usage(self.path), os.path.getsize(f"{self.path}-wal")
        return disk.free - log - min(RESERVED_BYTES, disk.total // 8)

    def shrink(self) -> None:
        """Empty the write-ahead log, which also cuts the file to size, unless others use it now."""
        with self.connected() as connection:
            connection.execute("PRAGMA busy_timeout = 0")
            try:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                connection.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000:.0f}")

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    def _connect(self) -> sqlite3.Connection:
        self.path = os.path.realpath(self.path)
        with _creating, suppress(FileExistsError):  # to close any descriptor drops our locks
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        if not os.path.isfile(self.path) or 0 < os.path.getsize(self.path) < _SMALLEST_DATABASE:
            raise self._not_ours()
        connection = sqlite3.connect(
            self.path,
            timeout=BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=48,  # some are large
        )
        try:
            if self._is_blank(connection):
                self._create(connection)
            # A commit survives its process. Only the machine's own crash can undo the last ones.
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("PRAGMA secure_delete = FAST")  # or deleting needs room
            connection.execute("PRAGMA journal_size_limit = 16777216")
        except BaseException:
            connection.close()
            raise
        return connection

    def _is_blank(self, connection: sqlite3.Connection) -> bool:
        """Raises for a file that is neither blank nor in our format. It only reads."""
        application, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or tables):
            return True
        if application != APPLICATION_ID:
            raise self._not_ours()
        if version != VERSION:
            raise WrongFile(
                f"{self.path!r} has format version {version}, and this batchsender reads "
                f"{VERSION}; upgrade batchsender, or name another file"
            )
        return False

    def _create(self, connection: sqlite3.Connection) -> None:
        os.chmod(self.path, 0o600)  # SQLite gives its own side files the same mode
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                connection.execute("PRAGMA auto_vacuum = FULL")
                connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:  # these two do not wait for other processes
                if _code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        with writing(connection):
            for statement in SCHEMA if self._is_blank(connection) else ():
                connection.execute(statement)

    def _not_ours(self) -> SpoolError:
        return WrongFile(
            f"{self.path!r} is not a batchsender spool or queue, and was left as it is; "
            "name another file"
        )

    def _disk_full(self) -> DiskFull:
        return DiskFull(f"the disk that holds {self.path!r} is full; free some space on it")

    def _explain(self, error: sqlite3.Error | OSError) -> SpoolError:
        code, number = _code_of(error), getattr(error, "errno", None)
        if code == sqlite3.SQLITE_NOTADB:
            return self._not_ours()
        if code == sqlite3.SQLITE_FULL or number in (errno.ENOSPC, errno.EDQUOT):
            return self._disk_full()
        remedy = {
            sqlite3.SQLITE_BUSY: "another program keeps it locked, so end that one's transaction",
            sqlite3.SQLITE_CORRUPT: "move it aside, and salvage it with sqlite3's .recover",
            sqlite3.SQLITE_IOERR: "check that its disk works and is not full, nor its quota",
        }.get(code, "check that its folder exists, and that this user may write there")
        return SpoolError(f"cannot use {self.path!r}: {error}; {remedy}")


def _code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


@contextmanager
def writing(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:  # commits, or rolls back
        yield


def as_json(values: Sequence[int | str]) -> str:
    return msgspec.json.encode(values).decode()


def channels_of(connection: sqlite3.Connection, holder: int | None = None) -> list[str]:
    """Those with any message, or one of that holder. It hops along the index, so is quick."""
    [[names]] = connection.execute(
        "WITH RECURSIVE hop(name) AS (SELECT min(channel) FROM messages UNION ALL "
        "SELECT (SELECT min(channel) FROM messages WHERE channel > name) FROM hop "
        "WHERE name IS NOT NULL) SELECT json_group_array(hex(name)) FROM hop "
        "WHERE name IS NOT NULL AND (:holder IS NULL OR "
        "EXISTS (SELECT 1 FROM messages WHERE channel = name AND holder = :holder))",
        {"holder": holder},
    )
    return [bytes.fromhex(name).decode() for name in msgspec.json.decode(names)]


def insert_messages(connection: sqlite3.Connection, columns: Mapping[str, Sequence[Any]]) -> range:
    """Insert a row for each place in the columns, up to MOST_ROWS, and return their `seq` numbers.

    It is one statement, since each step gives up the GIL, for 5 ms if another thread is busy.
    """
    count = len(columns["id"])
    varying = {n: c for n, c in columns.items() if n == "id" or c.count(c[0]) < count}
    same = {name: column[0] for name, column in columns.items() if name not in varying}
    # Padded to one of a few sizes, so that each statement is compiled once.
    padding = -count % (1 << max(0, count.bit_length() - 3))
    row = f"({', '.join('?' * len(varying))})"
    cursor = connection.execute(
        f"INSERT INTO messages ({', '.join([*same, *varying])}) SELECT {'?, ' * len(same)}* "
        f"FROM (VALUES {', '.join([row] * (count + padding))}) LIMIT ?",
        [
            *same.values(),
            *chain.from_iterable(zip(*varying.values(), strict=True)),
            *[0] * (padding * len(varying)),
            count,
        ],
    )
    end = (cursor.lastrowid or 0) + 1
    return range(end - count, end)


# SQLite's locks do not pass to a forked child, but its memory of them does, and a child that
# trusts that memory corrupts the file. So no connection is open at the moment of a fork.
_databases: WeakSet[Database] = WeakSet()
_held_for_fork: list[Database] = []
_fork_lock = threading.RLock()
_creating = threading.Lock()


def _before_fork() -> None:
    _fork_lock.acquire()
    for database in list(_databases):
        database._lock.acquire()
        _held_for_fork.append(database)
        database.close()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop()._lock.release()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
