"""The base class for a handler that adds something to another one."""

from collections.abc import Iterable
from typing import Any, cast

from ..binding import check_handler
from ..handler import MessageHandler, all_undelivered, clear_marks
from ..message import Message
from .tasks import as_async


class _Forwarded:
    """An attribute that is the inner handler's, until a subclass or an instance sets its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: "HandlerWrapper | None", owner: type | None = None) -> Any:
        return self if wrapper is None else getattr(wrapper.inner, self._name)


def _forwarded() -> Any:
    return _Forwarded()


class HandlerWrapper(MessageHandler):
    """The base class for a handler that adds something to another handler.

    It forwards every attribute and method of `MessageHandler` to `inner`. Override what you need.

    Raises:
        ConfigurationError: `inner` is not a handler.
    """

    max_batch_messages = _forwarded()
    max_batch_bytes = _forwarded()
    max_message_bytes = _forwarded()
    codec = _forwarded()
    ordering = _forwarded()
    partitions_by_key = _forwarded()
    has_several_destinations = _forwarded()
    sqlite_file = _forwarded()
    messaging_system = _forwarded()

    def __init__(self, inner: MessageHandler) -> None:
        check_handler(inner)
        self.inner = inner

    def check(self, message: Message) -> None:
        self.inner.check(message)

    async def open(self) -> None:
        await as_async(self.inner.open)()

    async def aclose(self) -> None:
        await as_async(self.inner.aclose)()

    def why_blocked(self) -> str | None:
        return self.inner.why_blocked()

    def destination_name(self, channel: str) -> str:
        return self.inner.destination_name(channel)

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        """Call `inner`, and return a list of every message that it returned or marked."""
        clear_marks(messages)
        returned = await as_async(self.inner.send_batch)(list(messages), channel)
        return cast("list[Message]", all_undelivered(messages, returned))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"
