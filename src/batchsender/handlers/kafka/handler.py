"""The handler: its options, what it accepts, and how it reads the brokers' answers."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from ... import BatchRefused, Codec, ConfigurationError, InvalidMessage, Message, MessageHandler
from ...toolkit import DEFAULT_CODEC, MIB, clear_marks, mark_failed, marked, renew_after_fork
from .client import Client, Failure
from .config import make_config, parse_servers
from .errors import TIMEOUTS, translate
from .records import TOPIC_RULE, check_record, is_topic
from .topic import ANY_PARTITION, WAIT_SECONDS, Topic


class KafkaHandler(MessageHandler):
    """Produces each message as a Kafka record. It is sent once all in-sync replicas have it.

    The handler owns one idempotent producer, which it replaces after a fatal error, a cancelled
    call or a fork.

    Args:
        bootstrap_servers: The brokers to contact first, each as `host:port`.
        topic: The topic. By default each channel names its topic.
        codec: Encodes each payload.
        max_message_bytes: The limit for a message's payload, key and headers together.
        **options: For librdkafka, with `_` in place of each `.` in their names.

    Raises:
        ConfigurationError: An option is not valid, would have no effect, or could lose messages.
    """

    messaging_system = "kafka"
    max_batch_bytes = 4 * MIB
    ordering = "resend_after_failure"
    partitions_by_key = True
    has_several_destinations = True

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
        self._topics: defaultdict[str, Topic] = defaultdict(Topic)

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
        name = self.topic or channel
        topic = self._topics[name]
        # librdkafka merges batches, and a broker refuses what was merged as a whole. So while the
        # sender searches for a bad record, other batches must not share its requests.
        async with topic.one_at_a_time if topic.is_isolated else nullcontext():
            await self._produce(name, topic, messages)
        return marked(messages)

    async def _produce(self, name: str, topic: Topic, messages: list[Message]) -> None:
        client = await self._connected_client()
        plan = topic.plan(messages)
        if not plan.messages:
            return
        recovered: frozenset[int] = frozenset()
        try:
            reports = await client.produce(name, plan.messages, plan.keyless_partition)
            failures = {message: failure for message, failure in reports.items() if failure}
            recovered = plan.probed - {failure.partition for failure in failures.values()}
        finally:
            if plan.probed:
                topic.end_probe(recovered)
        if failures:
            _mark(failures, name, topic, client.last_error)
            await self._note_timeouts(failures, name, topic, client)

    async def _note_timeouts(
        self, failures: dict[Message, Failure], name: str, topic: Topic, client: Client
    ) -> None:
        """If only some partitions have timed out, keep them from holding up the others."""
        late = [
            message for message, failure in failures.items() if failure.error.code() in TIMEOUTS
        ]
        reasons = {failures[message].partition: str(message.last_error) for message in late}
        reasons.pop(ANY_PARTITION, None)
        if reasons:
            topic.note_timeouts(reasons, await client.count_partitions(name))
            if topic.has_failing_partitions:
                for message in late:  # With a wait of their own, the channel does not back off.
                    message.defer(str(message.last_error), WAIT_SECONDS)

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


def _mark(
    failures: dict[Message, Failure], name: str, topic: Topic, client_error: str | None
) -> None:
    by_code = defaultdict(list)
    for message, failure in failures.items():
        by_code[failure.error.code()].append(message)
    for failed in by_code.values():
        error = translate(failures[failed[0]].error, name, client_error)
        if isinstance(error, BatchRefused):
            topic.note_refusal()
        mark_failed(failed, error)
