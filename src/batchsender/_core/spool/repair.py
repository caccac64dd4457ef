"""Puts a running sender back on a good file, after damage or the loss of one of its files."""

import logging
import os
import time
from collections.abc import Callable

from ..runtime.state import State
from .admission import SpoolAdmission
from .binding import SpooledMessage
from .database import Database
from .faults import Damaged, NeedsRepair
from .pending_changes import PendingChanges
from .salvage import Salvage, Shift, can_be_salvaged_later
from .store import Store

#: A pause before a new file is made, so that whoever is deleting the old ones can finish.
SETTLE_SECONDS = 0.05


class Repair:
    """Owns the fault that waits for a repair. It runs on the writer thread.

    A repair has three steps. Only the first two can fail, and then all are tried again.

    1. `Salvage` copies the old file to the new, unless only the lock file was lost.
    2. The sender takes its holders back, and writes each message in memory that has no row.
    3. The messages and segments in memory get their new numbers.
    """

    def __init__(
        self,
        store: Store,
        changes: PendingChanges,
        state: State,
        admission: SpoolAdmission,
        log: Callable[[int, str], None],
    ) -> None:
        self._store = store
        self._changes = changes
        self._state = state
        self._admission = admission
        self._log = log
        #: While it is set, nothing is written and no message is evicted from memory.
        self.fault: NeedsRepair | None = None

    def run(self) -> None:
        messages = self._written_in_memory()
        old = self._store.database
        if isinstance(self.fault, Damaged) or not old.is_in_place():
            shift, holders = self._move_to_a_new_file(old, messages)
        else:
            shift = Shift(0, 0)
            holders = self._store.rejoin(old, shift, messages, self._changes.undeleted)
            self._log(logging.WARNING, "the sender's lock file was deleted, and it has a new one")
        self.fault = None
        self._changes.renumber(messages, shift.rows, holders)
        self._state.lock.run(self._admission.renumber, shift.rows, holders, self._state.clock())

    def _move_to_a_new_file(
        self, old: Database, messages: list[SpooledMessage]
    ) -> tuple[Shift, dict[int, int]]:
        time.sleep(SETTLE_SECONDS)
        store = self._store
        new = old.successor()
        highest = Shift(store.highest_row, max(store.held, default=0)) if store.is_owner else None
        damaged_inode = self.fault.inode if isinstance(self.fault, Damaged) else None
        try:
            with new.explained():
                os.makedirs(os.path.dirname(old.path), mode=0o700, exist_ok=True)
            with new.alone():
                shift = Salvage(old, new, highest, self._log).run(damaged_inode) or Shift(0, 0)
                holders = store.rejoin(new, shift, messages, self._changes.undeleted)
        except BaseException:
            new.close()
            raise
        old.close()
        return shift, holders

    def give_up(self) -> bool:
        """For a close that could not repair. Return whether the rows on disk are lost.

        The messages in memory count as unwritten again, so that the close hands them back.
        """
        self._changes.renumber(self._written_in_memory(), 0, {})
        self.fault = None
        return not can_be_salvaged_later(self._store.database)

    def _written_in_memory(self) -> list[SpooledMessage]:
        """Oldest first. Some have ended, and wait only for the change to their rows."""
        messages = self._state.lock.run(self._admission.messages_in_memory)
        written = {each for each in messages + self._changes.ended() if each._row > 0}
        return sorted(written, key=lambda message: (message._holder, message._row))
