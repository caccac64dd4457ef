"""Which messages an ordered lease takes. The memory, SQLite and SQL drivers share these rules.

A key is *busy* while any of its messages is leased, or waits for a retry. A message that comes up
while its key is busy is *parked*: it moves to its key's *line*, where no lease has to step over it
again. A message that comes back from a lease joins that line too. The rest are *arrivals*.

Each lease serves the lines first, and then reads the arrivals from their start. It keeps no
position among them, so it also finds a row whose transaction committed late.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from hashlib import sha256

#: About the most arrivals for one transaction, which keeps the channel's other workers waiting.
MOST_READ = 5000
ANY_PRIORITY = -(2**15)

#: A message's sequence number, line and size.
Row = tuple[int, float, int]
#: A line, and the priority and sequence number of its first message.
Head = tuple[float, int, int]


def line_of(key: str | bytes | None) -> float:
    """A negative number, which no time is. Keys that share one by chance wait for each other."""
    data = key.encode(errors="backslashreplace") if isinstance(key, str) else key or b""
    return -1.0 - int.from_bytes(sha256(data).digest()[:6])


class OrderedLease(ABC):
    """Owns the making of one lease, while no other ordered lease of the channel is being made.

    A driver supplies the reads and writes. Its rows come by priority, and then oldest first.
    """

    def __init__(self, count: int, per_key: int, most_bytes: float) -> None:
        self._count = count
        self._per_key = per_key
        self._room_bytes = most_bytes
        self._taken_by_line: dict[float, int] = {}
        #: The sequence numbers of the messages that it holds, in the order for the handler.
        self.taken: list[int] = []

    @abstractmethod
    def busy_lines(self) -> set[float]: ...

    @abstractmethod
    def heads(self) -> Sequence[Head]: ...

    @abstractmethod
    def parked(self, lines: list[float], per_line: int, most: int) -> Sequence[Row]:
        """The front of each line in turn."""

    @abstractmethod
    def arrivals(self, most: int, above_priority: int) -> Sequence[Row]: ...

    @abstractmethod
    def hold(self, numbers: list[int]) -> None: ...

    @abstractmethod
    def park(self, rows: Sequence[Row]) -> None: ...

    def fill(self) -> bool:
        """Return False if it has taken nothing, and has more arrivals to read than one go may."""
        busy = self.busy_lines()
        if lines := self._free_lines(busy):
            self._take(self.parked(lines, self._per_key, self._count), busy)
        read = held = 0
        has_more = True
        while has_more and self._has_room and read < self._most_to_read:
            if read and self.taken[held:]:  # Or it would read them again.
                self.hold(self.taken[held:])
                held = len(self.taken)
            most = 2 * (self._count - len(self.taken)) + read
            rows = self.arrivals(most, ANY_PRIORITY)
            if passed := self._take(rows, busy):
                self.park(passed)
            read += most
            has_more = len(rows) == most
        if self.taken[held:]:
            self.hold(self.taken[held:])
        return bool(self.taken) or not has_more

    @property
    def _has_room(self) -> bool:
        return len(self.taken) < self._count and self._room_bytes > 0

    @property
    def _most_to_read(self) -> int:
        """Parking costs a write, so with work in hand only a lease of single messages looks far."""
        return self._count if self.taken and self._per_key > 1 else MOST_READ

    def _free_lines(self, busy: set[float]) -> list[float]:
        heads = [head for head in self.heads() if head[0] not in busy]
        # Arrivals of a higher priority must not wait for the lines, so they join them.
        if heads and (urgent := self.arrivals(self._count, min(head[1] for head in heads))):
            self.park(urgent)
            heads = [head for head in self.heads() if head[0] not in busy]
        heads.sort(key=lambda head: (-head[1], head[2]))
        return [head[0] for head in heads[: self._count]]

    def _take(self, rows: Sequence[Row], busy: set[float]) -> list[Row]:
        """Take those that may go, until it is full. Return those that it has passed over."""
        passed, taken_by_line = [], self._taken_by_line
        for row in rows:
            seq, line, size = row
            if line in busy or taken_by_line.get(line, 0) >= self._per_key:
                passed.append(row)
                continue
            self.taken.append(seq)
            taken_by_line[line] = taken_by_line.get(line, 0) + 1
            self._room_bytes -= size
            if not self._has_room:
                break
        return passed
