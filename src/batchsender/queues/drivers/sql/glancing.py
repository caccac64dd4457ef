"""Which of many channels have a row that a lease would take, in one statement."""

import time

from sqlalchemy import ColumnElement, Connection, Executable, and_, or_, select, true

from ...envelope import HORIZON_SECONDS
from .dialects import AnyDatabase
from .tables import DELAYED, FAILED, LEASED, READY, Tables

#: To learn whether a parked row's key is free takes an ordered lease. So a glance names a channel
#: that has only such rows this long after its last one, or once this worker has freed a key there.
PARKED_SECONDS = 1.0


def glance_statement(tables: Tables, kind: AnyDatabase) -> Executable:
    """Rows of a channel's name, and whether it has more than parked rows."""
    row, now = tables.messages.c, kind.clock()
    endings = [
        (row.state == DELAYED, row.due <= now),
        (row.state == DELAYED, row.due > now + HORIZON_SECONDS),  # which a lease sets aside
        (row.state == LEASED, row.due <= now),
    ]
    if (name := kind.names()) is None:
        # MySQL reads only the ranges of the index that are due, and it parks no rows.
        is_due = or_(row.state == READY, *(and_(*each) for each in endings))
        query = select(row.channel, true()).where(kind.among(row.channel, "names"), is_due)
        return query.distinct()

    def has(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
        """The order keeps the planner on the index, where EXISTS would let it scan the table."""
        first = select(row.state).where(row.channel == name, *conditions)
        return first.order_by(row.state, row.due).limit(1).scalar_subquery().is_not(None)

    has_ended = or_(*(has(*each) for each in endings))
    # An empty channel costs one step into the index.
    has_work = and_(has(row.state < FAILED), or_(has(row.state == READY), has_ended))
    return select(name, or_(has(row.state == READY, row.due >= 0), has_ended)).where(has_work)


class Glancing:
    """Owns, for each channel that is leased in order, the time until which it is not named."""

    def __init__(self, statement: Executable) -> None:
        self._statement = statement
        self._quiet_until: dict[str, float] = {}

    def note_an_ordered_lease(self, channel: str) -> None:
        self._quiet_until[channel] = time.monotonic() + PARKED_SECONDS

    def note_a_free_key(self, channel: str) -> None:
        self._quiet_until.pop(channel, None)

    def glance(self, connection: Connection, channels: list[str]) -> list[str]:
        rows, now = connection.execute(self._statement, {"names": channels}), time.monotonic()
        found = {name for name, is_due in rows if is_due or self._quiet_until.get(name, 0) <= now}
        return list(found.intersection(channels))
