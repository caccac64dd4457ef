"""The handler's options, and the checks that it makes in `enqueue`."""

from collections.abc import Mapping
from math import inf
from ssl import SSLContext

from ... import Codec, ConfigurationError, Message, MessageHandler
from ...toolkit import DEFAULT_CODEC, MIB, NO_LIMIT
from .address import PLACEHOLDER, HttpAddress, checked_headers
from .auth import Auth, AuthenticatingClient
from .body import ActionLine, Body, BodyFormat, Compression
from .client import HttpClient
from .poster import Poster
from .proxy import ProxyOption, choose_proxy
from .results import ReadReply


class HttpHandler(MessageHandler):
    """POSTs each batch to a URL. Any 2xx status but 207 counts the batch as sent.

    Args:
        url: Where to post. `{channel}` in it stands for the channel's name.
        format: "json" for one JSON array, or "jsonl" for JSON Lines.
        envelope: Wrap each payload in an object that has its id, channel, key and headers.
        headers: HTTP headers for every request.
        auth: A function that returns more headers. They are kept until a 401, and then the function
            is called again.
        action_line: A function of a message. It returns the line that a bulk API wants before each
            document.
        read_reply: Called as `read_reply(reply, messages)` for a 2xx. It returns a result for each
            message: True if it was stored, and otherwise False or the message with a mark.
        quote_replies: Put the receiver's words in errors, although they may quote a payload.
        proxy: A proxy's URL, or False to ignore `HTTPS_PROXY` and the like.
        compression: "gzip" or "zstd", for the whole body.
        codec: Encodes each payload.
        max_batch_messages: The most messages in one request.
        max_batch_bytes: The size limit for one batch.
        max_message_bytes: `enqueue` refuses a larger payload.
        max_reply_bytes: The size limit for the body that `read_reply` gets.
        max_retry_after: The most seconds that one `Retry-After` can ask for. 0 ignores the header.
        ssl_context: For a private authority or a client certificate.
    """

    _body_type = Body

    def __init__(
        self,
        url: str,
        *,
        format: BodyFormat = "json",
        envelope: bool = False,
        headers: Mapping[str, str] | None = None,
        auth: Auth | None = None,
        action_line: ActionLine | None = None,
        read_reply: ReadReply | None = None,
        quote_replies: bool = False,
        proxy: ProxyOption = None,
        compression: Compression | None = None,
        codec: Codec = DEFAULT_CODEC,
        max_batch_messages: int = NO_LIMIT,
        max_batch_bytes: int = MIB,
        max_message_bytes: int = 16 * MIB,
        max_reply_bytes: int = 16 * MIB,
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
        if not (isinstance(max_reply_bytes, int) and max_reply_bytes > 0):
            raise ConfigurationError(f"{max_reply_bytes=} is not valid; use an int of 1 or more")
        _check_functions(auth=auth, action_line=action_line, read_reply=read_reply)
        if read_reply:  # The receiver may store an item and fail an earlier one of its key.
            self.ordering = "one_per_key"
        self.codec = codec or DEFAULT_CODEC
        self.max_batch_messages = max_batch_messages
        self.max_batch_bytes = max_batch_bytes
        self.max_message_bytes = max_message_bytes
        self._body = self._body_type(
            format,
            envelope=envelope,
            action_line=action_line,
            accepts_headers=envelope or self.codec.carries_headers,
            compression=compression,
            max_bytes=max_batch_bytes,
            max_message_bytes=max_message_bytes,
        )
        own_headers = checked_headers(headers or {}, self._address.authorization)
        client = self._client = HttpClient(
            self._body.headers | own_headers,
            ssl_context,
            choose_proxy(proxy, self._address.origin),
            max_reply_bytes=max_reply_bytes if read_reply else None,
            quotes_replies=quote_replies,
        )
        self._poster = Poster(
            AuthenticatingClient(client, auth) if auth else client,
            self._body,
            read_reply,
            max_retry_after,
            has_one_url=PLACEHOLDER not in url,
        )

    def check(self, message: Message) -> None:
        self._address.check(message.channel)
        self._body.value_of(message)

    async def aclose(self) -> None:
        await self._poster.aclose()

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        return await self._poster.post(self._address.url_for(channel), messages)

    def __repr__(self) -> str:
        return f"<HttpHandler for {self._address.origin}>"


def _check_functions(**options: object) -> None:
    for name, function in options.items():
        if not (function is None or callable(function)):
            raise ConfigurationError(f"{name} is a {type(function).__name__}; pass a function")
