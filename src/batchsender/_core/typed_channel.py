"""A view of one channel, which takes payloads of one type."""

from collections.abc import Iterable, Mapping
from typing import Any, Generic, Protocol, TypeVar

from .payload_types import PayloadType

T = TypeVar("T")
Headers = Mapping[str, Any] | None


class _Sender(Protocol):
    """Either kind of sender. One returns awaitables where the other blocks."""

    def enqueue(self, payload: Any, channel: str, key: str | None, headers: Headers) -> None: ...

    def enqueue_many(self, payloads: Iterable[Any], channel: str) -> None: ...

    def put(
        self, payload: Any, channel: str, key: str | None, headers: Headers, timeout: float | None
    ) -> Any: ...

    def put_blocking(
        self, payload: Any, channel: str, key: str | None, headers: Headers, timeout: float | None
    ) -> None: ...

    def send(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None,
        headers: Headers,
        timeout: float | None,
    ) -> Any: ...


class ChannelView(Generic[T]):
    """What both views share. Each method is the sender's own, but refuses another class."""

    def __init__(self, sender: _Sender, name: str, payload_type: PayloadType) -> None:
        self._sender = sender
        self.name = name
        self._type = payload_type

    def enqueue(self, payload: T, key: str | None = None, headers: Headers = None) -> None:
        """Check the payload's type, and call the sender's `enqueue` for this channel."""
        if not isinstance(payload, self._type.classes):  # This is `_checked`, inline for speed.
            raise self._type.refusal(payload, self.name)
        self._sender.enqueue(payload, self.name, key, headers)

    def enqueue_many(self, payloads: Iterable[T]) -> None:
        """Check each payload's type, and call the sender's `enqueue_many` for this channel."""
        is_one_payload = isinstance(payloads, str | bytes | bytearray | Mapping)
        checked = payloads if is_one_payload else map(self._checked, payloads)
        self._sender.enqueue_many(checked, self.name)  # The sender refuses a single payload.

    def put_blocking(
        self,
        payload: T,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """Check the payload's type, and call the sender's `put_blocking` for this channel."""
        self._sender.put_blocking(self._checked(payload), self.name, key, headers, timeout)

    def _checked(self, payload: T) -> T:
        if not isinstance(payload, self._type.classes):
            raise self._type.refusal(payload, self.name)
        return payload

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} of {self._type.name}>"


class TypedChannel(ChannelView[T]):
    """One channel of a sender, for payloads of one type. `QueueMessageSender.channel` makes it."""

    async def put(
        self,
        payload: T,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """Check the payload's type, and call the sender's `put` for this channel."""
        await self._sender.put(self._checked(payload), self.name, key, headers, timeout)

    async def send(
        self,
        payload: T,
        *,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """Check the payload's type, and call the sender's `send` for this channel."""
        payload = self._checked(payload)
        await self._sender.send(payload, self.name, key=key, headers=headers, timeout=timeout)


class BlockingTypedChannel(ChannelView[T]):
    """One channel of a sender, for payloads of one type. `BlockingSender.channel` makes it."""

    def put(
        self,
        payload: T,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """Check the payload's type, and call the sender's `put` for this channel."""
        self.put_blocking(payload, key, headers, timeout)

    def send(
        self,
        payload: T,
        *,
        key: str | None = None,
        headers: Headers = None,
        timeout: float | None = None,
    ) -> None:
        """Check the payload's type, and call the sender's `send` for this channel."""
        payload = self._checked(payload)
        self._sender.send(payload, self.name, key=key, headers=headers, timeout=timeout)
