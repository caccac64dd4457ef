"""The I/O of one cycle of the writer: write, read, and then maintain the file."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

from ..engine.channel import Channel
from ..engine.completion import Wake
from ..engine.registry import ChannelRegistry
from ..errors import SpoolError
from ..handler import describe
from ..log_throttle import INTERVAL_SECONDS, log_safely
from .admission import SpoolAdmission
from .backlog import Segment
from .binding import SpoolBinding, SpooledMessage
from .pager import PageRequest
from .pending_changes import PendingChanges
from .store import Store

#: The time between searches for a dead sender's messages.
MAINTENANCE_SECONDS = 1.0
#: The time that one cycle may spend on reading. It is short because commits wait meanwhile.
READ_SECONDS = 0.015
MOST_CHANNELS_IN_A_WARNING = 10


@dataclass(frozen=True, slots=True)
class CyclePlan:
    """What a cycle is to do, besides writing the pending changes."""

    takes_over: bool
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


class CycleRunner:
    """Owns the store and the pending changes. It runs on the writer thread, without the lock.

    So it changes nothing of the sender's, and reads only values that may safely be out of date.
    """

    def __init__(
        self,
        path: str,
        registry: ChannelRegistry,
        admission: SpoolAdmission,
        is_sending: Callable[[], bool],
        logger: logging.Logger,
    ) -> None:
        self.store = Store(path)
        self.changes = PendingChanges(self.store)
        self._registry = registry
        self._admission = admission
        self._is_sending = is_sending
        self._logger = logger
        self._maintenance_at = 0.0
        self._wrote_since_maintenance = False
        self._channels_without_a_handler: set[str] = set()
        self._quiet_until = 0.0
        self._has_logged_an_error = False

    def run(self, plan: CyclePlan) -> CycleResult:
        """Each step runs even if an earlier one failed, so a full disk can still be drained."""
        result = CycleResult()
        for step in (self._write, self._read, self._maintain):
            try:
                step(plan, result)
            except Exception as error:  # Whatever it is, callers must hear of it and stop waiting.
                known = error if isinstance(error, SpoolError) else SpoolError(describe(error))
                result.error = result.error or known
        if not self.store.is_owner:
            self.store.database.close()
        self._log_error_or_recovery(result.error)
        return result

    def _write(self, plan: CyclePlan, result: CycleResult) -> None:
        self._wrote_since_maintenance |= bool(self.changes)
        try:
            self.changes.write(everything=bool(plan.closes or plan.waiters))
            # While messages are refused there may be nothing to write that would show a recovery.
            if self._admission.journal.error and self.store.is_owner and not plan.closes:
                self.store.probe()
        finally:
            if plan.closes:
                self._log_what_the_close_missed()
                self.changes.discard()
                self.store.resign()

    def _read(self, plan: CyclePlan, result: CycleResult) -> None:
        deadline = time.monotonic() + READ_SECONDS
        for channel, segment, most_rows, most_bytes in plan.reads:
            if time.monotonic() > deadline and result.pages:
                break
            rows = self.store.read(segment, most_rows, most_bytes, self.changes.undeleted, deadline)
            binding = cast(SpoolBinding, channel.binding)
            result.pages.append(binding.restore(rows, channel.name, segment.adopted_at))

    def _maintain(self, plan: CyclePlan, result: CycleResult) -> None:
        """Take over from dead senders, measure the file, and shrink it while it is idle."""
        is_due = time.monotonic() >= self._maintenance_at
        if plan.takes_over or (is_due and self._is_sending() and not self._admission.is_closed):
            result.adopted, without_a_handler = self.store.take_over(self._has_a_handler)
            self._log_missing_handlers(without_a_handler)
        if not self.store.is_owner:
            return
        if is_due or plan.takes_over or self._admission.needs_exact_file_size:
            result.file_bytes = self.store.database.size()
        if is_due:
            self._maintenance_at = time.monotonic() + MAINTENANCE_SECONDS
            if not self._wrote_since_maintenance:
                with suppress(SpoolError):  # Shrinking fails on a full disk, and is optional.
                    self.store.database.shrink()
            self._wrote_since_maintenance = False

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
