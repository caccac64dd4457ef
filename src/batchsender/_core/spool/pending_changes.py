"""Writes the changes that were taken from the journal, in the spool's write order."""

from ..engine.put_waiters import PutRequest
from ..errors import DiskFull, SpoolError
from ..message import count_within
from ..settings import MIB
from .binding import SKIPPED, UNWRITTEN, SpooledMessage, is_unwritten, size_in_rows
from .faults import NeedsRepair
from .journal import Changes, FailureRecord
from .schema import MOST_ROWS
from .store import Store

#: This keeps each commit short, so that other processes get their turn.
MOST_BYTES_IN_A_COMMIT = 8 * MIB
MOST_ROWS_IN_A_DELETE = 4 * MOST_ROWS


class PendingChanges(Changes):
    """Owns the changes until they are written, and sets each message's `_row`.

    Only the writer thread changes it. A change that fails stays here for the next cycle.
    """

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        #: The rows of removed messages that are still in the file.
        self.undeleted: set[int] = set()
        self._written_bytes = 0

    def __bool__(self) -> bool:
        return super().__bool__() or bool(self.undeleted)

    def write(self, *, everything: bool) -> None:
        """Call `sort_out_the_removed` first. Without `everything`, it makes only one insert."""
        try:
            self._delete()  # This comes first because it makes room.
        except NeedsRepair:
            raise
        except Exception:
            self._insert()
            raise
        self._insert()
        while everything and self.accepted:
            self._insert()
        self._record_failures(self.given_up, given_up=True)
        self._record_failures(self.left_behind, given_up=False)
        if replacing := [each for each in self.resubmitted if each._row != UNWRITTEN]:
            self._store.delete_replaced(replacing)
            self.resubmitted = [each for each in self.resubmitted if each._row == UNWRITTEN]

    def sort_out_the_removed(self) -> None:
        """A removed message that has a row is to be deleted. One that has none is skipped."""
        rows = [message._row for message in self.removed]
        if UNWRITTEN in rows:
            skipped = [message for message in self.removed if message._row == UNWRITTEN]
            for message in skipped:
                message._row = SKIPPED
            self.accepted = [each for each in self.accepted if each._row == UNWRITTEN]
            self._count_as_written(skipped)
        self.undeleted.update(rows)
        self.undeleted.discard(UNWRITTEN)
        self.removed.clear()

    def _delete(self) -> None:
        remaining = sorted(self.undeleted)
        count = MOST_ROWS_IN_A_DELETE
        disk_was_full = False
        while rows := remaining[:count]:
            try:
                self._store.delete(rows)
            except DiskFull:
                if len(rows) == 1 and disk_was_full:
                    raise
                count = max(1, len(rows) // 4)  # Fewer rows need less room in the write-ahead log.
                disk_was_full = True
            else:
                self.undeleted.difference_update(rows)
                del remaining[:count]
            if disk_was_full:
                self._store.database.checkpoint()

    def _insert(self) -> None:
        if batch := self.accepted[:MOST_ROWS]:
            del batch[count_within(batch, MOST_BYTES_IN_A_COMMIT) :]
            rows = self._store.insert(batch)
            try:
                self._store.database.check_in_place(("", "-wal"))
            except SpoolError:  # The commit does not count, but a repair may have copied it.
                self.undeleted.update(rows)
                raise
            holders = self._store.holders
            for message, row in zip(batch, rows, strict=True):
                message._row = row
                message._holder = holders[message.channel]
            del self.accepted[: len(batch)]
            self._count_as_written(batch)

    def _record_failures(self, records: list[FailureRecord], *, given_up: bool) -> None:
        """The record of a message that has no row yet stays for a later cycle."""
        if written := [record for record in records if record[0]._row > 0]:
            self._store.record_failures(written, given_up=given_up)
        records[:] = [record for record in records if record[0]._row == UNWRITTEN]

    def _count_as_written(self, messages: list[SpooledMessage]) -> None:
        self._written_bytes += size_in_rows(messages)

    def renumber(self, messages: list[SpooledMessage], shift: int, holders: dict[int, int]) -> None:
        """For after a repair. A message whose holder is not in `holders` is written anew."""
        unwritten = []
        for message in messages:
            if message._holder in holders:
                message._row += shift
                message._holder = holders[message._holder]
            else:
                message._row = UNWRITTEN
                unwritten.append(message)
        self.accepted[:0] = unwritten
        self._written_bytes -= size_in_rows(unwritten)
        self.undeleted = set()

    def discard(self) -> None:
        """For a close, which gives up the messages that could not be written."""
        self._count_as_written(self.accepted)
        self.accepted = []
        self.given_up = []
        self.left_behind = []
        self.resubmitted = []
        self.undeleted = set()

    def take_written_bytes(self) -> int:
        """The size that has stopped waiting to be written since the last call."""
        written = self._written_bytes
        self._written_bytes = 0
        return written

    def take_answered_requests(self, *, failed: bool) -> list[PutRequest]:
        """The puts that are committed or, if the cycle `failed`, all of them."""
        answered = []
        waiting = []
        for request in self.requests:
            if failed or not is_unwritten(request.message):
                answered.append(request)
            else:
                waiting.append(request)
        self.requests = waiting
        return answered
