"""How to reach IronMQ, and how to read its replies."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar
from urllib.parse import unquote

import aiohttp
import msgspec

from batchsender import ConfigurationError, DestinationError
from batchsender.queues.toolkit import MissingQueue

T = TypeVar("T")

MOST_CONNECTIONS = 16
REQUEST_SECONDS = 30

_URL = re.compile(
    r"(?i:ironmq)://(?P<project>[\w-]+)(:(?P<token>[^@/]+))?"
    r"@(?P<host>([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?)/?(\?protocol=(?P<protocol>https?))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Project:
    url: str
    token: str = field(repr=False)

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Its errors never quote the URL, which may hold the token."""
        if not (parts := _URL.fullmatch(url)):
            raise ConfigurationError(
                "an IronMQ URL is ironmq://PROJECT_ID:TOKEN@HOST, with at most ?protocol=http"
            )
        token = unquote(parts["token"] or "") or os.environ.get("IRON_TOKEN", "")
        if not re.fullmatch(r"[!-~]+", token):
            raise ConfigurationError(
                "IronMQ needs a token, in ASCII with no spaces; put it in the URL or in IRON_TOKEN"
            )
        protocol = parts["protocol"] or "https"
        return cls(f"{protocol}://{parts['host']}/3/projects/{parts['project']}", token)


# What the driver reads of the replies. A reply without these fields is an error, so that a proxy's
# page cannot pass for a success.


class Done(msgspec.Struct):
    msg: str


class Posted(msgspec.Struct):
    ids: list[str | int]


class Touched(msgspec.Struct):
    reservation_id: str


class Message(msgspec.Struct):
    id: str | int
    body: str
    reserved_count: int = 0
    reservation_id: str = ""


class Messages(msgspec.Struct):
    messages: list[Message]


class Queue(msgspec.Struct):
    name: str
    size: int = 0
    message_expiration: int = 0


class OneQueue(msgspec.Struct):
    queue: Queue


class Queues(msgspec.Struct):
    queues: list[Queue]


class Refused(DestinationError):
    """An error reply. IronMQ's own words are kept out of the text, as they may quote a payload."""

    def __init__(self, status: int, words: str) -> None:
        advice = "; check the host, project id and token" if status in (401, 403, 404) else ""
        super().__init__(f"IronMQ answered with status {status}{advice}")
        self.status = status
        #: For a request about a reserved message: it has passed to another, or it is gone.
        self.is_lease_over = (status == 403 and "reserv" in words) or (
            status == 404 and words != ""
        )


class Api:
    """Owns the connections of one event loop. It never retries: the sender and the worker do."""

    def __init__(self, project: Project) -> None:
        self._url = project.url
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"OAuth {project.token}", "Content-Type": "application/json"},
            connector=aiohttp.TCPConnector(limit=MOST_CONNECTIONS),
            timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS),
        )

    async def request(
        self, method: str, path: str, reply_type: type[T], body: object = None, **query: Any
    ) -> T:
        data = None if body is None else msgspec.json.encode(body)
        try:
            async with self._session.request(
                method, self._url + path, params=query, data=data, allow_redirects=False
            ) as response:
                reply = await response.read()
            if response.status >= 300:
                raise _error_for(response.status, reply)
            return msgspec.json.decode(reply, type=reply_type)
        except (aiohttp.ClientResponseError, msgspec.DecodeError):
            raise DestinationError("the reply is not IronMQ's; check the host") from None

    async def aclose(self) -> None:
        await self._session.close()


def _error_for(status: int, reply: bytes) -> DestinationError:
    try:
        words = msgspec.json.decode(reply, type=Done).msg.lower()
    except msgspec.DecodeError:
        words = ""
    if status == 404 and "queue not found" in words:
        return MissingQueue("the queue does not exist")
    return Refused(status, words)
