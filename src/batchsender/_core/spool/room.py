"""How much may still be written to a database, by its disk and by this process's limits."""

import os
import shutil
import sys

#: This much of the disk is left free, because deleting rows needs room too.
RESERVED_BYTES = 16 * 1024 * 1024


def file_size_limit() -> int | None:
    """The largest file that this process may write, as `ulimit -f` sets it."""
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return None if limit == resource.RLIM_INFINITY else limit


def room_on_disk(path: str) -> int:
    """What is in the write-ahead log counts twice, since it has yet to be copied to the file."""
    disk = shutil.disk_usage(path)
    return disk.free - log_size(path) - min(RESERVED_BYTES, disk.total // 8)


def log_size(path: str) -> int:
    return os.path.getsize(f"{path}-wal")
