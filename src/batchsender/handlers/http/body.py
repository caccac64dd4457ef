"""Turns messages into the body of a request. Each payload becomes exactly one JSON value."""

from collections.abc import Callable
from typing import Literal

from ... import (
    Codec,
    ConfigurationError,
    EncodeError,
    Format,
    GzipCodec,
    InvalidMessage,
    Message,
    MessageTooLarge,
    ZstdCodec,
)
from ...toolkit import BINARY, DEFAULT_CODEC
from ..headers import must_keep_headers, refuse_delivery_options
from ..json_values import as_json, in_an_envelope, is_json, on_one_line

BodyFormat = Literal["json", "jsonl"]
Compression = Literal["gzip", "zstd"]
ActionLine = Callable[[Message], object]

_CONTENT_TYPES = {"json": "application/json", "jsonl": "application/x-ndjson"}
_COMPRESSORS = {"gzip": GzipCodec, "zstd": ZstdCodec}
_COMPRESSION_LEVEL = 3  # low, because it runs on the loop


class Body:
    """Builds the bodies of one handler, as a JSON array or JSON Lines. Any thread may use it."""

    def __init__(
        self,
        body_format: BodyFormat,
        *,
        envelope: bool,
        action_line: ActionLine | None,
        accepts_headers: bool,
        compression: Compression | None,
        max_bytes: int,
        max_message_bytes: int,
    ) -> None:
        if body_format not in ("json", "jsonl"):
            raise ConfigurationError(f"format={body_format!r} is not valid; use 'json' or 'jsonl'")
        if compression not in (None, "gzip", "zstd"):
            raise ConfigurationError(f"{compression=} is not valid; use 'gzip', 'zstd' or None")
        if action_line is not None and body_format != "jsonl":
            raise ConfigurationError("action_line is for JSON Lines; pass format='jsonl' as well")
        self._action_line = action_line
        self._is_lines = body_format == "jsonl"
        self._envelope = envelope
        self._accepts_headers = accepts_headers
        self._max_bytes = max_bytes
        self._max_message_bytes = max_message_bytes
        self.headers = {"Content-Type": _CONTENT_TYPES[body_format]}
        self._compressor: Codec | None = None
        if compression:
            self._compressor = _COMPRESSORS[compression](level=_COMPRESSION_LEVEL)
            self.headers["Content-Encoding"] = compression

    def values_that_fit(self, messages: list[Message]) -> dict[Message, bytes]:
        """For the first messages, up to the limit of a body. One that cannot go is rejected."""
        values: dict[Message, bytes] = {}
        room = self._max_bytes - 1
        for message in messages:
            try:
                value = self.value_of(message)
            except InvalidMessage as error:  # it was stored or queued, and passed no check of ours
                message.reject(str(error))
                continue
            room -= len(value) + 1
            if room < 0 and values:
                break
            values[message] = value
        return values

    def join(self, values: list[bytes]) -> bytes:
        body = b"%b\n" % b"\n".join(values) if self._is_lines else b"[%b]" % b",".join(values)
        return self._compressed(body)

    def _compressed(self, body: bytes) -> bytes:
        return self._compressor.encode(body, None)[0] if self._compressor else body

    def headers_for(self, messages: list[Message]) -> dict[str, str] | None:
        """Those of one request alone."""
        return None

    def value_of(self, message: Message) -> bytes:
        """Raises InvalidMessage rather than leave out its headers or any of its payload."""
        if message.headers:
            refuse_delivery_options(message, "an HTTP endpoint")
            if not self._accepts_headers and must_keep_headers(message):
                raise EncodeError(
                    "a request has no place for each message's headers; put them in the payload, "
                    "or pass envelope=True to the HttpHandler"
                )
        value = self._as_json(message.payload, message.format or BINARY)
        if self._envelope:
            value = in_an_envelope(message, value)
        elif value is None:
            raise EncodeError(
                "the payload is neither UTF-8 text nor one JSON value; "
                "pass envelope=True to the HttpHandler, which then sends it in base64"
            )
        if self._is_lines:
            value = on_one_line(value)
            if self._action_line:
                value = b"%b\n%b" % (_line_before(message, self._action_line), value)
        return value

    def _as_json(self, data: bytes, data_format: Format) -> bytes | None:
        try:
            return as_json(data, data_format, self._max_message_bytes, for_envelope=self._envelope)
        except MessageTooLarge:
            raise MessageTooLarge(
                f"the payload has over {self._max_message_bytes:,} bytes once decompressed; "
                "split it, or raise the HttpHandler's max_message_bytes"
            ) from None


def _line_before(message: Message, action_line: ActionLine) -> bytes:
    try:
        line, _ = DEFAULT_CODEC.encode(action_line(message), None)
    except Exception as error:  # Its text may quote the payload.
        raise EncodeError(f"action_line raised {type(error).__name__} for this message") from None
    if not is_json(line):
        raise EncodeError("action_line returned no JSON value; return a dict")
    return on_one_line(line)
