"""The SQLite file behind a spool or a queue: its one connection and its room."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakSet

from ..errors import SpoolError
from ..forks import renew_after_fork
from .faults import (
    Damaged,
    NeedsRepair,
    WrongFile,
    code_of,
    damaged,
    disk_full,
    explain,
    not_ours,
    without_a_header,
)
from .files import SIDE_FILES, inode_of, locked, remove
from .room import file_size_limit, log_size, room_on_disk
from .schema import APPLICATION_ID, SCHEMA, VERSION

#: How long a statement waits while another connection has the file locked.
BUSY_SECONDS = 10.0
#: The write-ahead log keeps this size, so rows can be deleted on a disk that others have filled.
KEPT_LOG_BYTES = 96 * 1024
#: A larger file takes too long to check as a whole. Its damage is found when a read meets it.
MOST_BYTES_TO_CHECK = 32 * 1024 * 1024
_MOST_LOG_BYTES = 16 * 1024 * 1024
_MOST_PAGES = 2**30 - 1
#: SQLite takes a file of one byte for an empty database, and overwrites it.
_SMALLEST_DATABASE = 512


class Database:
    """Owns the connection, which opens on first use. Any thread may use it, one at a time."""

    def __init__(self, path: str, lock: "threading.RLock | None" = None) -> None:
        self.path = path
        #: By suffix, the files that the connection has opened.
        self.inodes: dict[str, int | None] = {}
        #: Set while rows are known by number. After a fork it then reconnects to no other file.
        self.is_pinned = False
        self._connection: sqlite3.Connection | None = None
        self._lock = lock or threading.RLock()
        self._is_alone = False
        #: An estimate of the bytes that may still be written.
        self._room = 0
        self._room_known_until = 0.0
        self._size_limit: int | None = None
        renew_after_fork(self._close_if_inherited)
        with _fork_lock:
            _databases.add(self)

    def successor(self) -> "Database":
        """For the next file at this path. They share a lock, so a fork cannot take only one."""
        return Database(self.path, self._lock)

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    def open(self) -> None:
        with self.connected():
            pass

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                self._connection = self._connection or self._connect()
                yield self._connection
            except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
                raise self._explain(error) from error

    @contextmanager
    def explained(self) -> Iterator[None]:
        """For work on the files that needs no connection."""
        try:
            yield
        except OSError as error:
            raise self._explain(error) from error

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep everyone else from opening the file, which may be made or moved meanwhile."""
        with self._lock, self.explained():
            if self._is_alone:
                yield
                return
            with locked(f"{self.path}-lock", BUSY_SECONDS):
                self._is_alone = True
                try:
                    yield
                finally:
                    self._is_alone = False

    @contextmanager
    def without_waiting(self) -> Iterator[sqlite3.Connection]:
        """For work that is optional, if another connection has the file locked."""
        with self.connected() as connection:
            connection.execute("PRAGMA busy_timeout = 0")
            try:
                yield connection
            finally:
                connection.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000:.0f}")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.connected() as connection, writing(connection):
            yield connection

    def size(self) -> int:
        with self.connected() as connection:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return int(connection.execute(query).fetchone()[0])

    # Faults that SQLite does not report by itself.

    def is_in_place(self, suffixes: tuple[str, ...] = ("", *SIDE_FILES)) -> bool:
        """SQLite goes on writing to files that are deleted, where nobody will find the rows."""
        with self._lock, self.explained():
            # SQLite deletes the side files itself, once no connection is open.
            checked = suffixes if self.is_open else ("",)
            found = {suffix: inode_of(self.path + suffix) for suffix in checked}
        return None not in found.values() and found.items() <= self.inodes.items()

    def check_in_place(self, suffixes: tuple[str, ...] = ("", *SIDE_FILES)) -> None:
        if not self.is_in_place(suffixes):
            raise NeedsRepair(f"{self.path!r} or one of its side files was deleted or replaced")

    def check_integrity(self, most_bytes: float = MOST_BYTES_TO_CHECK) -> None:
        with self.connected() as connection:
            connection.execute("PRAGMA shrink_memory")  # Cached pages would hide the damage.
            if self.size() <= most_bytes:
                [[verdict]] = connection.execute("PRAGMA integrity_check(1)")
                if verdict != "ok":
                    raise self.damaged("it fails SQLite's integrity check")

    # Room.

    def check_room_for(self, size: int) -> None:
        """Raise DiskFull early, since a file that has no room left could never be emptied."""
        needed = 2 * size  # The data goes to the write-ahead log, and then to the file.
        self._room -= needed
        if self._room < 0 or time.monotonic() > self._room_known_until:
            if self._measure_room() < needed:
                self.shrink()
            self._room = self._measure_room() - needed
            self._room_known_until = time.monotonic() + 1
            if self._room < 0:
                raise disk_full(self.path)

    def _measure_room(self) -> int:
        with self.connected() as connection:
            self._obey_the_size_limit(connection)
            try:
                room = room_on_disk(self.path)
                if self._size_limit is None:
                    return room
                return min(room, self._size_limit - max(self.size(), log_size(self.path)))
            except FileNotFoundError:
                self.check_in_place()
                raise

    def _obey_the_size_limit(self, connection: sqlite3.Connection) -> None:
        """A page past the limit could never leave the write-ahead log, which would then fill up."""
        limit = file_size_limit()
        if limit != self._size_limit:
            [[page_size]] = connection.execute("PRAGMA page_size")
            pages = _MOST_PAGES if limit is None else min(limit // page_size, _MOST_PAGES)
            connection.execute(f"PRAGMA max_page_count = {pages}").fetchall()
            self._size_limit = limit

    def checkpoint(self) -> bool:
        """Empty the write-ahead log, which cuts the file to size. False if others use it now."""
        with self.without_waiting() as connection:
            [[is_busy, _, _]] = connection.execute("PRAGMA wal_checkpoint(RESTART)")
        return not is_busy

    def shrink(self) -> None:
        """Give back the room that the file and its log do not need, unless others use it now."""
        if not self.checkpoint():
            return
        with self.without_waiting() as connection:
            if log_size(self.path) > KEPT_LOG_BYTES:
                connection.execute(f"PRAGMA journal_size_limit = {KEPT_LOG_BYTES}")
                try:
                    connection.execute(f"PRAGMA user_version = {VERSION}")  # A commit cuts the log.
                except sqlite3.OperationalError as error:
                    if code_of(error) != sqlite3.SQLITE_BUSY:
                        raise
                finally:
                    connection.execute(f"PRAGMA journal_size_limit = {_MOST_LOG_BYTES}")

    def count_changes(self) -> int:
        """It differs from the last count only if this connection has changed rows since."""
        with self.connected() as connection:
            return connection.total_changes

    # Opening and closing.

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
        if self.is_pinned:
            self.check_in_place()
        self.path = os.path.realpath(self.path)
        with self.alone():
            # Closing any descriptor of a file drops all of this process's POSIX locks on it. So
            # only a new file is opened here.
            with suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
                for suffix in SIDE_FILES:  # They belong to a deleted file, which may be in use.
                    remove(self.path + suffix)
            self.inodes = dict.fromkeys(SIDE_FILES) | {"": inode_of(self.path)}
            connection = self._open_and_check()
            self.inodes |= {suffix: inode_of(self.path + suffix) for suffix in SIDE_FILES}
        return connection

    def _open_and_check(self) -> sqlite3.Connection:
        if not os.path.isfile(self.path):
            raise not_ours(self.path)
        if 0 < os.path.getsize(self.path) < _SMALLEST_DATABASE:
            raise without_a_header(self.path, self.inodes[""])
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
            connection.execute(f"PRAGMA journal_size_limit = {_MOST_LOG_BYTES}")
            self._size_limit = None
            self._obey_the_size_limit(connection)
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
            raise not_ours(self.path)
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
                if code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        with writing(connection):
            for statement in SCHEMA if self._is_blank(connection) else ():
                connection.execute(statement)
        connection.execute("PRAGMA wal_checkpoint")  # The file is then ours even without its log.

    # Errors.

    def damaged(self, how: str) -> Damaged:
        return damaged(self.path, self.inodes.get(""), how)

    def _explain(self, error: Exception) -> SpoolError:
        if code_of(error) == sqlite3.SQLITE_NOTADB and not self.is_open:
            return without_a_header(self.path, self.inodes.get(""))
        return explain(error, self.path, self.inodes.get(""))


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
