"""What RabbitMQ accepts, and what its answers mean for each message."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ssl import SSLContext
from typing import Any

from aiormq.exceptions import (
    ChannelPreconditionFailed,
    ConnectionFrameError,
    ConnectionInternalError,
    ConnectionSyntaxError,
)
from pamqp.constants import DOMAIN_REGEX

from ... import (
    Codec,
    ConfigurationError,
    DestinationError,
    EncodeError,
    InvalidMessage,
    Message,
    MessageHandler,
    MessageTooLarge,
)
from ...toolkit import (
    DEFAULT_CODEC,
    MIB,
    clear_marks,
    describe,
    keep_inherited,
    marked,
    renew_after_fork,
)
from . import wire
from .address import parse_url
from .connection import BrokerConnection
from .connector import Connector

DEFAULT_FRAME_MAX = 128 * 1024

_BAD_MESSAGE_ERRORS = (
    ChannelPreconditionFailed,
    ConnectionFrameError,
    ConnectionInternalError,
    ConnectionSyntaxError,
)
# The broker does not announce its size limit, and its code 406 has other causes too. Only the text
# that closes the channel says that a message was too large, and what the limit is.
_SIZE_LIMIT = re.compile(r"larger than (?:configured )?max size (\d+)")
# A name may have what pamqp lets through, and pamqp 3 refuses "+".
_PUNCTUATION = "".join(filter(DOMAIN_REGEX["queue-name"].fullmatch, "-_.:@#,/+"))
_NAME = re.compile(rf"[a-zA-Z0-9 {re.escape(_PUNCTUATION)}]{{0,127}}")
_NAME_RULE = f"use up to 127 ASCII letters, digits, spaces and any of {_PUNCTUATION}"


class RabbitMQHandler(MessageHandler):
    """Publishes persistent, mandatory messages, and counts one as sent when it is confirmed.

    The routing key is by default the channel's name. `declare=True` makes the durable queue or, if
    an exchange is named, the durable topic exchange. `max_message_bytes` is the broker's limit.
    The handler owns one connection, and replaces it when it breaks or brings only errors.
    """

    messaging_system = "rabbitmq"
    max_batch_bytes = 4 * MIB
    ordering = "resend_after_failure"
    _connection_type: type[BrokerConnection] = BrokerConnection

    def __init__(
        self,
        url: str,
        *,
        exchange: str = "",
        routing_key: str | None = None,
        declare: bool = False,
        codec: Codec = DEFAULT_CODEC,
        max_message_bytes: int = 16 * MIB,
        ssl_context: SSLContext | None = None,
    ) -> None:
        if not (isinstance(exchange, str) and _NAME.fullmatch(exchange)):
            raise ConfigurationError(f"exchange={exchange!r} is not valid; {_NAME_RULE}")
        self._declares_queues = declare and not exchange
        if routing_key and (rule := self._broken_rule(routing_key)):
            raise ConfigurationError(f"routing_key={routing_key!r} is not valid; {rule}")
        if routing_key == exchange == "":
            raise ConfigurationError(
                "an empty routing_key reaches no queue; name one, or pass None"
            )
        self._url = parse_url(url, ssl_context)
        self.exchange = exchange
        self.routing_key = routing_key
        self.codec = codec or DEFAULT_CODEC
        self.max_message_bytes = max_message_bytes
        self._declare = declare
        self._ssl_context = ssl_context
        self._connector = Connector(self._connection_type, self._url, ssl_context)
        self._last_valid_channel = ""
        renew_after_fork(self._after_fork)

    def _after_fork(self) -> None:
        keep_inherited(self._connector)
        self._connector = Connector(self._connection_type, self._url, self._ssl_context)

    def check(self, message: Message) -> None:
        if self.routing_key is None and message.channel != self._last_valid_channel:
            if rule := self._broken_rule(message.channel):
                raise InvalidMessage(f"channel {message.channel!r} is no routing key; {rule}")
            self._last_valid_channel = message.channel
        if message.headers:
            check_headers(message.headers, DEFAULT_FRAME_MAX)

    def _broken_rule(self, routing_key: str) -> str | None:
        if not _is_short_string(routing_key):
            return "use text of at most 255 bytes in UTF-8"
        if self._declares_queues and not _NAME.fullmatch(routing_key):
            return f"for a queue that is declared, {_NAME_RULE}"
        return None

    async def open(self) -> None:
        with self._blaming_the_broker():
            await self._connector.connection()

    async def aclose(self) -> None:
        await self._connector.aclose()

    def why_blocked(self) -> str | None:
        reason = self._connector.why_blocked
        return reason and f"RabbitMQ at {self._url.host} blocks publishers: {reason}"

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        routing_key = channel if self.routing_key is None else self.routing_key
        clear_marks(messages)
        await self._publish(messages, self.exchange, routing_key)
        return marked(messages)

    def destination_name(self, channel: str) -> str:
        routing_key = channel if self.routing_key is None else self.routing_key
        return ":".join(filter(None, (self.exchange, routing_key)))

    async def _publish(
        self, messages: list[Message], exchange: str, routing_key: str, needs_a_queue: bool = True
    ) -> None:
        """Mark each message that the broker has not taken."""
        try:
            connection = await self._connector.connection()
            if self._declare:
                await connection.declare(exchange, routing_key)
            async with connection.borrow_channel() as channel:
                if channel.frame_max < DEFAULT_FRAME_MAX:
                    messages = _reject_large_headers(messages, channel.frame_max)
                answers = await channel.publish(messages, exchange, routing_key)
        except Exception as error:
            raise self._as_destination_error(error) from None
        taken = answers.states.count(wire.ACKED)
        if needs_a_queue:
            taken -= len(answers.returned)
        if taken > 0:
            connection.note_success()
        else:
            connection.note_failure()
        if taken == len(messages):
            return
        connection.declared.discard(exchange or routing_key)  # Someone may have deleted it.
        self._mark_failures(messages, answers, routing_key)

    def _mark_failures(
        self, messages: list[Message], answers: wire.Answers, routing_key: str
    ) -> None:
        cause = describe(answers.closed_by) if answers.closed_by else "the connection was lost"
        size_limit = _SIZE_LIMIT.search(cause)
        if isinstance(answers.closed_by, _BAD_MESSAGE_ERRORS) and not size_limit:
            raise answers.closed_by  # One message may be the cause, and bisection will find it.
        for message, state in zip(messages, answers.states, strict=True):
            if size_limit and len(message.payload) > int(size_limit[1]):
                message.reject(f"larger than RabbitMQ's limit of {size_limit[1]} bytes")
            elif state == wire.UNCONFIRMED:
                message.defer(f"RabbitMQ did not confirm it, outcome unknown: {cause}")
            elif state == wire.NACKED:
                message.defer("RabbitMQ refused it with a nack; its queue may be full")
            elif message.id in answers.returned:
                message.defer(
                    f"unroutable: no queue is bound to exchange {self.exchange!r} for routing key "
                    f"{routing_key!r}; declare or bind one"
                )

    @contextmanager
    def _blaming_the_broker(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._as_destination_error(error) from None

    def _as_destination_error(self, error: Exception) -> DestinationError:
        return DestinationError(f"RabbitMQ at {self._url.host}: {describe(error)}")

    def __repr__(self) -> str:
        return f"<RabbitMQHandler for {self._url.host}, exchange={self.exchange!r}>"


def _is_short_string(text: str) -> bool:
    try:
        return len(text.encode()) <= 255
    except (AttributeError, UnicodeEncodeError):
        return False


def check_headers(headers: Mapping[str, Any], frame_max: int) -> None:
    if "CC" in headers or "BCC" in headers:
        raise EncodeError("RabbitMQ routes by the headers CC and BCC; use another name")
    try:
        size = len(wire.encode_table(headers))
    except Exception:  # pamqp's own error quotes the value.
        raise EncodeError(
            "a header has no AMQP form; use names of at most 255 bytes, and values that are text, "
            "bytes, finite 64-bit numbers, booleans, None, datetimes, or lists or dicts of those"
        ) from None
    # The broker drops the whole connection for a frame that is too large.
    if size > (most := frame_max - wire.MAX_PROPERTIES_BYTES):
        raise MessageTooLarge(
            f"the headers have {size:,} bytes and RabbitMQ takes at most {most:,}; "
            "move them to the payload"
        )


def _reject_large_headers(messages: list[Message], frame_max: int) -> list[Message]:
    """Reject the messages whose headers exceed this broker's frame size, and return the rest.

    `enqueue` can check only against the default size.
    """
    fitting = []
    for message in messages:
        try:
            check_headers(message.headers or {}, frame_max)
        except InvalidMessage as error:
            message.reject(str(error))
        else:
            fitting.append(message)
    return fitting
