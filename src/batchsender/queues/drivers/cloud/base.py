"""A queue made of what SQS and Azure both offer: send a text, receive it, hide it, delete it.

A message is never changed. It moves: a copy with its new attempts and error is sent, and then the
old one is deleted. Its attempts are those in its envelope, plus the times that copy was received.
"""

import re
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from math import ceil
from typing import Any, Self, TypeVar

import anyio

from ...._core.errors import DestinationError, InvalidMessage
from ...driver import Driver, Length, Refusal
from ...envelope import Envelope, pack, with_its_longest_deaths
from ...errors import Unsupported
from .messages import Outgoing, Received

T = TypeVar("T")

#: The prefix of the queue that holds the failed messages of a channel. A queue counts as one of
#: our channels only if it has such a companion.
FAILED = "batchsender-failed-"
#: The prefix of a queue that holds a mark; see `Driver.set_mark`.
MARK = "batchsender-mark-"

REQUESTS_AT_ONCE = 16  # for one call


class MissingQueue(DestinationError):
    """The service has no queue of that name. `CloudDriver` creates it, or counts it as empty."""


class CloudBase(Driver):
    """Owns what is known of the service's queues, and publishes, leases and moves messages."""

    max_batch_messages = 100
    has_priority = has_exact_length = False
    poll_seconds = 1.0  # each look is billed

    #: The names that the service allows for a queue.
    name_pattern: re.Pattern[str]
    #: `name_pattern` in words, for an error.
    name_rule: str
    #: The most messages that one request can send, hide or delete.
    per_request: int
    #: The most messages that one request can receive.
    per_receive: int
    #: The service's longest delay, in seconds. A longer delay is kept in stages.
    longest_delay: int
    #: The service's longest lease, in seconds.
    longest_lease: int
    #: Whether the service counts leased messages apart from pending ones.
    counts_in_progress: bool

    def __init__(self) -> None:
        self._size_limits: dict[str, int] = {}  # of the queues that are known to exist
        self._listed: set[str] = set()  # the channels of the last listing

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        driver._size_limits = {}
        driver._listed = set()
        return driver

    # What a service provides. All but the first two raise MissingQueue for a queue that is missing.
    # A page is never empty. It has at most `per_request` messages.

    @abstractmethod
    async def create_queue(self, name: str) -> None:
        """Create the queue. Another process may be doing the same."""

    @abstractmethod
    async def list_queues(self, prefix: str) -> list[str]:
        """The names of all queues that begin with `prefix`."""

    @abstractmethod
    async def size_limit(self, name: str) -> int:
        """Return the size of the largest message that the queue takes.

        This call is also the test that the queue exists.
        """

    @abstractmethod
    async def count_messages(self, name: str) -> tuple[int, int | None]:
        """Count the pending messages, and those in progress if the service counts them apart."""

    @abstractmethod
    async def send(self, name: str, page: Sequence[Outgoing]) -> list[Refusal]:
        """Store the messages, and return those not stored. The page fits `max_envelope_bytes`."""

    @abstractmethod
    async def receive(self, name: str, count: int, seconds: int, is_first: bool) -> list[Received]:
        """Take up to `count` messages, and hide them for `seconds`.

        `is_first` is True if the caller has no messages yet, and will take an empty answer to mean
        that the queue is empty.
        """

    @abstractmethod
    async def hide(self, name: str, page: Sequence[Received]) -> list[Received]:
        """Hide each message for its `seconds`, or show it if that is 0.

        Return the messages whose lease this driver still held.
        """

    @abstractmethod
    async def delete_messages(self, name: str, page: Sequence[Received]) -> None:
        """Delete the messages. It is no error if a lease has passed to another worker."""

    def size_of(self, data: bytes) -> int:
        """What a packed envelope counts for against the service's size limit."""
        return len(data)

    # Publishing.

    def check_channel(self, channel: str) -> None:
        if not self.name_pattern.fullmatch(channel):
            raise InvalidMessage(f"{channel!r} is not valid as a queue's name; {self.name_rule}")
        if channel.startswith((FAILED, MARK)):
            raise InvalidMessage(f"names that begin {FAILED} or {MARK} are taken; use another")

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        name, now = FAILED + channel if failed else channel, time.time()
        with self._noticing_deletion():
            await self._open(channel)
            limit, outgoing, refusals = await self._make(name), [], []
            for each in envelopes:
                size = self.size_of(data := pack(each))
                delay = 0 if failed else self._first_part_of((each.due_at or now) - now)
                if size <= limit:
                    outgoing.append(Outgoing(each, data.decode(), size, delay, {}))
                else:
                    why = f"it has {size:,} bytes, and the queue {name} is set to take {limit:,}"
                    refusals.append(Refusal(each, why, is_final=True))
            return refusals + await self._send_all(name, outgoing)

    def _first_part_of(self, delay: float) -> int:
        """`Queue` releases again a message that comes out before its `due_at`."""
        return min(ceil(max(0, delay)), self.longest_delay)

    async def _send_all(self, name: str, outgoing: list[Outgoing]) -> list[Refusal]:
        """Raises only if nothing was stored, so that trying again repeats nothing."""
        pages: list[list[Outgoing]] = []
        room = 0
        for each in outgoing:
            if not pages or len(pages[-1]) == self.per_request or each.size > room:
                pages.append([])
                room = self.max_envelope_bytes
            pages[-1].append(each)
            room -= each.size
        answers, errors = await _ask_together(partial(self.send, name), pages)
        if errors and not answers:
            raise errors[0][1]
        return [refusal for answer in answers for refusal in answer] + [
            Refusal(each.envelope, f"its request failed with {type(error).__name__}")
            for page, error in errors
            for each in page
        ]

    # Consuming.

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        if seconds > self.longest_lease:
            raise Unsupported(f"a lease here lasts {self.longest_lease:,} s at most; ask for less")
        with self._noticing_deletion():
            leased = await self._open_and_take(channel, count, ceil(seconds))
        limit = self._size_limits.get(channel, self.max_envelope_bytes)
        for each in leased:
            if earlier := each.receipt.receives - 1:
                # One with no room for an envelope is released in place, which looks like a death.
                has_room = self._wrapped(with_its_longest_deaths(each), limit)
                each.record_deaths(earlier if has_room else 1)
        return leased

    async def _open_and_take(self, channel: str, count: int, seconds: int) -> list[Envelope]:
        if channel in self._listed and channel not in self._size_limits:
            # The listing found its companion, and opening takes several requests for each channel.
            with suppress(MissingQueue):
                return await self._take(channel, count, seconds)
        await self._open(channel)
        return await self._take(channel, count, seconds)

    async def _take(self, name: str, count: int, seconds: int) -> list[Envelope]:
        taken: dict[str, Received] = {}  # one that is given twice has only its last token
        size = 0
        while (most := min(count - len(taken), self.per_receive)) > 0:
            before = len(taken)
            try:
                page = await self.receive(name, most, seconds, is_first=not taken)
            except Exception:
                if not taken:
                    raise
                break  # those in hand would each lose an attempt
            taken.update((each.id, each) for each in page)
            size += sum(len(each.text) for each in page)
            if len(taken) - before < most or size >= self.max_batch_bytes:
                break
        return [each.opened(is_failed=name.startswith(FAILED)) for each in taken.values()]

    async def extend(
        self, channel: str, envelopes: list[Envelope], seconds: float
    ) -> list[Envelope]:
        ours = await self._hide_all(channel, _receipts(envelopes), seconds)
        return [each for each in envelopes if each.receipt not in ours]

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._delete_all(channel, envelopes)

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        for each in envelopes:
            each.due_at = time.time() + delay if delay else None
        limit = await self._make(channel)
        # An exact copy would start again from no attempts, so one too large for its envelope stays.
        staying = [each for each in envelopes if self._wrapped(each, limit) is None]
        await self._hide_all(channel, _receipts(staying), delay)
        moving = await self._still_ours(channel, [e for e in envelopes if e not in staying])
        await self._move(channel, moving, channel, channel, self._first_part_of(delay))

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        moving = await self._still_ours(channel, envelopes)
        await self._move(channel, moving, channel, FAILED + channel)

    async def _still_ours(self, name: str, envelopes: list[Envelope]) -> list[Envelope]:
        """Renew their leases, since a copy of one that has passed to another is a duplicate."""
        ours = await self._hide_all(name, _receipts(envelopes), None)
        return [each for each in envelopes if each.receipt in ours or each.receipt.is_copied]

    async def _hide_all(
        self, name: str, receipts: list[Received], seconds: float | None
    ) -> set[Received]:
        """Return those that are still ours. None hides each for as long as the last time."""
        if seconds is not None:
            for each in receipts:
                each.seconds = min(ceil(seconds), self.longest_lease)
        return {each for page in await self._by_page(self.hide, name, receipts) for each in page}

    async def _delete_all(self, name: str, envelopes: list[Envelope]) -> None:
        await self._by_page(self.delete_messages, name, _receipts(envelopes))

    async def _move(
        self, channel: str, envelopes: list[Envelope], source: str, target: str, delay: int = 0
    ) -> None:
        with self._noticing_deletion():
            await self._open(channel)
            limit, outgoing = await self._make(channel), []  # a failed one must be able to return
            for each in envelopes:
                if each.receipt.is_copied:
                    continue
                if copy := self._wrapped(each, limit):
                    outgoing.append(copy._replace(delay=delay))
                else:  # as it came, in a request of its own
                    old, size = each.receipt, self.max_envelope_bytes
                    outgoing.append(Outgoing(each, old.text, size, delay, old.extras))
            refusals = await self._send_all(target, outgoing)
        refused = {each.envelope for each in refusals}
        copied = [each for each in envelopes if each not in refused]
        for each in copied:
            each.receipt.is_copied = True
        await self._delete_all(source, copied)
        if refusals:
            raise DestinationError(f"{len(refused)} could not go to {target}: {refusals[0].reason}")

    def _wrapped(self, envelope: Envelope, limit: int) -> Outgoing | None:
        if envelope.damage or (size := self.size_of(data := pack(envelope))) > limit:
            return None
        return Outgoing(envelope, data.decode(), size, 0, {})

    async def _by_page(
        self,
        request: Callable[[str, Sequence[Received]], Awaitable[T]],
        name: str,
        receipts: list[Received],
    ) -> list[T]:
        size = self.per_request
        pages = [receipts[start : start + size] for start in range(0, len(receipts), size)]
        answers, errors = await _ask_together(partial(request, name), pages)
        if errors:
            raise errors[0][1]
        return answers

    # Looking after it, which makes no queue.

    async def channels(self) -> list[str]:
        self._listed = {name.removeprefix(FAILED) for name in await self.list_queues(FAILED)}
        return list(self._listed)

    async def length(self, channel: str) -> Length:
        waiting: tuple[int, int | None] = (0, 0 if self.counts_in_progress else None)
        with suppress(MissingQueue):
            waiting = await self.count_messages(channel)
        return Length(*waiting, await self._count_failed(channel))

    async def _count_failed(self, channel: str) -> int:
        with suppress(MissingQueue):  # Another command may have some in hand, and they count too.
            return sum(count or 0 for count in await self.count_messages(FAILED + channel))
        return 0

    # Queues.

    async def _open(self, channel: str) -> None:
        await self._make(FAILED + channel)
        await self._make(channel)

    async def _make(self, name: str) -> int:
        """Create the queue, unless it is there. Return the size of its largest message."""
        if name not in self._size_limits:
            try:  # first, since a user of a queue may have no right to create it
                self._size_limits[name] = await self.size_limit(name)
            except MissingQueue:
                await self.create_queue(name)
                self._size_limits[name] = self.max_envelope_bytes
        return self._size_limits[name]

    @contextmanager
    def _noticing_deletion(self) -> Iterator[None]:
        try:
            yield
        except MissingQueue:
            self._size_limits.clear()
            raise


def _receipts(envelopes: list[Envelope]) -> list[Received]:
    return [each.receipt for each in envelopes]


async def _ask_together(
    request: Callable[[Any], Awaitable[T]], pages: list[Any]
) -> tuple[list[T], list[tuple[Any, Exception]]]:
    """The answers, and each page that failed with its error. A failure cancels no other."""
    waiting, answers, errors = iter(pages), [], []

    async def ask() -> None:
        for page in waiting:
            try:
                answers.append(await request(page))
            except Exception as error:
                errors.append((page, error))

    async with anyio.create_task_group() as tasks:
        for _ in pages[:REQUESTS_AT_ONCE]:
            tasks.start_soon(ask)
    return answers, errors
