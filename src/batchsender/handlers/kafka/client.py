"""One librdkafka producer, driven from the event loop.

librdkafka's own threads do the network I/O, and queue a delivery report for each record. The
binding has no descriptor that a loop could watch, so a timer polls for the reports. A thread that
waited for them would have to win the GIL from the loop once for every record.
"""

import asyncio
import ctypes
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import anyio.to_thread
from confluent_kafka import KafkaError, KafkaException, Producer

from ... import DestinationError, Message
from ...toolkit import renew_after_fork
from .errors import ALL_BROKERS_DOWN
from .records import all_headers, encode_text, format_headers
from .topic import ANY_PARTITION

T = TypeVar("T")

CONNECT_SECONDS = 5.0
METADATA_SECONDS = 1.0
#: When every server has refused a connection, this is the time to try their other addresses.
OTHER_ADDRESSES_SECONDS = 0.5
#: The bounds of the time between two polls while a batch waits.
SHORTEST_POLL_SECONDS = 0.002
LONGEST_POLL_SECONDS = 0.05
#: With no batch, polls only keep librdkafka's errors and logs from piling up.
IDLE_POLL_SECONDS = 1.0


class Failure(NamedTuple):
    error: KafkaError
    partition: int = ANY_PARTITION


#: The delivery report of each message. It is None if the brokers have stored the message.
Reports = dict[Message, Failure | None]


class Client:
    """Owns the producer, the timer that polls it, and the batches that wait for its reports.

    A client that is *retired* takes no more batches, and closes when its last one has ended.
    """

    _producer: Producer

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.is_retired = False
        #: The latest trouble with a connection, until a batch has been delivered whole.
        self.last_error: str | None = None
        self._servers = config["bootstrap.servers"]
        self._loop = asyncio.get_running_loop()
        # Making a producer may read certificates, and wait for an OAuth token.
        self._starting = self._loop.create_task(_in_a_thread(self._make_producer, config))
        self._connect_deadline = self._loop.time() + CONNECT_SECONDS
        self._is_connected = False
        self._is_inherited = False
        self._waiting: dict[asyncio.Future[None], tuple[Reports, int]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._last_batch_at = self._loop.time()
        self._closing: asyncio.Task[None] | None = None
        #: Done once the producer is closed.
        self.closed: asyncio.Future[None] = self._loop.create_future()

    async def connect(self) -> None:
        """Return once a broker has answered. Otherwise retire, and raise DestinationError."""
        try:
            await asyncio.shield(self._starting)
            await self._wait_for_a_broker()
        except BaseException:
            self.retire()
            raise
        self._is_connected = True
        self._poll_within(IDLE_POLL_SECONDS)

    def _make_producer(self, config: Mapping[str, Any]) -> None:
        try:
            self._producer = Producer({**config, "error_cb": self._note_error})
        except KafkaException as error:
            raise DestinationError(f"librdkafka did not start: {error.args[0].str()}") from None
        renew_after_fork(self._abandon)

    def _abandon(self) -> None:
        """A forked child lacks the producer's threads, so closing or finalizing it there can hang.

        `keep_inherited` would not do, because the interpreter finalizes what it keeps at the exit.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._producer))
        self._is_inherited = True
        self._stop_the_timer()

    async def _wait_for_a_broker(self) -> None:
        while not self.is_retired and self._loop.time() < self._connect_deadline:
            with suppress(KafkaException):  # There is no id until a broker has sent metadata.
                self._producer.cluster_id(timeout=0)
                return
            self._serve_callbacks()
            await asyncio.sleep(self._busy_poll_seconds())
        reason = self.last_error or "no broker answered"
        raise DestinationError(f"could not connect to Kafka at {self._servers}: {reason}")

    async def produce(self, topic: str, messages: list[Message], keyless_partition: int) -> Reports:
        """Return when every message has its report."""
        reports: Reports = {}
        done = self._loop.create_future()
        self._waiting[done] = reports, len(messages)
        try:
            self._hand_over(topic, messages, keyless_partition, reports)
            self._last_batch_at = self._loop.time()
            self._poll_within(SHORTEST_POLL_SECONDS)
            await done
        finally:
            del self._waiting[done]
            # The sender will bring an unfinished batch again. librdkafka cannot forget just that
            # one, so its copies would pile up, and could arrive after newer messages of their keys.
            if self.is_retired or len(reports) < len(messages):
                self.retire()
        if not any(reports.values()):
            self.last_error = None
        return reports

    def _hand_over(
        self, topic: str, messages: list[Message], keyless_partition: int, reports: Reports
    ) -> None:
        def report(message: Message, error: KafkaError | None, record: Any) -> None:
            reports[message] = None if error is None else Failure(error, record.partition())

        produce: Any = self._producer.produce
        are_dead_letters = messages[0].is_dead_letter  # A batch never mixes the two kinds.
        body_format = None
        usual_headers = None
        try:
            for message in messages:
                if message.format is not body_format:
                    body_format = message.format
                    usual_headers = format_headers(body_format) or None
                key: str | bytes | None = message.key
                headers = usual_headers
                if message.headers or are_dead_letters:
                    key = message.key and encode_text(message.key)
                    headers = all_headers(message)
                partition = keyless_partition if key is None else ANY_PARTITION
                # Keywords would cost more. A timestamp of 0 means now.
                callback = MethodType(report, message)
                produce(topic, message.payload, key, partition, callback, None, 0, headers)
        except KafkaException as error:
            # The rest stay behind too, so that none passes an earlier message of its key.
            rest = messages[messages.index(message) :]
            reports.update(dict.fromkeys(rest, Failure(error.args[0])))

    async def count_partitions(self, topic: str) -> int:
        """Return 0 if no broker says."""
        try:
            cluster = await _in_a_thread(self._producer.list_topics, topic, METADATA_SECONDS)
        except (KafkaException, RuntimeError):  # The second means that the producer is closed.
            return 0
        return len(cluster.topics[topic].partitions)

    def _poll(self) -> None:
        self._timer = None
        try:
            self._serve_callbacks()
        finally:  # A callback among the user's options may raise.
            for done, (reports, count) in self._waiting.items():
                if len(reports) == count and not done.done():
                    done.set_result(None)
            is_busy = not all(done.done() for done in self._waiting)
            self._poll_within(self._busy_poll_seconds() if is_busy else IDLE_POLL_SECONDS)

    def _serve_callbacks(self) -> None:
        try:
            self._producer.poll(0)
        except KafkaException as error:  # It is fatal: this producer will never send again.
            self.last_error = error.args[0].str()
            self.retire()

    def _busy_poll_seconds(self) -> float:
        """The longer the brokers take, the less a prompt poll matters."""
        waited = self._loop.time() - self._last_batch_at
        return min(max(waited / 4, SHORTEST_POLL_SECONDS), LONGEST_POLL_SECONDS)

    def _poll_within(self, seconds: float) -> None:
        when = self._loop.time() + seconds
        if self._closing is None and (self._timer is None or when < self._timer.when()):
            self._stop_the_timer()
            self._timer = self._loop.call_at(when, self._poll)

    def _stop_the_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _note_error(self, error: KafkaError) -> None:
        if error.code() == ALL_BROKERS_DOWN:
            soon = self._loop.time() + OTHER_ADDRESSES_SECONDS
            self._connect_deadline = min(self._connect_deadline, soon)
        else:
            self.last_error = error.str()

    def retire(self) -> None:
        """Fail the records that are not yet sent. A batch may still hear of those on the wire."""
        if self._closing is not None or self._is_inherited:
            return
        self.is_retired = True
        if self._is_connected:
            self._producer.purge(in_queue=True, in_flight=not self._waiting, blocking=False)
        if not self._waiting:
            self._stop_the_timer()
            self._closing = self._loop.create_task(self._close())

    async def _close(self) -> None:
        try:
            with suppress(Exception):  # `connect` has reported it, or nothing is left to lose.
                await self._starting
                await _in_a_thread(self._destroy_producer)
        finally:
            self.closed.set_result(None)

    def _destroy_producer(self) -> None:
        """It waits for librdkafka's threads, one of which may be looking up a host."""
        self._producer.purge()  # Otherwise the close would wait for the brokers.
        self._producer.close()


async def _in_a_thread(function: Callable[..., T], *arguments: object) -> T:
    """asyncio's own executor takes no work at exit, when a BlockingSender still sends."""
    return await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)
