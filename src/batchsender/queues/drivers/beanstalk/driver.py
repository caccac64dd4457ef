"""The URL, the rules for names, and the threads that keep the client off the event loop."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from math import ceil
from typing import Self, TypeVar
from urllib.parse import urlsplit

import anyio.to_thread

from ...._core.errors import ConfigurationError, InvalidMessage
from ...driver import Driver, Length, Refusal, State
from ...envelope import Envelope
from ...errors import Unsupported
from ..options import numbers_from
from .failed import FailedJobs
from .glance import Lookout
from .leases import Leases, Undeleted
from .link import BeanstalkLink, Hold
from .tubes import FAILED, LABEL, Tubes

T = TypeVar("T")

LONGEST_CHANNEL = 200 - len(FAILED)

_TUBE = re.compile(rf"(?!-)[A-Za-z0-9+/;.$_()-]{{1,{LONGEST_CHANNEL}}}")
_RANGES = {"max_job_bytes": (4096, 2**30), "ttr": (1, 86400)}


class BeanstalkDriver(Driver):
    max_batch_messages = 100  # each is a round trip
    runs_on_trio = True
    glance_seconds = 0.05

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
        driver._make_links()
        driver._retired = []
        driver._undeleted = {}
        driver._marks = {}
        return driver

    _retired: list[BeanstalkLink]
    _undeleted: Undeleted
    _marks: dict[str, str]

    def _make_links(self) -> None:
        # Apart, so that a publish that fails takes no reservations with it, and a glance at many
        # tubes holds up nothing.
        self._leases = BeanstalkLink(self._address)
        self._glances = BeanstalkLink(self._address)
        self._others = BeanstalkLink(self._address)
        self._lookout = Lookout()

    def _links(self) -> list[BeanstalkLink]:
        return [self._leases, self._glances, self._others, *self._retired]

    def drop_connections(self) -> None:
        for link in (self._leases, self._glances, self._others):
            link.retire()
        self._retired = [link for link in self._links() if not link.is_closed]
        for link in self._retired:
            link.note_timeout()
        self._make_links()

    def check_channel(self, channel: str) -> None:
        if not _TUBE.fullmatch(channel) or LABEL in channel:
            raise InvalidMessage(
                f"channel {channel!r} cannot name a tube; use up to {LONGEST_CHANNEL} ASCII "
                f"letters, digits and -+/;.$_(), with no hyphen first and no {LABEL!r}"
            )

    async def _run(self, link: BeanstalkLink, work: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=link.turn)

    async def _on_tubes(self, channel: str, work: Callable[[Tubes], T]) -> T:
        return await self._run(self._others, partial(work, Tubes(self._others, channel, self._ttr)))

    async def _on_leases(self, link: BeanstalkLink, channel: str, work: Callable[[Leases], T]) -> T:
        leases = Leases(link, channel, self._ttr, self._undeleted)
        return await self._run(link, partial(work, leases))

    async def _on_failed(self, channel: str, work: Callable[[FailedJobs], T]) -> T:
        def work_and_close() -> T:
            with closing(link):
                return work(FailedJobs(link, channel, self._ttr))

        return await self._run(link := BeanstalkLink(self._address), work_and_close)

    async def _settle(
        self, channel: str, envelopes: list[Envelope], work: Callable[[Leases, list[Envelope]], T]
    ) -> list[T]:
        """Each goes to the link that reserved it, or to the newest if that one is of no use."""
        by_link: defaultdict[BeanstalkLink, list[Envelope]] = defaultdict(list)
        for each in envelopes:
            hold: Hold = each.receipt
            is_usable = hold.link.has(hold) and not hold.link.is_stuck
            by_link[hold.link if is_usable else self._leases].append(each)

        def work_on(some: list[Envelope], leases: Leases) -> T:
            return work(leases, some)

        return [
            await self._on_leases(link, channel, partial(work_on, some))
            for link, some in by_link.items()
        ]

    async def put(self, channel: str, envelopes: list[Envelope], *, failed: bool) -> list[Refusal]:
        return await self._on_tubes(channel, lambda t: t.put(envelopes, failed=failed))

    async def lease(self, channel: str, count: int, seconds: float) -> list[Envelope]:
        limits = (self.max_batch_bytes, self.max_envelope_bytes)
        return await self._on_leases(
            self._leases, channel, lambda t: t.lease(count, seconds, *limits)
        )

    async def glance(self, channels: list[str]) -> list[str]:
        return await self._run(
            self._glances, partial(self._lookout.glance, self._glances, channels)
        )

    async def extend(
        self, channel: str, envelopes: list[Envelope], seconds: float
    ) -> list[Envelope]:
        answers = await self._settle(channel, envelopes, partial(Leases.extend, seconds=seconds))
        return [each for lost in answers for each in lost]

    async def acknowledge(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._settle(channel, envelopes, Leases.acknowledge)

    async def release(self, channel: str, envelopes: list[Envelope], delay: float) -> None:
        await self._settle(channel, envelopes, partial(Leases.release, delay=delay))

    async def set_aside(self, channel: str, envelopes: list[Envelope]) -> None:
        await self._settle(channel, envelopes, Leases.set_aside)

    async def channels(self) -> list[str]:
        def list_tubes() -> list[str]:
            with link.connected():
                return link.client.tubes()

        tubes = await self._run(link := self._glances, list_tubes)
        return [tube.removesuffix(LABEL) for tube in tubes if tube.endswith(LABEL)]

    async def waiting_since(self, channel: str) -> float | None:
        return await self._on_tubes(channel, Tubes.waiting_since)

    async def length(self, channel: str) -> Length:
        return await self._on_tubes(channel, Tubes.length)

    async def peek(self, channel: str, state: State, start: int, stop: int) -> list[Envelope]:
        if state == "failed":
            return await self._on_failed(
                channel, lambda t: t.peek(start, stop, self.max_batch_bytes)
            )
        if state == "in_progress":
            raise Unsupported("beanstalkd cannot list reserved jobs; length counts them")
        if stop > 1:
            raise Unsupported(
                "beanstalkd shows only the next pending job, and to reserve the others would "
                "use up their attempts; peek from 0 to 1"
            )
        return await self._on_tubes(channel, Tubes.peek_next)

    async def find(self, channel: str, state: State, id: str) -> Envelope | None:
        if state == "failed":
            return await self._on_failed(channel, lambda t: t.find(id))
        shown = await self.peek(channel, state, 0, 1)
        if shown and shown[0].id == id:
            return shown[0]
        if (await self.length(channel)).pending > len(shown):
            raise Unsupported("beanstalkd shows only the next pending job, which has another id")
        return None

    async def delete(self, channel: str, state: State, id: str) -> int:
        if state != "failed":
            raise Unsupported(
                "beanstalkd cannot look up an id, and a search would use up the attempts of the "
                "other pending jobs; delete it once it has failed"
            )
        return await self._on_failed(channel, lambda t: t.delete(id))

    async def retry(self, channel: str, ids: list[str] | None, limit: int) -> list[str]:
        return await self._on_failed(channel, lambda t: t.retry(ids, limit))

    async def purge_failed(self, channel: str, limit: int) -> int:
        return await self._on_failed(channel, lambda t: t.purge(limit))

    async def set_mark(self, name: str, value: str) -> None:
        await self._on_tubes(name, lambda t: t.set_mark(value))

    async def get_mark(self, name: str) -> str | None:
        """A server that has lost its jobs has not asked for a restart."""
        if mark := await self._on_tubes(name, Tubes.get_mark):
            self._marks[name] = mark
        return self._marks.get(name)

    async def aclose(self) -> None:
        async with anyio.create_task_group() as tasks:
            for link in self._links():
                tasks.start_soon(self._run, link, link.close)
