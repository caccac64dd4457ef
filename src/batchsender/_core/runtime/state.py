"""The parts of one sender that outlive a run, joined together behind their lock."""

from collections.abc import Callable
from types import MappingProxyType
from typing import TypeVar

from ..binding import HandlerBinding
from ..engine.admission import Admission
from ..engine.channel import Channel
from ..engine.completion import Completions, Watch
from ..engine.failures import FailureBacklog
from ..engine.put_waiters import PutWaiters
from ..engine.registry import ChannelRegistry
from ..engine.scheduler import Scheduler
from ..errors import SpoolError
from ..handler import MessageHandler
from ..health import ChannelHealth, Health
from ..settings import SenderSettings
from .adapters import FailureFunction
from .lock import StateLock, Unavailable
from .loop import Clock, Waiter

T = TypeVar("T")


class State:
    most_seconds_to_save = 0.0

    def __init__(self, settings: SenderSettings, on_failure: HandlerBinding | None) -> None:
        self.settings = settings
        self.clock = Clock()
        self.born_at = self.clock()
        self.lock = StateLock()
        self.registry = ChannelRegistry(settings)
        self.on_failure = on_failure
        reports = None
        if on_failure is not None:
            reports = FailureBacklog(
                on_failure, settings, isinstance(on_failure.handler, FailureFunction)
            )
        self._build(reports)
        self.scheduler = Scheduler(
            settings, self.registry, self.admission, self.line, self.completions
        )

    def _build(self, reports: FailureBacklog | None) -> None:
        self.completions = Completions(reports, self.lock.wake_later)
        self.admission = Admission(self.settings, self.registry, self.completions)
        self.line = PutWaiters(self.registry, self.admission, self.lock.wake_later)

    def _blank(self) -> "State":
        return State(self.settings, self.on_failure)

    def make_binding(self, handler: MessageHandler, ordered: bool) -> HandlerBinding:
        return HandlerBinding.within(self.settings, handler, ordered)

    def read(self, reader: Callable[[], T]) -> T:
        """Read with the reservations drained, unless this call interrupts a change."""

        def seal_and_read() -> T:
            self.admission.drain_all(self.clock())
            return reader()

        try:
            return self.lock.run(seal_and_read)
        except Unavailable:
            return reader()

    def health(self, is_started: bool) -> Health:
        channels = self.read(lambda: list(self.registry.channels.values()))
        # Handlers are asked outside the lock, since they are user code.
        reasons = {
            binding: binding.why_blocked() for binding in {each.binding for each in channels}
        }

        def read(channel: Channel) -> ChannelHealth:
            oldest_call_at = channel.calls[0].started_at if channel.calls else None
            why_blocked = reasons.get(channel.binding) if channel.pending else None
            return channel.condition.read(oldest_call_at, why_blocked, self.clock(), self.born_at)

        readings = self.read(lambda: {channel.name: read(channel) for channel in channels})
        is_running, trouble = is_started and not self.admission.is_closed, self.spool_error
        return Health(is_running, MappingProxyType(readings), str(trouble) if trouble else None)

    def for_a_child(self, was_running: bool) -> "State":
        """The same handlers and weights, and nothing else."""
        state = self._blank()
        state.registry.weights.update(self.registry.weights)
        for name, binding in self.registry.bindings.items():
            state.registry.add_binding(name, binding)
        # Or the child would fill a buffer that nothing sends, as if it were running too.
        state.admission.is_closed = was_running or self.admission.is_closed
        return state

    # Where a spool has more to do.

    @property
    def spool_error(self) -> SpoolError | None:
        return None

    @property
    def has_left_messages_behind(self) -> bool:
        return False

    def count_only_in_memory(self) -> int:
        return self.read(self.registry.total).pending

    async def open(self, request_step: Callable[[], object], *, for_a_close: bool) -> None:
        """Before a run."""

    async def drain(self, idle: Waiter) -> None:
        await idle.wait()

    async def save(self) -> None:
        """After `abandon_all`."""

    # The methods below run under the lock.

    def add_binding(self, name: str | None, binding: HandlerBinding) -> None:
        self.registry.add_binding(name, binding)

    def abandon_all(self) -> None:
        self.scheduler.abandon_all(self.clock())

    def watch_for_flush(self, watch: Watch, now: float) -> None:
        self.admission.drain_all(now)
        watch.until = self.admission.last_accepted_at
        self.completions.watch(watch)
        if self.settings.linger:
            self.admission.end_linger(None)

    def end_linger(self, name: str, now: float) -> None:
        if channel := self.registry.channels.get(name):
            self.admission.drain(channel, now)
            self.admission.end_linger(channel)

    def open_admission(self) -> None:
        self.admission.is_closed = self.completions.is_closing = False

    def stop_admission(self, now: float) -> None:
        was_open = not self.admission.is_closed
        if was_open:
            self.admission.is_closed = self.completions.is_closing = True
            self.completions.leftovers = []
        self.admission.drain_all(now)
        self.line.turn_everyone_away(now)
        if was_open:
            self.scheduler.retry_at_once()
