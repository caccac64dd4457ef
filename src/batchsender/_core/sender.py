"""The public face: each method checks its call, changes the state under the lock, and waits."""

import logging
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import anyio
import anyio.lowlevel

from .binding import HandlerBinding
from .engine.completion import Receipt, Wake, Watch
from .engine.put_waiters import PutRequest
from .errors import (
    ConfigurationError,
    DeliveryFailed,
    InvalidMessage,
    WouldDeadlock,
)
from .handler import MessageHandler
from .health import Health
from .message import FlatMessage, Message
from .runtime.adapters import as_failure_handler
from .runtime.lifecycle import Lifecycle
from .runtime.lock import PATIENCE_SECONDS, Unavailable
from .runtime.loop import Waiter
from .runtime.state import State
from .settings import SenderSettings
from .stats import Stats, Tally

Headers = Mapping[str, Any] | None


class QueueMessageSender(Lifecycle):
    """Buffers messages by channel and hands them to handlers in batches. Making one does no I/O.

    `on_failure`, a function of a list of messages or any handler, gets every message given up.
    `spool` names a file that keeps messages until they are confirmed, across crashes.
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
        if not isinstance(settings, SenderSettings | None):
            raise ConfigurationError("settings must be a SenderSettings; see its from_mapping()")
        self.name = name
        failure_binding = (
            None if on_failure is None else HandlerBinding(as_failure_handler(on_failure))
        )
        self._logger = logger or logging.getLogger("batchsender").getChild(name)
        settings = settings or SenderSettings()
        if spool is None:
            self._use(State(settings, failure_binding))
        else:
            from .spool.state import SpoolState

            self._use(SpoolState(settings, failure_binding, self._logger, spool))

    def _use(self, state: State) -> None:
        super()._use(state)
        self._reservations = state.admission.reservations
        self._binding_for = state.registry.binding_for

    @property
    def settings(self) -> SenderSettings:
        return self._state.settings

    def add_message_handler(
        self, handler: MessageHandler, channel: str | None = None, *, ordered: bool = False
    ) -> None:
        """Send `channel` to `handler`; with no channel, every one that has none of its own."""
        if channel is not None:
            check_channel(channel)
        binding = self._state.make_binding(handler, ordered)
        self._state.lock.run(self._state.add_binding, channel, binding)
        if self._run is not None:
            self._run.open_handler(handler)

    def set_channel_weight(self, channel: str, weight: float) -> None:
        """Set the channel's share of worker time among those with a backlog (default 1)."""
        check_weight(channel, weight)
        self._change_when_safe(self._state.scheduler.set_weight, channel, weight)

    # Sending.

    def enqueue(
        self, payload: Any, channel: str, *, key: str | None = None, headers: Headers = None
    ) -> None:
        """Accept the message or raise. Never blocks; safe from tasks, threads and signals."""
        try:
            reservation = self._reservations[channel]  # quicker than get()
        except KeyError:
            pass
        else:
            # HandlerBinding.wrap and Reservation.take, written out: this runs for every message.
            kind = type(payload) if key is None and headers is None else None
            if kind is reservation.flat_type and (size := len(payload)) <= reservation.slot_size:
                message: Message = FlatMessage(
                    payload, channel, None, None, None, size, reservation.opened_at
                )
            elif kind is reservation.unsized_type:
                message = Message(payload, channel, None, None, None, 0, reservation.opened_at)
            else:
                message = reservation.binding.wrap(payload, channel, key, headers)
                if message._size > reservation.slot_size:
                    self._offer(reservation.binding, [message])
                    return
                message._accepted_at = reservation.opened_at
            entries = reservation.entries
            entries.append(message)
            if len(entries) > reservation.room and not reservation.has_accepted(message):
                self._offer(reservation.binding, [message])
            return
        binding = self._binding_for(channel)
        self._offer(binding, [binding.wrap(payload, channel, key, headers)])

    def enqueue_many(self, payloads: Iterable[Any], channel: str) -> None:
        """As `enqueue`, for all of the payloads or none."""
        if isinstance(payloads, str | bytes | bytearray | Mapping):
            raise InvalidMessage(f"a {type(payloads).__name__} is one payload; use enqueue()")
        binding = self._binding_for(channel)
        if messages := [binding.wrap(payload, channel, None, None) for payload in payloads]:
            self._offer(binding, messages)

    async def put(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """As `enqueue`, but wait up to `timeout` for room. If cancelled, it accepted nothing."""
        binding = self._binding_for(channel)
        await self._put(binding, binding.wrap(payload, channel, key, headers), timeout)

    def put_blocking(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """As `put`, for threads other than the event loop's."""
        run = self._run
        if run and not run.is_finished and run.loop.thread == threading.get_ident():
            raise WouldDeadlock("put_blocking() would block the sender's own loop; await put()")
        binding = self._binding_for(channel)
        message = binding.wrap(payload, channel, key, headers)
        if self._fit_in_the_quota(binding, message):
            return
        room: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe to wake from a signal
        timeout = None if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        try:
            with self._in_line(binding, message, partial(room.put, None), timeout, False) as waits:
                for seconds in waits:
                    with suppress(Empty):
                        room.get(timeout=seconds)
        except Unavailable:
            raise WouldDeadlock("put_blocking() interrupted the sender; use enqueue()") from None

    async def send(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """As `put`, then wait until the destination confirms the message or it is given up.

        `timeout` bounds only the wait for room. Cancelling after that leaves delivery as it was.
        """
        binding = self._binding_for(channel)
        await self._send(binding, binding.wrap(payload, channel, key, headers), timeout)

    async def _send(self, binding: HandlerBinding, message: Message, timeout: float | None) -> None:
        if deadlock := self._why_waiting_cannot_end("send()"):
            raise deadlock
        waiter, receipts = Waiter(), self._state.completions.receipts
        receipt = receipts[message] = Receipt(waiter.wake)
        try:
            await self._put(binding, message, timeout)
            if self.settings.linger:
                self._change(self._state.end_linger, message.channel)
            await waiter.wait()
        finally:
            receipts.pop(message, None)
        if not receipt.was_sent:
            raise DeliveryFailed(message)

    def _offer(self, binding: HandlerBinding, messages: list[Message]) -> None:
        try:
            self._change(self._state.admission.offer, binding, messages, patience=PATIENCE_SECONDS)
        except Unavailable:
            self._offer_later(binding, messages)

    def _offer_later(self, binding: HandlerBinding, messages: list[Message]) -> None:
        """Answer now, on a rough reading, and make it so when the lock is free."""
        state = self._state
        if refusal := state.admission.foresee_refusal(messages):
            name, count = messages[0].channel, len(messages)
            state.lock.postpone(partial(state.admission.refuse, name, count, refusal))
            raise refusal from None

        def accept() -> None:
            state.admission.offer(binding, messages, state.clock(), force=True)
            if self._run is not None:
                self._run.notice_latecomers()

        if reservation := self._reservations.get(messages[0].channel):
            reservation.drain()  # or the caller's next message could get in first
        state.lock.postpone(accept)

    def _fit_in_the_quota(self, binding: HandlerBinding, message: Message) -> bool:
        reservation = None if binding.is_spooled else self._reservations.get(message.channel)
        return (
            reservation is not None and reservation.binding is binding and reservation.take(message)
        )

    async def _put(self, binding: HandlerBinding, message: Message, timeout: float | None) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if not self._fit_in_the_quota(binding, message):
            room = Waiter()
            with self._in_line(binding, message, room.wake, timeout, True) as waits:
                for seconds in waits:
                    await room.wait(seconds)

    @contextmanager
    def _in_line(
        self,
        binding: HandlerBinding,
        message: Message,
        wake: Wake,
        timeout: float | None,
        pause: bool,
    ) -> Iterator[Iterable[float | None]]:
        line, deadlock = self._state.line, self._why_waiting_cannot_end("waiting for room")
        request = PutRequest(binding, message, wake, deadlock, pause)
        try:
            must_wait = self._change(line.join, request)
            yield request.waits(timeout) if must_wait else ()
            if must_wait:
                self._change(line.claim, request)
        except BaseException:
            self._change_when_safe(line.withdraw, request)
            raise

    # Waiting.

    async def wait_for_idle(self, timeout: float | None = None) -> bool:
        """True once every message is sent or given up; False if `timeout` passes first."""
        state = self._state
        return await self._watch(
            "wait_for_idle()", lambda w, _: state.completions.watch(w), timeout
        )

    async def flush(self, timeout: float | None = None) -> bool:
        """As `wait_for_idle`, for the messages accepted before this call. It ends any linger."""
        return await self._watch("flush()", self._state.watch_for_flush, timeout)

    async def _watch(
        self, call: str, begin: Callable[[Watch, float], None], timeout: float | None
    ) -> bool:
        waiter, watches = Waiter(), self._state.completions.watches
        watch = Watch(waiter.wake)
        try:
            self._change(begin, watch)
            if watch.is_met:
                await anyio.lowlevel.checkpoint()
            elif deadlock := self._why_waiting_cannot_end(call):
                raise deadlock
            else:
                await waiter.wait(timeout)
        finally:
            self._state.lock.run_when_safe(lambda: watches.pop(watch, None))
        return watch.is_met and not self._state.has_left_messages_behind

    # Counts.

    def stats(self) -> Stats:
        """A frozen snapshot. Safe from any thread."""
        state = self._state
        return state.read(lambda: state.registry.snapshot(state.clock()))

    def health(self) -> Health:
        """Whether each channel is flowing, backing off or blocked. Safe from any thread."""
        return self._state.health(is_started=self._run is not None)

    @property
    def enqueued_message_count(self) -> int:
        return self._total().enqueued if self.settings.statistics_enabled else 0

    @property
    def sent_message_count(self) -> int:
        return self._total().sent if self.settings.statistics_enabled else 0

    @property
    def failed_message_count(self) -> int:
        return self._total().failed if self.settings.statistics_enabled else 0

    @property
    def pending_message_count(self) -> int:
        return self._total().pending

    @property
    def undelivered(self) -> list[Message]:
        """What the latest close could neither send nor pass to `on_failure`."""
        return list(self._state.completions.leftovers)

    def _total(self) -> Tally:
        return self._state.read(self._state.registry.total)

    def __repr__(self) -> str:
        return f"<QueueMessageSender {self.name!r}>"


def check_channel(channel: str) -> None:
    if not isinstance(channel, str) or not channel:
        raise ConfigurationError(f"channel={channel!r} is not valid; use a name such as 'events'")


def check_weight(channel: str, weight: float) -> None:
    check_channel(channel)
    if not isinstance(weight, int | float) or not 0 < weight < math.inf:
        raise ConfigurationError(f"weight={weight!r} is not valid; use a number above 0")
