"""The parts of one sender that outlive a run, joined together behind their lock."""

from collections.abc import Callable
from types import MappingProxyType
from typing import TypeVar

from .adapters import FailureFunction
from .channel import Channel
from .directory import Directory
from .errors import SpoolError
from .guard import Guard, Unavailable
from .handler import MessageHandler
from .health import ChannelHealth, Health
from .intake import Intake
from .ledger import Ledger, Watch
from .line import WaitingLine
from .loop import Clock, Waiter
from .reports import Reports
from .route import Route
from .scheduler import Scheduler
from .settings import SenderSettings

T = TypeVar("T")


class State:
    most_seconds_to_save = 0.0

    def __init__(self, settings: SenderSettings, on_failure: Route | None) -> None:
        self.settings = settings
        self.clock = Clock()
        self.born_at = self.clock()
        self.guard = Guard()
        self.directory = Directory(settings)
        self.on_failure = on_failure
        reports = None
        if on_failure is not None:
            reports = Reports(on_failure, settings, isinstance(on_failure.handler, FailureFunction))
        self._build(reports)
        self.scheduler = Scheduler(settings, self.directory, self.intake, self.line, self.ledger)

    def _build(self, reports: Reports | None) -> None:
        self.ledger = Ledger(reports, self.guard.wake_later)
        self.intake = Intake(self.settings, self.directory, self.ledger)
        self.line = WaitingLine(self.directory, self.intake, self.guard.wake_later)

    def _blank(self) -> "State":
        return State(self.settings, self.on_failure)

    def make_route(self, handler: MessageHandler, ordered: bool) -> Route:
        return Route.within(self.settings, handler, ordered)

    def read(self, reader: Callable[[], T]) -> T:
        """Read with the messages in quotas counted, which is safe unless we interrupt a change."""

        def seal_and_read() -> T:
            self.intake.seal_all(self.clock())
            return reader()

        try:
            return self.guard.run(seal_and_read)
        except Unavailable:
            return reader()

    def health(self, is_started: bool) -> Health:
        channels = self.read(lambda: list(self.directory.channels.values()))
        # Handlers are asked outside the lock, since they are user code.
        reasons = {route: route.why_blocked() for route in {each.route for each in channels}}

        def read(channel: Channel) -> ChannelHealth:
            oldest_call_at = channel.calls[0].started_at if channel.calls else None
            why_blocked = reasons.get(channel.route) if channel.pending else None
            return channel.condition.read(oldest_call_at, why_blocked, self.clock(), self.born_at)

        readings = self.read(lambda: {channel.name: read(channel) for channel in channels})
        is_running, trouble = is_started and not self.intake.is_closed, self.spool_error
        return Health(is_running, MappingProxyType(readings), str(trouble) if trouble else None)

    def for_a_child(self, was_running: bool) -> "State":
        """The same handlers and weights, and nothing else."""
        state = self._blank()
        state.directory.weights.update(self.directory.weights)
        for name, route in self.directory.routes.items():
            state.directory.add_route(name, route)
        # Or the child would fill a buffer that nothing sends, as if it were running too.
        state.intake.is_closed = was_running or self.intake.is_closed
        return state

    # Where a spool has more to do.

    @property
    def spool_error(self) -> SpoolError | None:
        return None

    @property
    def has_left_messages_behind(self) -> bool:
        return False

    def count_only_in_memory(self) -> int:
        return self.read(self.directory.total).pending

    async def open(self, request_step: Callable[[], object], *, for_a_close: bool) -> None:
        """Before a run."""

    async def drain(self, idle: Waiter) -> None:
        await idle.wait()

    async def save(self) -> None:
        """After `abandon_all`."""

    # The methods below run under the guard.

    def add_route(self, name: str | None, route: Route) -> None:
        self.directory.add_route(name, route)

    def abandon_all(self) -> None:
        self.scheduler.abandon_all(self.clock())

    def watch_for_flush(self, watch: Watch, now: float) -> None:
        self.intake.seal_all(now)
        watch.until = self.intake.last_accepted_at
        self.ledger.watch(watch)
        if self.settings.linger:
            self.intake.end_linger(None)

    def end_linger(self, name: str, now: float) -> None:
        if channel := self.directory.channels.get(name):
            self.intake.seal(channel, now)
            self.intake.end_linger(channel)

    def open_intake(self) -> None:
        self.intake.is_closed = self.ledger.is_closing = False

    def stop_intake(self, now: float) -> None:
        was_open = not self.intake.is_closed
        if was_open:
            self.intake.is_closed = self.ledger.is_closing = True
            self.ledger.leftovers = []
        self.intake.seal_all(now)
        self.line.turn_everyone_away(now)
        if was_open:
            self.scheduler.retry_at_once()
