"""What can go wrong with a database, as errors that name the cause and the remedy."""

import errno
import re
import sqlite3
from contextlib import suppress

from ..errors import ConfigurationError, DiskFull, SpoolError
from .pages import open_pages
from .room import file_size_limit

#: SQLite's errors for a page that a file has lost by being cut short, and that a disk has lost.
_UNREADABLE_PAGE = ("SQLITE_IOERR_SHORT_READ", "SQLITE_IOERR_CORRUPTFS")
#: The errors for garbled text and for a garbled schema, which have no code of their own.
_GARBLED_ERROR = re.compile(
    r"Could not decode to UTF-8|unsupported file format|no such column|table \w+ has no column"
    r"|no such table: (messages|holders|owners|marks)"
)


class WrongFile(SpoolError, ConfigurationError):
    """The file is not ours, or has another format version, so trying again cannot help."""


class NeedsRepair(SpoolError):
    """A file of the spool was deleted or replaced, or is damaged. A sender can repair that."""


class Damaged(NeedsRepair):
    """Some of the file cannot be read."""

    def __init__(self, text: str, inode: int | None = None) -> None:
        super().__init__(text)
        #: Which file it is. Another process may have put a good one in its place since.
        self.inode = inode


def not_ours(path: str) -> WrongFile:
    return WrongFile(
        f"{path!r} is not a batchsender spool or queue, and was left as it is; name another file, "
        "or use sqlite+aiosqlite:/// for a queue inside an application's database"
    )


def damaged(path: str, inode: int | None, how: str) -> Damaged:
    return Damaged(
        f"{path!r} is damaged: {how}; a sender repairs its spool, and for a queue, move the file "
        "aside and salvage it with sqlite3's .recover",
        inode,
    )


def without_a_header(path: str, inode: int | None) -> SpoolError:
    """A file that SQLite cannot open is either damaged or not ours."""
    with suppress(OSError), open_pages(path) as pages:
        if pages.is_a_spool():
            return damaged(path, inode, "SQLite cannot read its header")
    return not_ours(path)


def disk_full(path: str) -> DiskFull:
    if (limit := file_size_limit()) is not None:
        return DiskFull(
            f"{path!r} cannot grow; raise this process's file size limit of {limit} bytes "
            "(ulimit -f), and check that the disk is not full"
        )
    return DiskFull(f"the disk that holds {path!r} is full; free some space on it")


def explain(error: Exception, path: str, inode: int | None) -> SpoolError:
    code = code_of(error)
    name = getattr(error, "sqlite_errorname", None)
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or name in _UNREADABLE_PAGE:
        return damaged(path, inode, str(error))
    # These errors quote the garbled text, which may be a message's key.
    if isinstance(error, UnicodeDecodeError) or _GARBLED_ERROR.match(str(error)):
        return damaged(path, inode, "some of its text is garbled")
    if code == sqlite3.SQLITE_FULL or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(path)
    if name == "SQLITE_IOERR_WRITE" and file_size_limit() is not None:
        return disk_full(path)
    remedy = {
        sqlite3.SQLITE_BUSY: "another program keeps it locked, so end that one's transaction",
        sqlite3.SQLITE_IOERR: "check that its disk works and is not full, nor its quota",
    }.get(code, "check that its folder exists, and that this user may write there")
    return SpoolError(f"cannot use {path!r}: {error}; {remedy}")


def code_of(error: Exception) -> int:
    """SQLite's primary result code, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
