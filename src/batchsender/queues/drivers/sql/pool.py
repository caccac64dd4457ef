"""Replaces pooled connections after a failure, and frees those whose server stopped reading."""

import asyncio
import time
from contextlib import suppress
from math import inf
from typing import Any

from sqlalchemy import event
from sqlalchemy.exc import DisconnectionError
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.pool import ConnectionPoolEntry
from sqlalchemy.util import await_only

#: The least time between two replacements, so that an outage makes no storm of connections.
REPLACE_SECONDS = 1.0
#: How long a cancelled call keeps its place in the pool, while asyncpg tells the server.
CANCEL_SECONDS = 0.5


class PoolWatch:
    """Owns our listeners on one engine's pool.

    SQLAlchemy replaces only connections that are lost. After a failover they are whole, and lead
    to a server that has become read-only.
    """

    def __init__(self, engine: AsyncEngine) -> None:
        self._replaced_at = -inf
        event.listen(engine.sync_engine, "connect", self._on_connect)
        event.listen(engine.sync_engine, "checkout", self._on_checkout)
        event.listen(engine.sync_engine, "invalidate", self._on_invalidate)
        event.listen(engine.sync_engine, "close", self._on_close)

    def replace_connections(self, *, at_once: bool = False) -> None:
        """Each is replaced as it is next taken, so no running transaction is cut off."""
        if at_once or time.monotonic() - self._replaced_at >= REPLACE_SECONDS:
            self._replaced_at = time.monotonic()

    def _on_connect(self, _: Any, entry: ConnectionPoolEntry) -> None:
        entry.info["opened_at"] = time.monotonic()
        # asyncpg and asyncmy have one. asyncmy forgets it as soon as a call is cancelled.
        entry.info["transport"] = getattr(entry.driver_connection, "_transport", None)

    def _on_checkout(self, _: Any, entry: ConnectionPoolEntry, proxy: Any) -> None:
        if entry.info["opened_at"] < self._replaced_at:
            raise DisconnectionError  # The pool then connects again.

    def _on_invalidate(self, connection: Any, _: ConnectionPoolEntry, error: Any) -> None:
        """Or the statement of a cancelled call would run on, perhaps waiting for a lock."""
        if isinstance(error, asyncio.CancelledError) and (
            requests := getattr(connection.driver_connection, "_cancellations", None)
        ):
            await_only(asyncio.wait(set(requests), timeout=CANCEL_SECONDS))

    def _on_close(self, connection: Any, entry: ConnectionPoolEntry) -> None:
        """A polite close would wait for a server that may never read or answer again."""
        if hasattr(connection.driver_connection, "terminate"):  # asyncpg
            connection.driver_connection.terminate()
        if transport := entry.info.get("transport"):
            # By then, asyncmy has written its goodbye.
            asyncio.get_running_loop().call_soon(_abort, transport)


def _abort(transport: asyncio.Transport) -> None:
    with suppress(AttributeError):  # from a TLS transport that has been closed twice
        transport.abort()
