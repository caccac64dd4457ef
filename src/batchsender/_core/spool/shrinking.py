"""Shrinks a file once after each spell of writing.

Before version 3.51.3, SQLite can corrupt a file when a checkpoint races another connection's write.
So a process that has written nothing makes no checkpoint.
"""

from contextlib import suppress

from ..errors import SpoolError
from .database import Database


class IdleShrinker:
    """Owns the counts of a connection's changes, at the last look and at the last shrinking."""

    def __init__(self) -> None:
        self._seen = 0
        self._shrunk_at = 0

    def look(self, database: Database) -> None:
        """Call this about once a second."""
        changes = database.count_changes()
        if changes == self._seen != self._shrunk_at:
            with suppress(SpoolError):  # Shrinking fails on a full disk, and is optional.
                database.shrink()
            # If others were using the file, it is for the last of them to shrink it.
            self._shrunk_at = changes
        self._seen = changes
