"""One channel's folder. Everything here blocks.

A lease is a folder in `in_progress`, named for when it ends. To extend it renames that folder, and
so does a process that finds it over: after that, no path that its holder knows leads anywhere.
"""

import os
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from ...._core.settings import MIB
from ...driver import State
from ...envelope import ABANDONED, Envelope, pack, unpack
from . import disk
from .disk import Found
from .dropped import dropped_in, is_finished
from .names import FileName, escape, microseconds, random_name
from .root import Root

MOST_MOVED = 2000  # by each chore of one lease
LARGEST_DROPPED = 64 * MIB

_LEASE = re.compile(r"\d{16}-[0-9a-f]{16}")


@dataclass(eq=False)
class LeaseFolder:
    folder: str
    lock: threading.Lock = field(default_factory=threading.Lock)  # over the folder's name


class FileReceipt(NamedTuple):
    lease: LeaseFolder
    file_name: FileName
    last_error: str | None  # as it was leased

    @property
    def path(self) -> str:
        return f"{self.lease.folder}/{self.file_name.name}"


class ChannelFolder:
    def __init__(self, root: Root, name: str) -> None:
        self._root = root
        self._path = f"{root.path}/channels/{escape(name)}"

    def put(self, envelopes: list[Envelope], *, failed: bool) -> None:
        self.make()
        paths = []
        for stored_at, each in enumerate(envelopes, microseconds()):
            file_name = FileName(stored_at, random_name(), each.priority, each.attempts)
            if not failed and each.due_at is not None:
                file_name = _delayed(file_name, each.due_at - time.time())
            paths.append(
                f"{self._path}/{file_name.failed_path if failed else file_name.pending_path}"
            )
            with self._root.draft(_content(each, failed=failed)) as draft:
                if not disk.move(draft, paths[-1]):
                    raise OSError(f"{self._root.path} was removed during a write")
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
            self._make_pending(path, file_name._replace(due_at=None))

    def _take_back_abandoned(self) -> None:
        for folder in self._leases(over=True):
            if disk.rename(folder, seized := self._lease_folder(0)):
                for path, file_name in disk.walk(seized):
                    self._make_pending(path, file_name._replace(is_abandoned=True))
                disk.remove_if_empty(seized)

    def _make_pending(self, path: str, file_name: FileName) -> bool:
        return disk.move(path, f"{self._path}/{file_name.pending_path}")

    # Leases.

    def _lease_folder(self, ends_at: int) -> str:
        return f"{self._path}/in_progress/{ends_at:016}-{random_name()}"

    def _leases(self, *, over: bool) -> list[str]:
        folder, now = f"{self._path}/in_progress", microseconds()
        names = filter(_LEASE.fullmatch, disk.names_in(folder))
        return [f"{folder}/{name}" for name in names if (int(name[:16]) <= now) == over]

    def lease(self, count: int, seconds: float, most_bytes: int) -> list[Envelope]:
        self._take_back_abandoned()
        self._take_in_due()
        lease, leased = None, []
        for path, file_name in disk.walk(f"{self._path}/ready", prune=True):
            if lease is None:
                lease = LeaseFolder(self._lease_folder(microseconds(after=seconds)))
                disk.make_folders(lease.folder)
            file_name = file_name._replace(attempts=file_name.attempts + 1)
            held = f"{lease.folder}/{file_name.name}"
            if disk.rename(path, held) and (envelope := read(held, file_name)):
                envelope.receipt = FileReceipt(lease, file_name, envelope.last_error)
                leased.append(envelope)
                most_bytes -= len(envelope.body)
            elif not os.path.isdir(lease.folder):
                return []  # it was over before it was filled
            if len(leased) == count or most_bytes <= 0:
                break
        if lease is not None and not leased:
            disk.remove_if_empty(lease.folder)
        return leased

    def extend(self, envelopes: list[Envelope], seconds: float) -> None:
        for lease in {each.receipt.lease for each in envelopes}:
            with lease.lock:
                later = self._lease_folder(microseconds(after=seconds))
                if later > lease.folder and disk.rename(lease.folder, later):
                    lease.folder = later

    def acknowledge(self, envelopes: list[Envelope]) -> None:
        for each in envelopes:
            with each.receipt.lease.lock:
                disk.remove(each.receipt.path)
        _end_empty_leases(envelopes)

    def give_back(self, envelopes: list[Envelope], delay: float = 0, *, failed: bool) -> None:
        for each in envelopes:
            with each.receipt.lease.lock:
                if os.path.lexists(each.receipt.path):
                    file_name = _delayed(self._record(each, failed=failed), delay)
                    place = file_name.failed_path if failed else file_name.pending_path
                    disk.move(each.receipt.path, f"{self._path}/{place}")
        _end_empty_leases(envelopes)

    def _record(self, envelope: Envelope, *, failed: bool) -> FileName:
        """Bring a leased message's file up to date, and return its next name."""
        receipt: FileReceipt = envelope.receipt
        file_name = receipt.file_name._replace(attempts=envelope.attempts)
        has_news = failed or envelope.last_error != receipt.last_error
        if envelope.damage or not has_news:
            return file_name
        with self._root.draft(_content(envelope, failed=failed)) as draft:
            disk.rename(draft, receipt.path)
        return file_name._replace(is_dropped=False, is_abandoned=False)

    # Looking after it.

    def find(self, state: State) -> Iterator[Found]:
        if state == "failed":
            yield from disk.walk(f"{self._path}/failed")
            return
        for folder in self._leases(over=state == "pending"):
            yield from disk.walk(folder)
        if state == "pending":
            yield from disk.walk(f"{self._path}/ready")
            yield from dropped_in(f"{self._path}/pending")
            yield from disk.walk(f"{self._path}/delayed")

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
        return retried

    def purge_failed(self, limit: int) -> int:
        failed = disk.walk(f"{self._path}/failed", prune=True)
        return sum(disk.remove(path) for path, _ in islice(failed, limit))


def read(path: str, file_name: FileName) -> Envelope | None:
    """None if another process has moved it."""
    try:
        with open(path, "rb") as file:
            if file_name.is_dropped and os.fstat(file.fileno()).st_size > LARGEST_DROPPED:
                why = f"its file has over {LARGEST_DROPPED // MIB} MiB; split it"
                envelope = Envelope(id=file_name.id, body=b"", damage=why)
            else:
                envelope = unpack(file.read(), file_name.id)
    except FileNotFoundError:
        return None
    except PermissionError:
        envelope = Envelope(id=file_name.id, body=b"", damage="its file may not be read; chown it")
    envelope.attempts = file_name.attempts
    if file_name.is_abandoned:
        envelope.last_error = ABANDONED
    if file_name.due_at is not None:
        envelope.due_at = file_name.due_at / 1e6
    return envelope


def _content(envelope: Envelope, *, failed: bool) -> bytes:
    """Less what the name says. A failed message cannot expire, so to retry it is one rename."""
    expires_at = None if failed else envelope.expires_at
    return pack(replace(envelope, attempts=0, due_at=None, expires_at=expires_at))


def _delayed(file_name: FileName, seconds: float) -> FileName:
    return file_name._replace(due_at=microseconds(after=seconds)) if seconds > 0 else file_name


def _end_empty_leases(envelopes: list[Envelope]) -> None:
    for lease in {each.receipt.lease for each in envelopes}:
        disk.remove_if_empty(lease.folder)
