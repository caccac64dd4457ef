"""redis-py's connections and pool, changed to leave no socket behind and to reread TLS files."""

from typing import Any, cast

from ...._core.errors import needs_extra

with needs_extra("redis"):
    from redis.asyncio import BlockingConnectionPool, Connection, SSLConnection


class PlainConnection(Connection):
    """Owns one socket, which it aborts when it disconnects."""

    def abort(self) -> None:
        """To close it would wait for ever to send what a stalled server does not read."""
        if self._writer is not None and not self._writer.is_closing():
            self._writer.transport.abort()
        self._reader = self._writer = None

    async def disconnect(self, *arguments: Any, **options: Any) -> None:
        self.abort()
        await super().disconnect(*arguments, **options)


class TlsConnection(PlainConnection, SSLConnection):
    """Owns a TLS context, which serves one handshake, since its files may be rotated."""

    async def _connect(self) -> None:
        was_refused = False
        try:
            await super()._connect()  # type: ignore[no-untyped-call]
        except ConnectionRefusedError:
            was_refused = True  # There was no handshake, and a context is slow to make.
            raise
        finally:
            if not was_refused:
                self.ssl_context.context = None


class Pool(BlockingConnectionPool):
    """Owns connections that can all be given up without waiting."""

    _is_retired = False

    def retire(self) -> None:
        """Abort the idle connections now, and each of the others when its request ends.

        Those requests may only be slow, and to cut off a lease would strand its messages.
        """
        self._is_retired = True
        for connection in self._available_connections:
            cast(PlainConnection, connection).abort()

    async def release(self, connection: Any) -> None:
        if self._is_retired:
            connection.abort()
        await super().release(connection)
