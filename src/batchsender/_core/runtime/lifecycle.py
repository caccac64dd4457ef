"""Starts and closes a sender's sessions, and lets any thread change its state."""

import logging
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import TypeVar, TypeVarTuple
from weakref import ref

from ..engine.completion import Watch
from ..errors import WouldDeadlock
from ..forks import has_an_unnoticed_fork, keep_inherited, notice_a_fork
from ..log_throttle import log_safely
from ..message import Message
from .exits import at_any_exit, exit_allowances, wrap_os_exit
from .loop import Waiter
from .session import GRACE_SECONDS, Session
from .state import State

Args = TypeVarTuple("Args")
T = TypeVar("T")

#: So many running senders suggest that the program makes one for each request.
MANY_SENDERS = 50


class Lifecycle:
    """Owns a sender's state and its latest session. Every method is safe from any thread."""

    def __init__(self, state: State, logger: logging.Logger) -> None:
        self.state = state
        self.logger = logger
        #: It stays after it has finished. None means that the sender was never started.
        self.session: Session | None = None
        #: The thread of that session's loop.
        self.loop_thread: int | None = None
        self._starts_and_closes_itself = False
        _warn_of_many_senders()
        _lifecycles.add(ref(self, _lifecycles.discard))
        wrap_os_exit()

    def hand_to_a_blocking_sender(self) -> None:
        """That starts the sender on first use, and closes it when the process exits."""
        self._starts_and_closes_itself = True

    def renew_in_a_child(self) -> None:
        keep_inherited((self.state, self.session))
        # A child must not fill a buffer that nothing sends, in the belief that it is running too.
        is_closed = self.session is not None or self.state.admission.is_closed
        if self.session is not None:
            self.session.disown()
        self.state = self.state.for_a_child(is_closed and not self._starts_and_closes_itself)
        self.session = None

    @property
    def has_a_live_session(self) -> bool:
        """Whether it is running or closing."""
        return self.session is not None and not self.session.is_finished

    @property
    def is_running(self) -> bool:
        return self.has_a_live_session and not self.state.admission.is_closed

    # Starting and closing.

    async def start(self, *, for_a_close: bool = False) -> None:
        notice_a_fork()
        if not await self._outlast_a_close():
            await self.state.open(self.request_step, for_a_close=for_a_close)
            if not await self._outlast_a_close():  # Another task may have started it meanwhile.
                self.session = Session(self.state, self.logger)
                self.loop_thread = self.session.loop.thread
                self.session.start()

    async def _outlast_a_close(self) -> bool:
        """Wait for the end of a close that is under way. Return whether the sender is running."""
        self.request_step()  # This finishes a session whose loop has gone.
        while self.session is not None and not self.session.is_finished:
            if not self.state.admission.is_closed:
                return True
            if deadlock := self.why_waiting_cannot_end("start()"):
                raise deadlock
            await self.session.wait_until_finished()
        return False

    async def close(self, timeout: float | None) -> list[Message]:
        """Return what could be neither sent nor handed over."""
        notice_a_fork()
        if self.session is None:  # What was buffered before the start deserves its chance.
            await self.start(for_a_close=True)
        if deadlock := self.why_waiting_cannot_end("aclose()"):
            raise deadlock
        assert self.session is not None
        return await self.session.close(
            self.state.settings.shutdown_timeout if timeout is None else timeout
        )

    def longest_close(self, timeout: float) -> float:
        """How long a close that drains for `timeout` may take in all."""
        later_stages = self.state.most_seconds_to_save + self.state.settings.handler_timeout
        return timeout + later_stages + 4 * GRACE_SECONDS

    def finish_without_the_loop(self) -> None:
        """For when a handler blocks the loop: count and log what is left, on this thread."""
        if self.session is not None:
            self.session.finish()

    # Senders that the program drops without a close.

    def reclaim(self) -> None:
        """Close once all is delivered. The garbage collector calls this, so it never waits."""
        if self._starts_and_closes_itself or sys.is_finalizing() or has_an_unnoticed_fork():
            return
        if self.session is None:
            if not self.state.most_seconds_to_save:  # A spool's writer goes on, and saves them.
                self.log_what_is_lost()
        elif self.is_running:
            loop = self.session.loop
            if not loop.call_soon(lambda: loop.spawn(self._deliver_and_close, shield=False)):
                self.session.finish()

    async def _deliver_and_close(self) -> None:
        await self.deliver_after_a_drop()
        await self.close(None)

    async def deliver_after_a_drop(self) -> None:
        """This has no time limit, since dropping a sender must not make it give messages up."""
        if not await self.flush_for_the_library(self.state.settings.shutdown_timeout):
            text = "a sender that the program has dropped is still trying to send %d message(s)"
            self.logger.warning(text, self.state.total().pending)
            await self.flush_for_the_library(None)

    # Waiting.

    def why_waiting_cannot_end(self, call: str) -> WouldDeadlock | None:
        notice_a_fork()
        if self.session is None:
            return WouldDeadlock(f"{call} needs a running sender; await start() first")
        if self.session.is_current_handler():
            return WouldDeadlock(f"{call} in the sender's own handler would wait for that handler")
        return None

    async def flush_for_the_library(self, timeout: float | None) -> bool:
        """Unlike the program's own `flush`, it leaves any loss for the next of those to report."""
        state, waiter = self.state, Waiter()
        watch = Watch(waiter.wake)
        try:
            self.change(state.watch_for_flush, watch)
            return watch.is_met or await waiter.wait(timeout)
        finally:
            state.lock.run_when_safe(partial(state.unwatch, watch, has_answered=False))

    def prepare_to_block(self, call: str) -> None:
        """Raise WouldDeadlock unless this thread can block until the sender has done something."""
        if self.session is not None and (deadlock := self.why_waiting_cannot_end(call)):
            raise deadlock
        if self.state.lock.is_held_by_this_thread:
            raise WouldDeadlock(f"{call} interrupted the sender, so cannot wait for it")
        if self.session is not None:
            self.session.forget_step_request()

    # Changing the state. A change gets the time as its last argument.

    def change(self, change: Callable[[*Args, float], T], *args: *Args, timeout: float = -1) -> T:
        """Raises Unavailable as `StateLock.run` does."""
        state = self.state
        try:
            return state.lock.run(change, *args, state.clock(), timeout=timeout)
        finally:
            self.request_step()

    def change_when_safe(self, change: Callable[[*Args, float], object], *args: *Args) -> None:
        self.state.lock.run_when_safe(lambda: change(*args, self.state.clock()))
        self.request_step()

    def request_step(self) -> None:
        if self.session is not None:
            self.session.request_step()

    def log_what_is_lost(self) -> None:
        if not self._starts_and_closes_itself and (count := self.state.count_only_in_memory()):
            undone = "started" if self.session is None else "closed"
            text = "%d message(s) are lost: the sender was never %s"
            log_safely(self.logger, logging.ERROR, text, count, undone)


_lifecycles: set[ref[Lifecycle]] = set()


def _all_lifecycles() -> list[Lifecycle]:
    """The copy is made in one step, since another thread may be making a sender."""
    return [each for reference in _lifecycles.copy() if (each := reference())]


def _warn_of_many_senders() -> None:
    """A sender that its own handler refers to cannot be reclaimed, since it is never dropped."""
    if len(_lifecycles) % MANY_SENDERS:  # To count each time would slow a program that has many.
        return
    if sum(each.is_running for each in _all_lifecycles()) >= MANY_SENDERS:
        warnings.warn(
            f"{MANY_SENDERS} or more senders are running, each with its own connections; "
            "make one sender and share it, or close each after use",
            RuntimeWarning,
            stacklevel=1,
        )


def _seconds_to_drain() -> float:
    draining = [
        each for each in _all_lifecycles() if each._starts_and_closes_itself and each.session
    ]
    return sum(each.longest_close(each.state.settings.shutdown_timeout) for each in draining)


exit_allowances.append(_seconds_to_drain)


@at_any_exit
def _log_what_the_exit_loses() -> None:
    for lifecycle in _all_lifecycles():
        lifecycle.log_what_is_lost()
