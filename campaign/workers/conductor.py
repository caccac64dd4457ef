"""Strikes one queue's workers with each fault in turn, and then lets them finish."""

import asyncio
import random
import time
from contextlib import asynccontextmanager, suppress

from batchsender.queues import QueueError

from ..plan import plan

WITHOUT_A_SERVER = ("kill", "pause", "outage")
KINDS = (*WITHOUT_A_SERVER, "cut", "silence", "restart")
MEANWHILE = {
    "pause": (None, None, "kill", "cut"),
    "silence": (None, None, "kill", "restart"),
    "outage": (None, None, "kill", "cut"),
}
#: The least that a fault lasts. An outage outlasts all the tries of a message, which take two.
LEASES = {"pause": 1.25, "silence": 1.5, "outage": 2.5}
#: A message that kills its worker waits for this many leases in all, with time to spare.
LEASES_TO_SET_ASIDE = 30


class Conductor:
    """Its times are in leases, so that a shorter lease gives the same campaign sooner."""

    def __init__(self, history, fleet, service, proxy, outage_file, log, arguments):
        self._history = history
        self._fleet = fleet
        self._service = service
        self._proxy = proxy
        self._outage_file = outage_file
        self._log = log
        self._arguments = arguments
        self._lease = arguments.lease
        self._kinds = KINDS if service.port else WITHOUT_A_SERVER
        self._chance = random.Random(arguments.seed)

    async def inflict_faults(self):
        """Go on until the time is up and every kind has struck."""
        history, seconds = self._history, self._arguments.seconds
        ends_at = time.monotonic() + seconds
        plenty = len(self._kinds) + round(5 * seconds / self._lease)
        for fault in plan(self._arguments.seed, plenty, self._kinds, MEANWHILE):
            if history.faults >= len(self._kinds) and time.monotonic() > ends_at:
                return
            await asyncio.sleep(fault.calm * self._lease)
            if not await self._wait_for_a_busy_worker():
                history.hangs += 1
                return
            async with self._strike(fault.kind):
                if fault.kind in LEASES:
                    await asyncio.sleep((LEASES[fault.kind] + fault.seconds / 4) * self._lease)
                if fault.meanwhile in self._kinds:
                    async with self._strike(fault.meanwhile):
                        pass
            history.faults += 1

    async def _wait_for_a_busy_worker(self):
        deadline = time.monotonic() + self._arguments.patience
        while not self._fleet.busy() and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        return bool(self._fleet.busy())

    @asynccontextmanager
    async def _strike(self, kind):
        self._note(f"{kind} begins")
        busy = self._fleet.busy()
        match kind:
            case "kill":
                if busy:  # During another fault, there may be none.
                    self._fleet.kill(self._chance.choice(busy))
                yield
            case "pause":
                with self._fleet.paused(self._chance.choice(busy)):
                    yield
            case "outage":
                self._outage_file.touch()
                yield
                self._outage_file.unlink()
            case "cut":
                self._proxy.cut()
                yield
            case "silence":
                self._proxy.stall()
                yield
                self._proxy.resume()
            case "restart":
                await asyncio.to_thread(self._service.restart)
                yield
        self._note(f"{kind} ends")

    async def wait_for_the_end(self, traffic):
        """Return when nothing is left to do. What outlasts the deadline is stuck."""
        history, fleet = self._history, self._fleet
        deadline = time.monotonic() + self._arguments.patience + LEASES_TO_SET_ASIDE * self._lease
        while time.monotonic() < deadline:
            await asyncio.sleep(self._lease / 4)
            with suppress(QueueError):
                waiting, failed = await traffic.counts()
                # Some services do not count what is in progress, so the workers must be quiet too.
                is_quiet = not fleet.busy() and time.monotonic() - fleet.heard_at > self._lease
                is_accounted_for = len(history.accepted - history.done.keys()) <= failed
                if is_quiet and is_accounted_for and not waiting:
                    return

    def _note(self, text):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), f"Campaign: {text}.", file=self._log)
