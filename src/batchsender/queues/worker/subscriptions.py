"""Which channels a worker serves, with what handler, options and weight."""

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import Any

from ..._core.engine.destination import Destination
from ..._core.errors import ConfigurationError, NoHandler
from ..._core.handler import NO_LIMIT, MessageHandler
from ..._core.payload_types import PayloadType
from ..._core.runtime.adapters import payload_type_of
from ..._core.settings import DestinationSettings, merge_options
from ..._core.stats import Labels
from .backlog import Interest
from .chores import Chore
from .settings import WorkerSettings, check_retry

#: A worker leases only what is there, so it never waits for a fuller batch.
_SENDERS_OWN_OPTIONS = ("linger", "min_batch_interval")


class Subscriptions:
    """Owns what the user has asked a worker to serve. It outlasts each session."""

    def __init__(self) -> None:
        #: By channel name. None stands for every other channel.
        self.handlers: dict[str | None, MessageHandler] = {}
        self._options: dict[int, dict[str, Any]] = {}  # By the `id` of the handler.
        #: The keys of `handlers` that were added with `ordered=True`.
        self.ordered: set[str | None] = set()
        #: The types that channels were given, and those that the handlers' annotations name.
        self.payload_types: dict[str, PayloadType] = {}
        self._annotated: dict[str | None, PayloadType | None] = {}
        self.weights: dict[str, float] = {}
        #: If there are any, no other channel is served.
        self.only: list[str] = []
        self.chores: list[Chore] = []
        self.labels = Labels()
        self.interest = Interest()

    def add(
        self,
        handler: MessageHandler,
        channel: str | None,
        ordered: bool,
        options: Mapping[str, Any],
    ) -> None:
        merged = merge_options(self._options.get(id(handler), {}), options)
        for name in _SENDERS_OWN_OPTIONS:
            if name in merged:
                raise ConfigurationError(f"{name} has no effect in a worker; leave it out")
        check_retry(replace(_defaults_of(WorkerSettings()), **merged).retry)
        self._annotated[channel] = payload_type_of(handler)
        self._options[id(handler)] = merged
        if ordered:
            self.ordered.add(channel)
        self.handlers[channel] = handler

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

    def handler_for(self, name: str) -> MessageHandler:
        return self.handlers[name if name in self.handlers else None]

    def type_of(self, name: str) -> PayloadType | None:
        annotated = self._annotated[name if name in self.handlers else None]
        return self.payload_types.get(name, annotated)

    def is_ordered(self, name: str) -> bool:
        return (name if name in self.handlers else None) in self.ordered

    def options_of(self, handler: MessageHandler) -> Mapping[str, Any]:
        return self._options[id(handler)]


def make_destination(handler: MessageHandler, settings: WorkerSettings) -> Destination:
    return Destination(handler, _defaults_of(settings))


def _defaults_of(settings: WorkerSettings) -> DestinationSettings:
    """The worker's own concurrency and lease size are applied elsewhere, since they can change."""
    return DestinationSettings(
        max_concurrency=NO_LIMIT,
        requests_per_worker=NO_LIMIT,
        handler_timeout=settings.handler_timeout or inf,
        retry=settings.retry,
    )
