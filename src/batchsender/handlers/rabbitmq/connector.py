"""Keeps a working connection to the broker at hand."""

import asyncio
from ssl import SSLContext
from typing import Generic, TypeVar

from yarl import URL

from ... import DestinationError
from ...toolkit import keep_inherited, renew_after_fork
from .connection import BrokerConnection

CONNECT_SECONDS = 10
#: How long a node gets to connect while another has not been tried.
FIRST_ROUND_SECONDS = 2

C = TypeVar("C", bound=BrokerConnection)


class Connector(Generic[C]):
    """Owns the current connection, and those that it replaced until they have closed.

    Each new connection goes to the next URL, looks up the host, and reads the URL's certificate
    files again. That is how a failover or a rotated certificate takes effect.
    """

    def __init__(
        self, connection_type: type[C], urls: list[URL], ssl_context: SSLContext | None
    ) -> None:
        self._connection_type = connection_type
        self._urls = urls
        self._ssl_context = ssl_context
        self._current: C | None = None
        #: Each replaced connection, by the task that closes it.
        self._replaced: dict[asyncio.Task[None], C] = {}
        self._next_url = 0
        self._failed_in_a_row = 0
        renew_after_fork(self._after_fork)

    def _after_fork(self) -> None:
        keep_inherited((self._current, self._replaced))
        self._current = None
        self._replaced = {}

    @property
    def why_blocked(self) -> str | None:
        connection = self._current  # Read it once, since this may run on another thread.
        if connection and (reason := connection.why_blocked):
            return f"RabbitMQ at {connection.node} blocks publishers: {reason}"
        return None

    async def connection(self) -> C:
        """Raises DestinationError, with each node's reason, if none of them can be reached."""
        reasons = []
        for _ in self._urls:
            connection = self._current
            if connection is None or not connection.takes_new_work:
                connection = self._replace()
            try:
                await connection.ready()
            except Exception as error:
                reasons.append(str(connection.blame(error)))
            else:
                return connection
        raise DestinationError("; ".join(reasons))

    def retire(self) -> None:
        """Have the next call connect anew. To replace a blocked connection would gain nothing."""
        if self._current is not None and self._current.has_connected and not self.why_blocked:
            self._current.is_retired = True

    def _replace(self) -> C:
        # A connection keeps the traceback of its failure. If a frame that waits for the new one
        # had the old one in a variable, every connection of an outage would stay in memory.
        if self._current is not None:
            self._failed_in_a_row = 0 if self._current.has_connected else self._failed_in_a_row + 1
            closing = asyncio.create_task(self._current.close_when_unused())
            self._replaced[closing] = self._current
            closing.add_done_callback(self._replaced.pop)
        url = self._urls[self._next_url]
        self._next_url = (self._next_url + 1) % len(self._urls)
        has_untried_nodes = self._failed_in_a_row < len(self._urls) - 1
        seconds = FIRST_ROUND_SECONDS if has_untried_nodes else CONNECT_SECONDS
        self._current = self._connection_type(url, self._ssl_context, seconds)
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
