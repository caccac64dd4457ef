"""The thread that keeps the file up to date, whatever the event loop is busy with."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from .. import log_throttle
from ..engine.completion import Wake
from ..errors import SpoolError
from ..forks import renew_after_fork
from ..runtime.state import State
from .admission import SpoolAdmission
from .cycle import MAINTENANCE_SECONDS, READ_SECONDS, CyclePlan, CycleResult, CycleRunner
from .database import BUSY_SECONDS
from .put_waiters import SpoolPutWaiters

#: The time between commits that nobody waits for. Changes gather meanwhile.
GATHER_SECONDS = 0.005
#: The pause after a cycle that failed.
RETRY_SECONDS = 0.25


class Writer:
    """Owns the writer thread, and what its next cycle has been asked to do.

    The thread starts when it is first woken. It ends when nothing is left to write, the sender is
    not sending, and the sender owns no rows. It takes the sender's lock twice in each cycle: to
    plan it, and to apply its result.
    """

    def __init__(
        self,
        path: str,
        state: State,
        admission: SpoolAdmission,
        put_waiters: SpoolPutWaiters,
        after_each_cycle: Callable[[], None],
        logger: logging.Logger,
    ) -> None:
        self._state = state
        self._admission = admission
        self._journal = admission.journal
        self._pager = admission.pager
        self._put_waiters = put_waiters
        self._after_each_cycle = after_each_cycle
        self._runner = CycleRunner(path, state, admission, lambda: self.is_sending, logger)
        self._logger = logger
        self._store = self._runner.store
        self._changes = self._runner.changes
        #: From a takeover until the close. Only then does it look for other senders' messages.
        self.is_sending = False
        #: From the end of a start until the close. Only then are rows read back.
        self.is_running = False
        self._is_alive = False
        self._is_taking_over = False
        self._must_release = False
        self._must_take_over = False
        self._must_close = False
        self._waiters: list[Wake] = []
        #: Each item says whether it is urgent. Unlike an Event, this is safe in a signal handler.
        self._wakeups: SimpleQueue[bool] = SimpleQueue()
        #: Whether any wakeup since the latest plan was urgent, or None if there has been none.
        self._urgency: bool | None = None
        self._cycle_began_at = 0.0
        self._exit_hook: Callable[[], None] | None = None
        renew_after_fork(self._after_fork)

    @property
    def unwritten_count(self) -> int:
        return len(self._journal.accepted) + len(self._changes.accepted)

    def _after_fork(self) -> None:
        if self._exit_hook is not None:  # It would wait for a thread that the child does not have.
            atexit.unregister(self._exit_hook)

    # Requests from any thread. The caller holds the lock.

    def wake(self, *, is_urgent: bool) -> None:
        """Ask for a cycle: at once if someone waits for it, and otherwise after GATHER_SECONDS."""
        if self._urgency is None or (is_urgent and not self._urgency):
            self._state.lock.wake_later(lambda: self._wakeups.put(is_urgent))
            self._urgency = is_urgent
        if not self._is_alive:
            self._state.lock.wake_later(self._start_thread)
            self._is_alive = True

    def take_over(self) -> None:
        """Adopt the rows that no live sender holds. New messages wait, so that these go first."""
        self._pager.pause()
        self._must_take_over = True
        self._is_taking_over = True
        self.is_sending = True
        self.wake(is_urgent=True)

    def run(self) -> None:
        """For the end of a start."""
        self.is_running = True
        if not self.is_sending:
            self.take_over()
        self._resume_paging()

    def release(self) -> None:
        """For a start that failed. What it took over is left to other senders."""
        self._must_take_over = False
        self.is_sending = False
        if self._is_alive:
            self._must_release = True
            self.wake(is_urgent=True)

    def give_up_the_unwritten(self, why: str, rows_are_lost: bool = False) -> None:
        lines = self._admission.give_up_the_unwritten(why, rows_are_lost)
        self._state.lock.wake_later(partial(log_throttle.write, self._logger, lines))

    def _resume_paging(self) -> None:
        if self.is_running and self._pager.is_paused and not self._is_taking_over:
            self._pager.resume(list(self._state.registry.busy))

    def close(self) -> None:
        """Write what is left, and then leave this sender's rows to whoever comes next."""
        self._pager.pause()
        self._must_take_over = False
        self.is_sending = False
        self.is_running = False
        if self._is_alive:
            self._must_close = True
            self.wake(is_urgent=True)

    def call_when_done(self, wake: Wake) -> None:
        """Call `wake` once all that was asked before is done, or has failed."""
        if self._is_alive:
            self._waiters.append(wake)
            self.wake(is_urgent=True)
        else:
            self._state.lock.wake_later(wake)

    # The thread's life, without the lock.

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._run, name="batchsender spool", daemon=True).start()
        except RuntimeError as error:  # The interpreter is exiting, or is out of threads.
            failure = SpoolError(f"the spool's thread did not start: {error}")
            self._state.lock.run_when_safe(partial(self._fail_to_start, failure))

    def _fail_to_start(self, error: SpoolError) -> None:
        """Under the lock. Whoever waits for the thread hears of it at once."""
        self._is_alive = False
        self._journal.record_error(error)
        for request in self._journal.requests:
            self._put_waiters.stop_awaiting_commit(request)
        for wake in self._waiters:
            self._state.lock.wake_later(wake)

    def _run(self) -> None:
        lock = self._state.lock

        def finish_writing() -> None:
            """An exit does not wait for a daemon thread, so this hook does."""
            done: SimpleQueue[None] = SimpleQueue()
            lock.run(self.call_when_done, lambda: done.put(None))
            with suppress(Empty):
                done.get(timeout=2 * BUSY_SECONDS)

        self._exit_hook = atexit.register(finish_writing)
        goes_on = True
        while goes_on:
            self._wait_for_work()
            plan = lock.run(self._plan_cycle)
            result = self._runner.run(plan)
            goes_on = lock.run(self._end_cycle, plan, result)
            self._after_each_cycle()
        atexit.unregister(finish_writing)

    def _wait_for_work(self) -> None:
        with suppress(Empty):
            if self._journal.error and not self._waiters:
                time.sleep(READ_SECONDS if self._pager.needs_read else RETRY_SECONDS)
            else:
                is_urgent = self._wakeups.get(timeout=MAINTENANCE_SECONDS)
                if not is_urgent:  # Let changes gather, unless an urgent wakeup follows.
                    remaining = self._cycle_began_at + GATHER_SECONDS - time.monotonic()
                    self._wakeups.get(timeout=max(0.0, remaining))
            while True:  # One cycle answers every wakeup so far.
                self._wakeups.get_nowait()
        self._cycle_began_at = time.monotonic()

    # The two ends of a cycle, on the thread and under the lock.

    def _plan_cycle(self) -> CyclePlan:
        self._admission.drain_all(self._state.clock())
        self._journal.move_to(self._changes)
        releases = self._must_release and not self.is_sending
        if releases:
            self._admission.disown_adopted(self._state.clock())
        reads, passed_over = self._pager.plan_reads()
        plan = CyclePlan(
            self._must_take_over, releases, self._must_close, self._waiters, reads, passed_over
        )
        self._must_release = False
        self._must_take_over = False
        self._must_close = False
        self._waiters = []
        self._urgency = None
        return plan

    def _end_cycle(self, plan: CyclePlan, result: CycleResult) -> bool:
        """Return whether the thread goes on."""
        now = self._state.clock()
        if result.error or not plan.releases:  # Letting go of a file does not show that it works.
            self._journal.record_error(result.error)
        self._journal.record_written(self._changes.take_written_bytes(), result.file_bytes)
        if result.given_up_count is not None:
            self._journal.given_up_count = result.given_up_count
        if result.error:
            self._admission.drain_all(now)  # An open reservation would go on accepting messages.
        for request in self._changes.take_answered_requests(failed=bool(result.error)):
            self._put_waiters.stop_awaiting_commit(request)
        if plan.closes:
            self._admission.hand_back_given_up(result.given_up_unwritten)
            self.give_up_the_unwritten(str(result.error), result.rows_are_lost)
        for wake in plan.waiters:
            self._state.lock.wake_later(wake)
        if not self._must_close:
            self._fill_buffers(plan, result, now)
        holders = {} if self._runner.repair.fault else self._store.holders
        for channel in list(self._pager.needs_eviction):
            self._admission.evict(channel, holders.get(channel.name))
        self._put_waiters.serve(now)
        if self._changes.accepted and not result.error:
            self.wake(is_urgent=True)
        if self._urgency is None and not (self.is_sending or self._store.is_owner or self._changes):
            self._is_alive = False
        return self._is_alive

    def _fill_buffers(self, plan: CyclePlan, result: CycleResult, now: float) -> None:
        if result.adopted or (plan.takes_over and not result.error):
            self._admission.adopt(result.adopted, now)
        # The channels that got no page ask again first, so that they lead in the next cycle.
        unread = [request.channel for request in plan.reads[len(result.pages) :]]
        for channel in unread + plan.passed_over:
            self._pager.advance(channel)
        for request, page in zip(plan.reads, result.pages, strict=False):
            self._admission.load(request.channel, request.segment, page, now)
        self._is_taking_over = self._must_take_over
        self._resume_paging()
