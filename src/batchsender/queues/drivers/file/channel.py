"""Changes to one channel's folder. Everything here blocks.

A lease is a folder in `in_progress`, named for when it ends. To extend it renames that folder, and
so does a process that finds it over: after that, no path that its holder knows leads anywhere.
"""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import NamedTuple

from ...driver import State
from ...envelope import Envelope
from . import disk
from .changes import announce_a_change
from .content import content_of, read
from .dropped import dropped_in, is_finished
from .listing import Listing
from .names import FileName, in_range, microseconds, random_name
from .root import Root

MOST_MOVED = 2000  # by each chore of one lease


@dataclass(eq=False)
class LeaseFolder:
    folder: str
    lock: threading.Lock = field(default_factory=threading.Lock)  # over the folder's name
    began_at: int = field(default_factory=microseconds)


class FileReceipt(NamedTuple):
    lease: LeaseFolder
    file_name: FileName
    last_error: str | None  # as it was leased

    @property
    def path(self) -> str:
        return f"{self.lease.folder}/{self.file_name.name}"


class ChannelFolder:
    """Makes every change to one channel's messages."""

    def __init__(self, root: Root, name: str) -> None:
        self._root = root
        self._name = name
        self._path = root.channel_path(name)
        self._listing = Listing(self._path)

    def put(self, envelopes: list[Envelope], *, failed: bool) -> None:
        self.make()
        paths = []
        for stored_at, each in enumerate(envelopes, microseconds()):
            file_name = FileName(stored_at, random_name(), *in_range(each.priority, each.attempts))
            if not failed and each.due_at is not None:
                file_name = _delayed(file_name, each.due_at - time.time())
            paths.append(
                f"{self._path}/{file_name.failed_path if failed else file_name.pending_path}"
            )
            with self._root.draft(content_of(each, failed=failed)) as draft:
                if not disk.move(draft, paths[-1]):
                    raise OSError(f"{self._root.path} was removed during a write")
        announce_a_change(self._root, self._name)
        disk.sync_folders(paths, self._root.path)

    def make(self) -> None:
        disk.make_folders(f"{self._path}/pending")

    # Making messages ready.

    def take_in_dropped(self, quiet_seconds: float) -> None:
        self.make()
        dropped = dropped_in(f"{self._path}/pending")
        finished = (each for each in dropped if is_finished(*each, quiet_seconds))
        for path, file_name in islice(finished, MOST_MOVED):
            self._make_pending(path, file_name)

    def _take_in_due(self) -> None:
        now, delayed = microseconds(), disk.walk(f"{self._path}/delayed", prune=True)
        due = takewhile(lambda each: (each[1].due_at or 0) <= now, delayed)
        for path, file_name in islice(due, MOST_MOVED):
            with suppress(OSError):  # `waiting_since` reads this.
                os.utime(path, ns=(1000 * (file_name.due_at or now),) * 2)
            self._make_pending(path, file_name._replace(due_at=None))

    def _take_back_abandoned(self) -> None:
        for folder in self._listing.leases(over=True):
            if disk.rename(folder, seized := self._lease_folder(0)):
                for path, file_name in disk.walk(seized):
                    self._make_pending(path, file_name._replace(is_abandoned=True))
                disk.remove_if_empty(seized)

    def _make_pending(self, path: str, file_name: FileName) -> bool:
        return disk.move(path, f"{self._path}/{file_name.pending_path}")

    # Leases.

    def _lease_folder(self, ends_at: int) -> str:
        return f"{self._path}/in_progress/{ends_at:016}-{random_name()}"

    def lease(self, count: int, seconds: float, most_bytes: int) -> list[Envelope]:
        self._take_back_abandoned()
        self._take_in_due()
        lease, leased = None, []
        for path, file_name in disk.walk(f"{self._path}/ready", prune=True):
            if lease is None:
                lease = LeaseFolder(self._lease_folder(microseconds(after=seconds)))
                disk.make_folders(lease.folder)
            if envelope := self._take(path, file_name, lease):
                leased.append(envelope)
                most_bytes -= len(envelope.body)
            elif not os.path.isdir(lease.folder):
                return []  # it was over before it was filled
            if len(leased) == count or most_bytes <= 0:
                break
        if lease is not None and not leased:
            disk.remove_if_empty(lease.folder)
        return leased

    def _take(self, path: str, file_name: FileName, lease: LeaseFolder) -> Envelope | None:
        """None if another process was first."""
        file_name = file_name._replace(attempts=file_name.attempts + 1)
        held = f"{lease.folder}/{file_name.name}"
        if not (disk.rename(path, held) and (envelope := read(held, file_name))):
            return None
        is_due = (envelope.due_at or 0) <= time.time()  # To rewrite it would lose its delay.
        if file_name.is_abandoned and is_due and not envelope.damage:
            # A name can note only one death, so the count moves into the file.
            with suppress(OSError):  # A full disk must not stop the workers that would empty it.
                rewritten = self._rewrite(held, file_name, envelope, failed=False)
                if not disk.rename(held, f"{lease.folder}/{rewritten.name}"):
                    return None
                file_name = rewritten
        envelope.receipt = FileReceipt(lease, file_name, envelope.last_error)
        return envelope

    def extend(self, envelopes: list[Envelope], seconds: float) -> list[Envelope]:
        held = {}
        for lease in {each.receipt.lease for each in envelopes}:
            with lease.lock:
                later = self._lease_folder(microseconds(after=seconds))
                if later > lease.folder and disk.rename(lease.folder, later):
                    lease.folder = later
                held[lease] = set(disk.names_in(lease.folder))
        return [e for e in envelopes if e.receipt.file_name.name not in held[e.receipt.lease]]

    def acknowledge(self, envelopes: list[Envelope]) -> None:
        lost = []
        for each in envelopes:
            with each.receipt.lease.lock:
                if not disk.remove(each.receipt.path):
                    lost.append(each)
        _end_empty_leases(envelopes)
        if lost:
            self._remove_wherever_they_are(lost)

    def _remove_wherever_they_are(self, envelopes: list[Envelope]) -> None:
        """One that moves during the search may be missed. It is then delivered again."""
        wanted = {each.receipt.file_name.unique: each for each in envelopes}
        names = [each.receipt.file_name for each in envelopes]
        leased_at = min(each.receipt.lease.began_at for each in envelopes)
        for path, file_name in self._listing.places_after_a_lease(names, leased_at):
            envelope = wanted.get(file_name.unique)
            if envelope and _is_file_of(envelope, path, file_name) and disk.remove(path):
                del wanted[file_name.unique]
                if not wanted:
                    return

    def give_back(self, envelopes: list[Envelope], delay: float = 0, *, failed: bool) -> None:
        for each in envelopes:
            with each.receipt.lease.lock:
                if os.path.lexists(each.receipt.path):
                    file_name = _delayed(self._record(each, failed=failed), delay)
                    place = file_name.failed_path if failed else file_name.pending_path
                    disk.move(each.receipt.path, f"{self._path}/{place}")
        if not failed:
            announce_a_change(self._root, self._name)
        _end_empty_leases(envelopes)

    def _record(self, envelope: Envelope, *, failed: bool) -> FileName:
        """Bring a leased message's file up to date, and return its next name."""
        receipt: FileReceipt = envelope.receipt
        file_name = receipt.file_name._replace(attempts=envelope.attempts)
        has_news = failed or envelope.last_error != receipt.last_error
        if envelope.damage or not has_news:
            return file_name
        return self._rewrite(receipt.path, file_name, envelope, failed=failed)

    def _rewrite(
        self, path: str, file_name: FileName, envelope: Envelope, *, failed: bool
    ) -> FileName:
        with self._root.draft(content_of(envelope, failed=failed)) as draft:
            disk.rename(draft, path)
        return file_name._replace(is_dropped=False, is_abandoned=False)

    # Looking after it.

    def delete(self, state: State, id: str) -> int:
        return sum(disk.remove(path) for path, _ in self._listing.with_id(state, id))

    def retry(self, ids: list[str] | None, limit: int) -> list[str]:
        wanted, retried = set(ids or ()), []
        for path, file_name in disk.walk(f"{self._path}/failed", prune=True):
            envelope = read(path, file_name)
            if envelope is None or (ids is not None and envelope.id not in wanted):
                continue
            # It goes to the back, in case it fails again. A dropped file's id is in its name.
            stored_at = file_name.stored_at if file_name.is_dropped else microseconds()
            if self._make_pending(path, file_name._replace(attempts=0, stored_at=stored_at)):
                retried.append(envelope.id)
            if len(retried) == limit:
                break
        if retried:
            announce_a_change(self._root, self._name)
        return retried

    def purge_failed(self, limit: int) -> int:
        failed = disk.walk(f"{self._path}/failed", prune=True)
        return sum(disk.remove(path) for path, _ in islice(failed, limit))


def _is_file_of(envelope: Envelope, path: str, file_name: FileName) -> bool:
    """For a file with its `unique`. Two dropped files may share that, and `retry` changes times."""
    if file_name.id == envelope.receipt.file_name.id:
        return True
    found = None if file_name.is_dropped else read(path, file_name)
    return found is not None and (found.id, found.body) == (envelope.id, envelope.body)


def _delayed(file_name: FileName, seconds: float) -> FileName:
    return file_name._replace(due_at=microseconds(after=seconds)) if seconds > 0 else file_name


def _end_empty_leases(envelopes: list[Envelope]) -> None:
    for lease in {each.receipt.lease for each in envelopes}:
        disk.remove_if_empty(lease.folder)
