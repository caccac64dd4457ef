"""The HTTP connections under Azure's client."""

import time
from collections import deque
from typing import Any

from ...._core.errors import needs_extra
from ...connection import CALL_SECONDS

with needs_extra("azure"):
    import aiohttp
    from azure.core.exceptions import AzureError
    from azure.core.pipeline.transport import AioHttpTransport

    from ....handlers.sessions import adopt, system_trust

CONNECT_SECONDS = 20


class Transport(AioHttpTransport):  # type: ignore[misc]
    """Owns one event loop's aiohttp sessions, which outlive any one set of credentials."""

    session: aiohttp.ClientSession | None

    def __init__(self) -> None:
        super().__init__(connection_timeout=CONNECT_SECONDS, read_timeout=CALL_SECONDS)
        self._needs_session = True
        #: Replaced sessions, each with the time by which its requests have ended.
        self._replaced: deque[tuple[aiohttp.ClientSession, float]] = deque()

    def replace_session(self) -> None:
        """Have the next request use a new connection. Running requests go on."""
        self._needs_session = True

    async def open(self) -> None:
        if self._needs_session:
            self._needs_session = False
            if self.session:
                self._replaced.append((self.session, time.monotonic() + CALL_SECONDS))
            # With a limit, a renewal could wait for a connection behind requests that hang.
            connector = aiohttp.TCPConnector(limit=0)
            self.session = adopt(
                aiohttp.ClientSession(connector=connector, trust_env=True, auto_decompress=False)
            )
        while self._replaced and self._replaced[0][1] <= time.monotonic():
            await self._replaced.popleft()[0].close()

    async def send(self, request: Any, **options: Any) -> Any:
        try:
            return await super().send(request, ssl=system_trust.context, **options)
        except AzureError as error:
            if isinstance(error.inner_exception, aiohttp.ClientConnectorCertificateError):
                await system_trust.reread()
            raise

    async def close(self) -> None:
        self._needs_session = False
        while self._replaced:
            await self._replaced.popleft()[0].close()
        await super().close()
