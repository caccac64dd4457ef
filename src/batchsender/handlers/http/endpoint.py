"""The HTTP handler as a route uses it: any number of URLs, and by default one message a request."""

import json
from collections.abc import Iterable
from string import punctuation
from typing import Any
from urllib.parse import quote

import msgspec
from yarl import URL

from ... import ConfigurationError, EncodeError, Message
from ...toolkit import BINARY
from ..headers import refuse_delivery_options
from .address import PLACEHOLDER
from .body import Body
from .handler import HttpHandler
from .reply import MULTI_STATUS, Reply

# Servers refuse longer headers, with a status that would pass for an outage.
MOST_HEADER_BYTES = 4096
WRONG_CONTENT_TYPE = 415
WRONG_URL = {404, 405, 410, 414}
SUCCESSES = frozenset(range(200, 300)) - {MULTI_STATUS}

_PLAIN = punctuation.replace("%", "")


class BareBody(Body):
    """The payload as it is. All else goes under names of ours, so no message can set `Host`."""

    keeps_content_type = True

    def value_of(self, message: Message) -> bytes:
        refuse_delivery_options(message, "an HTTP endpoint")
        self.headers_for([message])
        return bytes(message.payload)

    def join(self, values: list[bytes]) -> bytes:
        [value] = values
        return self._compressed(value)

    def headers_for(self, messages: list[Message]) -> dict[str, str]:
        [message] = messages
        headers = {"Idempotency-Key": quote(message.id, _PLAIN)}
        if self.keeps_content_type:
            headers["Content-Type"] = (message.format or BINARY).content_type
        if message.key is not None:
            headers["Message-Key"] = quote(message.key, _PLAIN)
        if message.headers:
            headers["Message-Headers"] = _as_ascii_json(message.headers)
            for name in {"traceparent", "tracestate"} & message.headers.keys():
                headers[name] = str(message.headers[name])
        text = "".join(headers.values())
        if not (text.isascii() and text.isprintable()):
            raise EncodeError("its content type or trace context is not printable ASCII")
        if len(text) > MOST_HEADER_BYTES:
            raise EncodeError(
                f"its id, key and headers have {len(text):,} bytes, and a request takes "
                f"{MOST_HEADER_BYTES:,}; put them in the payload"
            )
        return headers


class Endpoint(HttpHandler):
    """In the place of a channel, `send_batch` takes what `url_for` returned."""

    def __init__(self, url_pieces: list[str], /, format: Any = "single", **options: Any) -> None:
        if format not in ("single", "json", "jsonl"):
            raise ConfigurationError(f"{format=} is not valid; use 'single', 'json' or 'jsonl'")
        if format == "single":
            if options.keys() & {"envelope", "max_batch_messages"}:
                raise ConfigurationError(
                    "envelope and max_batch_messages are for batches; set format to 'json' as well"
                )
            self._body_type, format, options["max_batch_messages"] = BareBody, "json", 1
        super().__init__(PLACEHOLDER.join(url_pieces), format=format, **options)
        blamed = set(WRONG_URL if len(url_pieces) > 1 else ())  # since the message chose it
        if isinstance(self._body, BareBody):
            own_names = map(str.title, options.get("headers") or ())
            self._body.keeps_content_type = "Content-Type" not in own_names
            blamed.add(WRONG_CONTENT_TYPE)
        self._poster.message_faults |= blamed

    def url_for(self, values: list[str]) -> str:
        """`values` go between the URL's pieces."""
        return self._address.filled_with(values)

    def check(self, message: Message) -> None:
        self._body.value_of(message)

    async def send_batch(self, messages: list[Message], channel: str) -> list[Message]:
        return await self._poster.post(URL(channel, encoded=True), messages)


class AskingEndpoint(Endpoint):
    """For a route that wants each reply: of a success, or with one of `statuses`."""

    def __init__(self, url_pieces: list[str], statuses: Iterable[int], /, **options: Any) -> None:
        if options.get("format", "single") != "single" or "read_reply" in options:
            raise ConfigurationError(
                "a reply goes to a job with the one message that caused it; "
                "leave format and read_reply out of the options"
            )
        super().__init__(url_pieces, **options)
        self._answers = SUCCESSES.union(statuses)
        self._client.keep_bodies(self._answers, options["max_reply_bytes"])

    async def ask(self, message: Message, url: str) -> Reply | None:
        """None if it has marked the message. `url` is what `url_for` returned."""
        return await self._poster.ask(URL(url, encoded=True), message, self._answers)


def _as_ascii_json(headers: object) -> str:
    try:
        return json.dumps(msgspec.json.decode(msgspec.json.encode(headers)), separators=(",", ":"))
    except Exception:  # an encoder's own words may quote the value
        raise EncodeError("a header has no JSON form; use JSON data") from None
