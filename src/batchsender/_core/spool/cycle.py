"""The I/O of one cycle of the writer: write, read, and then maintain the file."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from ..engine.channel import Channel
from ..engine.completion import Wake
from ..errors import DiskFull, SpoolError
from ..handler import describe
from ..log_throttle import INTERVAL_SECONDS, log_safely
from ..message import Message
from ..runtime.state import State
from .admission import SpoolAdmission
from .backlog import Segment
from .binding import SpoolBinding, SpooledMessage, unwritten_among
from .faults import NeedsRepair
from .pager import PageRequest
from .pending_changes import PendingChanges
from .repair import Repair
from .shrinking import IdleShrinker
from .store import Store

#: The time between searches for a dead sender's messages.
MAINTENANCE_SECONDS = 1.0
#: The time that one cycle may spend on reading. It is short because commits wait meanwhile.
READ_SECONDS = 0.015
MOST_CHANNELS_IN_A_WARNING = 10
#: Files are deleted one by one, so one may go just after a repair has made it.
REPAIRS_IN_A_CYCLE = 3
#: Counting the given-up messages takes at most this share of the writer's time.
COUNTING_SHARE = 0.02


@dataclass(frozen=True, slots=True)
class CyclePlan:
    """What a cycle is to do, besides writing the pending changes."""

    takes_over: bool
    #: It gives back what a start that failed has taken.
    releases: bool
    closes: bool
    #: The callers to wake when it ends.
    waiters: list[Wake]
    reads: list[PageRequest]
    #: The channels that asked for a read and get none in this cycle.
    passed_over: list[Channel]


@dataclass(slots=True)
class CycleResult:
    #: One for each of the plan's reads, in order, until time ran out or a read failed.
    pages: list[list[SpooledMessage]] = field(default_factory=list)
    adopted: list[Segment] = field(default_factory=list)
    #: None if the file was not measured.
    file_bytes: int | None = None
    #: The first thing that went wrong.
    error: SpoolError | None = None
    #: None if they were not counted.
    given_up_count: int | None = None
    #: The sender has closed, and the file with its rows is gone.
    rows_are_lost: bool = False
    #: The sender has closed, and these messages that it gave up have no row.
    given_up_unwritten: list[Message] = field(default_factory=list)


class CycleRunner:
    """Owns the store and the pending changes. It runs on the writer thread, without the lock.

    So it changes nothing of the sender's, and reads only values that may safely be out of date.
    """

    def __init__(
        self,
        path: str,
        state: State,
        admission: SpoolAdmission,
        is_sending: Callable[[], bool],
        logger: logging.Logger,
    ) -> None:
        self.store = Store(path)
        self.changes = PendingChanges(self.store)
        self.repair = Repair(self.store, self.changes, state, admission, self._log)
        self._registry = state.registry
        self._admission = admission
        self._is_sending = is_sending
        self._logger = logger
        self._maintenance_at = 0.0
        self._count_given_up_at = 0.0
        self._shrinker = IdleShrinker()
        self._channels_without_a_handler: set[str] = set()
        self._quiet_until = 0.0
        self._has_logged_an_error = False

    def run(self, plan: CyclePlan) -> CycleResult:
        self.changes.sort_out_the_removed()
        result = CycleResult() if self.repair.fault else self._run_steps(plan)
        for _ in range(REPAIRS_IN_A_CYCLE):
            if self.repair.fault:
                result = self._repair_and_run_again(plan, result)
        if plan.closes:
            self._close(result)
        if not self.store.is_owner:
            self.store.database.close()
            self.store.database.inodes = {}
            self.repair.fault = None  # It has nothing in that file, so the next use looks afresh.
        self._log_error_or_recovery(result.error)
        return result

    def _run_steps(self, plan: CyclePlan) -> CycleResult:
        """Each step runs even if an earlier one failed, so a full disk can still be drained."""
        result = CycleResult()
        for step in (self._check, self._write, self._read, self._maintain):
            try:
                step(plan, result)
            except NeedsRepair as fault:
                self.repair.fault = fault
                result.error = fault
                break
            except Exception as error:  # Whatever it is, callers must hear of it and stop waiting.
                result.error = result.error or _as_spool_error(error)
        return result

    def _repair_and_run_again(self, plan: CyclePlan, first_try: CycleResult) -> CycleResult:
        """What the first try has read is dropped, since it has the old file's numbers."""
        self.store.measure_again(first_try.adopted)
        try:
            self.repair.run()
        except Exception as error:
            result = CycleResult(error=_as_spool_error(error))
            with suppress(SpoolError):  # The old file may still be readable.
                self._read(plan, result)
            return result
        self._maintenance_at = 0.0
        return self._run_steps(replace(plan, reads=[]))

    def _check(self, plan: CyclePlan, result: CycleResult) -> None:
        if plan.closes or plan.takes_over or time.monotonic() >= self._maintenance_at:
            self.store.check_files()
        if plan.closes and self.store.is_owner and self._admission.left_behind.total():
            self.store.database.check_integrity()  # Memory can still replace a damaged row.

    def _write(self, plan: CyclePlan, result: CycleResult) -> None:
        if plan.releases:
            self.store.release_adopted()
        write = partial(self.changes.write, everything=bool(plan.closes or plan.waiters))
        try:
            write()
        except DiskFull:  # It may be only the write-ahead log that has no room.
            if not (self.store.is_owner and self.store.database.checkpoint()):
                raise
            write()
        # While messages are refused there may be nothing to write that would show a recovery.
        if self._admission.journal.error and self.store.is_owner and not plan.closes:
            self.store.probe()

    def _read(self, plan: CyclePlan, result: CycleResult) -> None:
        deadline = time.monotonic() + READ_SECONDS
        for channel, segment, most_rows, most_bytes in plan.reads:
            if time.monotonic() > deadline and result.pages:
                break
            binding = cast(SpoolBinding, channel.binding)
            skip = self.changes.undeleted
            try:
                rows = self.store.read(segment, most_rows, most_bytes, skip, deadline)
                page = binding.restore(
                    rows, channel.name, segment.holder, segment.adopted_at, most_bytes
                )
            except TypeError:
                raise self.store.database.damaged("a row has a value of the wrong type") from None
            result.pages.append(page)

    def _maintain(self, plan: CyclePlan, result: CycleResult) -> None:
        """Take over from dead senders, measure the file, and shrink it once it is idle."""
        is_due = time.monotonic() >= self._maintenance_at
        if plan.takes_over or (is_due and self._is_sending() and not self._admission.is_closed):
            # A start does not wait, since what was left must go before what is new.
            result.adopted, without_a_handler = self.store.take_over(
                self._has_a_handler, with_grace=not plan.takes_over
            )
            self._log_missing_handlers(without_a_handler)
        if not self.store.is_owner or plan.closes:
            return
        if is_due or plan.takes_over or self._admission.needs_exact_file_size:
            result.file_bytes = self.store.database.size()
            self._count_given_up(result)
        if is_due:
            self._maintenance_at = time.monotonic() + MAINTENANCE_SECONDS
            self._shrinker.look(self.store.database)

    def _count_given_up(self, result: CycleResult) -> None:
        began_at = time.monotonic()
        is_filling_up = self._admission.is_filling_up(result.file_bytes or 0)
        if is_filling_up and began_at >= self._count_given_up_at:
            result.given_up_count = self.store.count_given_up()
            self._count_given_up_at = began_at + (time.monotonic() - began_at) / COUNTING_SHARE

    def _close(self, result: CycleResult) -> None:
        if self.repair.fault:
            result.rows_are_lost = self.repair.give_up()
        result.given_up_unwritten = unwritten_among([each[0] for each in self.changes.given_up])
        self._log_what_the_close_missed()
        self.changes.discard()
        self.store.resign()

    def _has_a_handler(self, channel: str) -> bool:
        bindings = self._registry.bindings
        return channel in bindings or None in bindings

    # Logging.

    def _log_missing_handlers(self, channels: set[str]) -> None:
        new = sorted(channels - self._channels_without_a_handler)
        for name in new[:MOST_CHANNELS_IN_A_WARNING]:
            self._log(logging.WARNING, f"channel {name!r}: its spooled messages need a handler")
        self._channels_without_a_handler = channels

    def _log_error_or_recovery(self, error: SpoolError | None) -> None:
        if error and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + INTERVAL_SECONDS
            self._has_logged_an_error = True
            self._log(logging.ERROR, f"the spool takes no messages: {error}")
        elif self._has_logged_an_error and not error and self.store.is_owner:
            self._has_logged_an_error = False
            self._log(logging.WARNING, "the spool takes messages again")

    def _log_what_the_close_missed(self) -> None:
        if count := len(self.changes.accepted):
            self._log(logging.ERROR, f"{count} message(s) could not be written to the spool")
        if count := len(self.changes.undeleted):
            self._log(logging.WARNING, f"{count} message(s) could not be deleted, so will be sent")

    def _log(self, level: int, text: str) -> None:
        log_safely(self._logger, level, "%s", text)


def _as_spool_error(error: Exception) -> SpoolError:
    return error if isinstance(error, SpoolError) else SpoolError(describe(error))
