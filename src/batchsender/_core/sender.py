"""The public face: each method checks its call, changes the state under the lock, and waits."""

import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from math import inf
from threading import get_ident
from time import monotonic
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

import anyio
import anyio.lowlevel

from .binding import HandlerBinding
from .engine.admission import Offer
from .engine.completion import Watch
from .errors import (
    ConfigurationError,
    DeliveryStalled,
    InvalidMessage,
    UndeliveredError,
    WouldDeadlock,
)
from .forks import renew_after_fork
from .handler import MessageHandler
from .health import Health
from .message import FlatMessage, Message
from .payload_types import declare
from .runtime import accepting
from .runtime.dead_letters import OnFailure, as_letter_handler
from .runtime.lifecycle import Lifecycle
from .runtime.loop import Waiter
from .runtime.state import State
from .settings import DestinationOptions, SenderSettings, check_channel, check_weight
from .sizes import SizeSampler
from .stats import Stats
from .typed_channel import ChannelView, TypedChannel

T = TypeVar("T")
Headers = Mapping[str, Any] | None


class QueueMessageSender:
    """Buffers messages by channel, and hands them to handlers in batches.

    Add a handler, start the sender with `async with`, and call `enqueue` from any task or thread.
    The constructor does no I/O.

    Args:
        settings: Limits and timing. The default is `SenderSettings()`.
        name: The sender's name in logs and metrics.
        on_failure: Receives every message that is given up. It is a function that takes a list of
            messages, or any handler.
        logger: Replaces the logger `batchsender.<name>`.
        spool: The path of a SQLite file that keeps messages until they are confirmed, so that they
            survive a crash.

    Raises:
        ConfigurationError: An argument is of the wrong kind.
    """

    def __init__(
        self,
        settings: SenderSettings | None = None,
        *,
        name: str = "default",
        on_failure: OnFailure | None = None,
        logger: logging.Logger | None = None,
        spool: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(settings, SenderSettings | None):
            raise ConfigurationError("settings must be a SenderSettings; see its from_mapping()")
        self.name = name
        settings = settings or SenderSettings()
        logger = logger or logging.getLogger("batchsender").getChild(name)
        letter_handler = None if on_failure is None else as_letter_handler(on_failure)
        if spool is None:
            state = State(settings, letter_handler)
        else:
            from .spool.state import SpoolState

            state = SpoolState(settings, letter_handler, logger, spool)
        self._lifecycle = Lifecycle(state, logger)
        self._keep_shortcuts()
        renew_after_fork(self._after_fork)

    def _keep_shortcuts(self) -> None:
        """`enqueue` runs for every message, so it should not have to look these up."""
        self._state = self._lifecycle.state
        self._reservations = self._state.admission.reservations
        self._binding_for = self._state.registry.binding_for
        self._channels = self._state.registry.channels

    def _after_fork(self) -> None:
        self._lifecycle.renew_in_a_child()
        self._keep_shortcuts()

    def __del__(self) -> None:
        if hasattr(self, "_lifecycle"):  # The constructor may have raised.
            self._lifecycle.reclaim()

    @property
    def settings(self) -> SenderSettings:
        """The settings that the sender was made with."""
        return self._state.settings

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
        `ordered` keeps the order of each key on this channel. The `options` replace the sender's
        settings for this handler, on all of its channels.

        Raises:
            ConfigurationError: The channel has a handler or pending messages already, `handler` is
                no handler, or an option is wrong or differs from one given earlier.
        """
        if channel is not None:
            check_channel(channel)
        binding = self._state.make_binding(handler, ordered)
        destination = self._state.lock.run(self._state.add_binding, channel, binding, options)
        if self._lifecycle.session is not None:
            self._lifecycle.session.open_handler(destination)

    def set_channel_weight(self, channel: str, weight: float) -> None:
        """Set the channel's share of the slots' time, among channels with a backlog (default 1).

        Raises:
            ConfigurationError: The weight is not a number above 0.
        """
        check_weight(channel, weight)
        self._lifecycle.change_when_safe(self._state.set_weight, channel, weight)

    def channel(self, name: str, payload_type: type[T]) -> TypedChannel[T]:
        """Return a view of the channel that accepts only payloads of `payload_type`.

        Payloads that are read back from a spool are decoded as that type.

        Raises:
            ConfigurationError: The channel has another type, or `payload_type` is no type.
        """
        return TypedChannel(self, name, declare(self._state.payload_types, name, payload_type))

    # Starting and closing.

    async def start(self) -> None:
        """Begin sending. This never waits for a destination, and does nothing if running.

        Raises:
            SpoolError: The spool cannot be opened.
            WouldDeadlock: One of the sender's own handlers called it during a close.
        """
        await self._lifecycle.start()

    async def aclose(self, timeout: float | None = None) -> None:
        """Refuse new messages, and send the pending ones for up to `timeout` seconds.

        `timeout` defaults to the setting `shutdown_timeout`. Messages that are still unsent stay in
        the spool or, without a spool, go to `on_failure`.

        Raises:
            UndeliveredError: Messages are left, and neither a spool nor `on_failure` took them.
            WouldDeadlock: One of the sender's own handlers called it.
        """
        if leftovers := await self._lifecycle.close(timeout):
            raise UndeliveredError(leftovers)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            await self.aclose()
        else:  # The body's error comes first. `undelivered` has the leftovers.
            await self._lifecycle.close(None)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Run the sender for as long as an ASGI app runs: `FastAPI(lifespan=sender.lifespan)`.

        It raises the errors of `start` and `aclose`.
        """
        async with self:
            yield

    # Sending. `enqueue` and `put_blocking` run for every message, so they are written for speed.
    # They repeat `wrap` and `take` inline, and have no keyword-only options, which slow a call.

    def enqueue(
        self, payload: Any, channel: str, key: str | None = None, headers: Headers = None
    ) -> None:
        """Accept one message, to be sent in the background, or raise.

        It never blocks, and is safe in tasks, threads and signal handlers. `key` groups messages
        for their order or their shard. `headers` travel beside the payload.

        Raises:
            BufferFull: There is no room now, and `when_full` is "raise".
            InvalidMessage: The handler could never send it. MessageTooLarge and EncodeError are
                kinds of this.
            NoHandler: The channel has no handler.
            SenderClosed: The sender is closing or closed.
            SpoolError: The spool takes no messages now.
        """
        try:
            reservation = self._reservations[channel]  # This is quicker than get().
        except KeyError:
            pass
        else:
            kind = type(payload) if key is None and headers is None else None
            channel = reservation.channel
            if (
                kind is reservation.bytes_type
                or (kind is reservation.text_type and payload.isascii())
            ) and (size := len(payload)) <= reservation.slot_size:
                message: Message = FlatMessage(
                    payload, channel, None, None, None, size, reservation.opened_at
                )
            elif (
                kind is reservation.object_type
                and monotonic() < reservation.sampler.guesses_until
                and 0 < (size := next(reservation.sampler.guesses, 0)) <= reservation.slot_size
            ):
                message = Message(payload, channel, None, None, None, size, reservation.opened_at)
            else:
                message = reservation.binding.wrap(
                    payload, channel, key, headers, reservation.sampler
                )
                if message._size > reservation.slot_size:
                    accepting.offer(self._lifecycle, reservation.binding, [message])
                    return
                message._accepted_at = reservation.opened_at
            entries = reservation.entries
            entries.append(message)
            if len(entries) > reservation.room and not reservation.has_accepted(message):
                accepting.offer(self._lifecycle, reservation.binding, [message])
            return
        binding, message = self._wrap(payload, channel, key, headers)
        accepting.offer(self._lifecycle, binding, [message])

    def enqueue_many(self, payloads: Iterable[Any], channel: str) -> None:
        """Accept all of the payloads, or none of them. It raises the errors of `enqueue`."""
        if isinstance(payloads, str | bytes | bytearray | Mapping):
            raise InvalidMessage(f"a {type(payloads).__name__} is one payload; use enqueue()")
        binding, known = self._binding_for(channel), self._channels.get(channel)
        sampler = known.sampler if known else SizeSampler(binding.largest_in(self.settings))
        if messages := [binding.wrap(each, channel, None, None, sampler) for each in payloads]:
            accepting.offer(self._lifecycle, binding, messages)

    async def put(
        self,
        payload: Any,
        channel: str,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """Like `enqueue`, but wait up to `timeout` seconds for room in the buffer.

        If the call is cancelled, the message was not accepted.

        Raises:
            BufferFull: No room came in time.
            WouldDeadlock: There is no room, and the sender is not started or the caller is one of
                its own handlers.
            InvalidMessage, NoHandler, SenderClosed, SpoolError: As for `enqueue`.
        """
        binding, message = self._wrap(payload, channel, key, headers)
        await accepting.put(self._lifecycle, binding, message, timeout)

    def put_blocking(
        self,
        payload: Any,
        channel: str,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """As `put`, for threads other than the event loop's.

        Raises:
            WouldDeadlock: The caller is on the sender's loop, or has interrupted the sender.
            BufferFull, InvalidMessage, NoHandler, SenderClosed, SpoolError: As for `put`.
        """
        if self._lifecycle.loop_thread == get_ident() and self._lifecycle.has_a_live_session:
            raise WouldDeadlock("put_blocking() would block the sender's own loop; await put()")
        reservation = self._reservations.get(channel)
        if reservation is None or reservation.binding.is_spooled:
            accepting.put_blocking(
                self._lifecycle, *self._wrap(payload, channel, key, headers), timeout
            )
            return
        kind = type(payload) if key is None and headers is None else None
        channel = reservation.channel
        if (
            kind is reservation.bytes_type or (kind is reservation.text_type and payload.isascii())
        ) and (size := len(payload)) <= reservation.slot_size:
            message: Message = FlatMessage(
                payload, channel, None, None, None, size, reservation.opened_at
            )
        elif (
            kind is reservation.object_type
            and monotonic() < reservation.sampler.guesses_until
            and 0 < (size := next(reservation.sampler.guesses, 0)) <= reservation.slot_size
        ):
            message = Message(payload, channel, None, None, None, size, reservation.opened_at)
        else:
            message = reservation.binding.wrap(payload, channel, key, headers, reservation.sampler)
            if not reservation.take(message):
                accepting.put_blocking(self._lifecycle, reservation.binding, message, timeout)
            return
        entries = reservation.entries
        entries.append(message)
        if len(entries) > reservation.room and not reservation.has_accepted(message):
            accepting.put_blocking(self._lifecycle, reservation.binding, message, timeout)

    async def send(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """Like `put`, but also wait until the message is confirmed or given up.

        `timeout` limits only the wait for room. Once the message is accepted, cancelling the call
        does not stop its delivery.

        Raises:
            DeliveryFailed: The message was given up.
            WouldDeadlock: The sender is not started, or the caller is one of its own handlers.
            BufferFull, InvalidMessage, NoHandler, SenderClosed, SpoolError: As for `put`.
        """
        binding, message = self._wrap(payload, channel, key, headers)
        await accepting.send(self._lifecycle, binding, message, timeout)

    def broadcast(
        self,
        payload: T,
        channels: Iterable[str | ChannelView[T]],
        key: str | None = None,
        headers: Headers = None,
    ) -> None:
        """Enqueue the payload on all of the channels, or on none. It raises as `enqueue` does."""
        names = dict.fromkeys(
            each.name if isinstance(each, ChannelView) else each for each in channels
        )
        if not names or isinstance(channels, str):
            raise InvalidMessage("channels must be a list of one or more names or typed channels")
        for name in names:
            payload_type = self._state.payload_types.get(name)
            if payload_type is not None and not isinstance(payload, payload_type.classes):
                raise payload_type.refusal(payload, name)
        wrapped = [self._wrap(payload, name, key, headers) for name in names]
        accepting.offer_together(self._lifecycle, [(binding, [each]) for binding, each in wrapped])

    def resubmit(self, messages: Iterable[Message]) -> None:
        """Accept messages that were given up, all or none, as `enqueue_many` does.

        Each keeps its channel, id, key and headers, and starts with no failures. A payload that is
        encoded already is not encoded again. It raises as `enqueue` does.
        """
        offers: dict[str, Offer] = {}
        for message in messages:
            if not isinstance(message, Message):
                raise InvalidMessage(
                    "resubmit() takes a sender's messages; for a payload, use enqueue(), and for "
                    "a queue's failed messages, queue.retry()"
                )
            if message.channel not in offers:
                offers[message.channel] = self._binding_for(message.channel), []
            binding, renewed = offers[message.channel]
            renewed.append(binding.renew(message))
        accepting.offer_together(self._lifecycle, list(offers.values()))

    def _wrap(
        self, payload: Any, channel: str, key: str | None, headers: Headers
    ) -> tuple[HandlerBinding, Message]:
        binding, known = self._binding_for(channel), self._channels.get(channel)
        sampler = None if known is None else known.sampler
        return binding, binding.wrap(payload, channel, key, headers, sampler)

    # Waiting.

    async def wait_for_idle(self, timeout: float | None = None) -> bool:
        """Wait until every message is sent or given up. Return False if `timeout` passes first.

        Raises:
            DeliveryStalled: There is no `timeout`, and all that is pending has been failing for
                `shutdown_timeout`. With `timeout=math.inf` it waits for ever.
            WouldDeadlock: The sender is not started, or the caller is one of its own handlers.
        """
        return await self._watch("wait_for_idle()", self._state.watch_for_idle, timeout)

    async def flush(self, timeout: float | None = None) -> bool:
        """Send the messages accepted before this call without lingering, and wait for them.

        Return False if `timeout` passes first. Also return False if one of those messages is lost,
        and no earlier flush has reported the loss. A message is lost if it is given up, and neither
        `on_failure` nor a spool takes it.

        Raises:
            DeliveryStalled, WouldDeadlock: As for `wait_for_idle`.
        """
        return await self._watch("flush()", self._state.watch_for_flush, timeout)

    async def _watch(
        self, call: str, begin: Callable[[Watch, float], None], timeout: float | None
    ) -> bool:
        state, waiter = self._state, Waiter()
        watch = Watch(waiter.wake, self.settings.shutdown_timeout if timeout is None else inf)
        answer = None
        try:
            self._lifecycle.change(begin, watch)
            if watch.is_met:
                await anyio.lowlevel.checkpoint()
            elif deadlock := self._lifecycle.why_waiting_cannot_end(call):
                raise deadlock
            else:
                await waiter.wait(timeout)
            if watch.stall and not watch.is_met:
                raise DeliveryStalled(watch.stall)
            answer = watch.is_met and not (watch.has_lost or state.has_left_messages_behind)
        finally:
            state.lock.run_when_safe(partial(state.unwatch, watch, answer is not None))
        return answer

    # Counts. All of these are safe from any thread.

    def stats(self) -> Stats:
        """Return a snapshot of the counts, in total and by channel. Safe from any thread."""
        return self._state.stats()

    def health(self) -> Health:
        """Report whether each channel is flowing, and the limits in force. Safe from any thread."""
        return self._state.health(is_started=self._lifecycle.session is not None)

    @property
    def enqueued_message_count(self) -> int:
        """How many messages have been accepted. It is 0 if `statistics_enabled` is off."""
        return self._state.total().enqueued if self.settings.statistics_enabled else 0

    @property
    def sent_message_count(self) -> int:
        """How many messages have been confirmed. It is 0 if `statistics_enabled` is off."""
        return self._state.total().sent if self.settings.statistics_enabled else 0

    @property
    def failed_message_count(self) -> int:
        """How many messages have been given up. It is 0 if `statistics_enabled` is off."""
        return self._state.total().failed if self.settings.statistics_enabled else 0

    @property
    def pending_message_count(self) -> int:
        """How many messages are accepted, and neither sent nor given up."""
        return self._state.total().pending

    @property
    def undelivered(self) -> list[Message]:
        """The messages that the latest close could neither send nor pass to `on_failure`."""
        return list(self._state.completions.leftovers)

    def __repr__(self) -> str:
        return f"<QueueMessageSender {self.name!r}>"


def lifecycle_of(sender: QueueMessageSender) -> Lifecycle:
    """For the other parts of this library that drive a sender, such as `BlockingSender`."""
    return sender._lifecycle
