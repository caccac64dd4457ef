"""A slow start, so that a small stream says that it is full before a large burst is wasted."""

import asyncio
from math import inf

FIRST_REQUEST_BYTES = 512 * 1024
DOUBLING_SECONDS = 0.25
IDLE_SECONDS = 1.0


class Ramp:
    """Owns the count of one stream's requests in flight, and their limit.

    After a pause it allows one small request. The number and the size double every quarter second.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._running = 0
        self._waiting = 0
        self._started_at = self._last_active_at = -inf
        #: Waiting requests hold this in turn, so that they start in the order of their arrival.
        self._first_in_line = asyncio.Lock()
        self._may_have_room = asyncio.Event()

    async def __aenter__(self) -> int:
        """Wait for a turn, and return how many bytes the request may have."""
        now = self._loop.time()
        if not (self._running or self._waiting) and now - self._last_active_at > IDLE_SECONDS:
            self._started_at = now
        allowed = self._allowed(now)
        if self._waiting or self._running >= allowed:
            self._waiting += 1
            try:
                allowed = await self._wait_for_room()
            finally:
                self._waiting -= 1
        self._running += 1
        return FIRST_REQUEST_BYTES * allowed

    async def __aexit__(self, *_: object) -> None:
        self._running -= 1
        self._last_active_at = self._loop.time()
        self._may_have_room.set()

    async def _wait_for_room(self) -> int:
        async with self._first_in_line:
            while self._running >= (allowed := self._allowed(self._loop.time())):
                self._may_have_room.clear()
                timer = self._loop.call_later(DOUBLING_SECONDS, self._may_have_room.set)
                try:
                    await self._may_have_room.wait()
                finally:
                    timer.cancel()
        return allowed

    def _allowed(self, now: float) -> int:
        return 1 << min(int((now - self._started_at) / DOUBLING_SECONDS), 16)
