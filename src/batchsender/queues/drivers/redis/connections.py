"""redis-py's connections, changed to leave no socket behind and to read TLS files afresh."""

from typing import Any

from ...._core.errors import needs_extra

with needs_extra("redis"):
    from redis.asyncio import Connection, SSLConnection


class PlainConnection(Connection):
    """Owns one socket, which it aborts when it disconnects."""

    async def disconnect(self, *arguments: Any, **options: Any) -> None:
        # To close it would wait for ever to send what a stalled server does not read.
        if self._writer is not None and not self._writer.is_closing():
            self._writer.transport.abort()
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
