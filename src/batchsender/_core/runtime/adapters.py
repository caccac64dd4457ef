"""Handlers made from plain functions."""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from types import GeneratorType
from typing import cast

from ..codec import Codec
from ..errors import ConfigurationError
from ..handler import MessageHandler, all_undelivered, clear_marks, describe, messages_in
from ..message import Message
from ..payload_types import PayloadType, annotated_on
from .tasks import as_async
from .wrapper import HandlerWrapper

#: Anything but messages in one of these is a mistake, such as payloads in place of messages.
_MEANT_AS_AN_ANSWER = (list, tuple, set, frozenset, deque, GeneratorType, map, filter)


class FunctionHandler(MessageHandler):
    """Owns an action and its `on_error`, each made awaitable."""

    #: Whether they get the channel's name too.
    _takes_channel = True

    def __init__(
        self,
        action: Callable[..., object],
        on_error: Callable[..., object] | None,
        codec: Codec | None,
    ) -> None:
        check_function("action", action)
        if on_error is not None:
            check_function("on_error", on_error)
        self.action = action
        self._action = as_async(action)
        self._on_error = None if on_error is None else as_async(on_error)
        self.codec = codec

    async def send_batch(self, messages: list[Message], channel: str) -> Iterable[Message]:
        clear_marks(messages)
        returned = await self.act(list(messages), channel)
        return cast("list[Message]", all_undelivered(messages, returned))

    async def act(self, messages: list[Message], channel: str) -> object:
        """As `send_batch`, but it does not add the marked messages, and it may consume the list."""
        extra = (channel,) if self._takes_channel else ()
        if self._on_error is None:
            return self._read_answer(await self._action(messages, *extra))
        try:
            return self._read_answer(await self._action(list(messages), *extra))
        except Exception as error:
            try:
                await self._on_error(messages, *extra, error)
            except Exception as callback_error:
                error.add_note(f"on_error raised too: {describe(callback_error)}")
            raise

    def _read_answer(self, returned: object) -> object:
        """An action need not answer, so a client's reply or `gather`'s Nones mean success."""
        if returned is None:
            return []
        if isinstance(returned, _MEANT_AS_AN_ANSWER):
            return [item for item in returned if item is not None]
        return messages_in(returned)


class GlobalMessageHandler(FunctionHandler):
    """A handler made from a function of a batch: `action(messages)`.

    Args:
        action: A plain or async function. To have messages retried, it raises, or returns the ones
            that failed.
        on_error: Called as `on_error(messages, error)` if `action` raises. The batch still fails.
        codec: Encodes each payload. With None, `action` gets the caller's own objects.

    Raises:
        ConfigurationError: `action` or `on_error` is not a function, or is a generator.
    """

    _takes_channel = False

    def __init__(
        self,
        action: Callable[[list[Message]], object],
        on_error: Callable[[list[Message], Exception], object] | None = None,
        *,
        codec: Codec | None = None,
    ) -> None:
        super().__init__(action, on_error, codec)


class ChannelSpecificMessageHandler(FunctionHandler):
    """Like `GlobalMessageHandler`, but its functions also get the channel's name.

    It calls `action(messages, channel)` and, if that raises, `on_error(messages, channel, error)`.

    Raises:
        ConfigurationError: `action` or `on_error` is not a function, or is a generator.
    """

    def __init__(
        self,
        action: Callable[[list[Message], str], object],
        on_error: Callable[[list[Message], str, Exception], object] | None = None,
        *,
        codec: Codec | None = None,
    ) -> None:
        super().__init__(action, on_error, codec)


class CustomMessageHandler(ChannelSpecificMessageHandler):
    """Like `ChannelSpecificMessageHandler`, but `action` must return the messages that failed.

    It returns `[]` if none did. Returning None is an error, and the batch is given up.
    """

    def _read_answer(self, returned: object) -> object:
        return returned


def send_function_of(handler: MessageHandler) -> Callable[..., Awaitable[object]]:
    """For a caller that reads the marks itself, and so need not have the batch searched twice."""
    if getattr(handler.send_batch, "__func__", None) is FunctionHandler.send_batch:
        return cast(FunctionHandler, handler).act
    return as_async(handler.send_batch)


def payload_type_of(handler: MessageHandler) -> PayloadType | None:
    """The type that the handler's own annotation asks for, as in `list[Message[Click]]`.

    Raises:
        ConfigurationError: The annotation names something that is not imported.
    """
    if handler.codec is not None:
        return None
    found = annotated_on(
        handler.action if isinstance(handler, FunctionHandler) else handler.send_batch
    )
    if found is None and isinstance(handler, HandlerWrapper):
        return payload_type_of(handler.inner)
    return found


def check_function(name: str, function: object) -> None:
    if not callable(function):
        raise ConfigurationError(f"{name} must be a function, not a {type(function).__name__}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"{name} yields, so calling it would do nothing; return a list")
