"""Which senders of a spool are alive. Each holds a lock that the kernel drops when it dies."""

import fcntl
import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from ..forks import renew_after_fork
from .database import Database


class Owner:
    """Owns a sender's row in `owners`, and the lock file that shows that the sender is alive.

    The writer thread makes it inside a transaction, so nobody sees the row before the lock is held.
    """

    def __init__(self, database: Database, connection: sqlite3.Connection) -> None:
        self.id = connection.execute("INSERT INTO owners DEFAULT VALUES").lastrowid or 0
        self._path = _lock_path(database, self.id)
        self._descriptor: int | None = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
        # A child's copy of the descriptor would make its dead parent seem alive.
        renew_after_fork(self._close_lock_file)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.resign()
            raise

    def resign(self) -> None:
        """From here on it counts as dead. This writes nothing, so it works on a full disk."""
        with suppress(OSError):
            self._path.unlink()
        self._close_lock_file()

    def _close_lock_file(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def reap_dead_owners(database: Database) -> None:
    """Remove the dead owners. Their holders then have none, so any sender can take them over."""
    with database.connected() as connection:
        owners = [owner for [owner] in connection.execute("SELECT id FROM owners").fetchall()]
        dead = [owner for owner in owners if not _is_locked(_lock_path(database, owner))]
    for owner in dead:
        with database.transaction() as connection:
            connection.execute("UPDATE holders SET owner = NULL WHERE owner = ?", [owner])
            connection.execute("DELETE FROM owners WHERE id = ?", [owner])
            _lock_path(database, owner).unlink(missing_ok=True)


def _lock_path(database: Database, owner: int) -> Path:
    return Path(f"{database.path}-owner{owner}")


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
