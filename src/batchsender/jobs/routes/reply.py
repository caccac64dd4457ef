"""What a route's `reply_job` gets. It is stored as that job's argument, so it is bounded."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ..._core.message import printable

#: Of a reply's headers, in JSON.
MOST_HEADER_BYTES = 8192
#: A cookie is a credential, and whoever can look at the queue would see it.
_LEFT_OUT = {"set-cookie"}


class RoutedMessage(msgspec.Struct, frozen=True):
    """The message that a route posted to a service. `payload` is the bytes that were posted."""

    id: str
    channel: str
    payload: bytes
    key: str | None = None
    headers: dict[str, Any] = {}

    def json(self) -> Any:
        """Return the payload, decoded as JSON."""
        return msgspec.json.decode(self.payload)

    def __repr__(self) -> str:
        return f"<RoutedMessage {self.id!r}>"


class RouteReply(msgspec.Struct, frozen=True):
    """A service's answer to `message`, as a route's `reply_job` gets it.

    The names of its `headers` are in lower case.
    """

    status: int
    headers: dict[str, str]
    body: bytes
    message: RoutedMessage
    #: Some of the body or the headers is missing, since it was too large or did not arrive.
    is_truncated: bool = False

    def json(self) -> Any:
        """Return the body, decoded as JSON. Raises `ValueError` if it is truncated or not JSON."""
        if self.is_truncated:
            raise ValueError("the reply is truncated; raise the route's max_reply_bytes or timeout")
        return msgspec.json.decode(self.body)

    def __repr__(self) -> str:
        return f"<RouteReply {self.status} to {self.message.id!r}>"


def headers_to_keep(headers: Mapping[str, str]) -> tuple[dict[str, str], bool]:
    """Return those that fit, and whether any did not. The values of one name are joined."""
    kept: dict[str, str] = {}
    room, is_truncated = MOST_HEADER_BYTES, False
    for raw_name, raw_value in headers.items():
        name, value = printable(raw_name).lower(), printable(raw_value)
        if name in _LEFT_OUT:
            continue
        if (size := len(msgspec.json.encode([name, value]))) > room:
            is_truncated = True
            continue
        room -= size
        kept[name] = f"{kept[name]}, {value}" if name in kept else value
    return kept, is_truncated
