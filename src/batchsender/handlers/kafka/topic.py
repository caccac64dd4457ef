"""What the handler has learnt about a topic that half works."""

import asyncio
import itertools
import time
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from confluent_kafka import murmur2

from ... import Message
from .records import encode_text

#: After a broker refuses a record, its topic gets one batch at a time for this long.
ISOLATION_SECONDS = 60.0
#: The time from the end of one probe of a topic's failing partitions to the start of the next.
PROBE_SECONDS = 3.0
#: A message for a failing partition comes back to the handler after this long.
WAIT_SECONDS = 1.0
ANY_PARTITION = -1


class Plan(NamedTuple):
    """What to do with one batch."""

    messages: list[Message]
    #: Where those with no key go.
    keyless_partition: int = ANY_PARTITION
    #: The failing partitions that this batch tries.
    probed: frozenset[int] = frozenset()


class Topic:
    """Owns a circuit breaker for the topic's partitions, and the lock that isolates its batches.

    A batch ends only when its slowest record does, and most batches have a record for every
    partition. So without the breaker, one dead broker would make every batch wait for the timeout.
    """

    def __init__(self) -> None:
        self.one_at_a_time = asyncio.Lock()
        self._isolated_until = -inf
        self._partition_count = 0
        #: The partitions whose records have timed out, each with the error.
        self._failing: dict[int, str] = {}
        self._next_probe_at = -inf
        self._turns = itertools.count()

    @property
    def is_isolated(self) -> bool:
        return time.monotonic() < self._isolated_until

    def note_refusal(self) -> None:
        self._isolated_until = time.monotonic() + ISOLATION_SECONDS

    def note_timeouts(self, reasons: dict[int, str], partition_count: int) -> None:
        self._partition_count = partition_count
        if not self._failing:
            self._next_probe_at = time.monotonic() + WAIT_SECONDS
        self._failing |= reasons
        if self._failing.keys() >= set(range(partition_count)):
            self._failing.clear()  # No partition is left to protect, so the sender backs off.

    @property
    def has_failing_partitions(self) -> bool:
        return bool(self._failing)

    def plan(self, messages: list[Message]) -> Plan:
        """Defer the messages for failing partitions, unless it is time for a probe."""
        if not self._failing:
            return Plan(messages)
        if time.monotonic() >= self._next_probe_at:
            keyless = self._next_of(self._failing)
            partitions = {self._partition_of(message, keyless) for message in messages}
            if probed := frozenset(partitions.intersection(self._failing)):
                self._next_probe_at = inf
                return Plan(messages, keyless, probed)
        keyless = self._next_of(set(range(self._partition_count)).difference(self._failing))
        for message in messages:
            if reason := self._failing.get(self._partition_of(message, keyless)):
                message.defer(reason, WAIT_SECONDS)
        return Plan([message for message in messages if message.verdict is None], keyless)

    def end_probe(self, recovered: Iterable[int]) -> None:
        for partition in recovered:
            self._failing.pop(partition, None)
        self._next_probe_at = time.monotonic() + PROBE_SECONDS

    def _next_of(self, partitions: Iterable[int]) -> int:
        choices = sorted(partitions)
        return choices[next(self._turns) % len(choices)]

    def _partition_of(self, message: Message, keyless: int) -> int:
        """Only a forecast. librdkafka places each key, so a stale count misplaces nothing."""
        if message.key is None:
            return keyless
        return murmur2(encode_text(message.key), self._partition_count)
