"""The half of a queue that is a handler."""

import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from .._core.binding import HandlerBinding
from .._core.codec import Codec, pack_headers
from .._core.errors import InvalidMessage, MessageTooLarge
from .._core.handler import NO_LIMIT, MessageHandler, clear_marks
from .._core.message import Message, count_within, history_of, ids_of, is_unicode
from .connection import Connection
from .delivery import ENCODED, When, delivery, envelope_of, fix_the_times
from .envelope import ROOM_FOR_AN_ERROR, pack
from .errors import QueueError
from .outbox import Outbox, outbox_for, run_on_a_thread, run_without_a_loop
from .prefixes import Prefix

T = TypeVar("T")

LONGEST_CHANNEL = 200
MOST_REMEMBERED_CHANNELS = 20_000


class QueuePublisher(MessageHandler):
    codec: Codec

    def __init__(self, connection: Connection, prefix: str, codec: Codec) -> None:
        self._prefix = Prefix(prefix, connection)
        self._connection = connection
        self._driver = connection.model
        self.prefix = prefix
        self.codec = codec
        self.max_batch_messages = self._driver.max_batch_messages
        self.max_batch_bytes = self._driver.max_batch_bytes
        self._valid_channels: set[str] = set()

    def check_channel(self, channel: str) -> None:
        """Raise InvalidMessage for a name that the service does not allow."""
        self._name_of(channel)

    def _name_of(self, channel: str) -> str:
        """The channel's name in the service."""
        if type(channel) is not str or channel not in self._valid_channels:
            if not (isinstance(channel, str) and 0 < len(channel) <= LONGEST_CHANNEL):
                raise InvalidMessage(f"a queue's channel has 1 to {LONGEST_CHANNEL} characters")
            if not (self.prefix + channel).isprintable():
                raise InvalidMessage(f"channel {channel!r} is not valid; use printable characters")
            self._driver.check_channel(self.prefix + channel)
            if len(self._valid_channels) >= MOST_REMEMBERED_CHANNELS:
                self._valid_channels.clear()
            self._valid_channels.add(channel)
        return self.prefix + channel

    def check(self, message: Message) -> None:
        self._name_of(message.channel)
        if message.key is not None and not is_unicode(message.key):
            raise InvalidMessage("the key has a lone surrogate; use valid Unicode")
        driver = self._driver
        if message.headers:
            pack_headers(message.headers)
            fix_the_times(message)
        elif driver.max_envelope_bytes == NO_LIMIT:
            return
        envelope = envelope_of(message)
        if envelope.priority and not driver.has_priority:
            raise InvalidMessage(
                f"a {self._connection.scheme} queue has no priorities; "
                "use a channel for each, with weights"
            )
        if driver.max_envelope_bytes != NO_LIMIT:
            size, most = len(pack(envelope)), driver.max_envelope_bytes - ROOM_FOR_AN_ERROR
            if size > most:
                raise MessageTooLarge(
                    f"the message has {size:,} bytes in its envelope, and a "
                    f"{self._connection.scheme} queue takes {most:,}; split it, or compress it"
                )
        driver.check(envelope)

    async def open(self) -> None:
        self._connection.enter()

    async def aclose(self) -> None:
        """Close the queue's connections. Leaving `async with` does this too."""
        await self._connection.leave()

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        ids_of(messages)
        clear_marks(messages)
        name = self._name_of(channel)
        failed = bool(messages) and messages[0].is_dead_letter  # A batch never mixes the two kinds.
        envelopes = list(map(envelope_of, messages))
        if failed:
            now = time.time()
            for envelope, message in zip(envelopes, messages, strict=True):
                envelope.failed_at = now
                envelope.attempts, envelope.last_error = message.retry_count + 1, message.last_error
                if history_of(message).has_custom_encoding:
                    envelope.headers = {**(envelope.headers or {}), ENCODED: "1"}
        await self._prefix.leave_a_mark()
        refusals = await self._connection.call(lambda d: d.put(name, envelopes, failed=failed))
        by_envelope = dict(zip(envelopes, messages, strict=True)) if refusals else {}
        return [
            (Message.reject if is_final else Message.defer)(by_envelope[envelope], reason)
            for envelope, reason, is_final in refusals
        ]

    async def publish(
        self,
        payloads: Iterable[Any],
        channel: str,
        *,
        key: str | None = None,
        headers: Mapping[str, Any] | None = None,
        delay: When | None = None,
        priority: int | None = None,
        ttl: When | None = None,
        connection: object = None,
    ) -> list[str]:
        """Store the payloads in the channel now, and return their ids. Nothing is retried.

        `delay`, `priority` and `ttl` are those of `delivery`. With `connection`, the messages are
        written in that database connection's open transaction, which the caller commits.
        """
        headers = delivery(delay=delay, priority=priority, ttl=ttl, headers=headers)
        messages = self._wrap(payloads, channel, key, headers)
        if connection is None:
            await self._store(messages, channel)
        else:
            await self._write(messages, connection, is_blocking=False)
        return ids_of(messages)

    def publish_blocking(
        self,
        payloads: Iterable[Any],
        channel: str,
        *,
        key: str | None = None,
        headers: Mapping[str, Any] | None = None,
        delay: When | None = None,
        priority: int | None = None,
        ttl: When | None = None,
        connection: object = None,
    ) -> list[str]:
        """As `publish`, for blocking code. With no `connection`, each call connects anew."""
        headers = delivery(delay=delay, priority=priority, ttl=ttl, headers=headers)
        messages = self._wrap(payloads, channel, key, headers)
        if connection is None:
            run_on_a_thread(lambda: self._connect_and_store(messages, channel))
        else:
            run_without_a_loop(self._write(messages, connection, is_blocking=True))
        return ids_of(messages)

    def _wrap(
        self, payloads: Iterable[Any], channel: str, key: str | None, headers: Mapping[str, Any]
    ) -> list[Message]:
        """Encode and check them all, so that a bad one is found before any is stored."""
        if isinstance(payloads, str | bytes | bytearray | Mapping):
            raise InvalidMessage(f"a {type(payloads).__name__} is one payload; put it in a list")
        route = HandlerBinding(self)
        return [route.wrap(payload, channel, key, headers) for payload in payloads]

    async def _store(self, messages: list[Message], channel: str) -> None:
        start = 0
        while batch := messages[start : start + self.max_batch_messages]:
            del batch[count_within(batch, self.max_batch_bytes) :]
            if refused := await self.send_batch(batch, channel):
                stored = start + len(batch) - len(refused)
                raise QueueError(f"only {stored} were stored: {refused[0].last_error}")
            start += len(batch)

    async def _connect_and_store(self, messages: list[Message], channel: str) -> None:
        await self.open()
        try:
            await self._store(messages, channel)
        finally:
            await self.aclose()

    async def _write(
        self, messages: list[Message], connection: object, *, is_blocking: bool, once: bool = False
    ) -> dict[str, str]:
        """See `Outbox.write`. The messages may be of several channels."""
        ids_of(messages)
        entries = [(self._name_of(each.channel), envelope_of(each)) for each in messages]
        return await self._outbox.write(connection, entries, is_blocking=is_blocking, once=once)

    @cached_property
    def _outbox(self) -> Outbox:
        return outbox_for(self._connection, self._prefix.mark)

    def _in_batches(self, items: list[T]) -> list[list[T]]:
        size = self.max_batch_messages
        return [items[start : start + size] for start in range(0, len(items), size)]
