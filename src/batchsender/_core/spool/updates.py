"""The changes that the writer has taken from the journal. Those that fail stay, to be retried."""

from typing import cast

from ..engine.completion import Wake
from ..errors import DiskFull
from ..message import count_within
from ..settings import MIB
from .binding import NEEDLESS, UNWRITTEN, SpooledMessage, size_in_rows
from .database import MOST_ROWS
from .journal import Changes, Note
from .store import Store

MOST_BYTES = 8 * MIB  # in one commit, so that other processes get their turn


class Updates(Changes):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self.undeleted: set[int] = set()
        self._written_bytes = 0

    def __bool__(self) -> bool:
        return super().__bool__() or bool(self.undeleted)

    def write(self, *, everything: bool) -> None:
        self._sort_out_the_gone()
        try:
            self._delete()  # first, since it makes room
        finally:
            self._insert()
        while everything and self.accepted:
            self._insert()
        self._record(self.given_up, given_up=True)
        self._record(self.left_behind, given_up=False)

    def _sort_out_the_gone(self) -> None:
        rows = [message._row for message in self.gone]
        if UNWRITTEN in rows:
            needless = [message for message in self.gone if message._row == UNWRITTEN]
            for message in needless:
                message._row = NEEDLESS
            self.accepted = [each for each in self.accepted if each._row == UNWRITTEN]
            self._count_as_written(needless)
        self.undeleted.update(rows)
        self.undeleted.discard(UNWRITTEN)
        self.gone.clear()

    def _delete(self) -> None:
        rows, count, is_tight = sorted(self.undeleted), 4 * MOST_ROWS, False
        while some := rows[:count]:
            try:
                self._store.delete(some)
            except DiskFull:  # fewer at a time need less room in the log
                if len(some) == 1:
                    raise
                count, is_tight = max(1, len(some) // 4), True
            else:
                self.undeleted.difference_update(some)
                del rows[:count]
            if is_tight:
                self._store.database.shrink()

    def _insert(self) -> None:
        if batch := self.accepted[:MOST_ROWS]:
            del batch[count_within(batch, MOST_BYTES) :]
            self._store.database.check_room_for(size_in_rows(batch))
            self._store.insert(batch)
            del self.accepted[: len(batch)]
            self._count_as_written(batch)

    def _record(self, notes: list[Note], *, given_up: bool) -> None:
        if written := [note for note in notes if note[0]._row > 0]:
            self._store.record(written, given_up=given_up)
        notes[:] = [note for note in notes if note[0]._row == UNWRITTEN]

    def _count_as_written(self, messages: list[SpooledMessage]) -> None:
        self._written_bytes += size_in_rows(messages)

    def forget(self) -> None:
        """At a close, which hands back what could not be written."""
        self._count_as_written(self.accepted)
        self.accepted, self.given_up, self.left_behind, self.undeleted = [], [], [], set()

    def take_written_bytes(self) -> int:
        written, self._written_bytes = self._written_bytes, 0
        return written

    def take_answered_puts(self, *, failed: bool) -> list[Wake]:
        requests, self.requests, answered = self.requests, [], []
        for request in requests:
            if failed or cast(SpooledMessage, request.message)._row != UNWRITTEN:
                request.awaits_commit = False
                answered.append(request.wake)
            else:
                self.requests.append(request)
        return answered
