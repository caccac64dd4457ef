"""A queue: a handler that can also give its messages out, and be looked after."""

import os
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from math import inf
from typing import Self, TypeVar, get_args

from anyio.lowlevel import checkpoint

from .._core.codec import Codec
from .._core.errors import ConfigurationError
from .._core.message import Message, as_last_error
from .connection import Connection
from .delivery import When, envelope_of, seconds_until
from .driver import Driver, Length, MarkChange, State, Sweep
from .envelope import MOST_ATTEMPTS, Envelope
from .errors import Unsupported
from .prefixes import MARK_VALUE
from .publishing import QueuePublisher

T = TypeVar("T")

EXPIRED = "its time to live ran out"
CLOCK_SLACK = 0.002  # between a driver's reading of a time and ours

ALL = 2**31 - 1  # a limit that every service can hold

_RESTART, _CREATED = "restart", "created"  # The names of marks.


class Queue(QueuePublisher):
    """A store of messages that you can publish to, read and inspect. `open_queue` makes it.

    A queue is also a handler, so a sender can publish to it. It connects when it is first used, and
    `async with` closes it afterward.

    Each call raises `QueueError` if the service fails, and `Unsupported` if the service cannot do
    what is asked.
    """

    def __init__(
        self, connection: Connection, prefix: str, codec: Codec, max_unpacked_bytes: int
    ) -> None:
        if type(max_unpacked_bytes) is not int or max_unpacked_bytes < 1:
            raise ConfigurationError(f"{max_unpacked_bytes=} is not valid; use 1 or more")
        super().__init__(connection, prefix, codec)
        self._call = self._connection.call
        self.max_unpacked_bytes = max_unpacked_bytes
        self.poll_seconds = self._driver.poll_seconds
        self.glance_seconds = self._driver.glance_seconds
        self.polls_per_second = self._driver.polls_per_second
        self.sqlite_file = self._driver.sqlite_file
        self.keeps_order = self._driver.keeps_order

    def with_prefix(self, prefix: str) -> "Queue":
        """Return a queue on the same service with another prefix, as for another environment."""
        return Queue(self._connection, prefix, self.codec, self.max_unpacked_bytes)

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Queue {self._connection.scheme}>"

    # Consuming.

    async def lease(
        self,
        channel: str,
        count: int = 1,
        seconds: float = 30,
        *,
        unfit: list[Envelope] | None = None,
        per_key: int | None = None,
    ) -> list[Envelope]:
        """Take up to `count` messages that are due, and hide them from others for `seconds`.

        It does not wait for messages. Messages that have expired or cannot be read are set aside.
        If you pass a list as `unfit`, they are added to that list instead, with the reason, for you
        to set aside.

        With `per_key` the lease is ordered. It takes up to that many messages from the front of
        each key. It skips a key that is in another lease or waits for a retry.
        """
        name, count = self._name_of(channel), min(count, self.max_batch_messages)
        _check_seconds("seconds", seconds, least=0.001)
        if per_key is not None:
            self.check_order()
            if type(per_key) is not int or per_key < 1:
                raise ConfigurationError(f"{per_key=} is not valid; use 1 or more")
        while count > 0 and (leased := await self._take(name, count, seconds, per_key)):
            if _needs_sorting_out(leased):
                leased, failed = await self._sort_out(channel, leased)
                if unfit is None:
                    await self.set_aside(channel, failed)
                else:
                    unfit += failed
            if leased or unfit:
                return leased
        return []

    async def _take(
        self, name: str, count: int, seconds: float, per_key: int | None
    ) -> list[Envelope]:
        if per_key is None:
            return await self._call(lambda d: d.lease(name, count, seconds))
        most = min(per_key, count)
        while True:
            leased = await self._call(lambda d: d.lease_in_order(name, count, seconds, most))
            if leased is not None:
                return leased
            await checkpoint()

    async def glance(self, channels: Iterable[str]) -> list[str]:
        """Return the channels that may have a message due.

        If the service cannot tell cheaply, return all of them.
        """
        if self.glance_seconds is None:
            return list(channels)
        named = {self._name_of(channel): channel for channel in channels}
        return [named[name] for name in await self._call(lambda d: d.glance(list(named)))]

    def check_order(self) -> None:
        """Raise `Unsupported` unless the queue can keep the order of each key."""
        if not self.keeps_order:
            raise Unsupported(
                f"a {self._connection.scheme} queue cannot keep the order of each key; "
                "use a PostgreSQL or SQLite queue, or do without ordered"
            )

    async def _sort_out(
        self, channel: str, leased: list[Envelope]
    ) -> tuple[list[Envelope], list[Envelope]]:
        """Release those that are not due. Return the fit and the unfit."""
        now, fit, unfit = time.time(), [], []
        for each in leased:
            each.attempts = max(1, min(each.attempts, MOST_ATTEMPTS))
            each.check_times(now)
            if each.damage or (each.expires_at or inf) <= now:
                each.attempts, each.last_error = each.attempts - 1, each.damage or EXPIRED
                unfit.append(each)
            elif each.due_at is not None and each.due_at > now + CLOCK_SLACK:
                each.attempts -= 1
                await self.release(channel, [each], delay=each.due_at - now)
            else:
                fit.append(each)
        return fit, unfit

    # The next four take what `lease` returned. All but `acknowledge` change nothing that has passed
    # to another. A request that passes its `timeout` raises QueueError, and the next connects anew.

    async def extend(
        self,
        channel: str,
        envelopes: list[Envelope],
        seconds: float = 30,
        *,
        timeout: float | None = None,
    ) -> list[Envelope]:
        """Renew the leases for `seconds` from now. Return the envelopes known to be lost."""
        _check_seconds("seconds", seconds, least=0.001)
        answers = await self._settle(
            channel, envelopes, lambda d: partial(d.extend, seconds=seconds), timeout
        )
        return [each for lost in answers for each in lost or ()]

    async def acknowledge(
        self, channel: str, envelopes: list[Envelope], *, timeout: float | None = None
    ) -> None:
        """Remove leased messages for good, even after the lease has ended if the service can."""
        await self._settle(channel, envelopes, lambda d: d.acknowledge, timeout)

    async def release(
        self,
        channel: str,
        envelopes: list[Envelope],
        *,
        delay: When = 0,
        error: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Make leased messages pending again after `delay`. `error` becomes their `last_error`."""
        seconds = seconds_until("delay", delay)
        _check_seconds("delay", seconds, least=0)
        _note(envelopes, error)
        await self._settle(channel, envelopes, lambda d: partial(d.release, delay=seconds), timeout)

    async def set_aside(
        self,
        channel: str,
        envelopes: list[Envelope],
        *,
        error: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Keep leased messages as failed, until someone retries or purges them."""
        _note(envelopes, error)
        now = time.time()
        for each in envelopes:
            each.failed_at = now
        await self._settle(channel, envelopes, lambda d: d.set_aside, timeout)

    async def _settle(
        self,
        channel: str,
        envelopes: list[Envelope],
        method: Callable[[Driver], Callable[[str, list[Envelope]], Awaitable[T]]],
        timeout: float | None,
    ) -> list[T]:
        name = self._name_of(channel)

        def tell(driver: Driver, batch: list[Envelope]) -> Awaitable[T]:
            return method(driver)(name, batch)

        batches = self._in_batches(envelopes)
        return [await self._call(partial(tell, batch=batch), timeout) for batch in batches]

    # For jobs that wait for a group.

    def _check_groups(self) -> None:
        if not self._driver.has_groups:
            raise Unsupported(
                f"a {self._connection.scheme} queue cannot count a group's members atomically; "
                "use a chain, or a SQLite, Redis or SQL queue"
            )

    async def _join(self, group: str, member: int, size: int, result: bytes) -> list[bytes] | None:
        self._check_groups()
        return await self._call(lambda d: d.join(self.prefix + group, member, size, result))

    async def _forget(self, group: str) -> None:
        await self._call(lambda d: d.forget(self.prefix + group))

    # For unique and recurring jobs.

    def _check_put_once(self, what: str) -> None:
        if not self._driver.has_put_once:
            raise Unsupported(
                f"a {self._connection.scheme} queue cannot store {what} atomically; "
                "use a SQLite, Redis or SQL queue"
            )

    async def _put_once(
        self, channel: str, messages: list[Message], change: MarkChange | None = None
    ) -> list[str] | None:
        """See `Driver.put_once`. Keys and marks get no prefix here, so their names must have it."""
        self._check_put_once("a unique job")
        name, envelopes = self._name_of(channel), list(map(envelope_of, messages))
        await self._prefix.leave_a_mark()
        return await self._call(lambda d: d.put_once(name, envelopes, change))

    async def _get_mark(self, name: str) -> str | None:
        return await self._call(lambda d: d.get_mark(name))

    async def _sweep_keys(self, cursor: str, age: float) -> Sweep:
        return await self._call(lambda d: d.sweep_keys(cursor, age))

    # Looking after it.

    async def exists(self) -> bool:
        """Return False if the queue's file, folder, database or tables are missing.

        It is also False if its prefix is unused. It creates nothing.
        """
        if not await self._call(lambda d: d.exists()):
            return False
        try:
            return await self._prefix.has_a_mark() or bool(await self.channels())
        except Unsupported:  # On such a service, a worker's look for a restart leaves this mark.
            return await self._call(lambda d: d.has_mark(self._name_of(_RESTART)))

    async def create(self) -> None:
        """Create the queue, as publishing the first message would."""
        if not await self.exists():
            mark = self._prefix.mark or _CREATED
            await self._call(lambda d: d.set_mark(mark, MARK_VALUE))

    async def channels(self, *, of_longer_prefixes: bool = False) -> list[str]:
        """List the channels that hold messages and, on some services, those that once did."""
        names = await self._call(lambda d: d.channels())
        return await self._prefix.channels_among(names, of_longer_prefixes=of_longer_prefixes)

    async def length(self, channel: str) -> Length:
        """Count the channel's messages in each state."""
        name = self._name_of(channel)
        return await self._call(lambda d: d.length(name))

    async def waiting_since(self, channel: str) -> float | None:
        """The Unix time from which the next message has waited. None if none is due."""
        name = self._name_of(channel)
        return await self._call(lambda d: d.waiting_since(name))

    async def peek(
        self, channel: str, state: State = "pending", start: int = 0, stop: int = 10
    ) -> list[Envelope]:
        """Return the messages in `state` from `start` up to `stop`. It changes nothing."""
        name = self._name_of(channel)
        _check_state(state, get_args(State))
        if not 0 <= start <= stop < 2**31:
            raise ConfigurationError(f"{start} to {stop} is no range; use 0 <= start <= stop")
        found = await self._call(lambda d: d.peek(name, state, start, stop)) if start < stop else []
        return [_as_shown(each, state) for each in found]

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        """Return the message with this id, if it is in `state`. It changes nothing."""
        name = self._name_of(channel)
        _check_state(state, get_args(State))
        found = await self._call(lambda d: d.find(name, state, id))
        return found and _as_shown(found, state)

    async def delete(self, channel: str, state: State, id: str) -> int:
        """Delete the pending or failed message of that id for good. Return the number of copies."""
        name = self._name_of(channel)
        _check_state(state, ("pending", "failed"))
        return await self._call(lambda d: d.delete(name, state, id))

    async def retry(
        self, channel: str, ids: Iterable[str] | None = None, *, limit: int | None = None
    ) -> list[str]:
        """Make failed messages pending, with no attempts used. Return the ids of those found.

        With no `ids`, it retries all of the channel's failed messages, up to `limit`.
        """
        name, limit = self._name_of(channel), ALL if limit is None else min(limit, ALL)
        if ids is None:
            return await self._retry_the_oldest(name, min(limit, await self._most_failed(channel)))
        retried: list[str] = []
        for batch in self._in_batches([ids] if isinstance(ids, str) else list(ids)):
            retried += await self._retry(name, batch, limit - len(retried))
        return retried

    async def _retry_the_oldest(self, name: str, limit: int) -> list[str]:
        retried: list[str] = []
        seen: set[str] = set()
        while True:
            found = await self._retry(
                name, None, min(limit - len(retried), self.max_batch_messages)
            )
            new = [each for each in found if each not in seen]
            if not new:  # a worker may fail them again as fast as they come
                return retried
            retried += new
            seen.update(new)

    async def _retry(self, name: str, ids: list[str] | None, limit: int) -> list[str]:
        return await self._call(lambda d: d.retry(name, ids, limit)) if limit > 0 else []

    async def purge_failed(self, channel: str) -> int:
        """Delete the channel's failed messages for good, and return their number."""
        name, purged, failed = self._name_of(channel), 0, await self._most_failed(channel)
        while (most := min(failed - purged, self.max_batch_messages)) > 0:
            if not (count := await self._call(lambda d: d.purge_failed(name, most))):
                break
            purged += count
        return purged

    async def _most_failed(self, channel: str) -> int:
        """Where it can be known, so that those that fail from now on are left alone."""
        return (await self.length(channel)).failed if self._driver.has_exact_length else ALL

    async def request_restart(self) -> None:
        """Have each worker that now runs on this queue finish its work and stop."""
        name, mark = self._name_of(_RESTART), os.urandom(8).hex()
        await self._call(lambda d: d.set_mark(name, mark))

    async def restart_mark(self) -> str | None:
        """Return a value that changes with each `request_restart`. Workers watch it."""
        name = self._name_of(_RESTART)
        return await self._call(lambda d: d.get_mark(name))

    async def migrate(self) -> None:
        """Create the tables of a SQL queue, unless they are there."""
        await self._call(lambda d: d.migrate())

    def ddl(self) -> str | None:
        """The SQL that `migrate` runs; None for a service with no tables."""
        return self._driver.ddl()


def _needs_sorting_out(leased: list[Envelope]) -> bool:
    return any(
        each.damage or each.due_at or each.expires_at or not 0 < each.attempts <= MOST_ATTEMPTS
        for each in leased
    )


def _as_shown(envelope: Envelope, state: State) -> Envelope:
    """What is stored may still have a time that belongs to an earlier state."""
    envelope.last_error = envelope.damage or envelope.last_error
    if state == "failed":
        envelope.due_at = None
    else:
        envelope.failed_at = None
    return envelope


def _note(envelopes: list[Envelope], error: str | None) -> None:
    if error is not None:
        for each in envelopes:
            each.last_error = as_last_error(error)


def _check_state(state: str, allowed: tuple[str, ...]) -> None:
    if state not in allowed:
        raise ConfigurationError(f"{state=} is not valid; use one of {allowed}")


def _check_seconds(name: str, seconds: float, least: float) -> None:
    if not isinstance(seconds, int | float) or not least <= seconds < inf:
        raise ConfigurationError(f"{name}={seconds!r} is not valid; use {least} or more seconds")
