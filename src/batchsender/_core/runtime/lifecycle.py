"""The half of the sender that starts, closes and renews it."""

import atexit
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from types import TracebackType
from typing import Self, TypeVar, TypeVarTuple
from weakref import WeakSet

from ..errors import UndeliveredError, WouldDeadlock
from ..forks import keep_inherited, renew_after_fork
from ..message import Message
from .session import Session
from .state import State

Args = TypeVarTuple("Args")
T = TypeVar("T")


class Lifecycle:
    _logger: logging.Logger
    _is_closed_at_exit = False

    def _use(self, state: State) -> None:
        self._state = state
        self._run: Session | None = None
        renew_after_fork(self)
        _senders.add(self)

    def _after_fork(self) -> None:
        keep_inherited((self._state, self._run))
        if self._run is not None:
            self._run.disown()
        self._use(self._state.for_a_child(was_running=self._run is not None))

    async def start(self) -> None:
        """Begin sending. This never waits for a destination, and does nothing if running."""
        await self._start(for_a_close=False)

    async def _start(self, *, for_a_close: bool) -> None:
        if not await self._is_running():
            await self._state.open(self._request_step, for_a_close=for_a_close)
            if not await self._is_running():  # another task may have started it meanwhile
                self._run = Session(self._state, self._logger)
                self._run.start()

    async def _is_running(self) -> bool:
        """Waits for the end of a close that is under way."""
        self._request_step()  # which finishes a run whose loop has gone
        while self._run is not None and not self._run.is_finished:
            if not self._state.admission.is_closed:
                return True
            if deadlock := self._why_waiting_cannot_end("start()"):
                raise deadlock
            await self._run.wait_until_finished()
        return False

    async def aclose(self, timeout: float | None = None) -> None:
        """Refuse new messages, and send the rest for up to `timeout` (`shutdown_timeout`).

        What is left goes to `on_failure`. Without one, or if it fails, raises UndeliveredError.
        """
        if leftovers := await self._close(timeout):
            raise UndeliveredError(leftovers)

    async def _close(self, timeout: float | None) -> list[Message]:
        if self._run is None:
            await self._start(
                for_a_close=True
            )  # what was buffered before start deserves its chance
        if deadlock := self._why_waiting_cannot_end("aclose()"):
            raise deadlock
        assert self._run is not None
        return await self._run.close(
            self._state.settings.shutdown_timeout if timeout is None else timeout
        )

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            await self.aclose()
        else:
            await self._close(None)  # the body's error comes first; see `undelivered`

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For `FastAPI(lifespan=sender.lifespan)`."""
        async with self:
            yield

    def _why_waiting_cannot_end(self, call: str) -> WouldDeadlock | None:
        if self._run is None:
            return WouldDeadlock(f"{call} needs a running sender; await start() first")
        if self._run.is_current_handler():
            return WouldDeadlock(f"{call} in the sender's own handler would wait for that handler")
        return None

    def _change(self, change: Callable[[*Args, float], T], *args: *Args, patience: float = -1) -> T:
        try:
            return self._state.lock.run(change, *args, self._state.clock(), patience=patience)
        finally:
            self._request_step()

    def _change_when_safe(self, change: Callable[[*Args, float], object], *args: *Args) -> None:
        self._state.lock.run_when_safe(lambda: change(*args, self._state.clock()))
        self._request_step()

    def _request_step(self) -> None:
        if self._run is not None:
            self._run.request_step()


_senders: WeakSet[Lifecycle] = WeakSet()


@atexit.register
def _say_what_the_exit_loses() -> None:
    for sender in list(_senders):
        if not sender._is_closed_at_exit and (count := sender._state.count_only_in_memory()):
            undone = "started" if sender._run is None else "closed"
            sender._logger.error("%d message(s) are lost: the sender was never %s", count, undone)
