"""Files that other programs drop into a channel's `pending` folder."""

import hashlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from .disk import Found
from .names import FileName

UNFINISHED = (".tmp", ".part", ".partial", ".filepart", ".crdownload", "~")


def entries_in(folder: str) -> Iterator[os.DirEntry[str]]:
    """In no order. Never a link, which could lead out of the queue, nor a pipe or a folder."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            is_unfinished = entry.name.startswith(".") or entry.name.lower().endswith(UNFINISHED)
            if not is_unfinished and entry.is_file(follow_symlinks=False):
                yield entry


def dropped_in(folder: str) -> Iterator[Found]:
    for entry in entries_in(folder):
        try:
            changed_at = entry.stat(follow_symlinks=False).st_ctime_ns // 1000
        except FileNotFoundError:
            continue
        # Not random, so that `peek` shows the id that the message will have.
        identity = os.fsencode(f"{entry.inode()}/{changed_at}/{entry.name}")
        unique = hashlib.blake2b(identity, digest_size=8).hexdigest()
        yield entry.path, FileName(changed_at, unique, is_dropped=True)


def is_finished(path: str, file_name: FileName, quiet_seconds: float) -> bool:
    is_quiet = abs(time.time() - file_name.stored_at / 1e6) >= quiet_seconds
    return is_quiet and not _is_open_for_writing(path)


def _is_open_for_writing(path: str) -> bool:
    """Linux tells, by refusing a read lease. Elsewhere only the quiet time is left to go by."""
    if sys.platform == "linux":
        import fcntl

        try:
            with open(path, "rb", buffering=0) as file:
                # A writer that comes just now would otherwise end this process with SIGIO.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
