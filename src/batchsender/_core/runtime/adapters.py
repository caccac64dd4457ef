"""Handlers made from plain functions."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from ..codec import Codec
from ..errors import ConfigurationError
from ..handler import MessageHandler, all_undelivered, clear_marks, describe
from ..message import Message
from .tasks import as_async


class _FunctionHandler(MessageHandler):
    """Owns an action and its `on_error`, each made awaitable."""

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
        clear_marks(messages)
        try:
            # The action may consume its list, and the whole batch is needed afterward.
            return await self._action(list(messages), *channel)
        except Exception as error:
            try:
                if self._on_error is not None:
                    await self._on_error(list(messages), *channel, error)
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
        return _answer(messages, _failures_if_any(await self._call(messages)))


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
        return _answer(messages, _failures_if_any(await self._call(messages, channel)))


class CustomMessageHandler(ChannelSpecificMessageHandler):
    """As `ChannelSpecificMessageHandler`, but `action` must return the messages that failed."""

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        return _answer(messages, await self._call(messages, channel))


def _answer(messages: list[Message], returned: object) -> Iterable[Message]:
    return cast("list[Message]", all_undelivered(messages, returned))


def _failures_if_any(returned: object) -> list[Message]:
    """These actions need not answer, so a client's reply or `gather`'s Nones mean success."""
    if returned is None:
        return []
    if isinstance(returned, Message):
        return [returned]
    if isinstance(returned, (list, tuple, set, frozenset, Iterator)):
        return [item for item in returned if item is not None]
    return []


def check_function(name: str, function: object) -> None:
    if not callable(function):
        raise ConfigurationError(f"{name} must be a function, not a {type(function).__name__}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"{name} yields, so calling it would do nothing; return a list")
