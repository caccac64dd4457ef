"""Carries the messages of a file that is damaged, deleted or replaced into the file at its path.

The first process to notice copies every row, whoever holds it, so no row depends on another
process staying alive. The new file may have rows already, so each `seq` and each holder is raised
by a `Shift`. That is committed with the rows, in `marks`, where the other processes look it up.

A file is renamed before it is copied, and keeps its interim name until the copy is committed. So
whoever comes next finishes a repair that a crash has cut short.
"""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ..errors import SpoolError
from .database import Database
from .faults import Damaged, not_ours
from .files import SIDE_FILES, inode_of, move_database, remove
from .owners import GRACE_SECONDS, end_of_grace, has_live_owners
from .pages import Pages, log_has_a_gap, open_pages
from .schema import READY

#: The interim names of a file that is damaged, and of one whose side files were deleted.
_DAMAGED = "-damaged"
_DETACHED = "-detached"
#: Numbers left free after a copy, for rows that were lost but that a sender still has in memory.
_SPARE_NUMBERS = 2**32


class Shift(NamedTuple):
    """What to add to a number of the old file to get that of the new one."""

    rows: int
    holders: int


def inspect(database: Database) -> None:
    """Before a sender first uses the file, raise Damaged if that needs a repair."""
    path = os.path.realpath(database.path)
    with database.explained():
        if any(os.path.exists(path + suffix) for suffix in (_DAMAGED, _DETACHED)):
            raise Damaged(f"a repair of {path!r} was cut short")
        if has_live_owners(path):
            _wait_for_a_lost_side_file(path)
            return
        inode = inode_of(path)
        # A log that someone is writing can seem to have a gap, but not twice.
        if inode and log_has_a_gap(path) and log_has_a_gap(path):
            raise Damaged(f"the write-ahead log of {path!r} is damaged", inode)
    database.check_integrity()


def _wait_for_a_lost_side_file(path: str) -> None:
    """A new side file would not match the other, so the senders that have both must repair it."""
    deadline = time.monotonic() + GRACE_SECONDS
    while sum(os.path.exists(path + each) for each in SIDE_FILES) == 1:
        if time.monotonic() > deadline:
            return
        time.sleep(0.01)


def can_be_salvaged_later(database: Database) -> bool:
    """Whether the file is still where a later start would find it."""
    with suppress(OSError):
        inodes = [inode_of(database.path + suffix) for suffix in ("", _DAMAGED, _DETACHED)]
        return database.inodes.get("") in inodes
    return False


class Salvage:
    """One attempt to get from the `old` database to the `new`. It can fail, and be made again."""

    def __init__(
        self, old: Database, new: Database, highest: Shift | None, log: Callable[[int, str], None]
    ) -> None:
        self._old = old
        self._new = new
        self._path = os.path.realpath(old.path)
        #: The highest numbers that this sender uses, which it may write back. None at a start.
        self._highest = highest
        self._log = log
        self._read_only_a_part = False

    def run(self, damaged_inode: int | None) -> Shift | None:
        """Return None if this sender was not using a file. The caller holds the new one's lock."""
        self._finish_damaged()
        self._clear_the_path(damaged_inode)
        try:
            self._new.open()
        except Damaged as error:  # What has replaced the file is damaged too.
            self._clear_the_path(error.inode)
        self._finish_damaged()
        detached = self._path + _DETACHED
        if not (self._old.is_open and inode_of(detached) == self._old.inodes.get("")):
            self._salvage_pages(detached)
        shift = self._find_shift() or self._copy_from_the_connection()
        if self._read_only_a_part and os.path.exists(detached):
            self._keep_aside(detached, "only a part of it could be copied")
        for suffix in ("-wal", ""):
            remove(detached + suffix)
        return shift

    def _clear_the_path(self, damaged_inode: int | None) -> None:
        """Move away whatever is left there of the old file."""
        path = self._path
        inodes = self._old.inodes
        inode = inode_of(path)
        if inode is not None and inode == damaged_inode:
            with open_pages(path) as pages:
                if not pages.is_a_spool():
                    raise not_ours(path)
            move_database(path, path + _DAMAGED)
        elif inode is not None and inode == inodes.get(""):
            if self._old.is_open:  # Another connection would not see what this one has written.
                move_database(path, path + _DETACHED)
        elif self._old.is_open:
            for suffix in SIDE_FILES:
                if inode_of(path + suffix) == inodes[suffix]:
                    remove(path + suffix)

    def _finish_damaged(self) -> None:
        interim = self._path + _DAMAGED
        if os.path.exists(interim) and not os.path.exists(self._path):
            with suppress(FileNotFoundError):  # A crash may have left the log behind.
                os.rename(f"{self._path}-wal", f"{interim}-wal")
        self._salvage_pages(interim)

    def _salvage_pages(self, interim: str) -> None:
        """Copy what can be read of the file, if there is one, and give it its final name."""
        inode = inode_of(interim)
        if inode is None:
            return
        counts = "its messages were salvaged earlier"
        if self._read_mark(_mark(inode, "*")) is None:
            self._new.check_room_for(os.path.getsize(interim))
            with open_pages(interim) as pages:
                mark = _mark(inode, inode_of(f"{interim}-wal"), "pages")
                _, count = self._copy(pages.messages(), mark, {})
                counts = _describe_counts(count, pages)
        self._keep_aside(interim, counts)

    def _keep_aside(self, interim: str, counts: str) -> None:
        kept = f"{self._path}{_DAMAGED}-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
        move_database(interim, kept)
        self._log(logging.ERROR, f"the spool was damaged, and is kept as {kept!r}; {counts}")

    def _find_shift(self) -> Shift | None:
        inodes = self._old.inodes
        if not inodes:
            return None
        if not self._old.is_open:
            return self._read_mark(_mark(inodes[""], "*"))
        # A copy that was made with other side files may lack rows that this connection can see.
        own = self._read_mark(_mark(inodes[""], inodes["-wal"], inodes["-shm"]))
        return own or self._read_mark(_mark(inodes[""], inodes["-wal"], "pages"))

    def _read_mark(self, pattern: str) -> Shift | None:
        return next(iter(_read_marks(self._new, pattern).values()), None)

    def _copy_from_the_connection(self) -> Shift | None:
        """An open connection can still read a file that has been deleted."""
        inodes = self._old.inodes
        if not inodes:
            return None
        # A process may still be using the file before the old one, so its mark is passed on.
        earlier = {}
        if self._old.is_open:
            with suppress(SpoolError):
                earlier = _read_marks(self._old, _mark("*"))
        same_number = _mark(inodes[""], "")  # That file is gone, since its number was used again.
        earlier = {name: each for name, each in earlier.items() if not name.startswith(same_number)}
        mark = _mark(inodes[""], inodes["-wal"], inodes["-shm"])
        shift, count = self._copy(self._rows_of_the_connection(), mark, earlier)
        self._log(
            logging.WARNING,
            f"a file of the spool {self._path!r} was deleted or replaced; "
            f"{count} message(s) were copied to the new one",
        )
        return shift

    def _rows_of_the_connection(self) -> Iterator[Sequence[Any]]:
        if self._old.is_open:
            try:
                with self._old.connected() as connection:
                    yield from connection.execute("SELECT * FROM messages")
            except SpoolError as error:
                self._read_only_a_part = True
                self._log(logging.ERROR, f"the spool's old file was read only in part: {error}")

    def _copy(
        self, rows: Iterable[Sequence[Any]], mark: str, earlier_marks: dict[str, Shift]
    ) -> tuple[Shift, int]:
        highest = self._highest or Shift(0, 0)
        with self._new.transaction() as connection:
            shift = Shift(_sequence(connection, "messages"), _sequence(connection, "holders"))
            channels: dict[int, str] = {}
            count = connection.executemany(
                f"INSERT OR IGNORE INTO messages VALUES ({', '.join('?' * 15)})",
                _shifted(rows, shift, channels),
            ).rowcount
            # The new file may be a backup of the old one. But rows that another repair has put
            # there may be pending in another process, so they stay.
            connection.execute(
                "DELETE FROM messages AS own WHERE seq <= :shift "
                "AND id = (SELECT id FROM messages WHERE seq = own.seq + :shift) "
                "AND NOT EXISTS (SELECT 1 FROM marks WHERE name GLOB :any_copy)",
                {"shift": shift.rows, "any_copy": _mark("*")},
            )
            is_in_use = self._highest is not None or has_live_owners(self._path)
            claim_by = end_of_grace() if is_in_use else None
            connection.executemany(
                "INSERT INTO holders (id, channel, expires_at) VALUES (?, ?, ?)",
                [(holder, channel, claim_by) for holder, channel in channels.items()],
            )
            _leave_spare_numbers(connection, "messages", shift.rows + highest.rows)
            _leave_spare_numbers(connection, "holders", shift.holders + highest.holders)
            for name, earlier in (earlier_marks | {mark: Shift(0, 0)}).items():
                value = f"{earlier.rows + shift.rows} {earlier.holders + shift.holders}"
                connection.execute("INSERT OR IGNORE INTO marks VALUES (?, ?)", [name, value])
        return shift, count


def _describe_counts(salvaged: int, pages: Pages) -> str:
    """Only the index tells how many messages there were, and it may be damaged too."""
    lost = pages.indexed - salvaged
    if lost > 0:
        rest = f"at least {lost} could not be read"
    elif lost < 0 or not salvaged or pages.is_cut_short():
        rest = "it is not known how many more it had"
    else:
        rest = "its index lists no others"
    return f"{salvaged} message(s) were salvaged, and {rest}"


def _mark(*parts: int | str | None) -> str:
    """It names the inodes of a file, of its log, and of the log's index if that was used."""
    return " ".join(["copied from", *map(str, parts)])


def _read_marks(database: Database, pattern: str) -> dict[str, Shift]:
    with database.connected() as connection:
        rows = connection.execute("SELECT name, value FROM marks WHERE name GLOB ?", [pattern])
        return {name: Shift(*map(int, value.split())) for name, value in rows}


def _shifted(
    rows: Iterable[Sequence[Any]], shift: Shift, channels: dict[int, str]
) -> Iterator[Sequence[Any]]:
    """It fills `channels` by holder, since the old file's table of holders may be lost."""
    for seq, channel, holder, priority, *rest in rows:
        if holder <= READY:
            yield seq + shift.rows, channel, holder, priority, *rest
        else:
            new_holder = holder + shift.holders
            is_garbled = channels.setdefault(new_holder, channel) != channel
            yield seq + shift.rows, channel, READY if is_garbled else new_holder, 0, *rest


def _sequence(connection: sqlite3.Connection, table: str) -> int:
    """The highest number that the table has used."""
    query = "SELECT ifnull(max(seq), 0) FROM sqlite_sequence WHERE name = ?"
    return int(connection.execute(query, [table]).fetchone()[0])


def _leave_spare_numbers(connection: sqlite3.Connection, table: str, in_use: int) -> None:
    highest = max(_sequence(connection, table), in_use) + _SPARE_NUMBERS
    connection.execute("DELETE FROM sqlite_sequence WHERE name = ?", [table])
    connection.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", [table, highest])
