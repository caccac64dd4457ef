"""The sender's channels by name, with their handlers, destinations and weights."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

from ..binding import HandlerBinding
from ..errors import ConfigurationError, InvalidMessage, NoHandler
from ..settings import DestinationSettings, SenderSettings
from ..stats import Labels, Tally
from .channel import Channel
from .destination import Destination


class ChannelRegistry:
    """Owns the channels, and forgets the one that has been idle longest when there are too many."""

    def __init__(self, settings: SenderSettings) -> None:
        self._settings = settings
        self._defaults = DestinationSettings.defaults_of(settings)
        #: By channel name. None stands for every other channel.
        self.bindings: dict[str | None, HandlerBinding] = {}
        #: By the `id` of the handler.
        self.destinations: dict[int, Destination] = {}
        #: These outlast their channels.
        self.weights: dict[str, float] = {}
        self.labels = Labels()
        self.channels: dict[str, Channel] = {}
        #: Each channel is in one of these two. A busy one has messages pending or puts waiting.
        self.busy: dict[Channel, None] = {}
        self._idle: OrderedDict[Channel, None] = OrderedDict()  # The longest idle first.
        self._channel_counts: Counter[Destination] = Counter()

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

    def destination_of(self, binding: HandlerBinding) -> Destination:
        return self.destinations[id(binding.handler)]

    def add_binding(
        self, name: str | None, binding: HandlerBinding, options: Mapping[str, Any]
    ) -> Destination:
        if name in self.bindings:
            which = "every other channel" if name is None else f"channel {name!r}"
            raise ConfigurationError(f"{which} has a handler already; give each channel one")
        known = None if name is None else self.channels.get(name)
        if known in self.busy:
            raise ConfigurationError(
                f"channel {name!r} has messages pending for the default handler; "
                "add its own before it is used, or after wait_for_idle()"
            )
        handler = binding.handler
        destination = self.destinations.get(id(handler)) or Destination(handler, self._defaults)
        destination.configure(options)
        self.destinations[id(handler)] = destination
        self.bindings[name] = binding
        if known is not None:
            self._channel_counts[known.destination] -= 1
            self._channel_counts[destination] += 1
            known.bind(binding, destination)
        elif name is not None and self.has_room_for_a_channel:
            self.open(name)
        return destination

    @property
    def has_room_for_a_channel(self) -> bool:
        return len(self.channels) < self._settings.max_channels or bool(self._idle)

    def open(self, name: str) -> Channel:
        if len(self.channels) >= self._settings.max_channels and self._idle:
            forgotten, _ = self._idle.popitem(last=False)
            del self.channels[forgotten.name]
            self._channel_counts[forgotten.destination] -= 1
        binding = self.binding_for(name)
        destination = self.destination_of(binding)
        channel = Channel(name, binding, destination, self.labels.claim(name), self._settings)
        channel.share.weight = self.weights.get(name, 1)
        self.channels[name] = channel
        self._idle[channel] = None
        self._channel_counts[destination] += 1
        return channel

    def set_weight(self, name: str, weight: float) -> Channel | None:
        """Return the channel, if it exists."""
        self.weights[name] = weight
        return self.channels.get(name)

    def set_busy(self, channel: Channel, is_busy: bool) -> None:
        if is_busy:
            self.busy[channel] = None
            self._idle.pop(channel, None)
        elif channel in self.busy:
            del self.busy[channel]
            self._idle[channel] = None

    def has_other_channels(self, destination: Destination, names: set[str]) -> bool:
        """A channel is known once it has its own handler, a weight or a message."""
        if self._channel_counts[destination] > len(names):
            return True
        default = self.bindings.get(None)
        if default is None or default.handler is not destination.handler:
            return False
        return any(name not in names and name not in self.bindings for name in self.weights)

    def total(self) -> Tally:
        total = Tally()
        for series in self.labels.series.values():
            total.add(series.tally)
        return total
