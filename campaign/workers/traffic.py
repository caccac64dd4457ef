"""The campaign's own use of the queue, which passes no proxy: publishing, and reading back."""

import asyncio
import itertools
import time
from contextlib import suppress

from batchsender import DeliveryFailed
from batchsender.queues import QueueError

from .program import BAD_KINDS, BATCHES, CHANNELS, JOBS

BURSTS_PER_LEASE = 8
BURSTS_PER_SLOW_MESSAGE = 12
JOBS_SHARE = 0.2  # of the messages
READ_SECONDS = 600  # A message that has been read back stays hidden until the end.


class Traffic:
    """Owns the numbering. No number is offered twice, so each repeat is the product's own."""

    def __init__(self, history, queue, program, lease, rate):
        self._history = history
        self._queue = queue
        self._program = program
        self._lease = lease
        self._rates = {BATCHES: rate * (1 - JOBS_SHARE), JOBS: rate * JOBS_SHARE}

    async def publish_the_bad(self):
        """They stand between healthy messages, so that they share batches with them."""
        kinds = [kind for bad in BAD_KINDS for kind in ("quick", "quick", bad)] + ["quick"]
        for channel in CHANNELS:
            await self._publish(channel, kinds)

    async def keep_publishing(self, channel, stop):
        seconds = self._lease / BURSTS_PER_LEASE
        for burst in itertools.count():
            if stop.is_set():
                return
            kinds = ["quick"] * max(1, round(self._rates[channel] * seconds))
            if burst % BURSTS_PER_SLOW_MESSAGE == 0:
                kinds[0] = "slow"
            with suppress(QueueError, DeliveryFailed):  # The server is restarting.
                await self._publish(channel, kinds)
            await asyncio.sleep(seconds)

    async def _publish(self, channel, kinds):
        burst = dict(enumerate(kinds, len(self._history.offered)))
        self._history.offered |= burst
        if channel == BATCHES:
            payloads = [{"number": number, "kind": kind} for number, kind in burst.items()]
            await self._queue.publish(payloads, channel)
        else:
            jobs = (self._program.async_job, self._program.plain_job)
            await asyncio.gather(*(jobs[n % 2].dispatch(n, kind) for n, kind in burst.items()))
        self._history.accepted.update(burst)

    async def counts(self):
        """How many are pending or in progress, and how many have failed."""
        lengths = [await self._queue.length(channel) for channel in CHANNELS]
        waiting = sum(each.pending + (each.in_progress or 0) for each in lengths)
        return waiting, sum(each.failed for each in lengths)

    async def read_back(self):
        """Not every service can show its failed messages, so they are retried and leased."""
        history = self._history
        for channel in CHANNELS:
            length = await self._queue.length(channel)
            waiting = length.pending + (length.in_progress or 0)
            history.waiting += waiting
            history.left.update(await self._take(channel, waiting))
            history.set_aside |= await self._take(channel, len(await self._queue.retry(channel)))

    async def _take(self, channel, count):
        """Return the last error of each. It waits out the longest lease that a worker takes."""
        taken, deadline = [], time.monotonic() + 5 * self._lease
        while len(taken) < count and time.monotonic() < deadline:
            if leased := await self._queue.lease(channel, count - len(taken), READ_SECONDS):
                taken += leased
                deadline = time.monotonic() + 5 * self._lease
            else:
                await asyncio.sleep(0.1)
        return {_number_of(each.payload): each.last_error for each in taken}


def _number_of(payload):
    return payload.get("args", payload)["number"]  # A job has it among its arguments.
