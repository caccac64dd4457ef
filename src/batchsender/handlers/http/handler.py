"""The handler's options, and the checks that it makes in `enqueue`."""

from collections.abc import Mapping
from math import inf
from ssl import SSLContext

from ... import Codec, ConfigurationError, Message, MessageHandler
from ...toolkit import DEFAULT_CODEC, MIB, NO_LIMIT
from .address import PLACEHOLDER, HttpAddress, checked_headers
from .body import Body, BodyFormat, Compression
from .client import HttpClient
from .poster import Poster


class HttpHandler(MessageHandler):
    """POSTs each batch as one JSON array or as JSON Lines, and counts any 2xx but 207 as sent.

    `{channel}` in the URL stands for the channel's name. `headers` go with every request.
    `envelope=True` wraps each payload in an object that has its id, channel, key and headers.
    """

    _body_type = Body

    def __init__(
        self,
        url: str,
        *,
        format: BodyFormat = "json",
        envelope: bool = False,
        headers: Mapping[str, str] | None = None,
        compression: Compression | None = None,
        codec: Codec = DEFAULT_CODEC,
        max_batch_messages: int = NO_LIMIT,
        max_batch_bytes: int = MIB,
        max_message_bytes: int = 16 * MIB,
        max_retry_after: float = 600,
        ssl_context: SSLContext | None = None,
    ) -> None:
        self._address = HttpAddress(url)
        if not isinstance(ssl_context, SSLContext | None):
            raise ConfigurationError("ssl_context must be an ssl.SSLContext")
        if ssl_context is not None and not self._address.origin.startswith("https:"):
            raise ConfigurationError("ssl_context has no effect on an http:// URL; use https://")
        if not (isinstance(max_retry_after, int | float) and 0 <= max_retry_after < inf):
            raise ConfigurationError(f"{max_retry_after=} is not valid; use 0 or more seconds")
        self.codec = codec or DEFAULT_CODEC
        self.max_batch_messages = max_batch_messages
        self.max_batch_bytes = max_batch_bytes
        self.max_message_bytes = max_message_bytes
        self._body = self._body_type(
            format,
            envelope=envelope,
            accepts_headers=envelope or self.codec.carries_headers,
            compression=compression,
            max_bytes=max_batch_bytes,
            max_message_bytes=max_message_bytes,
        )
        own_headers = checked_headers(headers or {}, self._address.authorization)
        client = HttpClient(self._body.headers | own_headers, ssl_context)
        self._poster = Poster(client, self._body, max_retry_after, PLACEHOLDER not in url)

    def check(self, message: Message) -> None:
        self._address.check(message.channel)
        self._body.value_of(message)

    async def aclose(self) -> None:
        await self._poster.aclose()

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        return await self._poster.post(self._address.url_for(channel), messages)

    def __repr__(self) -> str:
        return f"<HttpHandler for {self._address.origin}>"
