"""The handler: its options, what it accepts, and how it makes a batch ready to publish."""

import time
from collections.abc import Sequence
from math import inf
from ssl import SSLContext
from typing import Literal

from aiormq.exceptions import AMQPChannelError

from ... import Codec, ConfigurationError, InvalidMessage, Message, MessageHandler
from ...toolkit import DEFAULT_CODEC, MIB, clear_marks, marked
from .address import PUBLISHER_HEARTBEAT_SECONDS, node_of, parse_urls, with_a_heartbeat
from .connection import BrokerConnection
from .connector import Connector
from .content import DEFAULT_FRAME_MAX, check_headers, encode_properties
from .declaring import declare_exchange, declare_queue
from .headers import OPTIONS, fix_the_expiry, translate
from .publisher import publish
from .routing import KeyFunction, broken_rule, check_options, key_of
from .wire import Batch

#: The bounds of a message's wait after the broker has turned its routing key away.
SHORTEST_WAIT_SECONDS = 0.1
LONGEST_WAIT_SECONDS = 5.0


class RabbitMQHandler(MessageHandler):
    """Publishes persistent messages to RabbitMQ. A message is sent once the broker confirms it.

    The handler owns one connection, and replaces it when it breaks or brings only errors.

    Args:
        url: The broker's URL, or a list with one URL for each node of a cluster.
        exchange: The exchange to publish to. The default exchange routes by queue name.
        routing_key: Text, or a function of a message. By default it is the channel's name.
        mandatory: With False, a message that no queue takes counts as sent.
        declare: Declare the durable queue or, if `exchange` is named, the durable topic exchange.
        queue_type: Declare the queue, with this type.
        codec: Encodes each payload.
        max_message_bytes: The broker's own limit for a message.
        ssl_context: For an `amqps://` URL that needs a private authority or a client certificate.

    Raises:
        ConfigurationError: An option is not valid, or would have no effect.
    """

    messaging_system = "rabbitmq"
    max_batch_bytes = 4 * MIB
    ordering = "resend_after_failure"

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        exchange: str = "",
        routing_key: str | KeyFunction | None = None,
        mandatory: bool = True,
        declare: bool = False,
        queue_type: Literal["classic", "quorum"] | None = None,
        codec: Codec = DEFAULT_CODEC,
        max_message_bytes: int = 16 * MIB,
        ssl_context: SSLContext | None = None,
    ) -> None:
        self._declares = declare or queue_type is not None
        check_options(exchange, routing_key, self._declares)
        if queue_type not in (None, "classic", "quorum"):
            raise ConfigurationError(f"{queue_type=} is not valid; use 'classic' or 'quorum'")
        if queue_type and exchange:
            raise ConfigurationError(
                "queue_type has no effect beside an exchange, whose consumers declare their own "
                "queues; remove one of the two"
            )
        if not isinstance(mandatory, bool):
            raise ConfigurationError(f"{mandatory=} is not valid; use True or False")
        self._urls = parse_urls(url, ssl_context)
        self.exchange = exchange
        self.routing_key = routing_key
        self.has_several_destinations = callable(routing_key)
        self.codec = codec or DEFAULT_CODEC
        self.max_message_bytes = max_message_bytes
        self._queue_type = queue_type
        # Only a return shows that a declared queue has been deleted, and must be made again.
        self._mandatory = mandatory or (self._declares and not exchange)
        urls = with_a_heartbeat(self._urls, PUBLISHER_HEARTBEAT_SECONDS)
        self._connector = Connector(BrokerConnection, urls, ssl_context)
        self._last_valid_channel: str | None = None
        # When the latest run of keys that the broker turned away began, and when it last grew.
        self._turning_away_since = -inf
        self._turned_away_at = -inf

    def check(self, message: Message) -> None:
        if self.routing_key is None:
            if message.channel != self._last_valid_channel:
                if rule := broken_rule(message.channel, self.exchange, self._declares):
                    raise InvalidMessage(f"channel {message.channel!r} is no routing key; {rule}")
                self._last_valid_channel = message.channel
        elif not isinstance(self.routing_key, str):
            key_of(message, self.routing_key, self.exchange, self._declares)
        if not message.headers:
            return
        if OPTIONS.isdisjoint(message.headers):
            check_headers(message.headers, DEFAULT_FRAME_MAX)
            return
        fix_the_expiry(message)
        headers, fields = translate(message)
        check_headers(headers, DEFAULT_FRAME_MAX - sum(map(len, fields.values())))

    async def open(self) -> None:
        await self._connector.connection()

    async def aclose(self) -> None:
        await self._connector.aclose()

    def why_blocked(self) -> str | None:
        return self._connector.why_blocked

    def destination_name(self, channel: str) -> str:
        if callable(self.routing_key):
            return self.exchange or "amq.default"
        routing_key = channel if self.routing_key is None else self.routing_key
        return ":".join(filter(None, (self.exchange, routing_key)))

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        clear_marks(messages)
        # The connection comes first, so that any wait for it counts against a time to live.
        connection = await self._connector.connection()
        batch = self._batch_of(messages, channel)
        if batch.messages:
            refusals = await self._declare(connection, batch) if self._declares else {}
            turned_away = await publish(connection, batch)
            for message in turned_away:
                if refusal := refusals.get(batch.key_of(message)):
                    message.defer(f"RabbitMQ refused to declare its queue: {refusal}")
            if turned_away and self.has_several_destinations:
                self._wait_apart(turned_away)
        return marked(messages)

    def _batch_of(self, messages: list[Message], channel: str) -> Batch:
        """Reject those that cannot be published after all, and make a batch of the rest."""
        batch = Batch(messages, self.exchange, channel, self._mandatory)
        if messages and messages[0].is_dead_letter:  # A batch never mixes the two kinds.
            to_translate = messages
        else:
            to_translate = [m for m in messages if m.headers and not OPTIONS.isdisjoint(m.headers)]
        rejected = []
        for message in to_translate:
            try:
                batch.properties[message] = encode_properties(message, *translate(message))
            except InvalidMessage as error:
                rejected.append(message.reject(str(error)))
        routing_key = self.routing_key
        if callable(routing_key):
            keys = batch.routing_key = {}
            for message in messages:
                try:
                    keys[message] = key_of(message, routing_key, self.exchange, self._declares)
                except InvalidMessage as error:
                    rejected.append(message.reject(str(error)))
        elif routing_key is not None:
            batch.routing_key = routing_key
        if rejected:
            batch.messages = [message for message in messages if message.verdict is None]
        return batch

    async def _declare(self, connection: BrokerConnection, batch: Batch) -> dict[str, str]:
        """Return the broker's words for each of several queues that it has refused."""
        refusals = {}
        try:
            if self.exchange:
                await declare_exchange(connection, self.exchange)
            elif isinstance(batch.routing_key, str):
                await declare_queue(connection, batch.routing_key, self._queue_type)
            else:
                for queue in set(batch.routing_key.values()) - connection.declared:
                    # One queue must not hold up the rest. If it is missing, its messages return.
                    try:
                        await declare_queue(connection, queue, self._queue_type)
                    except AMQPChannelError as refusal:
                        refusals[queue] = str(refusal)
        except Exception as error:
            raise connection.blame(error) from None
        return refusals

    def _wait_apart(self, messages: list[Message]) -> None:
        """Give these a wait of their own, so that the channel does not back off for them.

        The wait grows with the trouble so far. A worker counts no retries that it could grow with.
        """
        now = time.monotonic()
        if now - self._turned_away_at > 2 * LONGEST_WAIT_SECONDS:
            self._turning_away_since = now
        self._turned_away_at = now
        seconds = min(SHORTEST_WAIT_SECONDS + now - self._turning_away_since, LONGEST_WAIT_SECONDS)
        for message in messages:
            message.defer(str(message.last_error), seconds)

    def __repr__(self) -> str:
        nodes = ", ".join(map(node_of, self._urls))
        return f"<RabbitMQHandler for {nodes}, exchange={self.exchange!r}>"
