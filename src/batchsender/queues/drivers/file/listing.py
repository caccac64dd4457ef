"""What is in one channel's folder. Everything here blocks, and changes nothing."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from math import inf

from ...driver import State
from ...envelope import Envelope
from . import disk
from .content import read
from .disk import Found
from .dropped import dropped_in, is_finished
from .names import FileName, microseconds

MOST_DROPPED = 1000  # that are looked at for their age

_LEASE = re.compile(r"[0-9]{16}-[0-9a-f]{16}")


class Listing:
    def __init__(self, path: str) -> None:
        self.path = path

    def _lease_ends(self) -> list[tuple[int, str]]:
        """When each lease ends, and its folder. The earliest is first."""
        folder = f"{self.path}/in_progress"
        names = filter(_LEASE.fullmatch, disk.names_in(folder))
        return [(int(name[:16]), f"{folder}/{name}") for name in names]

    def leases(self, *, over: bool) -> list[str]:
        now = microseconds()
        return [folder for ends_at, folder in self._lease_ends() if (ends_at <= now) == over]

    def files(self, state: State) -> Iterator[Found]:
        if state == "failed":
            yield from disk.walk(f"{self.path}/failed")
            return
        for folder in self.leases(over=state == "pending"):
            yield from disk.walk(folder)
        if state == "pending":
            yield from disk.walk(f"{self.path}/ready")
            yield from dropped_in(f"{self.path}/pending")
            yield from disk.walk(f"{self.path}/delayed")

    def peek(self, state: State, start: int, stop: int, most_bytes: int) -> list[Envelope]:
        found = []
        for each in islice(self.files(state), start, stop):
            if envelope := read(*each):
                found.append(envelope)
                most_bytes -= len(envelope.body)
            if most_bytes <= 0:
                break
        return found

    def with_id(self, state: State, id: str) -> Iterator[tuple[str, Envelope]]:
        for path, file_name in self.files(state):
            if (envelope := read(path, file_name)) and envelope.id == id:
                yield path, envelope

    def places_after_a_lease(self, names: list[FileName], leased_at: int) -> Iterator[Found]:
        """The files among which those messages must be by now, the likeliest first."""
        for _, folder in self._lease_ends():
            yield from disk.walk(folder)
        undelayed = [each._replace(due_at=None) for each in names]
        paths = [path for each in undelayed for path in (each.pending_path, each.failed_path)]
        for branch in set(map(os.path.dirname, paths)):
            yield from disk.walk(f"{self.path}/{branch}")
        # A delay or a retry files a message under a time that is later than its lease.
        for tree in ("delayed", "failed", *{each.ready_folder for each in names}):
            yield from disk.walk_from(f"{self.path}/{tree}", f"{leased_at:016}")

    def next_due(self, quiet_seconds: float) -> float:
        """The time, in microseconds, from which a lease will find something to take or tidy up."""
        soonest = inf
        for dropped in dropped_in(f"{self.path}/pending"):
            if is_finished(*dropped, quiet_seconds):
                return 0
            soonest = microseconds(after=0.05)  # Nothing announces that its writer is done.
        if delayed := self._first("delayed"):
            soonest = min(soonest, delayed[1].due_at or 0)
        if self._first("ready"):
            return 0
        for ends_at, folder in self._lease_ends():
            names = disk.names_in(folder)
            if not names or any(map(FileName.parse, names)):  # No lease removes a stranger's file.
                return min(soonest, ends_at)
        return soonest

    def waiting_since(self, quiet_seconds: float) -> float | None:
        fronts = [
            ((-file_name.priority, file_name.stored_at), since)
            for file_name, since in self._fronts(quiet_seconds)
        ]
        return min(min(fronts)[1], microseconds()) / 1e6 if fronts else None

    def _fronts(self, quiet_seconds: float) -> Iterator[tuple[FileName, int]]:
        """The messages that could be leased next, each with the time from which it has waited."""
        now = microseconds()
        if (delayed := self._first("delayed")) and (due_at := delayed[1].due_at or now) <= now:
            yield delayed[1], due_at
        for ends_at, folder in self._lease_ends():
            if ends_at <= now and (lapsed := next(disk.walk(folder), None)):
                yield lapsed[1], ends_at or now  # A folder that is being emptied has 0.
        for path, file_name in islice(dropped_in(f"{self.path}/pending"), MOST_DROPPED):
            if is_finished(path, file_name, quiet_seconds):
                yield file_name, file_name.stored_at
        for path, file_name in disk.walk(f"{self.path}/ready"):
            with suppress(FileNotFoundError):  # It was leased just now.
                yield file_name, max(file_name.stored_at, os.stat(path).st_mtime_ns // 1000)
                return

    def _first(self, tree: str) -> Found | None:
        return next(disk.walk(f"{self.path}/{tree}"), None)
