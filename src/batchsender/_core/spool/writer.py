"""The thread that keeps the file up to date, whatever the event loop is busy with."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import cast

from ..engine.channel import Channel
from ..engine.completion import Wake
from ..errors import SpoolError
from ..forks import renew_after_fork
from ..handler import describe
from ..log_throttle import INTERVAL, log_safely
from ..runtime.state import State
from .admission import MOST_ROWS_A_PAGE, SpoolAdmission
from .backlog import Backlog, Segment
from .binding import SpoolBinding, SpooledMessage
from .database import BUSY_SECONDS
from .store import Store
from .updates import Updates

GATHER_SECONDS = 0.005  # between commits that nobody waits for
CHORE_SECONDS = 1.0  # between looks for a dead sender's messages
READ_SECONDS = 0.015  # in one round, since commits wait meanwhile
RETRY_SECONDS = 0.25


class Round:
    """What one pass of the writer is asked to do, and what came of it."""

    def __init__(self, takes_over: bool, closes: bool, waiters: list[Wake]) -> None:
        self.takes_over, self.closes, self.waiters = takes_over, closes, waiters
        self.wanted: list[tuple[Channel, Segment, int, int]] = []
        self.pages: list[tuple[Channel, Segment, list[SpooledMessage]]] = []
        self.unfed: list[Channel] = []
        self.adopted: list[Segment] = []
        self.file_bytes: int | None = None
        self.trouble: SpoolError | None = None


class Writer:
    """It meets the rest of the sender under the lock, before and after each round of work."""

    def __init__(
        self, path: str, state: State, admission: SpoolAdmission, logger: logging.Logger
    ) -> None:
        self._state, self._admission, self._journal = state, admission, admission.journal
        self._logger = logger
        self._store = Store(path)
        self._updates = Updates(self._store)
        self._bell: SimpleQueue[bool] = SimpleQueue()  # unlike an Event, safe in a signal handler
        self._urgency: bool | None = None  # of the last ring since the round began
        self._waiters: list[Wake] = []
        self._is_alive = self._must_take_over = self._must_close = False
        self._began_at = self._chores_at = self._quiet_until = 0.0
        self._has_complained = False
        self._has_written = False  # since the last chores
        self._unsendable: set[str] = set()
        self.is_sending = False
        self.request_step: Callable[[], object] = lambda: None
        renew_after_fork(self._after_fork)

    @property
    def unwritten_count(self) -> int:
        return len(self._journal.accepted) + len(self._updates.accepted)

    # Under the lock.

    def ring(self, is_urgent: bool) -> None:
        if self._urgency is None or is_urgent > self._urgency:
            self._state.lock.wake_later(lambda: self._bell.put(is_urgent))
            self._urgency = is_urgent
        if not self._is_alive:
            self._state.lock.wake_later(self._start)
            self._is_alive = True

    def take_over(self) -> None:
        self._must_take_over = self.is_sending = True
        self._admission.is_flowing = False
        self.ring(True)

    def close(self) -> None:
        self._must_take_over = self.is_sending = self._admission.is_flowing = False
        if self._is_alive:
            self._must_close = True
            self.ring(True)

    def call_when_done(self, wake: Wake) -> None:
        """Once all that was asked before is done, or has failed."""
        if self._is_alive:
            self._waiters.append(wake)
            self.ring(True)
        else:
            self._state.lock.wake_later(wake)

    def _begin(self) -> Round:
        admission = self._admission
        admission.drain_all(self._state.clock())
        self._updates.take_from(self._journal)
        this = Round(self._must_take_over, self._must_close, self._waiters)
        self._must_take_over = self._must_close = False
        self._waiters, self._urgency = [], None
        needs_read, admission.needs_read, promised = admission.needs_read, {}, 0
        for channel in needs_read:
            room, room_bytes = admission.room_in_memory(channel, promised)
            segments = Backlog.of(channel).segments
            if segments and room > 0 and room_bytes > 0 and not self._state.completions.is_swamped:
                this.wanted.append((channel, segments[0], min(room, MOST_ROWS_A_PAGE), room_bytes))
                promised += min(room_bytes, segments[0].bytes)
            else:
                this.unfed.append(channel)
        return this

    def _end(self, this: Round) -> bool:
        """Return whether the thread goes on."""
        state, admission, journal = self._state, self._admission, self._journal
        now = state.clock()
        journal.trouble, written_bytes = this.trouble, self._updates.take_written_bytes()
        journal.unwritten_bytes -= written_bytes
        journal.file_bytes = this.file_bytes or journal.file_bytes + written_bytes
        if this.trouble:
            admission.drain_all(now)
        for wake in [*self._updates.take_answered_puts(failed=bool(this.trouble)), *this.waiters]:
            state.lock.wake_later(wake)
        if this.closes:
            admission.hand_back_the_unwritten(str(this.trouble))
        if not self._must_close:
            self._feed(this, now)
        for channel in list(admission.needs_eviction):
            admission.evict(channel, self._store.holders.get(channel.name))
        state.put_waiters.serve(now)
        if self._updates.accepted and not this.trouble:
            self.ring(True)
        if self._urgency is None and not (self.is_sending or self._store.is_owner or self._updates):
            self._is_alive = False
        return self._is_alive

    def _feed(self, this: Round, now: float) -> None:
        admission = self._admission
        if this.adopted or (this.takes_over and not this.trouble):
            admission.adopt(this.adopted, now)
        # First, so that those which this round had no time for come first in the next.
        for channel in [*(wanted[0] for wanted in this.wanted[len(this.pages) :]), *this.unfed]:
            admission.advance(channel)
        for channel, segment, page in this.pages:
            admission.load(channel, segment, page, now)
        if self.is_sending and not (admission.is_flowing or self._must_take_over):
            admission.is_flowing = True
            for channel in list(self._state.registry.busy):
                admission.advance(channel)

    # On the thread.

    def _start(self) -> None:
        try:
            threading.Thread(target=self._run, name="batchsender spool", daemon=True).start()
        except RuntimeError as error:  # the interpreter is exiting, or out of threads
            self._is_alive = False
            self._journal.trouble = SpoolError(f"the spool's thread did not start: {error}")
            for wake in [*self._waiters, *(request.wake for request in self._journal.requests)]:
                wake()

    def _run(self) -> None:
        lock = self._state.lock

        def at_exit() -> None:
            done: SimpleQueue[None] = SimpleQueue()
            lock.run(self.call_when_done, lambda: done.put(None))
            with suppress(Empty):
                done.get(timeout=2 * BUSY_SECONDS)

        self._at_exit = atexit.register(at_exit)
        goes_on = True
        while goes_on:
            self._wait_for_work()
            this = lock.run(self._begin)
            self._attempt(this, self._write)
            self._attempt(this, self._read)
            self._attempt(this, self._do_chores)
            if not self._store.is_owner:
                self._store.database.close()
            self._log_any_change(this.trouble)
            goes_on = lock.run(self._end, this)
            self.request_step()
        atexit.unregister(at_exit)

    def _after_fork(self) -> None:
        if at_exit := getattr(self, "_at_exit", None):
            atexit.unregister(at_exit)

    def _wait_for_work(self) -> None:
        with suppress(Empty):
            if self._journal.trouble and not self._waiters:
                time.sleep(READ_SECONDS if self._admission.needs_read else RETRY_SECONDS)
            elif not self._bell.get(timeout=CHORE_SECONDS):
                self._bell.get(timeout=max(0.0, self._began_at + GATHER_SECONDS - time.monotonic()))
            while True:
                self._bell.get_nowait()
        self._began_at = time.monotonic()

    def _attempt(self, this: Round, work: Callable[[Round], None]) -> None:
        try:
            work(this)
        except Exception as error:  # whatever it is, callers must hear of it, and not wait
            known = error if isinstance(error, SpoolError) else SpoolError(describe(error))
            this.trouble = this.trouble or known

    def _write(self, this: Round) -> None:
        self._has_written |= bool(self._updates)
        try:
            self._updates.write(everything=bool(this.closes or this.waiters))
            if self._journal.trouble and self._store.is_owner and not this.closes:
                self._store.probe()
        finally:
            if this.closes:
                self._log_what_a_close_misses()
                self._updates.forget()
                self._store.resign()

    def _read(self, this: Round) -> None:
        until = time.monotonic() + READ_SECONDS
        for channel, segment, room, room_bytes in this.wanted:
            if time.monotonic() > until and this.pages:
                break
            rows = self._store.read(segment, room, room_bytes, self._updates.undeleted, until)
            page = cast(SpoolBinding, channel.binding).restore(
                rows, channel.name, segment.adopted_at
            )
            this.pages.append((channel, segment, page))

    def _do_chores(self, this: Round) -> None:
        are_due = time.monotonic() >= self._chores_at
        if this.takes_over or (are_due and self.is_sending and not self._admission.is_closed):
            bindings = self._state.registry.bindings
            this.adopted, others = self._store.take_over(
                lambda n: n in bindings or None in bindings
            )
            for name in sorted(others - self._unsendable)[:10]:
                self._log(logging.WARNING, f"channel {name!r}: its spooled messages need a handler")
            self._unsendable = others
        if not self._store.is_owner:
            return
        # While the file is small, an estimate of its size will do, and keeps the round short.
        if are_due or this.takes_over or self._admission.is_short_of_room:
            this.file_bytes = self._store.database.size()
        if are_due:
            self._chores_at = time.monotonic() + CHORE_SECONDS
            if not self._has_written:
                with suppress(SpoolError):  # it needs room on the disk, and nothing needs it
                    self._store.database.shrink()
            self._has_written = False

    def _log_any_change(self, trouble: SpoolError | None) -> None:
        if trouble and time.monotonic() >= self._quiet_until:
            self._quiet_until, self._has_complained = time.monotonic() + INTERVAL, True
            self._log(logging.ERROR, f"the spool takes no messages: {trouble}")
        elif self._has_complained and not trouble and self._store.is_owner:
            self._has_complained = False
            self._log(logging.WARNING, "the spool takes messages again")

    def _log_what_a_close_misses(self) -> None:
        if count := len(self._updates.accepted):
            self._log(logging.ERROR, f"{count} message(s) could not be written to the spool")
        if count := len(self._updates.undeleted):
            self._log(logging.WARNING, f"{count} message(s) could not be deleted, so will be sent")

    def _log(self, level: int, text: str) -> None:
        log_safely(self._logger, level, "%s", text)
