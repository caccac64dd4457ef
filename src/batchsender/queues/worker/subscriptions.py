"""Which channels a worker serves, with what handler and what weight."""

from ..._core.binding import HandlerBinding
from ..._core.errors import NoHandler
from ..._core.handler import MessageHandler
from ..._core.stats import Labels
from .poller import ChannelPoller


class Subscriptions:
    def __init__(self) -> None:
        self.handlers: dict[str | None, MessageHandler] = {}  # None is every other channel
        self.weights: dict[str, float] = {}
        self.only: list[str] = []  # if there are any, no other channel is served
        self.labels = Labels()

    @property
    def has_every_channel(self) -> bool:
        return None in self.handlers and not self.only

    def named_channels(self) -> list[str]:
        """Those that are served whether or not the queue lists them."""
        named = [*self.handlers, *(self.weights if None in self.handlers else ())]
        return list(self.only or dict.fromkeys(filter(None, named)))

    def check(self) -> None:
        missing = [name for name in self.only if name not in self.handlers]
        if not self.handlers or (missing and None not in self.handlers):
            whose = f"channel {missing[0]!r}" if missing else "the worker"
            raise NoHandler(f"{whose} has no handler; call add_message_handler(handler) first")

    def poller_for(self, name: str, sizes: tuple[int, int]) -> ChannelPoller:
        handler = self.handlers[name if name in self.handlers else None]
        return ChannelPoller(name, HandlerBinding(handler), self.labels.claim(name), sizes)
