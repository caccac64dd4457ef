"""Replaces pooled connections after a failure, and frees those whose server stopped reading."""

import asyncio
import time
from math import inf
from typing import Any

from sqlalchemy import event
from sqlalchemy.exc import DisconnectionError
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.pool import ConnectionPoolEntry

#: The least time between two replacements, so that an outage makes no storm of connections.
REPLACE_SECONDS = 1.0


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

    def replace_connections(self) -> None:
        """Each is replaced as it is next taken, so no running transaction is cut off."""
        if time.monotonic() - self._replaced_at >= REPLACE_SECONDS:
            self._replaced_at = time.monotonic()

    def _on_connect(self, _: Any, entry: ConnectionPoolEntry) -> None:
        entry.info["opened_at"] = time.monotonic()
        # asyncpg and asyncmy have one. asyncmy forgets it as soon as a call is cancelled.
        entry.info["transport"] = getattr(entry.driver_connection, "_transport", None)

    def _on_checkout(self, _: Any, entry: ConnectionPoolEntry, proxy: Any) -> None:
        if entry.info["opened_at"] < self._replaced_at:
            raise DisconnectionError  # The pool then connects again.

    def _on_invalidate(self, _: Any, entry: ConnectionPoolEntry, error: Any) -> None:
        """To close a transport would wait for ever to send what the server does not read."""
        transport: asyncio.Transport | None = entry.info.get("transport")
        if transport is not None and transport.get_write_buffer_size():
            transport.abort()
