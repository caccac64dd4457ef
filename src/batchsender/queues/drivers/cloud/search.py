"""Going through a channel's failed messages, on a service that can only hide those it has shown."""

import random
from collections.abc import Awaitable, Callable
from dataclasses import replace
from math import inf

import anyio

from ...envelope import Envelope
from .messages import Received

MOST_SEARCHED = 1000  # each takes a request or so to put back
#: How long to wait for messages that are counted, but hidden by another command. The count can also
#: be out of date, so the wait ends without an error.
PATIENCE_SECONDS = 3.0


async def pause() -> None:
    """It is random so that two commands do not keep meeting."""
    await anyio.sleep(random.uniform(0.02, 0.2))


class Search:
    """Owns the failed messages that it has received, until `put_back` shows them again."""

    def __init__(
        self,
        take: Callable[[], Awaitable[list[Envelope]]],
        show: Callable[[list[Received]], Awaitable[object]],
        expected: int,
    ) -> None:
        self._take = take
        self._show = show
        self._expected = expected
        self._held: dict[str, Received] = {}
        self._seen: set[str] = set()
        self._give_up_at = inf
        #: Whether it stopped at MOST_SEARCHED.
        self.is_cut_short = False

    async def next_page(self) -> list[Envelope]:
        """Some that it has not returned before. There are none once the search is over."""
        while len(self._seen) <= MOST_SEARCHED:
            if page := await self._take():
                for each in page:  # The receipt is enough to put one back, and bodies can be large.
                    receipt = replace(each.receipt, text="", headers=None, extras={})
                    self._held[receipt.id] = receipt
                if new := [each for each in page if each.receipt.id not in self._seen]:
                    self._seen.update(each.receipt.id for each in new)
                    return new
                continue
            self._give_up_at = min(self._give_up_at, anyio.current_time() + PATIENCE_SECONDS)
            if len(self._seen) >= self._expected or anyio.current_time() >= self._give_up_at:
                return []
            await self.put_back()  # The other command may be waiting for these.
            await pause()
        self.is_cut_short = True
        return []

    def forget(self, removed: list[Envelope]) -> None:
        for each in removed:
            del self._held[each.receipt.id]

    async def put_back(self) -> None:
        held = list(self._held.values())
        self._held.clear()
        await self._show(held)
