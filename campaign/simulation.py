"""Runs one scenario in virtual time, heals it, and checks that the sender kept its promises.

1. For FAULTY_SECONDS, every fault is on.
2. The faults end, but for the bad messages. Light traffic goes on, and every good message must
   arrive.
3. The bad messages are accepted too. With no more traffic, the sender must become idle.
"""

import asyncio
import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple

from batchsender import QueueMessageSender
from tests.support.simulated_destination import Producer, SimulatedDestination, p99_delay
from tests.support.virtual_time import run_repeatably

from .scenario import FAULTY_SECONDS, draw

#: For each of the last two stages. The slowest settings need a few minutes.
PATIENCE_SECONDS = 600
KEYS = 20


class Report(NamedTuple):
    faults: list
    events: int
    calls: int


def simulate(seed):
    return run_repeatably(Simulation(seed).run(), seed)


class Simulation:
    """Owns one sender, its simulated destinations and their producers."""

    def __init__(self, seed):
        self.seed = seed
        self.scenario = draw(seed)
        self.given_up = []
        self.faults = []

    async def run(self):
        async def on_failure(messages):
            self.given_up += messages

        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: self.faults.append(f"an error escaped: {context.get('exception')!r}")
        )
        quiet = logging.Logger("simulation", logging.CRITICAL)
        self.sender = QueueMessageSender(
            self.scenario.settings, on_failure=on_failure, logger=quiet
        )
        self.parts = [self._add(*each) for each in enumerate(self.scenario.targets)]
        async with self.sender:
            await asyncio.gather(*(self._produce(*part) for part in self.parts))
            for _, destination, _ in self.parts:
                destination.heal()
            await self._demand_the_good_messages()
            for _, destination, _ in self.parts:
                destination.on_bad = None
            if not await self.sender.wait_for_idle(PATIENCE_SECONDS):
                self.faults.append("it did not become idle once all was well")
        for part in self.parts:
            self.faults += self._check(*part)
        if _most_at_once(self._calls()) > self.scenario.settings.max_concurrency:
            self.faults.append("it passed the sender's max_concurrency")
        events = sum(len(producer.events) for _, _, producer in self.parts)
        return Report(self.faults, events, len(self._calls()))

    def _add(self, number, target):
        destination = SimulatedDestination(self.seed + number, **target.faults)
        destination.ordering = target.ordering
        for channel in target.channels:
            self.sender.add_message_handler(
                destination, channel, ordered=target.ordered, **target.options
            )
        return target, destination, Producer(self.sender, self.seed + number + 0.5)

    def _calls(self):
        return [call for _, destination, _ in self.parts for call in destination.calls]

    async def _produce(self, target, destination, producer):
        mix = {"channels": target.channels, "bad_share": target.bad_share}
        keys = KEYS if target.ordered else 0
        producer.burst(target.backlog, keys=keys, **mix)
        await producer.steady(target.per_second, FAULTY_SECONDS, keys=keys, **mix)

    async def _demand_the_good_messages(self):
        due = [
            event for target, _, producer in self.parts for event in _unblocked(target, producer)
        ]
        for _ in range(PATIENCE_SECONDS):
            gone = {message.payload for message in self.given_up}
            due = [event for event in due if event.confirmed_at is None and event not in gone]
            if not due:
                return
            for target, _, producer in self.parts:
                producer.burst(1, target.channels, keys=10**9 if target.ordered else 0)
            await asyncio.sleep(1)
        self.faults.append(f"{len(due)} good messages did not arrive after the faults ended")

    def _check(self, target, destination, producer):
        yield from destination.violations[:1]
        yield from self._check_what_was_given_up(producer)
        yield from self._check_limits(target, destination)
        if target.ordered:
            yield from _check_order(destination)
        if self._must_be_prompt(target) and p99_delay(producer.events) > 0.5:
            yield "a healthy destination was delayed by another"

    def _check_what_was_given_up(self, producer):
        own = set(producer.events)
        given_up = [message for message in self.given_up if message.payload in own]
        gone = {message.payload for message in given_up}
        if len(gone) < len(given_up):
            yield "a message was given up twice"
        if any(event.confirmed_at is None and event not in gone for event in own):
            yield "a message was lost"
        most = self.scenario.settings.retry.max_attempts
        for message in given_up:
            if not message.payload.is_bad and message.retry_count + 1 != most:
                yield f"a good message was given up: {message.last_error}"
                return

    def _check_limits(self, target, destination):
        limits = vars(self.scenario.settings) | target.options
        calls = destination.calls
        if destination.most_running > limits["max_concurrency"]:
            yield "it passed a destination's max_concurrency"
        if any(call.count > limits["requests_per_worker"] for call in calls):
            yield "it passed requests_per_worker"
        for name, amounts in {
            "max_calls_per_second": [1] * len(calls),
            "max_messages_per_second": [call.count for call in calls],
        }.items():
            if name in limits and _most_in_a_second(calls, amounts) > limits[name]:
                yield f"it passed {name}"
        starts = [call.started_at for call in calls]
        for start, end in destination.pauses:
            if bisect_left(starts, start + 1e-5) < bisect_left(starts, end - 1e-5):
                yield "it called during a pause that the destination had asked for"
                return

    def _must_be_prompt(self, target):
        """Whether one slot, which is all that it is promised, carries its load with ease."""
        settings = self.scenario.settings
        has_its_own_slot = settings.max_concurrency >= 2 * len(self.scenario.targets)
        is_light = not target.backlog and len(target.channels) <= 3 and not settings.linger
        return target.is_healthy and has_its_own_slot and is_light


def _unblocked(target, producer):
    """The good messages, but for those that are behind a bad one of their key."""
    blocked = set()
    for event in producer.events:
        if event.is_bad and target.ordered:
            blocked.add((event.channel, event.key))
        elif not event.is_bad and (event.channel, event.key) not in blocked:
            yield event


def _check_order(destination):
    numbers = defaultdict(list)
    for event in destination.confirmed:
        numbers[event.channel, event.key].append(event.number)
    if any(a >= b for each in numbers.values() for a, b in pairwise(each)):
        yield "a key's messages arrived out of order"
    by_channel = defaultdict(list)
    for call in destination.calls:
        by_channel[call.channel].append(call)
    if any(_most_at_once(calls) > 1 for calls in by_channel.values()):
        yield "an ordered channel had two calls at once"


def _most_at_once(calls):
    changes = Counter(call.started_at for call in calls)
    changes.subtract(call.ended_at for call in calls)
    return max(accumulate(changes[moment] for moment in sorted(changes)), default=0)


def _most_in_a_second(calls, amounts):
    starts, totals = [call.started_at for call in calls], [0, *accumulate(amounts)]
    ends = (bisect_left(starts, start + 1 - 1e-5) for start in starts)
    return max((totals[end] - totals[first] for first, end in enumerate(ends)), default=0)
