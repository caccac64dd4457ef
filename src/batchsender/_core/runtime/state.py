"""The engine's parts for one sender, joined together behind their lock and their clock."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

from ..binding import HandlerBinding
from ..engine.admission import Admission
from ..engine.channel import Attempt
from ..engine.completion import Completions, Watch
from ..engine.destination import Destination
from ..engine.failures import FailureBacklog
from ..engine.put_waiters import PutWaiters
from ..engine.readings import read_health, read_stats
from ..engine.registry import ChannelRegistry
from ..engine.scheduler import Scheduler
from ..engine.settlement import Settlement
from ..engine.stall import Stalls
from ..errors import SpoolError
from ..handler import MessageHandler, Outcome
from ..health import Health
from ..payload_types import PayloadType
from ..settings import SenderSettings
from ..stats import Stats, Tally
from .dead_letters import LettersToAFunction
from .lock import StateLock, Unavailable
from .loop import Clock, Waiter

T = TypeVar("T")


class State:
    """Owns all of a sender that outlasts a session. Any thread may change it, under `lock`.

    A sender with a spool has a subclass, which overrides the methods of the last section.
    """

    #: How long a close may take to save what is left.
    most_seconds_to_save = 0.0

    def __init__(self, settings: SenderSettings, on_failure: MessageHandler | None) -> None:
        self.settings = settings
        self.clock = Clock()
        self._born_at = self.clock()
        self.lock = StateLock()
        self.on_failure = on_failure
        #: By channel name. Entries are only added, so it is read without the lock.
        self.payload_types: dict[str, PayloadType] = {}
        self.failures = None
        if on_failure is not None:
            is_function = isinstance(on_failure, LettersToAFunction)
            self.failures = FailureBacklog(HandlerBinding(on_failure), settings, is_function)
        self.registry = registry = ChannelRegistry(settings)
        self.scheduler = Scheduler(
            settings.max_concurrency, registry.destinations.values(), registry.has_other_channels
        )
        self.completions, self.admission, self.put_waiters = self._make_parts()
        self.stalls = Stalls(registry, self.failures, self.lock.wake_later)
        self._settlement = Settlement(
            settings, registry, self.scheduler, self.admission, self.completions
        )

    def for_a_child(self, is_closed: bool) -> "State":
        """For a forked child: the same handlers, options and weights, and nothing else."""
        state = self._make_blank()
        state.payload_types = self.payload_types  # The bindings read this very dict.
        for weighted, weight in self.registry.weights.items():
            state.registry.set_weight(weighted, weight)
        for name, binding in self.registry.bindings.items():
            old = self.registry.destination_of(binding)
            state.registry.add_binding(name, binding, old.options).stand_ins = old.stand_ins
        if is_closed:
            state.admission.close()
        return state

    def destinations(self) -> list[Destination]:
        """That of `on_failure` is among them."""
        own = list(self.registry.destinations.values())
        return own if self.failures is None else [*own, self.failures.destination]

    def is_for_on_failure(self, attempt: Attempt) -> bool:
        return attempt.channel.binding.handler is self.on_failure

    # Readings. They take the lock themselves.

    def stats(self) -> Stats:
        return self._read(lambda: read_stats(self.registry, self.clock()))

    def total(self) -> Tally:
        return self._read(self.registry.total)

    def health(self, is_started: bool) -> Health:
        channels = self._read(lambda: list(self.registry.channels.values()))
        destinations = list(self.registry.destinations.values())
        # Handlers are asked outside the lock, since they are user code.
        why_blocked = {each: each.handler.why_blocked() for each in destinations}

        def read() -> Health:
            now = self.clock()
            readings = {
                each.name: read_health(each, why_blocked.get(each.destination), now, self._born_at)
                for each in channels
            }
            return Health(
                is_running=is_started and not self.admission.is_closed,
                channels=MappingProxyType(readings),
                spool_error=str(error) if (error := self.spool_error) else None,
                on_failure_error=self._why_on_failure_is_behind(),
                open_error=next(filter(None, (each.open_error for each in destinations)), None),
            )

        return self._read(read)

    def _why_on_failure_is_behind(self) -> str | None:
        if self.failures is None or not self.failures.is_swamped:
            return None
        cause = self.failures.destination.last_error or "it is too slow"
        return f"on_failure has fallen behind, so new messages are refused: {cause}"

    def _read(self, reader: Callable[[], T]) -> T:
        """Read with the reservations drained, unless this call interrupts a change."""

        def drain_and_read() -> T:
            self.admission.drain_all(self.clock())
            return reader()

        try:
            return self.lock.run(drain_and_read)
        except Unavailable:
            return reader()

    # Changes. The caller holds the lock.

    def begin_attempts(self, attempts: list[Attempt], now: float) -> float:
        """Add those that are due to the list, and return when more may be."""
        self.put_waiters.serve(now)
        self.scheduler.begin_attempts(attempts, now, self.admission.drain)
        due_at = self.scheduler.due_at()
        if self.failures:
            self.failures.begin_attempts(attempts, now)
            due_at = min(due_at, self.failures.scheduler.due_at())
        if self.stalls.clocks:
            due_at = min(due_at, self.stalls.check(now))
        return due_at

    def settle(self, attempt: Attempt, outcome: Outcome, now: float) -> None:
        if self.is_for_on_failure(attempt):
            self.completions.settle_dead_letters(attempt, outcome, now)
        else:
            self._settlement.settle(attempt, outcome, now)

    def record_overdue(self, attempt: Attempt, now: float) -> None:
        if self.failures is not None and self.is_for_on_failure(attempt):
            self.completions.stop_waiting_for_on_failure()
            self._settlement.record_overdue(attempt, self.failures.scheduler, now)
        else:
            self._settlement.record_overdue(attempt, self.scheduler, now)

    def set_weight(self, name: str, weight: float, now: float) -> None:
        if channel := self.registry.set_weight(name, weight):
            self.scheduler.set_weight(channel, weight, now)

    def watch_for_idle(self, watch: Watch, now: float) -> None:
        self.completions.watch_for_idle(watch)
        self.stalls.add(watch, now)
        self.scheduler.end_every_interval(self.admission.last_accepted_at)

    def watch_for_flush(self, watch: Watch, now: float) -> None:
        self.admission.drain_all(now)
        self.completions.watch_for_flush(watch, self.admission.last_accepted_at)
        self.stalls.add(watch, now)
        self.scheduler.end_every_linger(self.admission.last_accepted_at)

    def unwatch(self, watch: Watch, has_answered: bool) -> None:
        self.stalls.remove(watch)
        self.completions.unwatch(watch, has_answered)

    def end_linger(self, name: str, now: float) -> None:
        if channel := self.registry.channels.get(name):
            self.scheduler.end_linger(channel, self.admission.last_accepted_at)

    def stop_admission(self, now: float) -> None:
        """The first step of a close. Safe to repeat."""
        was_open = not self.admission.is_closed
        self.admission.close()
        if was_open:
            self.completions.begin_closing()
        self.admission.drain_all(now)
        self.put_waiters.turn_everyone_away(now)
        if was_open:
            self.scheduler.begin_closing(self.registry.busy)

    # Where a spool has more to do.

    def _make_parts(self) -> tuple[Completions, Admission, PutWaiters]:
        completions = Completions(self.failures, self.lock.wake_later)
        admission = Admission(self.settings, self.registry, self.scheduler, completions)
        return completions, admission, PutWaiters(admission, self.lock.wake_later)

    def _make_blank(self) -> "State":
        return State(self.settings, self.on_failure)

    def make_binding(self, handler: MessageHandler, ordered: bool) -> HandlerBinding:
        largest = HandlerBinding.largest_in(self.settings)
        return HandlerBinding(
            handler, ordered=ordered, buffer_bytes=largest, type_of=self.payload_types.get
        )

    @property
    def spool_error(self) -> SpoolError | None:
        return None

    @property
    def has_left_messages_behind(self) -> bool:
        return False

    def count_only_in_memory(self) -> int:
        return self.total().pending + (self.failures.count if self.failures else 0)

    async def open(self, request_step: Callable[[], object], *, for_a_close: bool) -> None:
        """Runs before each session."""

    async def drain(self, idle: Waiter) -> None:
        """Wait, during a close, for as long as that may help."""
        await idle.wait()

    async def save(self) -> None:
        """Runs after `abandon_all`."""

    def add_binding(
        self, name: str | None, binding: HandlerBinding, options: Mapping[str, Any]
    ) -> Destination:
        """The caller holds the lock, as for the two methods below."""
        destination = self.registry.add_binding(name, binding, options)
        self.scheduler.unpark(destination)
        return destination

    def open_admission(self) -> None:
        self.admission.open()
        self.completions.reopen()
        self.scheduler.reopen()

    def abandon_all(self) -> None:
        self._settlement.abandon_all()
