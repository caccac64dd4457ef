"""Slots: one for each handler call that may run, and the shares of them that sick work may hold."""

from typing import Literal

import msgspec

from .circuit import Rank

#: What a call counts against.
#:
#: =======  ==============================================  ====================
#: Pool     Calls                                           At most
#: =======  ==============================================  ====================
#: regular  Fresh batches, retries and bisection            The adaptive limit
#: quick    Probes after quick failures                     One for each circuit
#: slow     Probes after a failure that hung                Half of the slots
#: suspect  Messages that fail while others are delivered   A quarter of them
#: =======  ==============================================  ====================
Pool = Literal["regular", "quick", "slow", "suspect"]

#: A failure that takes this long ties a slot up, so it is treated as a hang.
SLOW_SECONDS = 1.0


class Call(msgspec.Struct, eq=False):
    """A running handler call, as its destination sees it."""

    started_at: float
    rank: Rank = Rank.CLEAN
    pool: Pool = "regular"
    #: It began while its destination's circuit was open.
    probes_the_destination: bool = False
    #: It has passed its timeout and could not be interrupted, so it still holds its slot.
    is_overdue: bool = False
    #: Its messages and their bytes.
    count: int = 0
    size: int = 0
    #: A batch at least as large began later and was delivered, so this one is not too large.
    is_overtaken: bool = False

    def is_slow(self, timed_out: bool, now: float) -> bool:
        return timed_out or now - self.started_at >= SLOW_SECONDS


class Slots:
    """Owns the running calls under one cap: that of the sender, or that of a destination."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.running: dict[Call, None] = {}

    def has_room_in(self, pool: Pool) -> bool:
        if len(self.running) >= self.cap:
            return False
        if pool == "slow":
            return self._count(pool) < max(1, self.cap // 2)
        if pool == "suspect":
            return self._count(pool) < max(1, self.cap // 4)
        return True

    def take(self, call: Call) -> None:
        self.running[call] = None

    def free(self, call: Call) -> None:
        self.running.pop(call, None)

    def _count(self, pool: Pool) -> int:
        """A thread that never returns must not use its pool up for good."""
        return sum(call.pool == pool and not call.is_overdue for call in self.running)
