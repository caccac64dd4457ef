"""The sender's channels by name, with their handlers and weights."""

from collections import OrderedDict
from types import MappingProxyType

from ..binding import HandlerBinding
from ..errors import ConfigurationError, InvalidMessage, NoHandler
from ..settings import SenderSettings
from ..stats import ChannelStats, Labels, Load, Stats, Tally
from .channel import Channel


class ChannelRegistry:
    def __init__(self, settings: SenderSettings) -> None:
        self._settings = settings
        self.bindings: dict[str | None, HandlerBinding] = {}  # None stands for every other channel
        self.weights: dict[str, float] = {}
        self.channels: dict[str, Channel] = {}
        self.busy: dict[Channel, None] = {}
        self._idle: OrderedDict[Channel, None] = OrderedDict()  # longest idle first
        self.changed: dict[Channel, None] = {}  # since the scheduler last looked
        self.labels = Labels()

    def binding_for(self, name: str) -> HandlerBinding:
        """Needs no lock."""
        if not isinstance(name, str) or not name:
            raise InvalidMessage("channel must be a str that is not empty, such as 'events'")
        binding = self.bindings.get(name) or self.bindings.get(None)
        if binding is None:
            raise NoHandler(
                f"channel {name!r} has no handler; call add_message_handler(handler) "
                f"or add_message_handler(handler, channel={name!r}) first"
            )
        return binding

    def add_binding(self, name: str | None, binding: HandlerBinding) -> None:
        if name in self.bindings:
            which = "every other channel" if name is None else f"channel {name!r}"
            raise ConfigurationError(f"{which} has a handler already; give each channel one")
        known = None if name is None else self.channels.get(name)
        if known in self.busy:
            raise ConfigurationError(
                f"channel {name!r} has messages pending for the default handler; "
                "add its own before it is used, or after wait_for_idle()"
            )
        self.bindings[name] = binding
        if known is not None:
            known.binding = binding
            known.clear()
        elif name is not None and self.has_room_for_a_channel:
            self.open(name)

    @property
    def has_room_for_a_channel(self) -> bool:
        return len(self.channels) < self._settings.max_channels or bool(self._idle)

    def open(self, name: str) -> Channel:
        if len(self.channels) >= self._settings.max_channels and self._idle:
            del self.channels[self._idle.popitem(last=False)[0].name]
        channel = Channel(name, self.binding_for(name), self.labels.claim(name), self._settings)
        channel.share.weight = self.weights.get(name, 1)
        self.channels[name] = channel
        self._idle[channel] = None
        return channel

    def note_change(self, channel: Channel, expecting: int = 0) -> None:
        self.changed[channel] = None
        if channel.pending or channel.waiting_puts or expecting:
            self.busy[channel] = None
            self._idle.pop(channel, None)
        elif channel in self.busy:
            del self.busy[channel]
            self._idle[channel] = None

    def knows_others_than(self, names: set[str]) -> bool:
        return len(self.channels) > len(names) or not self.weights.keys() <= names

    def total(self) -> Tally:
        total = Tally()
        for series in self.labels.series.values():
            total.add(series.tally)
        return total

    def snapshot(self, now: float) -> Stats:
        loads = {label: Load() for label in self.labels.series}
        total = Load()
        channels = {}
        for name, channel in self.channels.items():
            load = channel.load(now)
            channels[name] = ChannelStats(*channel.tally.figures(load))
            if channel.pending:
                loads[channel.series.label].add(load)
                total.add(load)
        series = {label: self.labels.series[label].freeze(load) for label, load in loads.items()}
        return Stats(
            *self.total().figures(total), MappingProxyType(channels), MappingProxyType(series)
        )
