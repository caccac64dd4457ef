"""Reads how much waits in the queue, for a worker's gauges.

Reading goes in rounds. A round reads a fixed number of channels, so its cost does not depend on how
many there are, or on how often the figures are asked for. Channels with work go first.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import inf

import anyio

from ..._core.errors import BatchSenderError
from ..._core.stats import Backlog
from ..errors import Unsupported
from .context import WorkerContext
from .poller import ChannelPoller

#: The time between checks for a new round, a new channel or a first request for the figures.
TICK_SECONDS = 0.25
SHORTEST_ROUND_SECONDS = 5.0
LONGEST_ROUND_SECONDS = 30.0
MOST_READINGS_PER_SECOND = 4.0
#: Rounds are spaced so that the service spends about this share of its time on them.
SHARE_OF_TIME = 0.05
#: Reading stops this long after the figures were last asked for.
WANTED_SECONDS = 600.0
#: No reading is shown once the queue has given none for this long.
SILENCE_SECONDS = 60.0
#: How long a reading is shown, if its channel has work and if it has none.
BUSY_LIFETIME_SECONDS = 300.0
QUIET_LIFETIME_SECONDS = 3600.0


@dataclass(slots=True)
class _Reading:
    #: When it began.
    at: float
    #: None if it failed.
    backlog: Backlog | None = None
    #: Whether it found work, or there has been a sign of work since.
    is_busy: bool = False

    @property
    def expires_at(self) -> float:
        return self.at + (BUSY_LIFETIME_SECONDS if self.is_busy else QUIET_LIFETIME_SECONDS)


class Interest:
    """Whether anyone has asked for the figures since the reader last checked. Any thread sets it.

    It outlasts each session, so that a worker that is registered before it runs is read at once.
    """

    is_shown = False


class BacklogReader:
    """Owns the latest reading of each of a session's channels."""

    def __init__(
        self,
        context: WorkerContext,
        pollers: Mapping[str, ChannelPoller],
        interest: Interest,
    ) -> None:
        self._queue = context.queue
        self._clock = context.clock
        self._pollers = pollers
        self._interest = interest
        self._logger = context.logger
        # A service that is polled seldom is costly to ask, or bills each request.
        poll_seconds = self._queue.poll_seconds
        self._round_seconds = min(
            max(SHORTEST_ROUND_SECONDS, 15 * poll_seconds), LONGEST_ROUND_SECONDS
        )
        seconds_each = max(1 / MOST_READINGS_PER_SECOND, 2 * poll_seconds)
        self._per_round = max(2, int(self._round_seconds / seconds_each))
        self._readings: dict[str, _Reading] = {}
        self._answered_at = -inf
        self._warned_at = -inf
        self._wanted_until = -inf

    def known(self) -> dict[str, Backlog]:
        """By channel, without those that have no recent reading. Safe from any thread."""
        now = self._clock()
        if now > self._answered_at + SILENCE_SECONDS:
            return {}
        return {
            name: reading.backlog
            for name, reading in self._readings.copy().items()
            if reading.backlog is not None and now < reading.expires_at
        }

    async def run(self) -> None:
        while True:
            if self._is_wanted():
                await self._read_a_round()
            else:
                self._readings.clear()
                await anyio.sleep(TICK_SECONDS)

    def _is_wanted(self) -> bool:
        if self._interest.is_shown:
            self._interest.is_shown = False
            self._wanted_until = self._clock() + WANTED_SECONDS
        return self._clock() < self._wanted_until

    async def _read_a_round(self) -> None:
        """A channel that appears during the round is read at once, if the round has room."""
        for name in self._readings.keys() - self._pollers.keys():
            del self._readings[name]
        began_at, seconds, spent = self._clock(), self._round_seconds, 0.0
        done: set[str] = set()
        while self._clock() < began_at + seconds:
            if room := self._per_round - len(done):
                resumed_at = self._clock()
                for name in await self._choose([n for n in self._pollers if n not in done], room):
                    done.add(name)
                    await self._read(name)
                spent += self._clock() - resumed_at
                seconds = min(max(seconds, spent / SHARE_OF_TIME), LONGEST_ROUND_SECONDS)
            is_full = len(done) == self._per_round
            await anyio.sleep(
                max(began_at + seconds - self._clock() if is_full else 0, TICK_SECONDS)
            )

    async def _choose(self, names: list[str], room: int) -> list[str]:
        """The longest unread go first. Quiet ones keep a quarter of the room, to get a turn."""
        if len(names) <= room:
            return names
        with_work = await self._glance(names)
        busy: list[str] = []
        quiet: list[str] = []
        for name in names:
            reading = self._readings.get(name) or self._readings.setdefault(name, _Reading(-inf))
            poller = self._pollers.get(name)
            if name in with_work or (poller and poller.found_work_at > reading.at):
                reading.is_busy = True
            (busy if reading.is_busy else quiet).append(name)
        for group in busy, quiet:
            group.sort(key=lambda name: self._readings[name].at)
        del busy[room - min(len(quiet), max(room // 4, 1)) :]
        return [*busy, *quiet][:room]

    async def _glance(self, names: list[str]) -> set[str]:
        """This finds the work that a worker with no free slot has not come to."""
        if self._queue.glance_seconds is not None:
            with suppress(BatchSenderError):  # The readings will report it.
                return set(await self._queue.glance(names))
        return set()

    async def _read(self, name: str) -> None:
        reading = _Reading(self._clock())
        try:
            length = await self._queue.length(name)
            age = await self._age_of(name) if length.pending else 0.0
        except BatchSenderError as error:
            if reading.at > self._warned_at + WANTED_SECONDS:
                self._warned_at = reading.at
                self._logger.warning("channel %r: its backlog cannot be read: %s", name, error)
        else:
            reading.backlog = Backlog(length.pending, length.in_progress, length.failed, age)
            reading.is_busy = age != 0 or bool(length.in_progress)
            self._answered_at = self._clock()
        self._readings[name] = reading

    async def _age_of(self, name: str) -> float | None:
        # A pause puts messages back with a delay, which the queue does not count as waiting.
        poller = self._pollers.get(name)
        paused_for = max(0.0, self._clock() - poller.paused_since) if poller else 0.0
        try:
            since = await self._queue.waiting_since(name)
        except Unsupported:
            return paused_for or None
        return max(paused_for, 0.0 if since is None else time.time() - since)
