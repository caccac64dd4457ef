"""The length of a channel, without listing a long backlog again each time."""

import os
import time
from contextlib import suppress

from ...driver import Length
from .dropped import entries_in
from .listing import Listing
from .names import FILE_NAME

#: A folder may change twice within one tick of its file system's clock, and keep its time.
SETTLED_NANOSECONDS = 2 * 10**9
FEWEST_REMEMBERED = 8  # messages in a folder; to list fewer is about as fast as to check its time


class Tally:
    """Owns the counts of one channel's folders. Each holds until its folder's time changes."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._known: dict[str, tuple[int, int]] = {}  # a folder's time and count, by its path

    def length(self) -> Length:
        listing, found = self._listing, dict[str, tuple[int, int]]()

        def count(*folders: str) -> int:
            return sum(self._count(folder, found) for folder in folders)

        pending = sum(1 for _ in entries_in(f"{listing.path}/pending"))
        pending += count(f"{listing.path}/delayed", *listing.leases(over=True))
        pending += count(f"{listing.path}/ready")
        length = Length(
            pending, count(*listing.leases(over=False)), count(f"{listing.path}/failed")
        )
        self._known = found
        return length

    def _count(self, folder: str, found: dict[str, tuple[int, int]]) -> int:
        with suppress(FileNotFoundError, NotADirectoryError):
            if (known := self._known.get(folder)) and known[0] == os.stat(folder).st_ctime_ns:
                found[folder] = known
                return known[1]
            settled_before = time.time_ns() - SETTLED_NANOSECONDS
            names = os.listdir(folder)
            count = sum(map(bool, map(FILE_NAME.fullmatch, names)))
            if count == len(names) >= FEWEST_REMEMBERED:
                if (changed_at := os.stat(folder).st_ctime_ns) < settled_before:
                    found[folder] = changed_at, count
                return count
            branches = filter(str.isdecimal, names)
            return count + sum(self._count(f"{folder}/{name}", found) for name in branches)
        return 0
