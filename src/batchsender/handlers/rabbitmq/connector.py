"""Keeps a working connection to the broker at hand."""

import asyncio
from ssl import SSLContext

from yarl import URL

from .connection import BrokerConnection


class Connector:
    """Owns the current connection, and those that it replaced until they have closed.

    Each new connection looks up the host and reads the URL's certificate files again. That is how
    a failover or a rotated certificate takes effect.
    """

    def __init__(
        self, connection_type: type[BrokerConnection], url: URL, ssl_context: SSLContext | None
    ) -> None:
        self._connection_type = connection_type
        self._url = url
        self._ssl_context = ssl_context
        self._current: BrokerConnection | None = None
        #: Each replaced connection, by the task that closes it.
        self._replaced: dict[asyncio.Task[None], BrokerConnection] = {}

    @property
    def why_blocked(self) -> str | None:
        connection = self._current  # Read it once, since this may run on another thread.
        return connection.why_blocked if connection else None

    async def connection(self) -> BrokerConnection:
        connection = self._current
        if connection is None or connection.is_broken or connection.brings_only_errors:
            connection = self._replace()
        await connection.ready()
        return connection

    def _replace(self) -> BrokerConnection:
        # A connection keeps the traceback of its failure. If a frame that waits for the new one
        # had the old one in a variable, every connection of an outage would stay in memory.
        if self._current is not None:
            closing = asyncio.create_task(self._current.close_when_unused())
            self._replaced[closing] = self._current
            closing.add_done_callback(self._replaced.pop)
        self._current = self._connection_type(self._url, self._ssl_context)
        return self._current

    async def aclose(self) -> None:
        connections = list(self._replaced.values())
        if self._current is not None:
            connections.append(self._current)
            self._current = None
        closing = list(self._replaced)
        for task in closing:
            task.cancel()
        closing += [asyncio.create_task(connection.aclose()) for connection in connections]
        try:
            if closing:
                await asyncio.wait(closing)
        finally:
            for connection in connections:
                connection.abort()
