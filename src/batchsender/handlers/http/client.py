"""The aiohttp session: one request for each call, and errors that quote nothing secret."""

import io
from collections.abc import Container, Mapping
from ssl import SSLContext

import aiohttp
from yarl import URL

from ... import DestinationError
from ...toolkit import MIB, describe, keep_inherited, renew_after_fork
from ..sessions import UNREADABLE, adopt, system_trust
from .proxy import Proxy
from .quoting import NEVER_QUOTED, quote_reply
from .reply import Reply, UnreadableBody, name_of_status, read_start, read_whole, skim


class HttpClient:
    """Owns the aiohttp session, which the first request opens. It lives on the loop's thread.

    With `max_reply_bytes`, the reply to a request that succeeded has its whole body.
    """

    def __init__(
        self,
        headers: Mapping[str, str],
        ssl_context: SSLContext | None,
        proxy: Proxy | None,
        *,
        max_reply_bytes: int | None = None,
        quotes_replies: bool = False,
    ) -> None:
        self._headers = dict(headers)
        if max_reply_bytes or quotes_replies:
            self._headers.setdefault("Accept-Encoding", "identity")
        self._ssl_context = ssl_context
        self._proxy = proxy
        self._through = f" through the proxy {proxy.url}" if proxy else ""
        self._max_reply_bytes = max_reply_bytes
        self._quotes_replies = quotes_replies
        self._kept_statuses: Container[int] = ()
        self._most_kept_bytes = 0
        self._session: aiohttp.ClientSession | None = None
        renew_after_fork(self._after_fork)

    def _after_fork(self) -> None:
        keep_inherited(self._session)
        self._session = None

    def keep_bodies(self, statuses: Container[int], max_bytes: int) -> None:
        """Give each reply with one of these statuses the start of its body."""
        self._kept_statuses = statuses
        self._most_kept_bytes = max_bytes
        self._headers.setdefault("Accept-Encoding", "identity")

    async def post(self, url: URL, body: bytes, headers: Mapping[str, str] | None = None) -> Reply:
        """aiohttp repeats only idempotent requests, so it never repeats this one."""
        tunnel_headers = None
        if self._proxy:
            headers = {**self._headers, **(headers or {})}
            if url.scheme == "https":  # The receiver must not see the proxy's credentials.
                tunnel_headers = self._proxy.headers
            else:
                headers |= self._proxy.headers
        try:
            session = self._session = self._session or self._make_session()
            async with session.post(
                url,
                # Bytes cost less than a stream, but aiohttp warns of large ones.
                data=body if len(body) <= MIB else io.BytesIO(body),
                headers=headers,
                proxy_headers=tunnel_headers,
                allow_redirects=False,
                ssl=self._ssl_context or system_trust.context,
            ) as response:
                reply = Reply(response.status, response.headers)
                if reply.status in self._kept_statuses:
                    start = await read_start(response, self._most_kept_bytes)
                    reply.body, reply.is_truncated = start
                elif not reply.is_success:
                    reply.detail = self._detail(url, headers, reply.status, await skim(response))
                elif self._max_reply_bytes:
                    reply.body = await read_whole(response, self._max_reply_bytes)
                elif not response.content.is_eof():
                    await skim(response)
                return reply
        except Exception as error:
            if isinstance(error, aiohttp.ClientConnectorCertificateError) and not self._ssl_context:
                await system_trust.reread()
            raise _translate(error, f"{url.origin()}{self._through}") from None

    def _detail(self, url: URL, headers: Mapping[str, str] | None, status: int, body: bytes) -> str:
        if not (self._quotes_replies and body) or status in NEVER_QUOTED:
            return self._through
        return f"{self._through}: {quote_reply(body, url, {**self._headers, **(headers or {})})}"

    def _make_session(self) -> aiohttp.ClientSession:
        session = aiohttp.ClientSession(
            # The sender's max_concurrency and handler_timeout are the only limits.
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            # aiohttp would put a session's headers in CONNECT too, which is not encrypted.
            headers=None if self._proxy else self._headers,
            proxy=self._proxy.url if self._proxy else None,
            auto_decompress=False,
        )
        return adopt(session)

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()


def _translate(error: Exception, source: str) -> DestinationError:
    if isinstance(error, aiohttp.ClientHttpProxyError):
        status = name_of_status(error.status)
        return DestinationError(f"no tunnel to {source}, which answered {status}")
    if isinstance(error, aiohttp.ClientResponseError | UnreadableBody):
        why = (
            error if isinstance(error, UnreadableBody) else UNREADABLE
        )  # aiohttp quotes the reply.
        return DestinationError(f"the reply from {source} is unreadable: {why}", certain=False)
    # Once it is connected, a receiver may hang up because of what it was sent.
    is_unreachable = isinstance(error, aiohttp.ClientConnectorError)
    return DestinationError(f"no answer from {source}: {_cause(error)}", certain=is_unreachable)


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return describe(error.certificate_error)  # In older aiohttp, `os_error` raises for it.
    if isinstance(error, aiohttp.ClientConnectorError):
        return describe(error.os_error)
    if isinstance(error, aiohttp.ClientError):
        return type(error).__name__  # its text may quote the URL or the reply
    return describe(error)
