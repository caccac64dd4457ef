"""The part of the sender that application code depends on."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class MessageSender(Protocol):
    """The type to annotate with in code that only sends, and does not start or close the sender.

    `QueueMessageSender` implements it, and documents each method.
    """

    def enqueue(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Mapping[str, Any] | None = None,
    ) -> None: ...

    def enqueue_many(self, payloads: Iterable[Any], channel: str) -> None: ...

    async def put(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None: ...

    def put_blocking(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None: ...

    async def send(
        self,
        payload: Any,
        channel: str,
        *,
        key: str | None = None,
        headers: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None: ...

    async def flush(self, timeout: float | None = None) -> bool: ...

    async def wait_for_idle(self, timeout: float | None = None) -> bool: ...
