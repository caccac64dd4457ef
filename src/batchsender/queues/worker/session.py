"""One run of a worker: which channel gets each free slot, and when the run is over."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import TYPE_CHECKING, Literal

import anyio
import anyio.abc

from ..._core import log_throttle
from ..._core.engine.fairness import Fairness
from ..._core.errors import InvalidMessage, needs_extra
from ..._core.runtime.invoker import HandlerInvoker
from ..._core.runtime.loop import Loop
from ..._core.runtime.session import GRACE_SECONDS
from ..._core.runtime.tasks import Tasks
from ..._core.stats import Series
from ..errors import QueueError
from . import topics
from .lease_task import LeaseTask
from .poller import ChannelPoller
from .subscriptions import Subscriptions

if TYPE_CHECKING:
    from .worker import Worker

Reason = Literal["stopped", "signal", "restart", "max_messages", "max_memory", "max_idle"]

USUAL_BATCH, QUICK_BATCH = 100, 500  # a slow handler should not keep many from other workers
WATCH_SECONDS = 0.5  # between looks for a restart, and for new channels
KEEP_LANE_SECONDS = 60.0  # after its last message, for a channel that the queue no longer lists


class WorkerSession:
    def __init__(
        self, worker: Worker, subscriptions: Subscriptions, logger: logging.Logger
    ) -> None:
        self._subscriptions, self._logger = subscriptions, logger
        self._is_past_its_memory = _memory_alarm(worker.settings.max_memory)
        self._worker, self.queue, self.settings = worker, worker.queue, worker.settings
        self.loop = Loop.current()
        self.tasks = Tasks(self.loop)
        self.invoker = HandlerInvoker(self.tasks, logger)
        self.log = log_throttle.LogThrottle()
        self.name, self.series = worker.name, Series(worker.name)  # to be a subject of the log
        self.jitter = random.Random().random
        self.pollers: dict[str, ChannelPoller] = {}
        self.turns: dict[LeaseTask, None] = {}
        self.alone: LeaseTask | None = None  # one whose message may kill the process
        self.reason: Reason | None = None
        self._fairness: Fairness[ChannelPoller] = Fairness()
        self._timers: list[tuple[float, int, ChannelPoller]] = []
        self._tiebreak = count()
        self._changed, self._turn_ended = anyio.Event(), anyio.Event()
        self._budget = self.settings.max_messages or inf  # less what turns may still use
        self._idle_since = anyio.current_time()
        self._watched_at = -inf
        self._watch_error: QueueError | None = None
        self._fatal: Exception | None = None

    @property
    def is_stopping(self) -> bool:
        return self.reason is not None

    def stop(self, reason: Reason, *, release: bool = False) -> None:
        self.reason = self.reason or reason
        for turn in self.turns if release else ():
            turn.abort()
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    async def run(self) -> Reason:
        await self.queue.open()
        try:
            async with anyio.create_task_group() as self._group:
                chores = [anyio.CancelScope(shield=True) for _ in range(2)]
                self._group.start_soon(self._watch_the_queue, chores[0])
                self._group.start_soon(self._renew_leases, chores[1])
                try:
                    await self._hand_out_slots()
                finally:
                    self.stop("stopped", release=True)
                    for chore in chores:
                        chore.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self._clean_up()
        if self._fatal is not None:
            raise self._fatal
        errors = [self._watch_error, *(poller.lease_error for poller in self.pollers.values())]
        if self.reason == "max_idle" and (error := next(filter(None, errors), None)):
            raise error  # it was not idle, but cut off
        assert self.reason is not None
        return self.reason

    async def _hand_out_slots(self) -> None:
        for name in self._subscriptions.named_channels():
            self.open_poller(name)
        while self.turns or not self.is_stopping:
            now = anyio.current_time()
            while self._timers and self._timers[0][0] <= now:
                self._review(heappop(self._timers)[-1], now)
            self._stop_if_finished(now)
            while self._has_a_free_slot and (
                share := self._fairness.pick(now, only_unserved=False)
            ):
                self._begin_turn(share.owner, now)
            if not self.log.is_quiet:
                log_throttle.write(self._logger, self.log.take_lines(now))
            if self.turns or not self.is_stopping:
                with anyio.CancelScope(deadline=self._timers[0][0] if self._timers else inf):
                    await self._changed.wait()
                self._changed = anyio.Event()

    @property
    def _has_a_free_slot(self) -> bool:
        is_open = not self.is_stopping and self.alone is None and self._budget > 0
        # Not before the first look at the restart mark, or a restart just after could be missed.
        return is_open and self._watched_at > -inf and len(self.turns) < self._worker.concurrency

    def _stop_if_finished(self, now: float) -> None:
        max_idle = self.settings.max_idle
        if self._budget <= 0 and not self.turns:
            self.stop("max_messages")
        elif max_idle is not None and now >= self._idle_since + max_idle:
            looks = [
                self._watched_at,
                *(poller.looked_in_vain_at for poller in self.pollers.values()),
            ]
            if min(looks) >= self._idle_since and not any(turn.batch.held for turn in self.turns):
                self.stop("max_idle")

    # Lanes.

    def open_poller(self, name: str) -> None:
        if name not in self.pollers:
            self.queue.check_channel(name)
            chosen, limit = self.settings.batch_size, self.queue.max_batch_messages
            sizes = min(chosen or USUAL_BATCH, limit), min(chosen or QUICK_BATCH, limit)
            self.pollers[name] = self._subscriptions.poller_for(name, sizes)
            self.reweigh(name)

    def reweigh(self, name: str) -> None:
        if poller := self.pollers.get(name):
            now = anyio.current_time()
            self._fairness.set_ready(poller.share, False, now)
            poller.share.weight = self._subscriptions.weights.get(name, 1)
            self._review(poller, now)
            self.wake()

    def _review(self, poller: ChannelPoller, now: float) -> None:
        is_ours = self.pollers.get(poller.name) is poller
        self._fairness.set_ready(poller.share, is_ours and poller.is_ready(now), now)
        if is_ours and poller.timer_at != poller.rests_until > now:
            poller.timer_at = poller.rests_until
            heappush(self._timers, (poller.timer_at, next(self._tiebreak), poller))

    # Turns.

    def _begin_turn(self, poller: ChannelPoller, now: float) -> None:
        turn = LeaseTask(self, poller, int(min(poller.count, self._budget)))
        self._budget -= turn.count
        self.turns[turn], poller.is_looking = None, True
        self._fairness.call_started(poller.share, turn.started_at)
        self._review(poller, now)
        self._group.start_soon(self._run_turn, turn)

    def note_lease(self, turn: LeaseTask, used: int) -> None:
        self.refund(turn.count - used)
        self._review(turn.poller, anyio.current_time())
        self.wake()

    def refund(self, count: int) -> None:
        self._budget += count

    async def wait_if_alone(self, turn: LeaseTask) -> None:
        while self.alone is turn and len(self.turns) > 1:
            await self._turn_ended.wait()

    async def _run_turn(self, turn: LeaseTask) -> None:
        try:
            await turn.run()
        except Exception as error:
            self._fail(error)
        finally:
            now = anyio.current_time()
            del self.turns[turn]
            self.alone = None if self.alone is turn else self.alone
            self._fairness.call_ended(turn.poller.share, turn.started_at, now)
            self._review(turn.poller, now)
            if turn.found_work:
                self._idle_since = now
                if self._is_past_its_memory():
                    self.stop("max_memory")
            self._turn_ended.set()
            self._turn_ended = anyio.Event()
            self.wake()

    def _fail(self, error: Exception) -> None:
        """For what no waiting will cure, such as a thing that the service cannot do."""
        self._fatal = self._fatal or error
        self.stop("stopped")

    def note_trouble(self, error: QueueError) -> None:
        self.log.count(topics.QUEUE_FAILING, self, 1, str(error))

    # In the background.

    async def _watch_the_queue(self, scope: anyio.CancelScope) -> None:
        marks: set[str | None] = set()
        with scope:
            while True:
                began_at = anyio.current_time()
                try:
                    marks.add(mark := await self.queue.restart_mark())
                    if len(marks) > 1 and mark is not None:  # to lose the mark asks for nothing
                        self.stop("restart")
                    elif self._subscriptions.has_every_channel:
                        self._follow(await self.queue.channels())
                    self._watch_error = None
                except QueueError as error:
                    self.note_trouble(error)
                    self._watch_error = error
                except Exception as error:
                    self._fail(error)
                self._watched_at = began_at
                self.wake()
                await anyio.sleep(max(WATCH_SECONDS, 2 * self.queue.poll_seconds))

    def _follow(self, channels: list[str]) -> None:
        for name in channels:
            with suppress(InvalidMessage):  # another program's name, which we cannot even ask for
                self.open_poller(name)
        for name in self.pollers.keys() - {*channels, *self._subscriptions.named_channels()}:
            poller, now = self.pollers[name], anyio.current_time()
            if not poller.share.running_since and now > poller.found_work_at + KEEP_LANE_SECONDS:
                del self.pollers[name]
                self._review(poller, now)

    async def _renew_leases(self, scope: anyio.CancelScope) -> None:
        with scope:
            async with anyio.create_task_group() as renewals:
                while True:
                    await anyio.sleep(self.settings.lease / 8)
                    for turn in self.turns:
                        if turn.needs_renewing:
                            renewals.start_soon(self._renew, turn)

    async def _renew(self, turn: LeaseTask) -> None:
        try:
            await turn.renew()
        except Exception as error:
            self._fail(error)

    async def _clean_up(self) -> None:
        self.tasks.cancel_all()
        await self.invoker.close_all(5 * GRACE_SECONDS)
        self.tasks.watchdog.stop()
        await self.queue.aclose()
        log_throttle.write(self._logger, self.log.take_lines(inf, everything=True))


def _memory_alarm(limit: int | None) -> Callable[[], bool]:
    if limit is None:
        return lambda: False
    with needs_extra("cli"):
        import psutil
    process = psutil.Process()
    return lambda: bool(process.memory_info().rss > limit)
