"""A connection to the queue's file, whose work runs in a thread."""

import os
import sqlite3
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import anyio
import anyio.to_thread

from ...._core.spool.database import Database, writing

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]


def has_a_queue(path: str) -> bool:
    """To connect would make the file, or put tables in an empty one."""
    try:
        return os.path.getsize(path) > 0
    except (FileNotFoundError, NotADirectoryError):
        return False


class Session:
    """Owns one connection, which serves one call at a time."""

    def __init__(self, path: str) -> None:
        self.database = Database(path)
        self._turn = anyio.CapacityLimiter(1)

    async def run(self, work: Work[T], *, abandon_on_cancel: bool = False) -> T:
        def connect_and_work() -> T:
            with self.database.connected() as connection:
                try:
                    return work(connection)
                except sqlite3.OperationalError as error:
                    if not str(error).startswith("Could not decode"):
                        raise
                # Another program stored text that is not UTF-8. This way to read it is slower.
                connection.text_factory = partial(bytes.decode, errors="backslashreplace")
                return work(connection)

        return await anyio.to_thread.run_sync(
            connect_and_work, limiter=self._turn, abandon_on_cancel=abandon_on_cancel
        )

    async def write(self, work: Work[T], *, abandon_on_cancel: bool = False) -> T:
        def in_a_transaction(connection: sqlite3.Connection) -> T:
            with writing(connection):
                return work(connection)

        return await self.run(in_a_transaction, abandon_on_cancel=abandon_on_cancel)

    async def run_if_there(self, work: Work[T], otherwise: T) -> T:
        """A mistyped name should not leave a file behind."""
        return await self.run(work) if has_a_queue(self.database.path) else otherwise

    async def aclose(self) -> None:
        await anyio.to_thread.run_sync(self.database.close, limiter=self._turn)
