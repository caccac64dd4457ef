"""The worker's public face."""

import logging
import os
import signal
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Unpack

from ..._core.binding import check_handler
from ..._core.errors import ConfigurationError
from ..._core.handler import MessageHandler
from ..._core.payload_types import declare
from ..._core.settings import DestinationOptions, check_channel, check_weight
from ..._core.stats import WorkerStats
from ..queue import Queue
from .chores import Chore
from .context import WorkerContext
from .session import Reason, WorkerSession
from .settings import WorkerSettings
from .signals import on_each_signal
from .stats import stats_of
from .subscriptions import Subscriptions


class Worker:
    """Leases messages from a queue, hands them to handlers, and acknowledges those that succeed.

    Add a handler, and await `run`. The constructor does no I/O. Every method but `run` is safe from
    any thread. The attributes `queue`, `settings` and `channels` may be replaced before `run`.

    Args:
        queue: From `open_queue`.
        settings: Limits and timing. The default is `WorkerSettings()`.
        channels: Serve only these channels.
        name: The worker's name in logs and metrics.
        logger: Replaces the logger `batchsender.<name>`.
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
        self._subscriptions = Subscriptions()
        self.queue = queue
        self.settings = settings or WorkerSettings()
        self.channels = channels
        self.name = name
        self._logger = logger or logging.getLogger("batchsender").getChild(name)
        self._session: WorkerSession | None = None
        self._stop_first = False
        self._signals = 0

    @property
    def channels(self) -> list[str] | None:
        """The channels that the worker is limited to, or None if it has no such limit."""
        return self._subscriptions.only or None

    @channels.setter
    def channels(self, channels: Iterable[str] | None) -> None:
        self._subscriptions.only = [channels] if isinstance(channels, str) else list(channels or ())

    @property
    def serves_every_channel(self) -> bool:
        """Whether the worker asks the queue which channels there are, and serves them all."""
        return self._subscriptions.has_every_channel

    def add_message_handler(
        self,
        handler: MessageHandler,
        channel: str | None = None,
        *,
        ordered: bool = False,
        **options: Unpack[DestinationOptions],
    ) -> None:
        """Hand the messages of `channel` to `handler`.

        With no `channel`, the handler serves every channel that has no handler of its own.
        `ordered` keeps the order of each key, if every worker of the channel asks for it.

        The `options` are those of a sender, except `linger` and `min_batch_interval`. They hold for
        this handler, on all of its channels.

        Raises:
            ConfigurationError: The channel has a handler already, `handler` is no handler, or an
                option is wrong or differs from one given earlier.
            InvalidMessage: The queue does not allow the channel's name.
            Unsupported: The queue cannot keep order.
        """
        check_handler(handler)
        if ordered:
            self.queue.check_order()
        if channel is not None:
            check_channel(channel)
            if channel in (self.channels or [channel]):
                self.queue.check_channel(channel)
        if channel in self._subscriptions.handlers or (
            self._session and channel in self._session.pollers
        ):
            which = "every other channel" if channel is None else f"channel {channel!r}"
            raise ConfigurationError(f"{which} has a handler already; give each channel one")
        self._subscriptions.add(handler, channel, ordered, options)
        if channel is not None and channel in self._subscriptions.named_channels():
            self._tell(lambda session: session.open_poller(channel))

    def _add_chore(self, chore: Chore) -> None:
        """Only before `run`."""
        self._subscriptions.chores.append(chore)

    def channel(self, name: str, payload_type: type) -> None:
        """Decode the channel's payloads as `payload_type`, and set aside any that does not fit.

        Raises:
            ConfigurationError: The channel has another type, or `payload_type` is no type.
        """
        declare(self._subscriptions.payload_types, name, payload_type)

    def set_channel_weight(self, channel: str, weight: float) -> None:
        """Set the channel's share of the slots' time, among channels with a backlog (default 1).

        Raises:
            ConfigurationError: The weight is not a number above 0.
        """
        check_weight(channel, weight)
        self._subscriptions.weights[channel] = weight
        self._tell(lambda session: session.reweigh(channel))

    @property
    def concurrency(self) -> int:
        """The most handler calls at once. `resize` changes it."""
        return self.settings.concurrency

    def resize(self, concurrency: int) -> None:
        """Set the number of handler calls at once. Those that run now are not cut short.

        Raises:
            ConfigurationError: The number is below 1.
        """
        self.settings = replace(self.settings, concurrency=concurrency)
        self._tell(WorkerSession.wake)

    async def run(self) -> Reason:
        """Handle messages until the worker stops, and return the reason, such as "signal".

        If the call is cancelled, the messages in progress are released.

        Raises:
            ConfigurationError: It is running already.
            NoHandler: It has no handler for a channel that it is to serve.
            QueueError: It reached `max_idle` because the queue could not be reached.
            Unsupported: The queue's service cannot do something that it needs.
        """
        if self._session is not None:
            raise ConfigurationError("this worker is running already; resize() it to do more")
        self._subscriptions.check()
        if self.settings.ordered or self._subscriptions.ordered:
            self.queue.check_order()
        for name in self._subscriptions.named_channels():
            self.queue.check_channel(name)
        context = WorkerContext(self.name, self.queue, self.settings, self._logger)
        self._signals = 0
        self._session = WorkerSession(context, self._subscriptions, lambda: self.concurrency)
        try:
            if self._stop_first:
                self._session.stop("stopped")
            with on_each_signal(self._on_signal):
                reason = await self._session.run()
        finally:
            self._session = None
            self._stop_first = False
        self._logger.info("the worker has stopped: %s", reason)
        return reason

    def stop(self, *, release: bool = False) -> None:
        """Take no more messages, and finish those in progress or, with `release`, release them."""
        self._stop_first = True
        self._tell(lambda session: session.stop("stopped", release=release))

    def _on_signal(self) -> None:
        self._signals += 1
        if self._signals > 2:  # A handler blocks the loop, so the second did nothing.
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        self._tell(partial(WorkerSession.stop, reason="signal", release=self._signals > 1))

    def _tell(self, change: Callable[[WorkerSession], None]) -> None:
        if session := self._session:
            session.context.loop.call_soon(partial(change, session))

    def stats(self) -> WorkerStats:
        """Return the worker's counts, and the latest reading of the queue's backlog.

        `enqueued` counts the messages that it took, `sent` those that it handled, and `retried`
        those that it released. The worker reads the backlog only while something keeps calling
        this.
        """
        return stats_of(self._session, self._subscriptions, self.concurrency)

    def __repr__(self) -> str:
        return f"<Worker {self.name!r}>"
