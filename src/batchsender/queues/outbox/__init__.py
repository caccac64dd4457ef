"""The transactional outbox: a queue's rows, written on the caller's own database connection.

A `Client` hides which library that connection belongs to. An `Outbox` knows one kind of database:
it checks that the connection leads to the queue's table, and inserts the rows. Neither ever
commits or rolls back.

The steps are written once, as coroutines. Those of a blocking client never suspend, so
`run_without_a_loop` can run them on the caller's thread.
"""

from ..connection import Connection
from ..errors import Unsupported
from .base import Outbox
from .blocking import run_on_a_thread, run_without_a_loop

__all__ = ["Outbox", "outbox_for", "run_on_a_thread", "run_without_a_loop"]


def outbox_for(connection: Connection, mark: str | None) -> Outbox:
    """`mark` is the one that the queue's prefix must leave before its first message."""
    if not connection.model.has_outbox:
        raise Unsupported(
            f"a {connection.scheme}:// queue cannot write in your transaction; open the queue in "
            "your application's own database, as postgresql://... or sqlite+aiosqlite:///app.db"
        )
    # These need SQLAlchemy, which the other queues do without.
    from .postgresql import PostgreSQLOutbox
    from .sqlite import SQLiteOutbox

    kind = SQLiteOutbox if connection.scheme.startswith("sqlite") else PostgreSQLOutbox
    return kind(connection, mark)
