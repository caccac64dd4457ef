"""A queue made of what SQS and Azure both offer: send a text, receive it, hide it, delete it.

A message is never changed. It moves: a copy with its new attempts and error is sent, and then the
old one is deleted. Its attempts are those in its envelope, plus the times that copy was received.
"""

import re
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from math import ceil
from typing import Any, NamedTuple, Self, TypeVar

import anyio

from ..._core.errors import DestinationError, InvalidMessage
from ..connection import CALL_SECONDS
from ..driver import Driver, Length, Refusal
from ..envelope import ABANDONED, Envelope, pack, unpack
from ..errors import Unsupported

T = TypeVar("T")

# Each goes before a name. A queue is one of our channels if it has a companion for its failed.
FAILED, MARK = "batchsender-failed-", "batchsender-mark-"

REQUESTS_AT_ONCE = 16  # for one call
MOST_SEARCHED = 1000  # of the failed messages, for an id; each takes a request or so to put back
HOLD_SECONDS = ceil(CALL_SECONDS)  # so that no call meets a failed message twice


class MissingQueue(DestinationError):
    pass


@dataclass(eq=False, repr=False)
class Received:
    """A message as the service gave it, and so the receipt of its envelope."""

    id: str
    text: str
    receives: int
    token: str = ""
    seconds: int = 0  # for which it was last hidden
    headers: dict[str, Any] | None = None  # that the service keeps beside the text
    extras: dict[str, Any] = field(default_factory=dict)  # what a copy needs, to keep those
    received_at: float = field(default_factory=time.monotonic)

    def opened(self, *, is_failed: bool) -> Envelope:
        envelope = unpack(self.text, self.id)
        envelope.receipt = self
        if envelope.id == self.id:  # it is bare
            envelope.headers = self.headers
        envelope.attempts += 0 if is_failed else self.receives
        return envelope


class Outgoing(NamedTuple):
    envelope: Envelope
    text: str
    size: int
    delay: int
    extras: dict[str, Any]


class CloudDriver(Driver):
    max_batch_messages = 100
    has_priority = has_exact_length = False
    poll_seconds = 1.0  # each look is billed

    name_pattern: re.Pattern[str]
    name_rule: str
    per_request: int  # messages that one request can send, hide or delete
    per_receive: int
    longest_delay: int
    longest_lease: int
    counts_in_progress: bool

    def __init__(self) -> None:
        self._size_limits: dict[str, int] = {}  # of the queues that are known to exist

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        driver._size_limits = {}
        return driver

    # What a service provides. All but the first two raise MissingQueue if it is.

    @abstractmethod
    async def _create(self, name: str) -> None:
        """Another process may be doing the same."""

    @abstractmethod
    async def _names(self, prefix: str) -> list[str]: ...

    @abstractmethod
    async def _size_limit(self, name: str) -> int: ...

    @abstractmethod
    async def _count(self, name: str) -> tuple[int, int | None]:
        """Pending, and in progress."""

    @abstractmethod
    async def _send(self, name: str, page: Sequence[Outgoing]) -> list[Refusal]: ...

    @abstractmethod
    async def _receive(self, name: str, count: int, seconds: int, is_first: bool) -> list[Received]:
        """`is_first` if the caller has nothing yet, and will take no answer to mean no message."""

    @abstractmethod
    async def _hide(self, name: str, page: Sequence[Received]) -> list[Received]:
        """Hide each for its `seconds`. Return those that are still ours."""

    @abstractmethod
    async def _delete(self, name: str, page: Sequence[Received]) -> None: ...

    def _size_of(self, data: bytes) -> int:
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
                size = self._size_of(data := pack(each))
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
        answers, errors = await _ask_together(partial(self._send, name), pages)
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
            await self._open(channel)
            leased = await self._take(channel, count, ceil(seconds))
        for each in leased:
            if each.receipt.receives > 1:
                each.last_error = ABANDONED
        return leased

    async def _take(self, name: str, count: int, seconds: int) -> list[Envelope]:
        taken: dict[str, Received] = {}  # one that is given twice has only its last token
        size = 0
        while (most := min(count - len(taken), self.per_receive)) > 0:
            before = len(taken)
            try:
                page = await self._receive(name, most, seconds, is_first=not taken)
            except Exception:
                if not taken:
                    raise
                break  # those in hand would each lose an attempt
            taken.update((each.id, each) for each in page)
            size += sum(len(each.text) for each in page)
            if len(taken) - before < most or size >= self.max_batch_bytes:
                break
        return [each.opened(is_failed=name.startswith(FAILED)) for each in taken.values()]

    async def extend(self, channel: str, envelopes: list[Envelope], seconds: float) -> None:
        await self._hide_all(channel, envelopes, seconds)

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._by_page(self._delete, channel, envelopes)

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        for each in envelopes:
            each.due_at = time.time() + delay if delay else None
        limit = await self._make(channel)
        # An exact copy would start again from no attempts, so one too large for its envelope stays.
        staying = [each for each in envelopes if self._wrapped(each, limit) is None]
        await self._hide_all(channel, staying, delay)
        moving = await self._still_ours(channel, [e for e in envelopes if e not in staying])
        await self._move(channel, moving, channel, channel, self._first_part_of(delay))

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        moving = await self._still_ours(channel, envelopes)
        await self._move(channel, moving, channel, FAILED + channel)

    async def _still_ours(self, name: str, envelopes: list[Envelope]) -> list[Envelope]:
        """Renew their leases, since a copy of one that has passed to another is a duplicate."""
        pages = await self._by_page(self._hide, name, envelopes)
        ours = {each for page in pages for each in page}
        return [each for each in envelopes if each.receipt in ours]

    async def _hide_all(self, name: str, envelopes: list[Envelope], seconds: float) -> None:
        for each in envelopes:
            each.receipt.seconds = min(ceil(seconds), self.longest_lease)
        await self._by_page(self._hide, name, envelopes)

    async def _move(
        self, channel: str, envelopes: list[Envelope], source: str, target: str, delay: int = 0
    ) -> None:
        with self._noticing_deletion():
            await self._open(channel)
            limit, outgoing = await self._make(channel), []  # a failed one must be able to return
            for each in envelopes:
                if copy := self._wrapped(each, limit):
                    outgoing.append(copy._replace(delay=delay))
                else:  # as it came, in a request of its own
                    old, size = each.receipt, self.max_envelope_bytes
                    outgoing.append(Outgoing(each, old.text, size, delay, old.extras))
            refusals = await self._send_all(target, outgoing)
        refused = {each.envelope for each in refusals}
        await self._by_page(self._delete, source, [e for e in envelopes if e not in refused])
        if refusals:
            raise DestinationError(f"{len(refused)} could not go to {target}: {refusals[0].reason}")

    def _wrapped(self, envelope: Envelope, limit: int) -> Outgoing | None:
        if envelope.damage or (size := self._size_of(data := pack(envelope))) > limit:
            return None
        return Outgoing(envelope, data.decode(), size, 0, {})

    async def _by_page(
        self,
        request: Callable[[str, Sequence[Received]], Awaitable[T]],
        name: str,
        envelopes: list[Envelope],
    ) -> list[T]:
        receipts, size = [each.receipt for each in envelopes], self.per_request
        pages = [receipts[start : start + size] for start in range(0, len(receipts), size)]
        answers, errors = await _ask_together(partial(request, name), pages)
        if errors:
            raise errors[0][1]
        return answers

    # Looking after it, which makes no queue.

    async def channels(self) -> list[str]:
        return [name.removeprefix(FAILED) for name in await self._names(FAILED)]

    async def length(self, channel: str) -> Length:
        waiting: tuple[int, int | None] = (0, 0 if self.counts_in_progress else None)
        failed = 0
        with suppress(MissingQueue):
            waiting = await self._count(channel)
        with suppress(MissingQueue):  # a `retry` or a `purge` may have some in hand
            failed = sum(count or 0 for count in await self._count(FAILED + channel))
        return Length(*waiting, failed)

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        if ids is None:
            chosen = await self._take_failed(channel, limit)
        else:
            chosen = await self._search(channel, set(ids), limit)
        for each in chosen:
            each.attempts, each.due_at, each.expires_at = 0, None, None
        if chosen:
            await self._move(channel, chosen, FAILED + channel, channel)
        return [each.id for each in chosen]

    async def _search(self, channel: str, ids: set[str], limit: int) -> list[Envelope]:
        """Hold each failed message until the end, since there is no other way past it."""
        seen: list[Envelope] = []
        chosen: list[Envelope] = []
        while ids and len(chosen) < limit and len(seen) <= MOST_SEARCHED:
            if not (found := await self._take_failed(channel, self.per_receive)):
                break
            seen += found
            chosen += [each for each in found if each.id in ids][: limit - len(chosen)]
            ids -= {each.id for each in found}
        if ids and len(chosen) < limit and len(seen) > MOST_SEARCHED:
            await self._hide_all(FAILED + channel, seen, 0)
            raise Unsupported(
                f"this service cannot look up an id, and {channel!r} has more than "
                f"{MOST_SEARCHED:,} failed messages to search; retry them without ids"
            )
        await self._hide_all(FAILED + channel, [each for each in seen if each not in chosen], 0)
        return chosen

    async def purge_failed(self, channel: str, limit: int) -> int:
        # The services' own purges give no count, and also take what fails while they run.
        doomed = await self._take_failed(channel, limit)
        await self._by_page(self._delete, FAILED + channel, doomed)
        return len(doomed)

    async def _take_failed(self, channel: str, count: int) -> list[Envelope]:
        try:
            return await self._take(FAILED + channel, count, HOLD_SECONDS)
        except MissingQueue:
            return []

    # Queues.

    async def _open(self, channel: str) -> None:
        await self._make(FAILED + channel)
        await self._make(channel)

    async def _make(self, name: str) -> int:
        """Create the queue, unless it is there. Return the size of its largest message."""
        if name not in self._size_limits:
            try:  # first, since a user of a queue may have no right to create it
                self._size_limits[name] = await self._size_limit(name)
            except MissingQueue:
                await self._create(name)
                self._size_limits[name] = self.max_envelope_bytes
        return self._size_limits[name]

    @contextmanager
    def _noticing_deletion(self) -> Iterator[None]:
        try:
            yield
        except MissingQueue:
            self._size_limits.clear()
            raise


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
