"""The connection that aiosqlite opens for this driver."""

import sqlite3
from typing import Any
from weakref import WeakSet


class CursorClosingConnection(sqlite3.Connection):
    """Owns its cursors, and closes them on its own thread when a transaction is rolled back.

    SQLAlchemy 2.0 leaves the cursor of a failed statement to the garbage collector, which may run
    on the event loop. Freeing a cursor waits for its connection. If that connection is waiting for
    a lock that another task holds, the loop would be blocked until the wait timed out.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._cursors = WeakSet[sqlite3.Cursor]()

    def cursor(self, *arguments: Any, **options: Any) -> Any:
        self._cursors.add(cursor := super().cursor(*arguments, **options))
        return cursor

    def rollback(self) -> None:
        for cursor in list(self._cursors):
            cursor.close()
        super().rollback()
