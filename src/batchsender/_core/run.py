"""One run of a sender, from `start` to the end of its close."""

import logging
from contextlib import suppress
from functools import partial
from math import inf

import anyio

from .handler import MessageHandler
from .ledger import Watch
from .loop import Loop, Waiter
from .message import Message
from .pump import Pump
from .state import State
from .tasks import current_task

GRACE_SECONDS = 1.0  # for cancelled calls to unwind, and at the least for handlers to close


class Run:
    """Made and started on the loop. Its other public methods are safe from any thread."""

    def __init__(self, state: State, logger: logging.Logger) -> None:
        self._state = state
        self._timeout = state.settings.handler_timeout
        self.loop = Loop()
        self._pump = Pump(state, self.loop, logger)
        self.is_finished = False
        self._close_by = inf
        self._closing = anyio.Event()
        self._drain_scope = anyio.CancelScope()
        self._close_waiters: list[Waiter] = []
        self._leftovers: list[Message] = []

    def start(self) -> None:
        self._state.clock.follow(self.loop)
        self._state.guard.run(self._state.open_intake)
        self.loop.spawn(self._supervise, self._finish)
        for route in [*self._state.directory.routes.values(), self._state.ledger.on_failure]:
            if route is not None:
                self._open(route.handler)
        self.request_step()

    def open_handler(self, handler: MessageHandler) -> None:
        self.loop.call_soon(partial(self._open, handler))

    def _open(self, handler: MessageHandler) -> None:
        if not self._pump.is_stopped:
            self._pump.destinations.open(handler, self._timeout)

    def request_step(self) -> None:
        if not self._pump.request_step():
            self._finish()  # the loop is gone, so take no more messages

    def is_current_handler(self) -> bool:
        task = current_task.get()
        return task is not None and task.loop is self.loop and not task.is_done

    def close(self, timeout: float) -> None:
        """Of several deadlines, the earliest holds. With no time left, give up on the spot."""

        def stop_intake() -> None:
            if not self.is_finished:
                now = self._state.clock()
                self._close_by = min(self._close_by, now + timeout)
                self._state.stop_intake(now)
                if timeout == -inf:
                    self._state.scheduler.abandon_all(now)

        self._state.guard.run(stop_intake)
        self.loop.call_soon(self._begin_drain)
        self.request_step()

    def abandon(self) -> None:
        self.close(-inf)

    async def wait_until_finished(self) -> None:
        waiter = Waiter()
        self._close_waiters.append(waiter)
        if not self.is_finished:
            # The limit matters only if the sender's own loop has stopped running.
            remaining = max(0.0, self._close_by - self._state.clock())
            await waiter.wait(remaining + self._timeout + 3 * GRACE_SECONDS)
            self._finish()

    def take_leftovers(self) -> list[Message]:
        """Only one of several closers gets them, so that none is saved twice."""
        leftovers, self._leftovers = self._leftovers, []
        return leftovers

    def _begin_drain(self) -> None:
        self._drain_scope.deadline = self.loop.time() + (self._close_by - self._state.clock())
        self._closing.set()

    async def _supervise(self) -> None:
        try:
            # Cancelled when the program ends without a close, which then drains all the same.
            with suppress(anyio.get_cancelled_exc_class()):
                await self._closing.wait()
            with anyio.CancelScope(shield=True):
                await self._shut_down()
        finally:
            self._finish()

    async def _shut_down(self) -> None:
        if self.is_finished:
            return
        if not self._state.intake.is_closed:
            self.close(self._state.settings.shutdown_timeout)
        with self._drain_scope:
            await self._until_idle()
        spare_time = self._close_by - self._state.clock()

        self.abandon()
        self._pump.cancel_calls()
        with anyio.move_on_after(self._timeout):
            await self._until_idle()  # only on_failure has work now

        self._pump.is_stopped = True
        self._pump.tasks.cancel_all()
        await self._pump.tasks.wait(GRACE_SECONDS)
        await self._pump.destinations.close_all(max(GRACE_SECONDS, min(spare_time, self._timeout)))

    async def _until_idle(self) -> None:
        waiter = Waiter()
        watch = Watch(waiter.wake)
        self._state.guard.run(self._state.ledger.watch, watch)
        if not watch.is_met:
            await waiter.wait()

    def _finish(self) -> None:
        """The last act of a run, however it ends. It never waits, so nothing can cancel it."""

        def close_the_books() -> None:
            if self.is_finished:
                return
            state, now = self._state, self._state.clock()
            state.stop_intake(now)
            state.scheduler.abandon_all(now)
            state.ledger.abandon_reports()
            state.clock.follow(None)
            self._leftovers = list(state.ledger.leftovers)
            self.is_finished = self._pump.is_stopped = True
            lines = state.ledger.log.take_lines(now, everything=True)
            state.guard.wake_later(partial(self._pump.log, lines))
            state.guard.wake_later(partial(self.loop.call_soon, self._pump.tasks.cancel_all))
            for waiter in self._close_waiters:
                state.guard.wake_later(waiter.wake)

        self._state.guard.run_when_safe(close_the_books)
