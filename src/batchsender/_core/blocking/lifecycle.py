"""Starts a sender on a thread of its own, blocks for it, and closes it."""

import logging
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from os import getpid
from queue import Empty
from time import monotonic
from typing import TypeVar

from ..errors import WouldDeadlock
from ..forks import has_an_unnoticed_fork, keep_inherited, notice_a_fork, renew_after_fork
from ..handler import describe
from ..log_throttle import log_safely
from ..message import Message
from ..runtime.session import GRACE_SECONDS
from ..sender import QueueMessageSender, lifecycle_of
from . import exit_hooks, fork_hooks, uwsgi
from .loop_thread import LoopThread

T = TypeVar("T")

#: How long an exit flushes a sender that has a spool. The file keeps whatever is left.
SPOOLED_FLUSH_SECONDS = 0.5
#: How long a call that is meant not to block waits for the start. It then goes on without it.
START_TIMEOUT = 5.0


class BlockingLifecycle:
    """Owns a BlockingSender's loop thread, and whether its next use must start it.

    Every method is safe from any thread. The coroutines run on the loop thread.
    """

    def __init__(self, sender: QueueMessageSender, *, has_a_spool: bool) -> None:
        self._sender = sender
        self._has_a_spool = has_a_spool
        self._inner = lifecycle_of(sender)
        self._inner.hand_to_a_blocking_sender()
        self.created_at = monotonic()
        #: The id of the process that has started or closed it. In any other, a use starts it.
        self._used_in: int | None = None
        #: The id of the process in which a use needs nothing before or after it.
        self.ready_in: int | None = None
        self.thread = self._new_thread()
        renew_after_fork(self._after_fork)

    @property
    def sender(self) -> QueueMessageSender:
        notice_a_fork()
        return self._sender

    @property
    def is_unused(self) -> bool:
        """True until a start or a close, and again after a fork or the second stage of an exit."""
        return self._used_in != getpid()

    def _new_thread(self) -> LoopThread:
        inner = self._inner  # The thread must not keep this object alive.
        return LoopThread(f"batchsender-{self.sender.name}", lambda: inner.has_a_live_session)

    def _after_fork(self) -> None:
        keep_inherited(self.thread)
        self.thread = self._new_thread()
        self.start_on_next_use()

    # Starting.

    def start(self) -> None:
        notice_a_fork()
        if self._inner.is_running:
            return
        if self._inner.has_a_live_session:  # The start has to wait for a close to end.
            self._check_that_waiting_can_end("start()")
        self._prepare_to_start()
        self.thread.submit(partial(self._start, even_if_used=True)).result()
        self._after_a_use()

    def start_on_first_use(self, timeout: float | None = None) -> None:
        """After `timeout` it returns all the same, since the caller may be holding up the start."""
        if not self.is_unused:
            return
        notice_a_fork()
        if not self.thread.is_current:
            self._prepare_to_start()
            exit_hooks.check_that_an_exit_will_follow()
            with suppress(Empty):
                self.thread.submit(self._start).result(timeout)

    @contextmanager
    def using(self, *, may_block: bool = False) -> Iterator[None]:
        """Surrounds a call to the inner sender, and starts it if that is its first use."""
        if self.is_unused:
            short_wait = 0 if holds_loggings_lock() else START_TIMEOUT
            self.start_on_first_use(None if may_block else short_wait)
        yield
        self._after_a_use()

    def _after_a_use(self) -> None:
        if not uwsgi.is_the_master():
            self.ready_in = self._used_in
        elif not holds_loggings_lock():
            with suppress(WouldDeadlock):
                uwsgi.wait_until_idle(self.flush_for_the_library)

    def start_on_next_use(self) -> None:
        self._used_in = None
        self.ready_in = None

    def _prepare_to_start(self) -> None:
        exit_hooks.register(self)  # This comes first, so that any later fork pauses the loop.
        fork_hooks.wait_for_other_threads_forks()
        exit_hooks.take_signals()

    async def _start(self, *, even_if_used: bool = False) -> None:
        if self.is_unused or even_if_used:
            await self.sender.start()
            self._used_in = getpid()
            exit_hooks.register(self)  # If the start waited for a close, that has unregistered it.

    # Waiting. `method` names the public method, for the text of a WouldDeadlock.

    def run(self, method: str, work: Callable[[], Awaitable[T]], timeout: float | None = None) -> T:
        """Block for `work` on the loop. An interrupt cancels it, as does Empty after `timeout`."""
        self._check_that_waiting_can_end(method)
        with self.using(may_block=True):
            return self._block_for(work, timeout)

    def _block_for(self, work: Callable[[], Awaitable[T]], timeout: float | None) -> T:
        call = self.thread.submit(work, copy_context())  # The context holds the caller's trace.
        try:
            return call.result(timeout)
        except BaseException:
            self.thread.cancel(call)
            raise

    def watch(
        self, method: str, wait: Callable[[float | None], Awaitable[bool]], timeout: float | None
    ) -> bool:
        """Block for the sender's `flush` or `wait_for_idle`."""
        # This second limit matters only if an async handler blocks the loop.
        limit = None if timeout is None else max(timeout, GRACE_SECONDS)
        try:
            return self.run(method, partial(wait, timeout), limit)
        except Empty:
            return False

    def flush_for_the_library(self, timeout: float) -> None:
        """It starts nothing, and leaves any loss for the program's own `flush` to report."""
        self._check_that_waiting_can_end("flush()")
        if self._inner.has_a_live_session:
            flush = partial(self._inner.flush_for_the_library, timeout)
            with suppress(Empty):
                self._block_for(flush, max(timeout, GRACE_SECONDS))

    def _check_that_waiting_can_end(self, method: str) -> None:
        notice_a_fork()
        if self.thread.is_current:
            raise WouldDeadlock(f"{method} in the sender's own handler would wait for that handler")
        self._inner.prepare_to_block(method)

    # Closing.

    def close(self, timeout: float | None, *, is_exiting: bool = False) -> list[Message]:
        """Return what could be neither sent nor handed over."""
        self._check_that_waiting_can_end("close()")
        if not (self.is_unused or self._inner.has_a_live_session):
            return []
        settings = self.sender.settings
        seconds = settings.shutdown_timeout if timeout is None else max(timeout, 0)
        try:
            call = self.thread.submit(partial(self._close, seconds))
            return call.result(self._inner.longest_close(seconds))
        except Empty:  # An async handler blocks the loop, so this thread counts what is left.
            self._inner.finish_without_the_loop()
            return self.sender.undelivered
        except (KeyboardInterrupt, SystemExit) as error:
            if not (is_exiting and isinstance(error, SystemExit)):
                self.thread.submit(partial(self._close, 0))
            raise
        finally:
            exit_hooks.give_back_signals()  # The loop has asked for this, but may be heard late.

    async def _close(self, timeout: float) -> list[Message]:
        self._used_in = getpid()
        leftovers = await self._inner.close(timeout)
        if not self._inner.has_a_live_session:  # Another thread may have started it again.
            exit_hooks.unregister(self)
        return leftovers

    def reclaim(self) -> None:
        """Close once all is delivered. The garbage collector calls this, so it never waits."""
        if not (sys.is_finalizing() or has_an_unnoticed_fork()) and exit_hooks.is_registered(self):
            with suppress(RuntimeError):  # No thread can start, so the exit will close it.
                self.thread.submit(self._deliver_and_close)

    async def _deliver_and_close(self) -> None:
        if not self._inner.has_a_live_session and not self.sender.pending_message_count:
            exit_hooks.unregister(self)  # Its start failed.
            return
        await self._start()
        await self._inner.deliver_after_a_drop()
        await self._close(self.sender.settings.shutdown_timeout)

    def flush_for_exit(self) -> None:
        seconds = self.sender.settings.shutdown_timeout / 2
        if self._has_a_spool:
            seconds = min(seconds, SPOOLED_FLUSH_SECONDS)
        with suppress(SystemExit):  # A signal asks for the exit that is under way.
            self.flush_for_the_library(seconds)

    def close_for_exit(self, seconds_spent: float) -> None:
        """Leftovers are not raised, since nobody could catch them. The sender has logged them."""
        try:
            self.close(self.sender.settings.shutdown_timeout - seconds_spent, is_exiting=True)
        except SystemExit:  # The close goes on, with the deadline that it has.
            self.close_for_exit(seconds_spent)
        except KeyboardInterrupt:
            self.close(0)
        except Exception as error:
            if count := self._inner.state.count_only_in_memory():
                text = "%d message(s) are lost, because the exit could not send them: %s"
                log_safely(self._inner.logger, logging.ERROR, text, count, describe(error))


def holds_loggings_lock() -> bool:
    """As `dictConfig` does. The loop needs that lock to log, so its holder must not wait for it."""
    return bool(logging._lock._is_owned())  # type: ignore[attr-defined]
