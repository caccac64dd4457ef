"""The sender for programs with no event loop: a `QueueMessageSender` on a thread of its own."""

import logging
import os
from collections.abc import Callable, Iterable
from functools import partial
from os import getpid
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

from ..errors import UndeliveredError, WouldDeadlock
from ..handler import MessageHandler
from ..health import Health
from ..message import Message
from ..payload_types import declare
from ..sender import Headers, QueueMessageSender, lifecycle_of
from ..settings import DestinationOptions, SenderSettings
from ..stats import Stats
from ..typed_channel import BlockingTypedChannel, ChannelView
from .lifecycle import BlockingLifecycle

T = TypeVar("T")


class BlockingSender:
    """`QueueMessageSender` in blocking form. It starts on first use, and drains at exit.

    Every method is safe from any thread. In a forked child it is empty and not yet started. If
    the program drops it, it delivers what it has and then closes.

    Raises:
        ConfigurationError: An argument is of the wrong kind.
    """

    def __init__(
        self,
        settings: SenderSettings | None = None,
        *,
        name: str = "default",
        on_failure: MessageHandler | Callable[[list[Message]], object] | None = None,
        logger: logging.Logger | None = None,
        spool: str | os.PathLike[str] | None = None,
    ) -> None:
        self._sender = QueueMessageSender(
            settings, name=name, on_failure=on_failure, logger=logger, spool=spool
        )
        self._lifecycle = BlockingLifecycle(self._sender, has_a_spool=spool is not None)

    def __del__(self) -> None:
        if hasattr(self, "_lifecycle"):  # The constructor may have raised.
            self._lifecycle.reclaim()

    @property
    def name(self) -> str:
        return self._lifecycle.sender.name

    @property
    def settings(self) -> SenderSettings:
        return self._lifecycle.sender.settings

    def add_message_handler(
        self,
        handler: MessageHandler,
        channel: str | None = None,
        *,
        ordered: bool = False,
        **options: Unpack[DestinationOptions],
    ) -> None:
        """Send `channel` to `handler`; with no channel, every one that has none of its own.

        Raises:
            ConfigurationError: The channel has a handler or pending messages already, `handler` is
                no handler, or an option is wrong or differs from one given earlier.
        """
        self._lifecycle.sender.add_message_handler(handler, channel, ordered=ordered, **options)

    def set_channel_weight(self, channel: str, weight: float) -> None:
        """Set the channel's share of worker time among those with a backlog (default 1).

        Raises:
            ConfigurationError: The weight is not a number above 0.
        """
        self._lifecycle.sender.set_channel_weight(channel, weight)

    def channel(self, name: str, payload_type: type[T]) -> BlockingTypedChannel[T]:
        """A view that sends only this type to the channel. A spool gives it back as this type.

        Raises:
            ConfigurationError: The channel has another type, or `payload_type` is no type.
        """
        types = lifecycle_of(self._lifecycle.sender).state.payload_types
        return BlockingTypedChannel(self, name, declare(types, name, payload_type))

    # Sending.

    def enqueue(
        self, payload: Any, channel: str, key: str | None = None, headers: Headers = None
    ) -> None:
        """Accept the message or raise. Never waits for room; safe from threads and signals.

        Raises:
            BufferFull: There is no room now, and `when_full` is "raise".
            InvalidMessage: The handler could never send it. MessageTooLarge and EncodeError are
                kinds of this.
            NoHandler: The channel has no handler.
            SenderClosed: The sender is closing or closed, or the process has drained its senders.
            SpoolError: The spool cannot be opened, or takes no messages now.
        """
        if self._lifecycle.ready_in == getpid():  # A fork that runs no hooks changes only this.
            self._sender.enqueue(payload, channel, key, headers)
        else:
            with self._lifecycle.using():
                self._sender.enqueue(payload, channel, key, headers)

    def enqueue_many(self, payloads: Iterable[Any], channel: str) -> None:
        """As `enqueue`, for all of the payloads or none. It raises the same errors."""
        if self._lifecycle.ready_in == getpid():
            self._sender.enqueue_many(payloads, channel)
        else:
            with self._lifecycle.using():
                self._sender.enqueue_many(payloads, channel)

    def broadcast(
        self,
        payload: T,
        channels: Iterable[str | ChannelView[T]],
        key: str | None = None,
        headers: Headers = None,
    ) -> None:
        """As `enqueue`, on every one of the channels or on none. It raises the same errors."""
        with self._lifecycle.using():
            self._sender.broadcast(payload, channels, key, headers)

    def resubmit(self, messages: Iterable[Message]) -> None:
        """Accept messages that were given up, all or none. It raises as `enqueue` does."""
        with self._lifecycle.using():
            self._sender.resubmit(messages)

    def put(
        self,
        payload: Any,
        channel: str,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """As `enqueue`, but wait up to `timeout` for room. An interrupted wait accepts nothing.

        Raises:
            BufferFull: No room came in time.
            WouldDeadlock: The caller is on the sender's loop, or has interrupted the sender. Or
                there is no room, and the caller is one of its own handlers.
            InvalidMessage, NoHandler, SenderClosed, SpoolError: As for `enqueue`.
        """
        if self._lifecycle.ready_in == getpid() and not self._lifecycle.thread.is_current:
            self._sender.put_blocking(payload, channel, key, headers, timeout)
            return
        with self._lifecycle.using(may_block=True):
            if self._lifecycle.thread.is_current:
                raise WouldDeadlock("put() would block the sender's own loop; use enqueue()")
            self._sender.put_blocking(payload, channel, key, headers, timeout)

    put_blocking = put

    def send(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """As `put`, then wait until the destination confirms the message or it is given up.

        `timeout` bounds only the wait for room. Interrupting after that leaves delivery as it was.

        Raises:
            DeliveryFailed: The message was given up.
            WouldDeadlock: The caller is one of the sender's own handlers, or has interrupted it.
            BufferFull, InvalidMessage, NoHandler, SenderClosed, SpoolError: As for `put`.
        """
        send = partial(self._lifecycle.sender.send, key=key, headers=headers, timeout=timeout)
        self._lifecycle.run("send()", partial(send, payload, channel))

    # Waiting.

    def wait_for_idle(self, timeout: float | None = None) -> bool:
        """True once every message is sent or given up; False if `timeout` passes first.

        Raises:
            DeliveryStalled: There is no `timeout`, and all that is pending has been failing for
                `shutdown_timeout`. With `timeout=math.inf` it waits for ever.
            WouldDeadlock: The caller is one of the sender's own handlers, or has interrupted it.
            SenderClosed, SpoolError: This is the first use, and the sender cannot start.
        """
        return self._lifecycle.watch(
            "wait_for_idle()", self._lifecycle.sender.wait_for_idle, timeout
        )

    def flush(self, timeout: float | None = None) -> bool:
        """As `wait_for_idle`, for the messages accepted before this call. It ends any linger.

        It is also False if one of them is lost and no earlier flush has said so.

        Raises:
            DeliveryStalled, SenderClosed, SpoolError, WouldDeadlock: As for `wait_for_idle`.
        """
        return self._lifecycle.watch("flush()", self._lifecycle.sender.flush, timeout)

    # Counts.

    def stats(self) -> Stats:
        """A frozen snapshot."""
        return self._lifecycle.sender.stats()

    def health(self) -> Health:
        """Whether each channel is flowing, backing off or blocked.

        Raises:
            SenderClosed, SpoolError: This is the first use, and the sender cannot start.
        """
        # Otherwise a readiness probe would keep away the traffic that starts the sender.
        with self._lifecycle.using():
            return self._sender.health()

    @property
    def enqueued_message_count(self) -> int:
        return self._lifecycle.sender.enqueued_message_count

    @property
    def sent_message_count(self) -> int:
        return self._lifecycle.sender.sent_message_count

    @property
    def failed_message_count(self) -> int:
        return self._lifecycle.sender.failed_message_count

    @property
    def pending_message_count(self) -> int:
        return self._lifecycle.sender.pending_message_count

    @property
    def undelivered(self) -> list[Message]:
        """What the latest close could neither send nor pass to `on_failure`."""
        return self._lifecycle.sender.undelivered

    # Starting and closing.

    def start(self) -> None:
        """Begin now and not on first use, or again after `close`. Does nothing if running.

        Raises:
            SpoolError: The spool cannot be opened.
            WouldDeadlock: The sender is closing, and the caller is one of its own handlers or has
                interrupted it.
        """
        self._lifecycle.start()

    def close(self, timeout: float | None = None) -> None:
        """Refuse new messages, and send the rest for up to `timeout` (`shutdown_timeout`).

        What is left stays in the spool or, without one, goes to `on_failure`.

        Raises:
            UndeliveredError: Messages are left, and neither of those took them.
            WouldDeadlock: The caller is one of the sender's own handlers, or has interrupted it.
        """
        if leftovers := self._lifecycle.close(timeout):
            raise UndeliveredError(leftovers)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:  # The body's error comes first. `undelivered` has the leftovers.
            self._lifecycle.close(None)

    def __repr__(self) -> str:
        return f"<BlockingSender {self.name!r}>"


def blocking_lifecycle_of(sender: BlockingSender) -> BlockingLifecycle:
    """For the other parts of this library that drive a blocking sender or look inside it."""
    return sender._lifecycle
