"""`sqlite:///file`: the spool's own store, so a spool can be read as a queue."""

from .driver import SQLiteDriver

__all__ = ["SQLiteDriver"]
