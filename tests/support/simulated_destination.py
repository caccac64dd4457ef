"""A destination that half works, in as many ways at once as a test asks for. It needs no socket."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass, field
from math import inf

from batchsender import BatchTooLarge, DestinationError, MessageHandler

HANG = "hang"


@dataclass(eq=False)
class Event:
    """A payload that remembers what became of it."""

    number: int
    channel: str
    key: str | None
    is_bad: bool
    enqueued_at: float
    #: When a call that held it first succeeded.
    confirmed_at: float | None = None
    #: How often it reached the destination, also in calls that went on to fail.
    copies: int = 0
    is_in_a_call: bool = False


@dataclass
class Outage:
    start: float
    end: float
    #: Makes the error to raise, or is HANG.
    error: object = ConnectionError
    #: None means all of them.
    channels: frozenset | None = None

    def covers(self, channel, now):
        return self.start <= now < self.end and (self.channels is None or channel in self.channels)


@dataclass
class CallRecord:
    started_at: float
    channel: str
    count: int
    ended_at: float = inf
    delivered: int = 0


class Link:
    """Carries so many messages a second, shared evenly among the calls that use it."""

    STEP = 0.05

    def __init__(self, per_second):
        self.per_second = per_second
        self._users = 0

    async def carry(self, events):
        self._users += 1
        try:
            carried, credit = 0, 0.0
            while carried < len(events):
                speed = self.per_second / self._users
                seconds = min(self.STEP, (len(events) - carried - credit) / speed + 1e-6)
                await asyncio.sleep(seconds)
                credit += seconds * speed
                while credit >= 1 and carried < len(events):
                    events[carried].copies += 1
                    carried, credit = carried + 1, credit - 1
        finally:
            self._users -= 1


@dataclass(eq=False)
class SimulatedDestination(MessageHandler):
    seed: int = 0
    latency: float = 0.02
    #: The latency varies at random by this share.
    noise: float = 0
    #: It also takes this long for each message, and stores them one by one.
    per_message: float = 0
    link: Link | None = None
    #: Past this many calls at once, all of them take longer by the square.
    knee: float = inf
    #: What a batch with a bad message gets: an error, HANG, or "named" to have just those returned.
    on_bad: object = ValueError
    #: The share of calls that fail at random, and their error.
    flakiness: float = 0
    on_flake: object = ConnectionError
    largest_batch: float = inf
    outages: list = field(default_factory=list)

    def __post_init__(self):
        self._dice = random.Random(self.seed)
        self.calls = []
        self.confirmed = []
        self.running = Counter()
        self.most_running = 0
        self.pauses = []
        self.violations = []

    def heal(self):
        """End every fault but the bad messages."""
        self.outages = []
        self.flakiness = self.per_message = 0
        self.link = None
        self.knee = inf

    async def send_batch(self, messages, channel):
        clock = asyncio.get_running_loop().time
        events = [message.payload for message in messages]
        if any(event.is_in_a_call for event in events):
            self.violations.append("a message was in two calls at once")
        call = CallRecord(clock(), channel, len(events))
        self.calls.append(call)
        self.running[channel] += 1
        self.most_running = max(self.most_running, self.running.total())
        for event in events:
            event.is_in_a_call = True
        try:
            unsent = await self._answer(events, channel, clock())
        except DestinationError as error:
            if error.retry_after:
                self.pauses.append((clock(), clock() + error.retry_after))
            raise
        finally:
            call.ended_at = clock()
            self.running[channel] -= 1
            for event in events:
                event.is_in_a_call = False
        for event in events:
            if event not in unsent:
                call.delivered += 1
                self.confirmed.append(event)
                if event.confirmed_at is None:
                    event.confirmed_at = clock()
        return [message for message in messages if message.payload in unsent]

    async def _answer(self, events, channel, now):
        crowding = max(1, self.running.total() / self.knee) ** 2
        await asyncio.sleep(self.latency * crowding * (1 + self.noise * self._dice.uniform(-1, 1)))
        for outage in self.outages:
            if outage.covers(channel, now):
                await _fail(outage.error)
        if self._dice.random() < self.flakiness:
            await _fail(self.on_flake)
        if len(events) > self.largest_batch:
            raise BatchTooLarge("too many")
        has_bad = self.on_bad is not None and any(event.is_bad for event in events)
        if has_bad and self.on_bad != "named":
            await _fail(self.on_bad)
        await self._store(events)
        return _bad_and_followers(events) if has_bad else set()

    async def _store(self, events):
        if self.link is not None:
            await self.link.carry(events)
            return
        for event in events:
            if self.per_message:
                await asyncio.sleep(self.per_message)
            event.copies += 1


async def _fail(error):
    if error == HANG:
        await asyncio.Event().wait()
    raise error()


def _bad_and_followers(events):
    """A handler that keeps order returns the later messages of a failed key too."""
    unsent, broken_keys = set(), set()
    for event in events:
        if event.is_bad or event.key in broken_keys:
            unsent.add(event)
            if event.key is not None:
                broken_keys.add(event.key)
    return unsent


class Producer:
    """Enqueues events, and keeps them to be checked afterward."""

    def __init__(self, sender, seed=0):
        self.sender = sender
        self.events = []
        self._dice = random.Random(seed)

    def burst(self, count, channels=("events",), bad_share=0, keys=0):
        now = asyncio.get_running_loop().time()
        for _ in range(count):
            channel = self._dice.choice(channels)
            key = str(self._dice.randrange(keys)) if keys else None
            event = Event(len(self.events), channel, key, self._dice.random() < bad_share, now)
            self.sender.enqueue(event, channel, key=key)
            self.events.append(event)

    async def steady(self, per_second, seconds, **options):
        """At random moments, and at most about 200 of them a second."""
        clock = asyncio.get_running_loop().time
        count = max(1, round(per_second / 200))
        end = clock() + seconds
        while (pause := self._dice.expovariate(per_second / count)) < end - clock():
            await asyncio.sleep(pause)
            self.burst(count, **options)
        await asyncio.sleep(end - clock())

    @property
    def good(self):
        return [event for event in self.events if not event.is_bad]


def p99_delay(events):
    delays = [(inf if e.confirmed_at is None else e.confirmed_at) - e.enqueued_at for e in events]
    return sorted(delays)[int(0.99 * (len(delays) - 1))]
