"""Finding the next rows of a channel, and holding them."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection

from ...envelope import Envelope
from .rows import envelope_of
from .statements import Statements
from .tables import DELAYED, LEASED

MOST_MADE_READY = 5000  # of each state at once
SLOW_LOOK_SECONDS = 0.02
BOOKMARK_LIFE = 20  # times as long as the look that was slow
LONGEST_BOOKMARK_SECONDS = 5.0

Picked = Sequence[Any]  # rows of seq, priority and size


@dataclass
class Bookmark:
    priority: int
    seq: int
    good_until: float


class Leasing:
    """Finished rows stay at the head of the index until the database clears them away, which any
    long transaction can prevent. While that makes the head slow to read, leases go on from where
    the last one ended, and return to the head now and then for rows that have come back.
    """

    def __init__(self, sql: Statements, most_bytes: int) -> None:
        self._sql, self._most_bytes = sql, most_bytes
        self._bookmarks: dict[str, Bookmark] = {}

    def lease(
        self, connection: Connection, now: float, channel: str, count: int, seconds: float
    ) -> list[Envelope]:
        began_at = time.monotonic()
        picked = self._pick_from_the_bookmark(connection, channel, count)
        if not (picked := picked or self._pick_from_the_head(connection, channel, count, now)):
            return []
        rows, token = [each.seq for each in picked], secrets.randbits(63)
        due = now + (time.monotonic() - began_at) + seconds
        connection.execute(self._sql.hold, {"rows": rows, "lease": token, "due": due})
        held = connection.execute(self._sql.read_held, {"rows": rows, "token": token}).all()
        return sorted(map(envelope_of, held), key=lambda each: (-each.priority, each.receipt))

    def _pick_from_the_bookmark(self, connection: Connection, channel: str, count: int) -> Picked:
        """Nothing, unless there is a full batch."""
        mark = self._bookmarks.get(channel)
        if mark is None or time.monotonic() > mark.good_until:
            return []
        picked: list[Any] = []
        for pick in (self._sql.pick_higher, self._sql.pick_later):
            place = {"level": mark.priority, "after": mark.seq, "most": count - len(picked)}
            picked += connection.execute(pick, {"name": channel, **place})
        if len(picked) < count:
            return []
        fitting = fitting_in(self._most_bytes, picked)
        if fitting[-1].priority == mark.priority:
            mark.seq = fitting[-1].seq
        return fitting

    def _pick_from_the_head(
        self, connection: Connection, channel: str, count: int, now: float
    ) -> Picked:
        sql, here, began_at = self._sql, {"name": channel, "now": now}, time.monotonic()
        due = sql.look_and_tidy(connection, channel, now)
        look_seconds = time.monotonic() - began_at
        for state in due & {DELAYED, LEASED}:
            ended = {**here, "was": state, "most": MOST_MADE_READY}
            if rows := connection.scalars(sql.pick_ended, ended).all():
                connection.execute(sql.make_ready[state], {"rows": rows, "now": now})
        picked = connection.execute(sql.pick_ready, {**here, "most": count}).all() if due else []
        fitting = fitting_in(self._most_bytes, picked)
        self._bookmarks.pop(channel, None)
        if fitting and look_seconds > SLOW_LOOK_SECONDS:
            life = min(BOOKMARK_LIFE * look_seconds, LONGEST_BOOKMARK_SECONDS)
            last = fitting[-1]
            self._bookmarks[channel] = Bookmark(last.priority, last.seq, time.monotonic() + life)
        return fitting


def fitting_in(room: int, rows: Picked) -> Picked:
    """Up to the row that fills the room. The last column of each is its size."""
    for count, row in enumerate(rows, 1):
        if (room := room - row[-1]) <= 0:
            return rows[:count]
    return rows
