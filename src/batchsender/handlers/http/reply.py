"""What is kept of a response, and how much of its body is read."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import responses
from typing import Any

import aiohttp
import anyio
import msgspec

from ...toolkit import decompress

# The limits for a body on which the outcome does not depend.
MOST_SKIMMED_BYTES = 64 * 1024
MOST_SKIMMING_SECONDS = 0.25
#: A 2xx whose body says which items were stored and which were not.
MULTI_STATUS = 207

_SECONDS = re.compile(r"[0-9]+(\.[0-9]+)?")


class Reply(msgspec.Struct):
    """A receiver's answer. `read_reply` gets one with its whole `body`, decompressed."""

    status: int
    headers: Mapping[str, str]
    body: bytes = b""
    #: What an error says after the status. It holds no secret.
    detail: str = ""
    #: For a route that keeps replies: `body` is only the start of what was sent.
    is_truncated: bool = False

    def json(self) -> Any:
        """Return the body, decoded as JSON."""
        return msgspec.json.decode(self.body)

    @property
    def is_success(self) -> bool:
        """Whether the status is 2xx."""
        return 200 <= self.status < 300

    @property
    def confirms_all(self) -> bool:
        """Whether the status is 2xx, and not 207 Multi-Status."""
        return 200 <= self.status < 300 and self.status != MULTI_STATUS

    @property
    def retry_after(self) -> float:
        """The seconds that the server asks to wait. It is 0 or less if it asks for no wait."""
        text = self.headers.get("Retry-After", "").strip()
        if _SECONDS.fullmatch(text):
            return float(text)
        if (moment := _read_date(text)) is None:
            return 0
        # By the server's own clock if it tells the time, since ours may differ.
        now = _read_date(self.headers.get("Date", "")) or datetime.now(UTC)
        return (moment - now).total_seconds()

    def __str__(self) -> str:
        return name_of_status(self.status) + self.detail

    def __repr__(self) -> str:
        return f"<Reply {name_of_status(self.status)}>"


class UnreadableBody(Exception):
    """Its text says why, and quotes nothing of the body."""


def name_of_status(status: int) -> str:
    """The standard phrase, since the server's own may quote the request."""
    return f"{status} {responses.get(status, '')}".strip()


async def read_whole(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    body = bytearray()
    while chunk := await response.content.readany():
        body += chunk
        if len(body) > max_bytes:
            raise UnreadableBody(f"it has over {max_bytes:,} bytes; raise max_reply_bytes")
    try:
        return decompress(
            bytes(body), response.headers.get("Content-Encoding", "identity"), max_bytes
        )
    except Exception:  # Each library has several errors of its own.
        raise UnreadableBody(
            f"it is not gzip or zstd that unpacks to max_reply_bytes={max_bytes:,} or less"
        ) from None


async def read_start(response: aiohttp.ClientResponse, max_bytes: int) -> tuple[bytes, bool]:
    """Return the body, decompressed, and whether some of it is missing.

    The request has been carried out, so a body that is long, slow or cut short must not fail it.
    That is why it takes only half of the time that the caller has left.
    """
    body, is_whole = bytearray(), False
    seconds = (anyio.current_effective_deadline() - anyio.current_time()) / 2
    with suppress(Exception), anyio.move_on_after(seconds):
        while len(body) <= max_bytes and (chunk := await response.content.readany()):
            body += chunk
        is_whole = len(body) <= max_bytes
    encoding = response.headers.get("Content-Encoding", "identity")
    try:
        return decompress(bytes(body[:max_bytes]), encoding, max_bytes), not is_whole
    except Exception:  # Each library has several errors of its own.
        return b"", True


async def skim(response: aiohttp.ClientResponse) -> bytes:
    """Read what comes quickly, so that the connection can serve again.

    The status is the answer, so a body that is long, slow or cut short changes nothing.
    """
    body = bytearray()
    with suppress(Exception), anyio.move_on_after(MOST_SKIMMING_SECONDS):
        while len(body) < MOST_SKIMMED_BYTES and (chunk := await response.content.readany()):
            body += chunk
    # A secret that was cut in two could not be masked, so the unfinished word is left out.
    return bytes(body if response.content.at_eof() else body.rpartition(b" ")[0])


def _read_date(text: str) -> datetime | None:
    try:
        moment = parsedate_to_datetime(text)
    except (OverflowError, ValueError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
