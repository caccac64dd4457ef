"""The aiohttp session: one request for each call, and errors that quote nothing secret."""

import io
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import responses
from ssl import SSLContext
from typing import NamedTuple

import aiohttp
import anyio
from yarl import URL

from ... import DestinationError
from ...toolkit import MIB, describe, keep_inherited, renew_after_fork
from ..sessions import UNREADABLE, adopt, system_trust

# A reply's body is read only so that its connection can serve again.
MOST_REPLY_BYTES = 64 * 1024
MOST_REPLY_SECONDS = 0.25
#: A 2xx whose body says which items were stored and which were not.
MULTI_STATUS = 207

_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")


class Reply(NamedTuple):
    """All that is kept of a response."""

    status: int
    #: In seconds. It is 0 or less if the server asks for no wait.
    retry_after: float

    @property
    def confirms_all(self) -> bool:
        return 200 <= self.status < 300 and self.status != MULTI_STATUS

    def __str__(self) -> str:
        return f"{self.status} {responses.get(self.status, '')}".strip()  # not the server's words


class HttpClient:
    """Owns the aiohttp session, which the first request opens. It lives on the loop's thread."""

    def __init__(self, headers: Mapping[str, str], ssl_context: SSLContext | None) -> None:
        self._headers = headers
        self._ssl_context = ssl_context
        self._session: aiohttp.ClientSession | None = None
        renew_after_fork(self._after_fork)

    def _after_fork(self) -> None:
        keep_inherited(self._session)
        self._session = None

    async def post(self, url: URL, body: bytes, headers: Mapping[str, str] | None = None) -> Reply:
        """aiohttp repeats only idempotent requests, so it never repeats this one."""
        try:
            session = self._session = self._session or self._make_session()
            # Bytes cost less than a stream, but aiohttp warns of large ones.
            data = body if len(body) <= MIB else io.BytesIO(body)
            tls = self._ssl_context or system_trust.context
            async with session.post(
                url, data=data, headers=headers, allow_redirects=False, ssl=tls
            ) as response:
                await _discard_body(response)
                retry_after = _read_retry_after(response.headers) if response.status >= 300 else 0
                return Reply(response.status, retry_after)
        except aiohttp.ClientResponseError:  # Its text quotes the reply.
            reason = f"the reply from {url.origin()} is unreadable: {UNREADABLE}"
            raise DestinationError(reason, certain=False) from None
        except Exception as error:
            if isinstance(error, aiohttp.ClientConnectorCertificateError) and not self._ssl_context:
                await system_trust.reread()
            # Once it is connected, a receiver may hang up because of what it was sent.
            is_unreachable = isinstance(error, aiohttp.ClientConnectorError)
            reason = f"no answer from {url.origin()}: {_cause(error)}"
            raise DestinationError(reason, certain=is_unreachable) from None

    def _make_session(self) -> aiohttp.ClientSession:
        session = aiohttp.ClientSession(
            # The sender's max_concurrency and handler_timeout are the only limits.
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            headers=self._headers,
            auto_decompress=False,
        )
        return adopt(session)

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()


async def _discard_body(response: aiohttp.ClientResponse) -> None:
    """The status is the answer, so a body that is long, slow or cut short changes nothing."""
    room = MOST_REPLY_BYTES
    if not response.content.is_eof():
        with suppress(Exception), anyio.move_on_after(MOST_REPLY_SECONDS):
            while room > 0 and (chunk := await response.content.readany()):
                room -= len(chunk)


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return describe(error.certificate_error)  # In older aiohttp, `os_error` raises for it.
    if isinstance(error, aiohttp.ClientConnectorError):
        return describe(error.os_error)
    if isinstance(error, aiohttp.ClientError):
        return type(error).__name__  # its text may quote the URL or the reply
    return describe(error)


def _read_retry_after(headers: Mapping[str, str]) -> float:
    text = headers.get("Retry-After", "").strip()
    if _SECONDS.fullmatch(text):
        return float(text)
    if (moment := _read_date(text)) is None:
        return 0
    # By the server's own clock if it tells the time, since ours may differ.
    return (moment - (_read_date(headers.get("Date", "")) or datetime.now(UTC))).total_seconds()


def _read_date(text: str) -> datetime | None:
    try:
        moment = parsedate_to_datetime(text)
    except (OverflowError, ValueError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
