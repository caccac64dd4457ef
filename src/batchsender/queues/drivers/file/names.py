"""The names of folders and files. No message's id is ever part of one."""

import os
import re
import time
from functools import lru_cache
from typing import NamedTuple, Self
from urllib.parse import unquote

from ...delivery import HIGHEST_PRIORITY

LONGEST_NAME = 255
MOST_ATTEMPTS = 2**31 - 2
REMEMBERED_NAMES = 2**14  # An idle worker asks about each channel many times a second.

# Lower-case ASCII stays apart on file systems that fold case or normalize Unicode.
_UNSAFE = re.compile(rb"[^a-z0-9_.-]|^\.|\.\Z")
FILE_NAME = re.compile(
    r"(?:(\d{16})-for-)?(\d{16})-([0-9a-f]{16})\.p(-?\d+)\.a(-?\d+)(\.dropped)?(\.abandoned)?",
    re.ASCII,
)


@lru_cache(REMEMBERED_NAMES)
def escape(channel: str) -> str:
    return _UNSAFE.sub(lambda match: b"%%%02x" % ord(match[0]), channel.encode()).decode()


@lru_cache(REMEMBERED_NAMES)
def unescape(name: str) -> str | None:
    """None for a name that `escape` did not make."""
    return unquote(name) if name.isascii() and escape(unquote(name)) == name else None


def microseconds(*, after: float = 0) -> int:
    """The Unix time, `after` seconds from now. It always fits in 16 digits."""
    return min(time.time_ns() // 1000 + int(min(after, 1e10) * 1e6), 10**16 - 1)


def random_name() -> str:
    return os.urandom(8).hex()


def in_range(priority: int, attempts: int) -> tuple[int, int]:
    """Another program's numbers could make a name too long, or put it where no lease looks."""
    priority = max(-HIGHEST_PRIORITY, min(priority, HIGHEST_PRIORITY))
    return priority, max(0, min(attempts, MOST_ATTEMPTS))


class FileName(NamedTuple):
    """What a message's file name says, so that one rename can change it and move the message."""

    stored_at: int
    unique: str
    priority: int = 0
    attempts: int = 0
    is_dropped: bool = False  # the file is still as another program wrote it
    is_abandoned: bool = False  # it has had one more death than the file's `last_error` says
    due_at: int | None = None

    @classmethod
    def parse(cls, name: str) -> Self | None:
        if not (match := FILE_NAME.fullmatch(name)):
            return None
        due_at, stored_at, unique, priority, attempts, dropped, abandoned = match.groups()
        numbers = in_range(int(priority), int(attempts))
        due = int(due_at) if due_at else None
        return cls(int(stored_at), unique, *numbers, bool(dropped), bool(abandoned), due)

    @property
    def id(self) -> str:
        return f"{self.stored_at:016}-{self.unique}"

    @property
    def name(self) -> str:
        due = "" if self.due_at is None else f"{self.due_at:016}-for-"
        notes = ".dropped" * self.is_dropped + ".abandoned" * self.is_abandoned
        return f"{due}{self.id}.p{self.priority}.a{self.attempts}{notes}"

    @property
    def branch(self) -> str:
        """A folder for each tenth of a second, in a tree, so that no folder grows huge."""
        name = self.name
        return f"{name[:5]}/{name[5:8]}/{name[8:11]}/{name}"

    @property
    def pending_path(self) -> str:
        if self.due_at is not None:
            return f"delayed/{self.branch}"
        return f"{self.ready_folder}/{self.branch}"

    @property
    def ready_folder(self) -> str:
        return f"ready/{HIGHEST_PRIORITY - self.priority:03}"

    @property
    def failed_path(self) -> str:
        return f"failed/{self.branch}"
