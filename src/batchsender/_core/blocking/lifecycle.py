"""Starts a sender on a thread of its own, blocks for it, and closes it."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty
from time import monotonic
from typing import TypeVar

from ..errors import WouldDeadlock
from ..forks import keep_inherited, renew_after_fork
from ..handler import describe
from ..message import Message
from ..runtime.session import GRACE_SECONDS
from ..sender import QueueMessageSender, lifecycle_of
from . import exit_hooks, fork_hooks
from .loop_thread import LoopThread

T = TypeVar("T")

#: How long an exit flushes a sender that has a spool. The file keeps whatever is left.
SPOOLED_FLUSH_SECONDS = 0.5


class BlockingLifecycle:
    """Owns a BlockingSender's loop thread, and whether its next use must start it.

    Every method is safe from any thread. The coroutines run on the loop thread.
    """

    def __init__(self, sender: QueueMessageSender, *, has_a_spool: bool) -> None:
        self.sender = sender
        self._has_a_spool = has_a_spool
        self._inner = lifecycle_of(sender)
        self._inner.hand_to_a_blocking_sender()
        self.created_at = monotonic()
        #: True until a start or a close. A fork, and the second stage of an exit, set it again.
        self.is_unused = True
        self.thread = self._new_thread()
        renew_after_fork(self._after_fork)

    def _new_thread(self) -> LoopThread:
        inner = self._inner  # The thread must not keep this object alive.
        return LoopThread(f"batchsender-{self.sender.name}", lambda: inner.has_a_live_session)

    def _after_fork(self) -> None:
        keep_inherited(self.thread)
        self.thread = self._new_thread()
        self.start_on_next_use()

    # Starting.

    def start(self) -> None:
        if self._inner.is_running:
            return
        if self._inner.has_a_live_session:  # The start has to wait for a close to end.
            self._check_that_waiting_can_end("start()")
        self._prepare_to_start()
        self.thread.submit(partial(self._start, even_if_used=True)).result()

    def start_on_first_use(self, timeout: float | None = None) -> None:
        """After `timeout` it returns all the same, since the caller may be holding up the start."""
        if self.is_unused and not self.thread.is_current:
            self._prepare_to_start()
            exit_hooks.check_that_an_exit_will_follow()
            with suppress(Empty):
                self.thread.submit(self._start).result(timeout)

    def start_on_next_use(self) -> None:
        self.is_unused = True

    def _prepare_to_start(self) -> None:
        exit_hooks.register(self)  # This comes first, so that any later fork pauses the loop.
        fork_hooks.wait_for_other_threads_forks()
        exit_hooks.hook_into_celery()
        exit_hooks.hook_into_multiprocessing()

    async def _start(self, *, even_if_used: bool = False) -> None:
        if self.is_unused or even_if_used:
            await self.sender.start()
            self.is_unused = False
            exit_hooks.register(self)  # If the start waited for a close, that has unregistered it.

    # Waiting. `method` names the public method, for the text of a WouldDeadlock.

    def run(self, method: str, work: Callable[[], Awaitable[T]], timeout: float | None = None) -> T:
        """Block for `work` on the loop. An interrupt cancels it, as does Empty after `timeout`."""
        self._check_that_waiting_can_end(method)
        self.start_on_first_use()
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

    def _check_that_waiting_can_end(self, method: str) -> None:
        if self.thread.is_current:
            raise WouldDeadlock(f"{method} in the sender's own handler would wait for that handler")
        self._inner.prepare_to_block(method)

    # Closing.

    def close(self, timeout: float | None) -> list[Message]:
        """Return what could be neither sent nor handed over."""
        self._check_that_waiting_can_end("close()")
        if not (self.is_unused or self._inner.has_a_live_session):
            return []
        settings = self.sender.settings
        seconds = settings.shutdown_timeout if timeout is None else max(timeout, 0)
        later_stages = self._inner.state.most_seconds_to_save + settings.handler_timeout
        try:
            call = self.thread.submit(partial(self._close, seconds))
            return call.result(seconds + later_stages + 4 * GRACE_SECONDS)
        except Empty:  # An async handler blocks the loop, so this thread counts what is left.
            self._inner.finish_without_the_loop()
            return self.sender.undelivered
        except (KeyboardInterrupt, SystemExit):
            self.thread.submit(partial(self._close, 0))
            raise

    async def _close(self, timeout: float) -> list[Message]:
        self.is_unused = False
        leftovers = await self._inner.close(timeout)
        if not self._inner.has_a_live_session:  # Another thread may have started it again.
            exit_hooks.unregister(self)
        return leftovers

    def flush_for_exit(self) -> None:
        if self._inner.has_a_live_session:
            seconds = self.sender.settings.shutdown_timeout / 2
            if self._has_a_spool:
                seconds = min(seconds, SPOOLED_FLUSH_SECONDS)
            self.watch("flush()", self.sender.flush, seconds)

    def close_for_exit(self, seconds_spent: float) -> None:
        """Leftovers are not raised, since nobody could catch them. The sender has logged them."""
        try:
            self.close(self.sender.settings.shutdown_timeout - seconds_spent)
        except (KeyboardInterrupt, SystemExit):
            self.close(0)
        except Exception as error:
            if count := self.sender.pending_message_count:
                text = "%d message(s) are lost, because the sender could not start: %s"
                self._inner.logger.error(text, count, describe(error))
