"""Which senders of a spool are alive. Each holds a lock that the kernel drops when it dies."""

import fcntl
import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from ..forks import renew_after_fork
from .database import Database


class Owner:
    """Make it inside a transaction, so that nobody sees the row before the lock is held."""

    def __init__(self, database: Database, connection: sqlite3.Connection) -> None:
        self.id = connection.execute("INSERT INTO owners DEFAULT VALUES").lastrowid or 0
        self._path = _lock_path(database, self.id)
        self._descriptor: int | None = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
        renew_after_fork(self._after_fork)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.resign()
            raise

    def resign(self) -> None:
        """From here on it counts as dead, which needs no room on the disk."""
        with suppress(OSError):
            self._path.unlink()
        self._after_fork()

    def _after_fork(self) -> None:
        # A child's copy of the descriptor would keep its dead parent alive.
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def reap_dead_owners(database: Database) -> None:
    """Leave what dead senders held without an owner, for anyone to take."""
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
