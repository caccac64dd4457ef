"""Reads the engine for `stats()` and `health()`."""

from datetime import UTC, datetime
from types import MappingProxyType

from ..health import ChannelHealth, ChannelState
from ..stats import OTHER_LABEL, ChannelStats, Load, Stats
from .channel import Channel
from .registry import ChannelRegistry


def read_stats(registry: ChannelRegistry, now: float) -> Stats:
    loads = {label: Load() for label in registry.labels.series}
    default = registry.bindings.get(None)
    if default is not None and registry.destination_of(default).open_error:
        # The default handler may have no channel yet, and its failure must show all the same.
        loads[OTHER_LABEL] = Load(has_open_error=True)
    total = Load()
    channels = {}
    for name, channel in registry.channels.items():
        load = _load_of(channel, now)
        channels[name] = ChannelStats(*channel.tally.figures(load))
        loads[channel.series.label].add(load)
        total.add(load)
    series = {label: registry.labels.find(label).freeze(load) for label, load in loads.items()}
    figures = registry.total().figures(total)
    return Stats(*figures, MappingProxyType(channels), MappingProxyType(series))


def _load_of(channel: Channel, now: float) -> Load:
    destination = channel.destination
    load = Load(
        has_open_error=destination.open_error is not None,
        concurrency_limit=destination.concurrency.value,
        batch_size_limit=destination.batch_size.messages,
    )
    if channel.pending:
        load.pending_bytes = channel.pending_bytes
        load.oldest_pending_seconds = max(0.0, now - channel.oldest_accepted_at())
        load.active_workers = len(channel.attempts)
        load.open_circuits = int(_is_circuit_open(channel))
        load.starved_channels = int(_read_state(channel, None, now)[0] == "starved")
    return load


def read_health(
    channel: Channel, why_blocked: str | None, now: float, born_at: float
) -> ChannelHealth:
    """The times are those of the sender's clock, which reads as Unix time."""
    state, since, reason = _read_state(channel, why_blocked if channel.pending else None, now)
    return ChannelHealth(
        state,
        datetime.fromtimestamp(max(since, born_at), UTC),
        reason,
        bool(channel.pending) and _is_circuit_open(channel),
        channel.destination.concurrency.value,
        channel.destination.batch_size.messages,
    )


def _is_circuit_open(channel: Channel) -> bool:
    return channel.evidence.circuit.is_open or channel.destination.circuit.is_open


def _read_state(
    channel: Channel, why_blocked: str | None, now: float
) -> tuple[ChannelState, float, str | None]:
    """The state, when it began, and the reason for it."""
    condition, destination = channel.condition, channel.destination
    patience = destination.settings.handler_timeout / 3
    since = condition.changed_at
    if channel.attempts:
        silent_since = max(channel.attempts[0].started_at, condition.answered_at)
        if why_blocked is None and now - silent_since > patience:
            why_blocked = f"the handler has not answered for {now - silent_since:.0f} s"
        if why_blocked is not None and not condition.is_failing:
            since = silent_since
    if why_blocked is not None:
        return "blocked", since, why_blocked
    if condition.is_failing:
        return "backing_off", since, condition.last_error
    if destination.open_error is not None:
        return "backing_off", since, destination.open_error
    is_down = destination.circuit.is_open and destination.slots.has_room_in("regular")
    if channel.pending and (is_down or destination.paused_until > now):
        waits_since = min(channel.oldest_accepted_at(), now)
        return "backing_off", max(waits_since, destination.failing_since), destination.last_error
    if not channel.attempts and now - channel.ready_since > patience:
        reason = (
            f"it has waited {now - channel.ready_since:.0f} s for a call; other channels hold the "
            "slots, or its destination is at a limit"
        )
        return "starved", channel.ready_since, reason
    return "flowing", since, condition.last_error
