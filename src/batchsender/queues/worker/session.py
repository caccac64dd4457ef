"""One session of a worker: which channel gets each free slot, and when the session is over."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Literal

import anyio

from ..._core import log_throttle
from ..._core.engine.destination import Destination
from ..._core.engine.fairness import Access, Fairness
from ..._core.errors import InvalidMessage, needs_extra
from ..._core.runtime.session import GRACE_SECONDS
from ..errors import QueueError
from . import topics
from .backlog import BacklogReader
from .chores import RepeatedChore
from .context import WorkerContext
from .holdings import Holdings
from .idle_watcher import IdleWatcher
from .lease_task import LeaseTask
from .poller import ChannelPoller
from .subscriptions import Subscriptions, make_destination

Reason = Literal["stopped", "signal", "restart", "max_messages", "max_memory", "max_idle"]

#: A slow handler should not keep many messages from other workers.
USUAL_BATCH = 100
QUICK_BATCH = 1000
#: The time between looks for a restart, and for new channels.
WATCH_SECONDS = 0.5
#: With many channels, the time between two lists of them is this for each.
LIST_SECONDS_PER_CHANNEL = 0.002
#: If more channels than this appear together, they begin idle, and are not all polled at once.
MOST_FIRST_POLLS = 10
#: How long a suspect waits for the other calls to end, and then how long it keeps new ones away.
QUIET_SECONDS = 0.75
#: How long a channel that the queue no longer lists is still polled after its last message.
KEEP_POLLER_SECONDS = 60.0


class WorkerSession:
    """Owns the pollers, their fair queue and the running tasks, from `Worker.run` to its return.

    `concurrency` reads the number of slots, which may change at any time.
    """

    def __init__(
        self,
        context: WorkerContext,
        subscriptions: Subscriptions,
        concurrency: Callable[[], int],
    ) -> None:
        self.context = context
        self._queue = context.queue
        self._settings = context.settings
        self._subscriptions = subscriptions
        self._concurrency = concurrency
        self._is_past_its_memory = _memory_alarm(context.settings.max_memory)
        self.pollers: dict[str, ChannelPoller] = {}
        self.backlog = BacklogReader(context, self.pollers, subscriptions.interest)
        self.tasks: dict[LeaseTask, None] = {}
        self._holdings: dict[str, Holdings] = {}
        self._idle_watcher = IdleWatcher(context, self._expect_work, self._busy_slots)
        self._repeated = [
            RepeatedChore(chore, context, subscriptions.named_channels)
            for chore in subscriptions.chores
        ]
        self._has_begun = False
        self._destinations: dict[int, Destination] = {}  # By the `id` of the handler.
        self._fairness: Fairness[ChannelPoller, Destination] = Fairness()
        self._timers: list[tuple[float, int, ChannelPoller]] = []
        self._numbers = count()
        #: When a ready channel that has been refused a free slot may have it.
        self._unblocked_at = inf
        self._reason: Reason | None = None
        self._idle_since = context.clock()
        self._watched_at = -inf
        self._watch_error: QueueError | None = None
        self._fatal: Exception | None = None

    def stop(self, reason: Reason, *, release: bool = False) -> None:
        self._reason = self._reason or reason
        self.context.is_stopping = True
        for task in self.tasks if release else ():
            task.abort()
        self.wake()

    def wake(self) -> None:
        self.context.wake()

    async def run(self) -> Reason:
        await self._queue.open()
        try:
            async with anyio.create_task_group() as self._group:
                chores = [
                    self._watch_the_queue,
                    self._idle_watcher.glance,
                    self._idle_watcher.poll_in_turn,
                    self._renew_leases,
                    self.backlog.run,
                    *(each.run for each in self._repeated),
                ]
                scopes = [anyio.CancelScope(shield=True) for _ in chores]
                for chore, scope in zip(chores, scopes, strict=True):
                    self._group.start_soon(self._run_chore, chore, scope)
                try:
                    await self._hand_out_slots()
                finally:
                    self.stop("stopped", release=True)
                    for scope in scopes:
                        scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self._clean_up()
        if self._fatal is not None:
            raise self._fatal
        errors = [self._watch_error, self._idle_watcher.error]
        errors += [poller.lease_error for poller in self.pollers.values()]
        if self._reason == "max_idle" and (error := next(filter(None, errors), None)):
            raise error  # It was not idle, but cut off.
        assert self._reason is not None
        return self._reason

    async def _hand_out_slots(self) -> None:
        context = self.context
        for name in self._subscriptions.named_channels():
            self.open_poller(name)
        while self.tasks or not context.is_stopping:
            now = context.clock()
            while self._timers and self._timers[0][0] <= now:
                self._review(heappop(self._timers)[-1], now)
            self._stop_if_finished(now)
            self._unblocked_at = context.quiet_until if context.quiet_until > now else inf
            while self._has_a_free_slot and (share := self._fairness.pick(now, self._access_of)):
                self._begin_task(share.owner, now)
            if not context.log.is_quiet:
                log_throttle.write(context.logger, context.log.take_lines(now))
            if self.tasks or not context.is_stopping:
                due_at = min(self._timers[0][0] if self._timers else inf, self._unblocked_at)
                with anyio.move_on_after(context.seconds_until(due_at)):
                    await context.wait_for_a_change()

    @property
    def _has_a_free_slot(self) -> bool:
        context = self.context
        is_quiet = context.clock() < context.quiet_until
        is_open = not (context.is_stopping or is_quiet) and context.budget > 0
        # A restart just after a lease could be missed before the first look at the restart mark.
        if not self._has_begun and self._watched_at > -inf:
            self._has_begun = all(each.has_run for each in self._repeated)
        return is_open and self._has_begun and len(self.tasks) < self._concurrency()

    def _busy_slots(self) -> int:
        is_full = len(self.tasks) >= self._concurrency()
        return len(self.tasks) if is_full and any(task.found_work for task in self.tasks) else 0

    def _access_of(self, destination: Destination) -> Access:
        if not destination.slots.has_room_in("regular"):
            return "none"
        if (willing_at := destination.willing_at()) > self.context.clock():
            self._unblocked_at = min(self._unblocked_at, willing_at)
            return "none"
        return "all"

    def _stop_if_finished(self, now: float) -> None:
        max_idle = self._settings.max_idle
        if self.context.budget <= 0 and not self.tasks:
            self.stop("max_messages")
        elif max_idle is not None and now >= self._idle_since + max_idle:
            looks = [self._watched_at, *(each.looked_in_vain_at for each in self.pollers.values())]
            if min(looks) >= self._idle_since and not any(task.lease.held for task in self.tasks):
                self.stop("max_idle")

    # Pollers.

    def open_poller(self, name: str, *, is_idle: bool = False) -> None:
        if name in self.pollers:
            return
        self._queue.check_channel(name)
        handler = self._subscriptions.handler_for(name)
        if id(handler) not in self._destinations:
            self._destinations[id(handler)] = make_destination(handler, self._settings)
        destination = self._destinations[id(handler)]
        options = self._subscriptions.options_of(handler)
        destination.configure(options)
        chosen = options.get("requests_per_worker") or self._settings.batch_size
        limit = self._queue.max_batch_messages
        self.pollers[name] = ChannelPoller(
            self.context,
            name,
            destination,
            self._subscriptions.labels.claim(name),
            usual=min(chosen or USUAL_BATCH, limit),
            largest=min(chosen or QUICK_BATCH, limit),
            is_ordered=self._settings.ordered or self._subscriptions.is_ordered(name),
            is_catch_all=name not in self._subscriptions.handlers,
            type_of=self._subscriptions.type_of,
        )
        self.pollers[name].is_idle = is_idle
        self._holdings[name] = Holdings()
        self.reweigh(name)

    def reweigh(self, name: str) -> None:
        if poller := self.pollers.get(name):
            now = self.context.clock()
            self._fairness.set_ready(poller.share, None, now)
            poller.share.weight = self._subscriptions.weights.get(name, 1)
            self._review(poller, now)
            self.wake()

    def _expect_work(self, poller: ChannelPoller) -> None:
        now = self.context.clock()
        poller.expect_work(now)
        self._review(poller, now)
        self.wake()

    def _review(self, poller: ChannelPoller, now: float) -> None:
        """Put it where it now belongs: in the fair queue, on a timer, or with the idle ones."""
        is_ours = self.pollers.get(poller.name) is poller
        idle = self._idle_watcher.idle
        if is_ours and poller.is_idle:
            idle[poller.name] = poller
        elif idle.get(poller.name) is poller:
            del idle[poller.name]
        is_ready = is_ours and poller.is_ready(now)
        self._fairness.set_ready(poller.share, poller.destination if is_ready else None, now)
        if is_ours and poller.timer_at != poller.ready_at > now:
            poller.timer_at = poller.ready_at
            heappush(self._timers, (poller.timer_at, next(self._numbers), poller))

    # Tasks.

    def _begin_task(self, poller: ChannelPoller, now: float) -> None:
        most = int(min(poller.next_count, self.context.budget))
        task = LeaseTask(self.context, poller, self._holdings[poller.name], most, now)
        self.context.budget -= most
        self.tasks[task] = None
        poller.is_looking = True
        poller.destination.slots.take(task.call)
        self._fairness.call_started(poller.share, now)
        self._review(poller, now)
        self._group.start_soon(self._run_task, task)

    async def _run_task(self, task: LeaseTask) -> None:
        context, poller = self.context, task.poller

        def leased() -> None:
            self._review(poller, context.clock())
            self.wake()

        try:
            await task.run(leased, partial(self._make_room_for, task))
        except Exception as error:
            self._fail(error)
        finally:
            now = context.clock()
            del self.tasks[task]
            if task.has_the_suspect:
                context.suspect_since, context.quiet_until = None, -inf
            poller.destination.slots.free(task.call)
            self._fairness.call_ended(poller.share, task.call.started_at, now)
            if task.found_work and poller.is_ordered:
                poller.expect_work(now)  # Its keys are free again.
            self._review(poller, now)
            if task.found_work:
                self._idle_since = now
                if self._is_past_its_memory():
                    self.stop("max_memory")
            self.wake()

    async def _make_room_for(self, suspect: LeaseTask) -> None:
        """Let it run alone, if that holds the other slots up for only a moment."""
        context = self.context
        # Its crash would cost a try to all that the others hold, also what they are giving back.
        while not all(task.has_sorted_its_lease for task in self.tasks):
            await context.wait_for_a_change()
        starts = [task.call.started_at for task in self.tasks if task is not suspect]
        with anyio.move_on_after(max(starts, default=-inf) + QUIET_SECONDS - context.clock()):
            while len(self.tasks) > 1:
                await context.wait_for_a_change()
        context.quiet_until = context.clock() + QUIET_SECONDS if len(self.tasks) == 1 else -inf
        self.wake()

    def _fail(self, error: Exception) -> None:
        """For what no waiting will cure, such as a thing that the service cannot do."""
        self._fatal = self._fatal or error
        self.stop("stopped")

    # In the background.

    async def _run_chore(
        self, chore: Callable[[], Awaitable[None]], scope: anyio.CancelScope
    ) -> None:
        with scope:
            try:
                await chore()
            except Exception as error:
                self._fail(error)

    async def _watch_the_queue(self) -> None:
        marks: set[str | None] = set()
        list_at = -inf
        while True:
            began_at = self.context.clock()
            is_listing_due = began_at >= list_at
            try:
                if not marks:
                    await self._queue.create()  # Or `restart` would say that there is no queue.
                marks.add(mark := await self._queue.restart_mark())
                if len(marks) > 1 and mark is not None:  # A mark that is lost asks for nothing.
                    self.stop("restart")
                elif self._subscriptions.has_every_channel and is_listing_due:
                    self._follow(await self._queue.channels())
                    list_at = began_at + LIST_SECONDS_PER_CHANNEL * len(self.pollers)
                if self._watch_error is not None:
                    self.context.log.count(topics.QUEUE_IS_BACK, self.context, 1, "it answers now")
                self._watch_error = None
            except QueueError as error:
                self.context.note_trouble(error)
                self._watch_error = error
            if is_listing_due:
                self._watched_at = began_at
            self.wake()
            await anyio.sleep(max(WATCH_SECONDS, 2 * self._queue.poll_seconds))

    def _follow(self, channels: list[str]) -> None:
        new = [name for name in channels if name not in self.pollers]
        is_idle = len(new) > MOST_FIRST_POLLS
        for name in new:
            with suppress(InvalidMessage):  # It is another program's name, which we cannot ask for.
                self.open_poller(name, is_idle=is_idle)
        for name in self.pollers.keys() - {*channels, *self._subscriptions.named_channels()}:
            poller, now = self.pollers[name], self.context.clock()
            if not poller.share.running_since and now > poller.found_work_at + KEEP_POLLER_SECONDS:
                del self.pollers[name], self._holdings[name]
                self._review(poller, now)

    async def _renew_leases(self) -> None:
        async with anyio.create_task_group() as renewals:
            while True:
                await anyio.sleep(self._settings.lease / 8)
                for task in self.tasks:
                    if keeper := task.claim_a_renewal():
                        renewals.start_soon(self._run_chore, keeper.renew, anyio.CancelScope())
                self.context.renewals_ran_at = self.context.clock()

    async def _clean_up(self) -> None:
        context = self.context
        context.tasks.cancel_all()
        await context.invoker.close_all(5 * GRACE_SECONDS)
        context.tasks.watchdog.stop()
        await self._queue.aclose()
        log_throttle.write(context.logger, context.log.take_lines(inf, everything=True))


def _memory_alarm(limit: int | None) -> Callable[[], bool]:
    if limit is None:
        return lambda: False
    with needs_extra("cli"):
        import psutil
    process = psutil.Process()
    return lambda: bool(process.memory_info().rss > limit)
