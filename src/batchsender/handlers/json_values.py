"""A message as one JSON value: its payload alone, or an envelope that holds all of it."""

from base64 import b64encode

import msgspec

from .. import EncodeError, Format, Message, MessageTooLarge
from ..toolkit import BINARY, DEFAULT_CODEC, JSON, decompress, kind_of

# Legal in a JSON string, yet many readers end a line at them.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}

_skim_json = msgspec.json.Decoder(msgspec.Raw).decode


class _Envelope(msgspec.Struct, omit_defaults=True, gc=False):
    """A whole message. It has `payload`, or else the last three fields."""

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


def as_json(
    data: bytes, data_format: Format, max_bytes: int, *, for_envelope: bool
) -> bytes | None:
    """Return None if the payload is neither JSON nor text.

    Raises:
        MessageTooLarge: It has over `max_bytes` once it is decompressed.
    """
    if data_format is JSON:
        return data if is_json(data) else None
    if data_format.content_encoding:
        plain = decompressed(data, data_format.content_encoding, max_bytes)
        if plain is None:
            return None
        data = plain
    is_bytes = data_format.content_type == BINARY.content_type
    kind = "bytes" if is_bytes else kind_of(data_format.content_type)
    if kind in ("json", "bytes") and is_json(data):
        return data
    # An envelope has base64 for bytes, which tells its reader that they were bytes.
    is_text = kind == "text" or (is_bytes and not for_envelope)
    return msgspec.json.encode(data.decode()) if is_text and is_utf8(data) else None


def decompressed(data: bytes, encodings: str, max_bytes: int) -> bytes | None:
    """None if that cannot be done here, or the data is damaged."""
    try:
        return decompress(data, encodings, max_bytes)
    except MessageTooLarge:
        raise
    except Exception:  # Each library has several errors of its own.
        return None


def in_an_envelope(message: Message, value: bytes | None) -> bytes:
    """`value` is what `as_json` made of the payload."""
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
        if is_json(headers):
            return msgspec.json.encode(envelope)
    except Exception:
        pass  # an encoder's own words may quote the value
    raise EncodeError(
        "the key, the channel or a header has no JSON form; "
        "use JSON data, and text with no lone surrogate"
    )


def on_one_line(value: bytes) -> bytes:
    value = value.replace(b"\n", b"").replace(b"\r", b"")  # in JSON these can only be spacing
    if not value.isascii():
        for character, escape in _LINE_BREAKS.items():
            value = value.replace(character, escape)
    return value


def is_json(data: bytes) -> bool:
    """Even a codec's JSON is checked, since `msgspec.Raw` lets any bytes into it."""
    try:
        _skim_json(data)
    except (msgspec.DecodeError, RecursionError):
        return False
    return data.isascii() or is_utf8(data)


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
