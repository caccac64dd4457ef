"""Which senders of a spool are alive. Each holds a lock that the kernel drops when it dies."""

import glob
import os
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from ..forks import renew_after_fork
from .database import Database
from .files import inode_of

#: The time that a sender gets to take back its holders, when it may be alive without a lock file.
GRACE_SECONDS = 3.0


class Owner:
    """Owns a sender's row in `owners`, and the lock file that shows that the sender is alive.

    The writer thread makes it inside a transaction, so nobody sees the row before the lock is held.
    """

    def __init__(self, database: Database, connection: sqlite3.Connection) -> None:
        self._descriptor: int | None = None
        # A child's copy of the descriptor would make its dead parent seem alive.
        renew_after_fork(self._close_lock_file)
        while self._descriptor is None:
            self.id = connection.execute("INSERT INTO owners DEFAULT VALUES").lastrowid or 0
            self._path = _lock_path(database, self.id)
            self._descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
            try:
                is_ours = lock_descriptor(self._descriptor, blocking=False)
            except OSError:
                self.resign()
                raise
            if not is_ours:  # A sender had this number in the file that this one replaced.
                self._close_lock_file()
                connection.execute("DELETE FROM owners WHERE id = ?", [self.id])

    def has_its_lock_file(self) -> bool:
        return self._descriptor is not None and inode_of(self._path) == inode_of(self._descriptor)

    def resign(self) -> None:
        """From here on it counts as dead. This writes nothing, so it works on a full disk."""
        with suppress(OSError):
            if self.has_its_lock_file():
                self._path.unlink()
        self._close_lock_file()

    def _close_lock_file(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def reap_dead_owners(database: Database, *, with_grace: bool = False) -> None:
    """Remove the dead owners. Their holders then have none, so any sender can take them over.

    An owner with no lock file may be alive. `with_grace` gives it time to take its holders back.
    """
    with database.connected() as connection:
        owners = [owner for [owner] in connection.execute("SELECT id FROM owners").fetchall()]
        dead = [owner for owner in owners if not _is_locked(_lock_path(database, owner))]
    for owner in dead:
        with database.transaction() as connection:
            path = _lock_path(database, owner)
            remove_owner(connection, owner, with_grace=with_grace and not path.exists())
            path.unlink(missing_ok=True)


def remove_owner(connection: sqlite3.Connection, owner: int, *, with_grace: bool = False) -> None:
    connection.execute(
        "UPDATE holders SET owner = NULL, expires_at = ? WHERE owner = ?",
        [end_of_grace() if with_grace else None, owner],
    )
    connection.execute("DELETE FROM owners WHERE id = ?", [owner])


def end_of_grace() -> float:
    """A holder with this `expires_at` counts as leased, so nobody takes it over until then."""
    return time.time() + GRACE_SECONDS


def has_live_owners(path: str) -> bool:
    return any(map(_is_locked, map(Path, glob.glob(f"{glob.escape(path)}-owner[0-9]*"))))


def _lock_path(database: Database, owner: int) -> Path:
    return Path(f"{database.path}-owner{owner}")


def _is_locked(path: Path) -> bool:
    """Of two processes that ask about a dead owner at once, only one may learn that it is dead."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if not lock_descriptor(file.fileno(), blocking=False):
            return True
        # Closing is not enough: a child that was forked just now would keep the lock.
        unlock_descriptor(file.fileno())
    return False
