"""A slow start, so that a small stream says that it is full before a large burst is wasted."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf

FIRST_REQUEST_BYTES = 512 * 1024
DOUBLING_SECONDS = 0.25
IDLE_SECONDS = 1.0


class Ramp:
    """Owns the count of one stream's requests in flight, and their limit.

    After a pause it allows one small request. The number and the size double every quarter second.
    """

    def __init__(self) -> None:
        self._running = 0
        self._started_at = self._last_active_at = -inf
        self._door = asyncio.Lock()
        self._one_left = asyncio.Event()

    @asynccontextmanager
    async def request(self) -> AsyncIterator[int]:
        """Wait for a turn, and yield how many bytes the request may have."""
        clock = asyncio.get_running_loop().time
        async with self._door:
            if not self._running and clock() - self._last_active_at > IDLE_SECONDS:
                self._started_at = clock()
            while self._running >= (allowed := self._allowed(clock())):
                self._one_left.clear()
                timer = asyncio.get_running_loop().call_later(DOUBLING_SECONDS, self._one_left.set)
                try:
                    await self._one_left.wait()
                finally:
                    timer.cancel()
        self._running += 1
        try:
            yield FIRST_REQUEST_BYTES * allowed
        finally:
            self._running -= 1
            self._last_active_at = clock()
            self._one_left.set()

    def _allowed(self, now: float) -> int:
        return 1 << min(int((now - self._started_at) / DOUBLING_SECONDS), 16)
