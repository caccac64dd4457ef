"""A handler as one channel uses it: the checking and the encoding of each message."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property
from typing import Any

from .codec import decode
from .errors import (
    BatchSenderError,
    ConfigurationError,
    EncodeError,
    InvalidMessage,
    MessageTooLarge,
)
from .handler import NO_LIMIT, MessageHandler
from .message import SIZED, FlatMessage, Format, Message
from .payload_types import PayloadType
from .settings import SenderSettings
from .sizes import SizeSampler, deep_size, size_if_all_text, text_size

_LIMITS = ("max_batch_messages", "max_batch_bytes", "max_message_bytes")
_TRAITS = ("codec", "ordering", "partitions_by_key", "has_several_destinations", "sqlite_file")
_MEMBERS = (*_LIMITS, *_TRAITS, "check", "why_blocked", "open", "aclose", "send_batch")
LONGEST_GIVEN_KEY = 64
_TRACE_HEADERS = {"traceparent", "tracestate", "baggage"}


class HandlerBinding:
    """Makes messages that suit one handler. It never changes, so any thread may use it.

    `buffer_bytes` is the size of the largest message that the buffer could hold. `type_of` gives
    the type of a channel's payloads, if it has one.
    """

    is_spooled = False

    def __init__(
        self,
        handler: MessageHandler,
        *,
        ordered: bool = False,
        buffer_bytes: int = NO_LIMIT,
        type_of: Callable[[str], PayloadType | None] = lambda channel: None,
    ) -> None:
        check_handler(handler)
        self.handler = handler
        self.ordered = ordered
        self.type_of = type_of
        self.ordering = handler.ordering
        largest = handler.max_message_bytes
        self.max_size = min(
            buffer_bytes, handler.max_batch_bytes if largest == NO_LIMIT else largest
        )
        self._buffer_bytes = buffer_bytes
        self._encode = handler.codec.encode if handler.codec else None
        has_check = getattr(handler.check, "__func__", None) is not MessageHandler.check
        self._check = handler.check if has_check else None
        if ordered and handler.partitions_by_key:
            self._check = self._give_a_key_and_check
        #: Whether a payload needs nothing done to it, which lets `enqueue` skip `wrap`.
        self.is_plain = self._encode is None and self._check is None and not self.is_spooled

    @staticmethod
    def largest_in(settings: SenderSettings) -> int:
        return min(settings.max_pending_bytes, settings.max_total_bytes)

    def wrap(
        self,
        payload: Any,
        channel: str,
        key: str | None,
        headers: Mapping[str, Any] | None,
        sampler: SizeSampler | None = None,
    ) -> Message:
        """Runs for every message, outside any lock. With no `sampler`, an object is measured."""
        if payload is None:
            raise InvalidMessage("the payload is None; pass a value, or b'' for an empty message")
        size = 0
        if key is not None:
            if not isinstance(key, str):
                raise InvalidMessage(f"key must be a str, not {type(key).__name__}; pass str(key)")
            size = text_size(key)
        if headers is not None:
            headers, size_of_headers = _copy_headers(headers, self._buffer_bytes)
            size += size_of_headers

        body_format = None
        if self._encode is not None:
            try:
                payload, body_format = self._encode(payload, headers)
            except BatchSenderError:
                raise
            except Exception as error:
                raise encoding_failed(error, payload, channel) from error
            length = len(payload)
            size += length
        elif isinstance(payload, SIZED):
            length = len(payload)
            size += text_size(payload) if isinstance(payload, str) else length
        else:
            length = 0
            size += sampler.estimate(payload) if sampler else deep_size(payload, self._buffer_bytes)

        if size > self.max_size:
            self._check_size(length, size, channel)
        message_type = FlatMessage if body_format is not None and headers is None else Message
        message = message_type(payload, channel, key, headers, body_format, size)
        check = self._check
        if check is not None:
            check(message)
        return message

    def _give_a_key_and_check(self, message: Message) -> None:
        if message.key is None:
            message.key = message.channel[:LONGEST_GIVEN_KEY]
        self.handler.check(message)

    def decode(self, body: bytes, body_format: Format, channel: str) -> Any:
        """A stored body as a value: of the channel's type, or else as plain data."""
        payload_type = self.type_of(channel)
        return (decode if payload_type is None else payload_type.decode)(body, body_format)

    def ready_for_a_call(self, messages: list[Message]) -> list[Message]:
        """Any message that is left out has been rejected."""
        return messages

    def renew(self, old: Message) -> Message:
        """A message to send in place of one that was given up. Nothing is encoded twice."""
        payload, body_format = old.payload, old.format
        if body_format is not None and self._encode is not None:
            headers = old.headers and _copy_data(old.headers)
            message = Message(payload, old.channel, old.key, headers, body_format, old._size)
            self.recheck(message)
        else:
            try:
                if body_format is not None:
                    payload = self.decode(payload, body_format, old.channel)
            except InvalidMessage:
                raise
            except Exception as error:
                raise InvalidMessage("the payload is not what its format says") from error
            message = HandlerBinding.wrap(self, payload, old.channel, old.key, old.headers)
        message._id = old.id
        return message

    def adopt(self, message: Message) -> Message:
        """Make another handler's message fit this one, without encoding anything twice."""
        if self._encode is not None and message.format is None:
            old = message
            message = self._unchecked.wrap(old.payload, old.channel, old.key, old.headers)
            # The handler's check comes after these, so that it can tell a dead letter.
            message._id = old.id
            message._accepted_at = old._accepted_at
            message._history = old._history
        self.recheck(message)
        return message

    @cached_property
    def _unchecked(self) -> "HandlerBinding":
        twin = copy(self)
        twin._check = None
        return twin

    def recheck(self, message: Message) -> None:
        """For one that was accepted elsewhere. Trace context is left out where it cannot go."""
        if message._size > self.max_size:
            length = len(message.payload) if isinstance(message.payload, SIZED) else message._size
            self._check_size(length, message._size, message.channel)
        if self._check is not None:
            try:
                self._check(message)
            except InvalidMessage:
                if not message.headers or not _TRACE_HEADERS.issuperset(message.headers):
                    raise
                message.headers = None
                self._check(message)

    def _check_size(self, length: int, size: int, channel: str) -> None:
        """The handler limits the payload's `length`, and the buffer limits the whole `size`."""
        if self.max_size < min(length, self._buffer_bytes):
            raise MessageTooLarge(
                f"the message has {length:,} bytes and the handler of channel {channel!r} takes "
                f"at most {self.max_size:,}; split it, or compress it"
            )
        if size > self._buffer_bytes:
            limits = "max_pending_bytes and max_total_bytes"
            limits += ", and max_spool_bytes" * self.is_spooled
            raise MessageTooLarge(
                f"the message has {size:,} bytes and the buffer holds at most "
                f"{self._buffer_bytes:,}; split it, or raise {limits}"
            )


def encoding_failed(error: Exception, payload: Any, channel: str) -> EncodeError:
    # Only the types: an encoder's own words may quote the payload.
    return EncodeError(
        f"the codec of channel {channel!r} raised {type(error).__name__} for this "
        f"{type(payload).__name__}; convert it first, or use another codec"
    )


def _copy_headers(headers: Mapping[str, Any], limit: int) -> tuple[dict[str, Any] | None, int]:
    """The copy, and its size."""
    if type(headers) is dict and (size := size_if_all_text(headers)):
        return headers.copy(), size
    if not isinstance(headers, Mapping) or not all(isinstance(name, str) for name in headers):
        raise InvalidMessage("headers must be a mapping whose keys are str")
    try:
        copied = _copy_data(headers)
    except RecursionError:
        raise InvalidMessage("the headers contain themselves, or are nested too deeply") from None
    return (copied, deep_size(copied, limit)) if copied else (None, 0)


def _copy_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: v if type(v) is str else _copy_data(v) for name, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_data, value))
    return bytearray(value) if isinstance(value, bytearray) else value


def check_handler(handler: MessageHandler) -> None:
    if isinstance(handler, type):
        raise ConfigurationError(f"{handler.__name__} is a class; pass an instance of it")
    if missing := [name for name in _MEMBERS if not hasattr(handler, name)]:
        raise ConfigurationError(
            f"this {type(handler).__name__} is not a handler (it has no {missing[-1]}); wrap a "
            "function in GlobalMessageHandler, or make your class a subclass of MessageHandler"
        )
    if getattr(handler.send_batch, "__func__", None) is MessageHandler.send_batch:
        raise ConfigurationError(f"{type(handler).__name__} must define send_batch")
    for name in _LIMITS:
        limit = getattr(handler, name)
        if not isinstance(limit, int) or limit < 1:
            raise ConfigurationError(f"the handler's {name}={limit!r} must be an int of 1 or more")
