"""Starts and closes a sender's sessions, and lets any thread change its state."""

import atexit
import logging
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple
from weakref import WeakSet

from ..errors import WouldDeadlock
from ..forks import keep_inherited
from ..message import Message
from .lock import Unavailable
from .session import Session
from .state import State

Args = TypeVarTuple("Args")
T = TypeVar("T")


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
        _lifecycles.add(self)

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
        if self.session is None:  # What was buffered before the start deserves its chance.
            await self.start(for_a_close=True)
        if deadlock := self.why_waiting_cannot_end("aclose()"):
            raise deadlock
        assert self.session is not None
        return await self.session.close(
            self.state.settings.shutdown_timeout if timeout is None else timeout
        )

    def finish_without_the_loop(self) -> None:
        """For when a handler blocks the loop: count and log what is left, on this thread."""
        if self.session is not None:
            self.session.finish()

    # Waiting.

    def why_waiting_cannot_end(self, call: str) -> WouldDeadlock | None:
        if self.session is None:
            return WouldDeadlock(f"{call} needs a running sender; await start() first")
        if self.session.is_current_handler():
            return WouldDeadlock(f"{call} in the sender's own handler would wait for that handler")
        return None

    def prepare_to_block(self, call: str) -> None:
        """Raise WouldDeadlock unless this thread can block until the sender has done something."""
        if self.session is not None and (deadlock := self.why_waiting_cannot_end(call)):
            raise deadlock
        try:
            self.state.lock.run(lambda: None)
        except Unavailable:
            raise WouldDeadlock(f"{call} interrupted the sender, so cannot wait for it") from None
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

    def log_what_an_exit_loses(self) -> None:
        if not self._starts_and_closes_itself and (count := self.state.count_only_in_memory()):
            undone = "started" if self.session is None else "closed"
            self.logger.error("%d message(s) are lost: the sender was never %s", count, undone)


_lifecycles: WeakSet[Lifecycle] = WeakSet()


@atexit.register
def _log_what_the_exit_loses() -> None:
    for lifecycle in list(_lifecycles):
        lifecycle.log_what_an_exit_loses()
