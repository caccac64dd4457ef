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
    """A sender for programs with no event loop. It sends from a thread of its own.

    It takes the arguments of `QueueMessageSender`, starts on first use, and sends its pending
    messages when the program exits. Every method is safe from any thread.

    In a forked child the sender is empty and not yet started. If the program drops its last
    reference, the sender delivers what it holds and then closes.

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
        """The sender's name in logs and metrics."""
        return self._lifecycle.sender.name

    @property
    def settings(self) -> SenderSettings:
        """The settings that the sender was made with."""
        return self._lifecycle.sender.settings

    def add_message_handler(
        self,
        handler: MessageHandler,
        channel: str | None = None,
        *,
        ordered: bool = False,
        **options: Unpack[DestinationOptions],
    ) -> None:
        """Send the messages of `channel` to `handler`.

        With no `channel`, the handler serves every channel that has no handler of its own.
        `ordered` and the `options` are those of `QueueMessageSender.add_message_handler`.

        Raises:
            ConfigurationError: The channel has a handler or pending messages already, `handler` is
                no handler, or an option is wrong or differs from one given earlier.
        """
        self._lifecycle.sender.add_message_handler(handler, channel, ordered=ordered, **options)

    def set_channel_weight(self, channel: str, weight: float) -> None:
        """Set the channel's share of the slots' time, among channels with a backlog (default 1).

        Raises:
            ConfigurationError: The weight is not a number above 0.
        """
        self._lifecycle.sender.set_channel_weight(channel, weight)

    def channel(self, name: str, payload_type: type[T]) -> BlockingTypedChannel[T]:
        """Return a view of the channel that accepts only payloads of `payload_type`.

        Payloads that are read back from a spool are decoded as that type.

        Raises:
            ConfigurationError: The channel has another type, or `payload_type` is no type.
        """
        types = lifecycle_of(self._lifecycle.sender).state.payload_types
        return BlockingTypedChannel(self, name, declare(types, name, payload_type))

    # Sending.

    def enqueue(
        self, payload: Any, channel: str, key: str | None = None, headers: Headers = None
    ) -> None:
        """Accept one message, to be sent in the background, or raise.

        It never waits for room, and is safe in threads and signal handlers.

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
        """Accept all of the payloads, or none of them. It raises the errors of `enqueue`."""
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
        """Enqueue the payload on all of the channels, or on none. It raises as `enqueue` does."""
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
        """Like `enqueue`, but wait up to `timeout` seconds for room in the buffer.

        If the wait is interrupted, the message was not accepted.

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

    #: Another name for `put`, so that code in a thread can use either kind of sender.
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
        """Like `put`, but also wait until the message is confirmed or given up.

        `timeout` limits only the wait for room. Once the message is accepted, interrupting the call
        does not stop its delivery.

        Raises:
            DeliveryFailed: The message was given up.
            WouldDeadlock: The caller is one of the sender's own handlers, or has interrupted it.
            BufferFull, InvalidMessage, NoHandler, SenderClosed, SpoolError: As for `put`.
        """
        send = partial(self._lifecycle.sender.send, key=key, headers=headers, timeout=timeout)
        self._lifecycle.run("send()", partial(send, payload, channel))

    # Waiting.

    def wait_for_idle(self, timeout: float | None = None) -> bool:
        """Wait until every message is sent or given up. Return False if `timeout` passes first.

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
        """Send the messages accepted before this call without lingering, and wait for them.

        Return False if `timeout` passes first, or if one of those messages is lost and no earlier
        flush has reported the loss.

        Raises:
            DeliveryStalled, SenderClosed, SpoolError, WouldDeadlock: As for `wait_for_idle`.
        """
        return self._lifecycle.watch("flush()", self._lifecycle.sender.flush, timeout)

    # Counts.

    def stats(self) -> Stats:
        """Return a snapshot of the counts, in total and by channel."""
        return self._lifecycle.sender.stats()

    def health(self) -> Health:
        """Report whether each channel is flowing. This starts the sender, as any first use does.

        Raises:
            SenderClosed, SpoolError: This is the first use, and the sender cannot start.
        """
        # Otherwise a readiness probe would keep away the traffic that starts the sender.
        with self._lifecycle.using():
            return self._sender.health()

    @property
    def enqueued_message_count(self) -> int:
        """How many messages have been accepted. It is 0 if `statistics_enabled` is off."""
        return self._lifecycle.sender.enqueued_message_count

    @property
    def sent_message_count(self) -> int:
        """How many messages have been confirmed. It is 0 if `statistics_enabled` is off."""
        return self._lifecycle.sender.sent_message_count

    @property
    def failed_message_count(self) -> int:
        """How many messages have been given up. It is 0 if `statistics_enabled` is off."""
        return self._lifecycle.sender.failed_message_count

    @property
    def pending_message_count(self) -> int:
        """How many messages are accepted, and neither sent nor given up."""
        return self._lifecycle.sender.pending_message_count

    @property
    def undelivered(self) -> list[Message]:
        """The messages that the latest close could neither send nor pass to `on_failure`."""
        return self._lifecycle.sender.undelivered

    # Starting and closing.

    def start(self) -> None:
        """Start before the first use, or restart after `close`. It does nothing if running.

        Raises:
            SpoolError: The spool cannot be opened.
            WouldDeadlock: The sender is closing, and the caller is one of its own handlers or has
                interrupted it.
        """
        self._lifecycle.start()

    def close(self, timeout: float | None = None) -> None:
        """Refuse new messages, and send the pending ones for up to `timeout` seconds.

        `timeout` defaults to the setting `shutdown_timeout`. Messages that are still unsent stay in
        the spool or, without a spool, go to `on_failure`.

        Raises:
            UndeliveredError: Messages are left, and neither a spool nor `on_failure` took them.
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
