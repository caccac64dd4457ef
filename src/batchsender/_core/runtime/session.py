"""One session of a sender, from `start` to the end of its close."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf

import anyio

from ..engine.completion import Watch
from ..engine.destination import Destination
from ..message import Message
from .loop import Loop, Waiter
from .send_loop import SendLoop
from .state import State
from .tasks import current_task

#: The time for cancelled calls to unwind, and the least time for handlers to close.
GRACE_SECONDS = 1.0
#: A close stops waiting for an `on_failure` whose every call has failed for this long.
ON_FAILURE_PATIENCE_SECONDS = 2.0

#: Called when any sender has closed, before its `aclose` returns.
after_each_close: list[Callable[[], None]] = []


class Session:
    """Owns the send loop, and the task that supervises the close.

    It is made and started on the loop. Its other public methods are safe from any thread.

    A close has four stages, each with a deadline:

    1. Admission stops, and what is pending is sent.
    2. What is left is abandoned, to the spool or to `on_failure`.
    3. `on_failure` takes it.
    4. The remaining tasks are cancelled, and the handlers close.
    """

    def __init__(self, state: State, logger: logging.Logger) -> None:
        self._state = state
        self._timeout = state.settings.handler_timeout
        self.loop = Loop.current()
        self._send_loop = SendLoop(state, self.loop, logger)
        self.is_finished = False
        #: The deadlines of the first and the third stage.
        self._close_by = inf
        self._hand_over_by = inf
        self._closers = 0
        self._closing = anyio.Event()
        self._drain_scope = anyio.CancelScope()
        self._close_waiters: list[Waiter] = []
        self._leftovers: list[Message] = []
        self._handed_back = 0

    def start(self) -> None:
        self._state.clock.follow(self.loop)
        self._state.lock.run(self._state.open_admission)
        self.loop.spawn(self._supervise, shield=False)
        for destination in self._state.destinations():
            self._open(destination)
        self.request_step()

    def open_handler(self, destination: Destination) -> None:
        self.loop.call_soon(partial(self._open, destination))

    def _open(self, destination: Destination) -> None:
        if not self._send_loop.is_stopped:
            self._send_loop.invoker.open(destination)

    def request_step(self) -> None:
        if not self._send_loop.request_step():
            self.finish()  # The loop is gone, so take no more messages.

    def forget_step_request(self) -> None:
        self._send_loop.forget_request()

    def disown(self) -> None:
        """For a forked child, which may go on running the loop and must send none of this."""
        self.is_finished = True
        self._send_loop.stop()
        self._state.lock.reset()  # A thread that is gone may have held it.
        self._send_loop.forget_unstarted_calls()

    def is_current_handler(self) -> bool:
        """Whether the caller is running inside one of this session's handler calls."""
        task = current_task.get()
        return task is not None and task.owner is self._send_loop.tasks and not task.is_done

    def notice_latecomers(self) -> None:
        """Under the lock, after a postponed `enqueue` that the session's end may have overtaken."""
        if self.is_finished:
            self._give_up_everything()
        else:
            self._state.lock.wake_later(self.request_step)

    # The caller's side of a close.

    async def close(self, timeout: float) -> list[Message]:
        """Return what is left over. Of several closers only one gets it, so none is saved twice."""
        self._closers += 1
        try:
            self._begin_close(timeout)
            with anyio.CancelScope(shield=True):
                await self.wait_until_finished()
        except BaseException:  # asyncio's own cancellation passes through the shield.
            if self._closers == 1:
                self._abandon()
            raise
        finally:
            self._closers -= 1
        leftovers = self._leftovers[self._handed_back :]
        self._handed_back += len(leftovers)
        return leftovers

    def _begin_close(self, timeout: float) -> None:
        """Of several deadlines, the earliest holds."""

        def stop_admission() -> None:
            if not self.is_finished:
                now = self._state.clock()
                self._close_by = min(self._close_by, now + timeout)
                self._state.stop_admission(now)

        self._state.lock.run_when_safe(stop_admission)
        self.loop.call_soon(self._begin_drain)
        self.request_step()

    def _abandon(self) -> None:
        """Give up what is pending, here and now."""

        def abandon_all() -> None:
            if not self.is_finished:
                self._state.abandon_all()

        self._begin_close(0)
        self._state.lock.run_when_safe(abandon_all)
        self.request_step()

    async def wait_until_finished(self) -> None:
        waiter = Waiter()
        self._close_waiters.append(waiter)
        if not self.is_finished:
            # The limit matters only if the sender's own loop has stopped running.
            remaining = max(0.0, self._close_by - self._state.clock())
            await waiter.wait(
                remaining + self._timeout + self._state.most_seconds_to_save + 3 * GRACE_SECONDS
            )
            self.finish()

    # The supervisor's side.

    def _begin_drain(self) -> None:
        self._drain_scope.deadline = self._on_the_loops_clock(self._close_by)
        self._closing.set()

    def _on_the_loops_clock(self, moment: float) -> float:
        return self.loop.time() + (moment - self._state.clock())

    async def _supervise(self) -> None:
        # A program that ends cancels every task. The close is bounded, so it goes on all the same.
        cancelled = anyio.get_cancelled_exc_class()
        try:
            with suppress(cancelled):
                await self._closing.wait()
            while not self.is_finished:
                with suppress(cancelled), anyio.CancelScope(shield=True):
                    await self._shut_down()
                    return
        finally:
            self.finish()
            for hook in after_each_close:
                hook()

    async def _shut_down(self) -> None:
        """It can be cancelled at any point and run again, since its deadlines are kept."""
        state, send_loop = self._state, self._send_loop
        if not state.admission.is_closed:
            self._begin_close(state.settings.shutdown_timeout)
        self._drain_scope = anyio.CancelScope(deadline=self._on_the_loops_clock(self._close_by))
        with self._drain_scope:
            await self._until_idle(state.drain)
        spare_time = self._close_by - state.clock()

        self._abandon()
        send_loop.cancel_abandoned_calls()
        await state.save()

        self._hand_over_by = min(self._hand_over_by, state.clock() + self._timeout)
        with anyio.CancelScope(deadline=self._on_the_loops_clock(self._hand_over_by)):
            await self._until_idle(Waiter.wait, ON_FAILURE_PATIENCE_SECONDS)

        send_loop.stop()
        send_loop.invoker.stop_opening()
        send_loop.tasks.cancel_all()
        await send_loop.tasks.wait(GRACE_SECONDS)
        await send_loop.invoker.close_all(max(GRACE_SECONDS, min(spare_time, self._timeout)))

    async def _until_idle(
        self, wait: Callable[[Waiter], Awaitable[object]], patience: float = inf
    ) -> None:
        waiter = Waiter()
        watch = Watch(waiter.wake, patience)
        self._state.lock.run(self._state.watch_for_idle, watch, self._state.clock())
        self.request_step()
        if not watch.is_met:
            await wait(waiter)
        self._state.lock.run(self._state.unwatch, watch, False)

    def finish(self) -> None:
        """The last act of a session, however it ends. It never waits, so nothing can cancel it."""

        def finish() -> None:
            if not self.is_finished:
                self._give_up_everything()
                self._state.clock.follow(None)
                self.is_finished = True
                self._send_loop.stop()
                wake_later = self._state.lock.wake_later
                wake_later(partial(self.loop.call_soon, self._send_loop.stop_for_good))
                for waiter in self._close_waiters:
                    wake_later(waiter.wake)

        self._state.lock.run_when_safe(finish)

    def _give_up_everything(self) -> None:
        state = self._state
        now = state.clock()
        state.stop_admission(now)
        state.abandon_all()
        state.completions.abandon_dead_letters()
        self._leftovers = list(state.completions.leftovers)
        lines = state.completions.log.take_lines(now, everything=True)
        state.lock.wake_later(partial(self._send_loop.log, lines))
