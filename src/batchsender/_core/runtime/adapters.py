"""Handlers made from plain functions."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from ..codec import Codec
from ..errors import ConfigurationError
from ..handler import MessageHandler, describe
from ..message import Message
from .tasks import as_async


class _FunctionHandler(MessageHandler):
    def __init__(
        self,
        action: Callable[..., object],
        on_error: Callable[..., object] | None,
        codec: Codec | None,
    ) -> None:
        check_function("action", action)
        if on_error is not None:
            check_function("on_error", on_error)
        self._action = as_async(action)
        self._on_error = None if on_error is None else as_async(on_error)
        self.codec = codec

    async def _call(self, messages: list[Message], *channel: str) -> Any:
        if self._on_error is None:
            return await self._action(messages, *channel)
        try:
            # A copy, so that on_error sees the whole batch even if the action consumed its list.
            return await self._action(list(messages), *channel)
        except Exception as error:
            try:
                await self._on_error(messages, *channel, error)
            except Exception as callback_error:
                error.add_note(f"on_error raised too: {describe(callback_error)}")
            raise


class GlobalMessageHandler(_FunctionHandler):
    """Calls `action(messages)` and, if that raises, `on_error(messages, error)`."""

    def __init__(
        self,
        action: Callable[[list[Message]], object],
        on_error: Callable[[list[Message], Exception], object] | None = None,
        *,
        codec: Codec | None = None,
    ) -> None:
        super().__init__(action, on_error, codec)

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        return _failures_if_any(await self._call(messages))


class ChannelSpecificMessageHandler(_FunctionHandler):
    """Calls `action(messages, channel)` and, if that raises, `on_error` with the error added."""

    def __init__(
        self,
        action: Callable[[list[Message], str], object],
        on_error: Callable[[list[Message], str, Exception], object] | None = None,
        *,
        codec: Codec | None = None,
    ) -> None:
        super().__init__(action, on_error, codec)

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        return _failures_if_any(await self._call(messages, channel))


class CustomMessageHandler(ChannelSpecificMessageHandler):
    """As `ChannelSpecificMessageHandler`, but `action` must return the messages that failed."""

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        return cast(Iterable[Message], await self._call(messages, channel))


def _failures_if_any(returned: object) -> list[Message]:
    """These actions need not answer, so a client's reply or `gather`'s Nones mean success."""
    if returned is None:
        return []
    if isinstance(returned, Message):
        return [returned]
    if isinstance(returned, (list, tuple, set, frozenset, Iterator)):
        return [item for item in returned if item is not None]
    return []


class FailureFunction(_FunctionHandler):
    """A function given as `on_failure`. It has taken the messages unless it raises."""

    def __init__(self, on_failure: Callable[[list[Message]], object]) -> None:
        check_function("on_failure", on_failure)
        super().__init__(on_failure, None, None)

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        await self._call(messages)
        return []


def as_failure_handler(
    on_failure: MessageHandler | Callable[[list[Message]], object],
) -> MessageHandler:
    if hasattr(on_failure, "send_batch"):
        # A queue has a second face, which stores what it is sent as failed.
        return cast(MessageHandler, getattr(on_failure, "as_on_failure", on_failure))
    return FailureFunction(on_failure)


def check_function(name: str, function: object) -> None:
    if not callable(function):
        raise ConfigurationError(f"{name} must be a function, not a {type(function).__name__}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"{name} yields, so calling it would do nothing; return a list")
