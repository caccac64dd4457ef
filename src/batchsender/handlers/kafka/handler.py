"""The handler: its options, what it accepts, and how it reads the brokers' answers."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from ... import BatchRefused, Codec, ConfigurationError, InvalidMessage, Message, MessageHandler
from ...toolkit import DEFAULT_CODEC, MIB, clear_marks, mark_failed, marked, renew_after_fork
from .client import Client
from .config import make_config, parse_servers
from .errors import translate
from .records import TOPIC_RULE, check_record, is_topic

#: After a broker refuses a record, its topic gets one batch at a time for this long.
ISOLATION_SECONDS = 60.0


class KafkaHandler(MessageHandler):
    """Produces each message as a record, and counts it as sent when all in-sync replicas have it.

    `topic` is by default the channel's name. `max_message_bytes` bounds a message's payload, key
    and headers together. Other options go to librdkafka, with `_` for each `.` in their names.
    The handler owns one idempotent producer, which it replaces after a fatal error, a cancelled
    call or a fork.

    Raises:
        ConfigurationError: An option is not valid, would have no effect, or could lose messages.
    """

    messaging_system = "kafka"
    max_batch_bytes = 4 * MIB
    ordering = "resend_after_failure"
    partitions_by_key = True

    def __init__(
        self,
        bootstrap_servers: str | Sequence[str],
        topic: str | None = None,
        *,
        codec: Codec = DEFAULT_CODEC,
        max_message_bytes: int = 1_000_000,
        **options: Any,
    ) -> None:
        if topic is not None and not is_topic(topic):
            raise ConfigurationError(f"the topic is not valid; {TOPIC_RULE}")
        self.bootstrap_servers = parse_servers(bootstrap_servers)
        self.topic = topic
        self.codec = codec or DEFAULT_CODEC
        self.max_message_bytes = max_message_bytes
        self._config = make_config(self.bootstrap_servers, max_message_bytes, options)
        self._last_valid_channel: str | None = None
        self._start_afresh()
        renew_after_fork(self._start_afresh)

    def _start_afresh(self) -> None:
        self._client: Client | None = None
        #: Every client that is not closed yet, retired ones included.
        self._clients: set[Client] = set()
        self._connecting = asyncio.Lock()
        #: For each topic that has refused a record: when it last did, and whose turn it is.
        self._refused_at: dict[str, float] = {}
        self._turns: dict[str, asyncio.Lock] = {}

    def check(self, message: Message) -> None:
        if message.channel != self._last_valid_channel and self.topic is None:
            if not is_topic(message.channel):
                raise InvalidMessage(f"channel {message.channel!r} names no topic; {TOPIC_RULE}")
            self._last_valid_channel = message.channel
        # The sender has checked a bare payload, and a dead letter's notes fit in the allowance.
        if message.key is not None or message.headers:
            check_record(message, self.max_message_bytes)

    async def open(self) -> None:
        await self._connected_client()

    async def aclose(self) -> None:
        for client in self._clients:
            client.retire()
        closings = [client.closed for client in self._clients]
        self._start_afresh()
        if closings:
            await asyncio.wait(closings)

    def destination_name(self, channel: str) -> str:
        return self.topic or channel

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        clear_marks(messages)
        if not messages:
            return []
        topic = self.topic or channel
        if topic in self._turns and time.monotonic() < self._refused_at[topic] + ISOLATION_SECONDS:
            # librdkafka merges batches, and a broker refuses what was merged as a whole. The
            # sender's search for the bad record would then blame good ones in other batches.
            async with self._turns[topic]:
                return await self._produce(topic, messages)
        return await self._produce(topic, messages)

    async def _produce(self, topic: str, messages: list[Message]) -> list[Message]:
        client = await self._connected_client()
        reports = await client.produce(topic, messages)
        if not any(reports.values()):
            return []
        by_code: dict[int, list[Message]] = {}
        errors = {}
        for message, report in reports.items():
            if report is not None:
                by_code.setdefault(report.code(), []).append(message)
                errors[report.code()] = report
        for code, failed in by_code.items():
            error = translate(errors[code], topic, client.last_error)
            if isinstance(error, BatchRefused):
                self._refused_at[topic] = time.monotonic()
                self._turns.setdefault(topic, asyncio.Lock())
            mark_failed(failed, error)
        return marked(messages)

    async def _connected_client(self) -> Client:
        async with self._connecting:
            if self._client is None or self._client.is_retired:
                client = Client(self._config)
                self._clients.add(client)
                client.closed.add_done_callback(lambda _: self._clients.discard(client))
                await client.connect()
                self._client = client
            return self._client

    def __repr__(self) -> str:
        return f"<KafkaHandler for {self.bootstrap_servers}, topic={self.topic!r}>"
