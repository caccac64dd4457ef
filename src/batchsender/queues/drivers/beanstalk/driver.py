"""The URL, the rules for names, and the threads that keep the client off the event loop."""

import re
from collections.abc import Callable
from contextlib import closing
from math import ceil
from typing import Self, TypeVar
from urllib.parse import urlsplit

import anyio.to_thread

from ...._core.errors import ConfigurationError, InvalidMessage
from ...driver import Driver, Length, Refusal, State
from ...envelope import Envelope
from ...errors import Unsupported
from ..options import numbers_from
from .link import BeanstalkLink
from .tubes import FAILED, LABEL, Tubes

T = TypeVar("T")

LONGEST_CHANNEL = 200 - len(FAILED)

_TUBE = re.compile(rf"(?!-)[A-Za-z0-9+/;.$_()-]{{1,{LONGEST_CHANNEL}}}")
_RANGES = {"max_job_bytes": (4096, 2**30), "ttr": (1, 86400)}


class BeanstalkDriver(Driver):
    max_batch_messages = 100  # each is a round trip
    runs_on_trio = True

    def __init__(self, url: str, *, max_job_bytes: int = 65535, ttr: int = 60) -> None:
        try:
            parts = urlsplit(url)
            self._address = (parts.hostname or "localhost", parts.port or 11300)
            is_valid = "@" not in url and parts.path in ("", "/") and not parts.fragment
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ConfigurationError(
                "the URL is not valid; write beanstalk://host:11300, "
                "since beanstalkd has no users or passwords, and channels name its tubes"
            )
        numbers = numbers_from(parts.query, {"max_job_bytes": max_job_bytes, "ttr": ttr}, _RANGES)
        self.max_envelope_bytes, self._ttr = int(numbers["max_job_bytes"]), ceil(numbers["ttr"])

    def for_a_loop(self) -> Self:
        driver = super().for_a_loop()
        # Apart, so that a publish that fails takes no reservations with it.
        driver._leases, driver._others = BeanstalkLink(self._address), BeanstalkLink(self._address)
        driver._turns = {
            link: anyio.CapacityLimiter(1) for link in (driver._leases, driver._others)
        }
        driver._marks = {}
        return driver

    _leases: BeanstalkLink
    _others: BeanstalkLink
    _turns: dict[BeanstalkLink, anyio.CapacityLimiter]
    _marks: dict[str, str]

    def check_channel(self, channel: str) -> None:
        if not _TUBE.fullmatch(channel) or LABEL in channel:
            raise InvalidMessage(
                f"channel {channel!r} cannot name a tube; use up to {LONGEST_CHANNEL} ASCII "
                f"letters, digits and -+/;.$_(), with no hyphen first and no {LABEL!r}"
            )

    async def _run(self, link: BeanstalkLink, work: Callable[[], T]) -> T:
        turn = self._turns.get(link)
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=turn)

    async def _on(self, link: BeanstalkLink, channel: str, work: Callable[[Tubes], T]) -> T:
        return await self._run(link, lambda: work(Tubes(link, channel, self._ttr)))

    async def _on_a_link_of_its_own(self, channel: str, work: Callable[[Tubes], T]) -> T:
        def work_and_close() -> T:
            with closing(link):
                return work(Tubes(link, channel, self._ttr))

        return await self._run(link := BeanstalkLink(self._address), work_and_close)

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        return await self._on(self._others, channel, lambda t: t.put(envelopes, failed=failed))

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        most_bytes = self.max_batch_bytes
        return await self._on(self._leases, channel, lambda t: t.lease(count, seconds, most_bytes))

    async def extend(self, channel: str, envelopes: list[Envelope], seconds: float) -> None:
        await self._on(self._leases, channel, lambda t: t.extend(envelopes, seconds))

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._on(self._leases, channel, lambda t: t.acknowledge(envelopes))

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        await self._on(self._leases, channel, lambda t: t.release(envelopes, delay))

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._on(self._leases, channel, lambda t: t.set_aside(envelopes))

    async def channels(self) -> list[str]:
        def list_tubes() -> list[str]:
            with self._others.connected():
                return self._others.client.tubes()

        tubes = await self._run(self._others, list_tubes)
        return [tube.removesuffix(LABEL) for tube in tubes if tube.endswith(LABEL)]

    async def length(self, channel: str) -> Length:
        return await self._on(self._others, channel, Tubes.length)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        if state == "failed":
            return await self._on_a_link_of_its_own(channel, lambda t: t.peek_failed(start, stop))
        if state == "in_progress":
            raise Unsupported("beanstalkd cannot list reserved jobs; length counts them")
        if stop > 1:
            raise Unsupported(
                "beanstalkd shows only the next pending job, and to reserve the others would "
                "use up their attempts; peek from 0 to 1"
            )
        return await self._on(self._others, channel, Tubes.peek_next)

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        return await self._on_a_link_of_its_own(channel, lambda t: t.retry(ids, limit))

    async def purge_failed(self, channel: str, limit: int) -> int:
        return await self._on_a_link_of_its_own(channel, lambda t: t.purge_failed(limit))

    async def set_mark(self, name: str, value: str) -> None:
        await self._on(self._others, name, lambda t: t.set_mark(value))

    async def get_mark(self, name: str) -> str | None:
        """A server that has lost its jobs has not asked for a restart."""
        if mark := await self._on(self._others, name, Tubes.get_mark):
            self._marks[name] = mark
        return self._marks.get(name)

    async def aclose(self) -> None:
        async with anyio.create_task_group() as tasks:
            for link in self._turns:
                tasks.start_soon(self._run, link, link.close)
