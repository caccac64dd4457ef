"""The worker's public face."""

import logging
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from ..._core.errors import ConfigurationError, NoHandler, needs_extra
from ..._core.handler import MessageHandler
from ..._core.route import Route
from ..._core.sender import check_channel, check_weight
from ..._core.stats import ChannelStats, Labels, Load, Stats, Tally
from ..queue import Queue
from .lane import Lane
from .settings import WorkerSettings
from .shift import Reason, Shift
from .signals import on_each_signal


class Worker:
    """Leases messages from `queue`, hands them to handlers, and acknowledges those that succeed.

    `channels` limits it to those. Making one does no I/O. Every method but `run` is safe from any
    thread.
    """

    def __init__(
        self,
        queue: Queue,
        settings: WorkerSettings | None = None,
        *,
        channels: Iterable[str] | None = None,
        name: str = "worker",
        logger: logging.Logger | None = None,
    ) -> None:
        if not isinstance(queue, Queue):
            raise ConfigurationError("queue must be a Queue; get one from open_queue(url)")
        if not isinstance(settings, WorkerSettings | None):
            raise ConfigurationError("settings must be a WorkerSettings")
        #: These three may be replaced before `run`.
        self.queue = queue
        self.settings = settings or WorkerSettings()
        self.channels = [channels] if isinstance(channels, str) else channels and list(channels)
        self.name = name
        self._logger = logger or logging.getLogger("batchsender").getChild(name)
        self._handlers: dict[str | None, MessageHandler] = {}
        self._weights: dict[str, float] = {}
        self._labels = Labels()
        self._shift: Shift | None = None
        self._stop_first = False
        self._signals = 0
        self._process: Any = None

    def add_message_handler(self, handler: MessageHandler, channel: str | None = None) -> None:
        """Hand `channel` to `handler`; with no channel, every one that has none of its own."""
        Route(handler)
        if channel is not None:
            check_channel(channel)
        if channel in self._handlers or (self._shift and channel in self._shift.lanes):
            which = "every other channel" if channel is None else f"channel {channel!r}"
            raise ConfigurationError(f"{which} has a handler already; give each channel one")
        self._handlers[channel] = handler
        if channel is not None and channel in self._named_channels():
            self.queue._name_of(channel)
            self._tell(lambda shift: shift.open_lane(channel))

    def set_channel_weight(self, channel: str, weight: float) -> None:
        """Set the channel's share of worker time among those with a backlog (default 1)."""
        check_weight(channel, weight)
        self._weights[channel] = weight
        self._tell(lambda shift: shift.reweigh(channel))

    @property
    def concurrency(self) -> int:
        return self.settings.concurrency

    def resize(self, concurrency: int) -> None:
        """Set the number of handler calls at once. Those that run now are not cut short."""
        self.settings = replace(self.settings, concurrency=concurrency)
        self._tell(Shift.wake)

    async def run(self) -> Reason:
        """Work until there is a reason to stop, and return it. If cancelled, release the work."""
        if self._shift is not None:
            raise ConfigurationError("this worker is running already; resize() it to do more")
        self._check()
        self._shift, self._signals = Shift(self), 0
        try:
            if self._stop_first:
                self._shift.stop("stopped")
            with on_each_signal(self._on_signal):
                reason = await self._shift.run()
        finally:
            self._shift, self._stop_first = None, False
        self._logger.info("the worker has stopped: %s", reason)
        return reason

    def stop(self, *, release: bool = False) -> None:
        """Take no more messages, and finish the work in hand or, with `release`, give it back."""
        self._stop_first = True
        self._tell(lambda shift: shift.stop("stopped", release=release))

    def _on_signal(self) -> None:
        self._signals += 1
        if self._signals > 2:  # a handler blocks the loop, so that the second did nothing
            os.kill(os.getpid(), signal.SIGKILL)
        self._tell(partial(Shift.stop, reason="signal", release=self._signals > 1))

    def _tell(self, change: Callable[[Shift], None]) -> None:
        if shift := self._shift:
            shift.loop.call_soon(partial(change, shift))

    def _check(self) -> None:
        missing = [name for name in self.channels or () if name not in self._handlers]
        if not self._handlers or (missing and None not in self._handlers):
            whose = f"channel {missing[0]!r}" if missing else "the worker"
            raise NoHandler(f"{whose} has no handler; call add_message_handler(handler) first")
        for name in self._named_channels():
            self.queue._name_of(name)
        if self.settings.max_memory is not None:
            with needs_extra("cli"):
                import psutil
            self._process = psutil.Process()

    def stats(self) -> Stats:
        """As a sender's, with `enqueued` for what it took and `retried` for what it gave back."""
        shift, loads = self._shift, defaultdict[object, Load](Load)
        for turn in list(shift.turns) if shift else ():
            for owner in (turn.lane, turn.lane.series, None):
                loads[owner].add(turn.load(time.monotonic()))
        lanes = list(shift.lanes.values()) if shift else []
        channels = {lane.name: ChannelStats(*lane.tally.figures(loads[lane])) for lane in lanes}
        series, total = {}, Tally()
        for label, each in list(self._labels.series.items()):
            series[label] = each.freeze(loads[each])
            total.add(each.tally)
        figures = total.figures(loads[None])
        return Stats(*figures, MappingProxyType(channels), MappingProxyType(series))

    def __repr__(self) -> str:
        return f"<Worker {self.name!r}>"

    # For its shift.

    @property
    def _serves_every_channel(self) -> bool:
        return None in self._handlers and not self.channels

    def _named_channels(self) -> list[str]:
        named = [*self._handlers, *(self._weights if None in self._handlers else ())]
        return list(self.channels or dict.fromkeys(filter(None, named)))

    def _lane_for(self, name: str) -> Lane:
        self.queue._name_of(name)
        handler = self._handlers.get(name) or self._handlers[None]
        batch_size = min(self.settings.batch_size, self.queue.max_batch_messages)
        return Lane(name, Route(handler), self._labels.claim(name), batch_size)

    def _is_past_its_memory(self) -> bool:
        limit = self.settings.max_memory
        return limit is not None and self._process.memory_info().rss > limit
