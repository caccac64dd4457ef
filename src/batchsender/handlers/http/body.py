"""Turns messages into the body of a request. Each payload becomes exactly one JSON value."""

from base64 import b64encode
from collections.abc import Callable
from typing import Literal

import msgspec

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
from ...toolkit import BINARY, DEFAULT_CODEC, JSON, decompress, kind_of
from ..headers import must_keep_headers, refuse_delivery_options

BodyFormat = Literal["json", "jsonl"]
Compression = Literal["gzip", "zstd"]
ActionLine = Callable[[Message], object]

_CONTENT_TYPES = {"json": "application/json", "jsonl": "application/x-ndjson"}
_COMPRESSORS = {"gzip": GzipCodec, "zstd": ZstdCodec}
_COMPRESSION_LEVEL = 3  # low, because it runs on the loop
# Legal in a JSON string, yet many readers end a line at them.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}

_skim_json = msgspec.json.Decoder(msgspec.Raw).decode


class _Envelope(msgspec.Struct, omit_defaults=True, gc=False):
    """What `envelope=True` sends for a message. It has `payload`, or else the last three fields."""

    id: str
    channel: str
    key: str | None
    headers: msgspec.Raw
    #: Only a dead letter has one, so any other message is the same on each attempt.
    last_error: str | None = None
    payload: msgspec.Raw | None = None
    payload_base64: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None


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
            value = _wrap(message, value)
        elif value is None:
            raise EncodeError(
                "the payload is neither UTF-8 text nor one JSON value; "
                "pass envelope=True to the HttpHandler, which then sends it in base64"
            )
        if self._is_lines:
            value = _on_one_line(value)
            if self._action_line:
                value = b"%b\n%b" % (_line_before(message, self._action_line), value)
        return value

    def _as_json(self, data: bytes, data_format: Format) -> bytes | None:
        if data_format is JSON:
            return data if _is_json(data) else None
        if data_format.content_encoding:
            plain = _decompress(data, data_format.content_encoding, self._max_message_bytes)
            if plain is None:
                return None
            data = plain
        kind = (
            "bytes"
            if data_format.content_type == BINARY.content_type
            else kind_of(data_format.content_type)
        )
        if kind in ("json", "bytes") and _is_json(data):
            return data
        # An envelope has base64 for bytes, which tells its reader that they were bytes.
        is_text = kind == "text" or (kind == "bytes" and not self._envelope)
        return msgspec.json.encode(data.decode()) if is_text and _is_utf8(data) else None


def _is_json(data: bytes) -> bool:
    """Even a codec's JSON is checked, since `msgspec.Raw` lets any bytes into it."""
    try:
        _skim_json(data)
    except (msgspec.DecodeError, RecursionError):
        return False
    return data.isascii() or _is_utf8(data)


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _decompress(data: bytes, encodings: str, max_bytes: int) -> bytes | None:
    """None if that cannot be done here, or the data is damaged."""
    try:
        return decompress(data, encodings, max_bytes)
    except MessageTooLarge:
        raise MessageTooLarge(
            f"the payload has over {max_bytes:,} bytes once decompressed; "
            "split it, or raise the HttpHandler's max_message_bytes"
        ) from None
    except Exception:  # each library has several errors of its own
        return None


def _wrap(message: Message, value: bytes | None) -> bytes:
    try:
        headers, _ = DEFAULT_CODEC.encode(dict(message.headers or {}), None)
        envelope = _Envelope(message.id, message.channel, message.key, msgspec.Raw(headers))
        if message.is_dead_letter:
            envelope.last_error = message.last_error
        if value is not None:
            envelope.payload = msgspec.Raw(value)
        else:
            data_format = message.format or BINARY
            envelope.payload_base64 = b64encode(message.payload).decode()
            envelope.content_type = data_format.content_type
            envelope.content_encoding = data_format.content_encoding
        if _is_json(headers):
            return msgspec.json.encode(envelope)
    except Exception:
        pass  # an encoder's own words may quote the value
    raise EncodeError(
        "the key, the channel or a header has no JSON form; "
        "use JSON data, and text with no lone surrogate"
    )


def _line_before(message: Message, action_line: ActionLine) -> bytes:
    try:
        line, _ = DEFAULT_CODEC.encode(action_line(message), None)
    except Exception as error:  # Its text may quote the payload.
        raise EncodeError(f"action_line raised {type(error).__name__} for this message") from None
    if not _is_json(line):
        raise EncodeError("action_line returned no JSON value; return a dict")
    return _on_one_line(line)


def _on_one_line(value: bytes) -> bytes:
    value = value.replace(b"\n", b"").replace(b"\r", b"")  # in JSON these can only be spacing
    if not value.isascii():
        for character, escape in _LINE_BREAKS.items():
            value = value.replace(character, escape)
    return value
