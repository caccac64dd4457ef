"""The SQLite file behind a spool or a queue: its one connection, its room, and its errors."""

import errno
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakSet

from ..errors import ConfigurationError, DiskFull, SpoolError
from ..forks import renew_after_fork
from .schema import APPLICATION_ID, SCHEMA, VERSION

#: How long a statement waits while another connection has the file locked.
BUSY_SECONDS = 10.0
#: This much of the disk is left free, because deleting rows needs room too.
RESERVED_BYTES = 16 * 1024 * 1024
#: SQLite takes a file of one byte for an empty database, and overwrites it.
_SMALLEST_DATABASE = 512


class WrongFile(SpoolError, ConfigurationError):
    """The file is not ours, or has another format version, so trying again cannot help."""


class Database:
    """Owns the connection, which opens on first use. Any thread may use it, one at a time."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.RLock()
        #: An estimate of the bytes that may still be written to the disk.
        self._room = 0
        self._room_known_until = 0.0
        renew_after_fork(self._close_if_inherited)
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
        """Raise DiskFull early, since a file that filled its disk could never be emptied."""
        needed = 2 * size  # The data goes to the write-ahead log, and then to the file.
        self._room -= needed
        if self._room < 0 or time.monotonic() > self._room_known_until:
            if self._measure_room() < needed:
                self.shrink()
            self._room = self._measure_room() - needed
            self._room_known_until = time.monotonic() + 1
            if self._room < 0:
                raise self._disk_full()

    def _measure_room(self) -> int:
        with self.connected():
            disk = shutil.disk_usage(self.path)
            log_bytes = os.path.getsize(f"{self.path}-wal")
        return disk.free - log_bytes - min(RESERVED_BYTES, disk.total // 8)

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

    def _close_if_inherited(self) -> None:
        """Only a fork that runs no hooks leaves it open. See the end of this file for the harm."""
        if self._connection is None:
            return
        if not self._lock.acquire(blocking=False):
            raise SpoolError(f"{self.path} was in use during a fork that ran no Python hooks")
        try:
            self.close()
        finally:
            self._lock.release()

    def _connect(self) -> sqlite3.Connection:
        self.path = os.path.realpath(self.path)
        # Closing any descriptor of a file drops all of this process's POSIX locks on it. So only a
        # new file is opened here, and no other thread can connect to it before it is closed again.
        with _creating, suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        if not os.path.isfile(self.path) or 0 < os.path.getsize(self.path) < _SMALLEST_DATABASE:
            raise self._not_ours()
        connection = sqlite3.connect(
            self.path,
            timeout=BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=48,  # Some of the inserts are large.
        )
        try:
            if self._is_blank(connection):
                self._create(connection)
            # A commit survives its process. Only the machine's own crash can undo the last ones.
            connection.execute("PRAGMA synchronous = NORMAL")
            # Overwriting every deleted page would need room in the write-ahead log.
            connection.execute("PRAGMA secure_delete = FAST")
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
        os.chmod(self.path, 0o600)  # SQLite gives its own side files the same mode.
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                connection.execute("PRAGMA auto_vacuum = FULL")
                connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:  # These pragmas ignore the busy timeout.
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
        code = _code_of(error)
        number = getattr(error, "errno", None)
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
    """SQLite's primary result code, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


@contextmanager
def writing(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:  # This commits, or rolls back.
        yield


# SQLite's locks do not pass to a forked child, but its record of them does, and a child that
# trusts that record corrupts the file. So no connection is open at the moment of a fork.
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
