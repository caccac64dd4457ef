"""What every aiohttp session of ours has in common, whether we made it or a client library did.

aiohttp keeps a connection for as long as it gets replies, even if all are errors. After a failover
such a connection still leads to the old node. aiohttp also closes a connection only once its
buffer is sent, which is never if the peer has stopped reading. Both kinds are aborted here.
"""

import ssl
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any, Literal
from weakref import WeakKeyDictionary

import aiohttp
import anyio.to_thread
from aiohttp.connector import Connection

MOST_HEADER_BYTES = 2 * 1024 * 1024
MOST_HEADERS = 10_000
#: A younger connection survives any error reply, so that an outage makes no storm of connections.
YOUNG_SECONDS = 1.0
#: A 5xx spoils a connection at once. Other errors are often routine, so it takes this many.
MOST_ERRORS_IN_A_ROW = 3
#: The least time between two readings of the system's certificates.
REREAD_SECONDS = 1.0

UNREADABLE = "it is not valid HTTP, or its headers are too large"


def adopt(session: aiohttp.ClientSession) -> aiohttp.ClientSession:
    """aiobotocore and Azure's client pass no options on to their sessions, so these are set."""
    options: dict[str, Any] = vars(session)
    options.update(
        _response_class=_Response,
        # A load balancer's cookie would lead each new connection back to the same node.
        _cookie_jar=aiohttp.DummyCookieJar(),
        _max_line_size=MOST_HEADER_BYTES,
        _max_field_size=MOST_HEADER_BYTES,
        _max_headers=MOST_HEADERS,
    )
    return session


@dataclass(slots=True)
class _History:
    """What one connection has brought so far."""

    opened_at: float
    errors_in_a_row: int = 0

    def is_spoiled_by(self, status: int) -> bool:
        if status < 300:
            self.errors_in_a_row = 0
            return False
        self.errors_in_a_row += 1
        is_failing = status >= 500 or self.errors_in_a_row >= MOST_ERRORS_IN_A_ROW
        return is_failing and monotonic() - self.opened_at >= YOUNG_SECONDS


_histories: WeakKeyDictionary[object, _History] = WeakKeyDictionary()


class _Response(aiohttp.ClientResponse):
    """A response that aborts its connection if that should serve no other request."""

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol, transport = connection.protocol, connection.transport
        if transport is None:  # The connection is lost already, and aiohttp will say so.
            return await super().start(connection)
        if (history := _histories.get(protocol)) is None:
            history = _histories[protocol] = _History(monotonic())
        try:
            await super().start(connection)
        except BaseException:
            transport.abort()
            raise
        # Bytes are left in the buffer if the peer answered before it had read the request.
        if history.is_spoiled_by(self.status) or transport.get_write_buffer_size():
            if self.content.is_eof():
                transport.abort()
            else:
                connection.add_callback(transport.abort)  # The body may explain the error.
        return self


class SystemTrust:
    """Owns the TLS context that trusts the system's authorities.

    aiohttp reads them once, as it is imported, and would never learn of a new one.
    """

    def __init__(self) -> None:
        #: True stands for aiohttp's own context.
        self.context: ssl.SSLContext | Literal[True] = True
        self._read_at = -inf

    async def reread(self) -> None:
        if monotonic() - self._read_at >= REREAD_SECONDS:
            self._read_at = monotonic()
            self.context = await anyio.to_thread.run_sync(ssl.create_default_context)


system_trust = SystemTrust()
