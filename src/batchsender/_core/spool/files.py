"""The files that make up a database: which they are, and the lock for making or moving them."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor

from ..errors import SpoolError

#: What SQLite adds to a database's name for the write-ahead log, and for the log's index.
SIDE_FILES = ("-wal", "-shm")


def inode_of(file: str | Path | int) -> int | None:
    """It tells a file from another that has taken its name. None means that there is no file."""
    try:
        return os.stat(file).st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


def remove(path: str) -> None:
    Path(path).unlink(missing_ok=True)


def move_database(path: str, new_path: str) -> None:
    """The log goes second, so that after a crash in between nobody opens the file without it."""
    os.rename(path, new_path)
    if os.path.exists(f"{path}-wal"):
        os.rename(f"{path}-wal", f"{new_path}-wal")
    remove(f"{path}-shm")


@contextmanager
def locked(path: str, timeout: float) -> Iterator[None]:
    """Hold a lock file, which exists only meanwhile."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with open(os.open(path, os.O_CREAT | os.O_RDWR, 0o600), "rb") as file:
            if not lock_descriptor(file.fileno(), blocking=False):
                time.sleep(0.005)
                continue
            if inode_of(path) == inode_of(file.fileno()):  # The last holder may have removed it.
                try:
                    yield
                finally:
                    with suppress(PermissionError):  # Windows cannot remove an open file.
                        remove(path)
                return
    raise SpoolError(f"another process holds {path!r} while it repairs the file; try again later")
