"""What a message becomes in Kafka: its topic, its key and its headers."""

import re
from functools import lru_cache
from typing import Any

from ... import EncodeError, Format, InvalidMessage, Message, MessageTooLarge
from ...toolkit import BINARY, DEFAULT_CODEC, DELIVERY_HEADERS, is_unicode
from ..headers import AMQP_PREFIX, dead_letter_notes, refuse_delivery_options
from .config import ALLOWANCE_BYTES

Headers = list[tuple[str, str | bytes | None]]

TOPIC_RULE = "a topic's name has 1 to 249 ASCII letters, digits, dots, hyphens and underscores"
_TOPIC = re.compile(r"[a-zA-Z0-9._-]{1,249}")
#: The most that the two lengths of one header take in a record.
_HEADER_FRAMING_BYTES = 10
#: A dead letter's notes may use the allowance, but for this much.
_RECORD_FRAMING_BYTES = 1024


def is_topic(name: object) -> bool:
    return isinstance(name, str) and name not in (".", "..") and bool(_TOPIC.fullmatch(name))


def check_record(message: Message, max_bytes: int) -> None:
    """Raises InvalidMessage unless Kafka could store its key and headers beside its payload."""
    key = message.key or ""
    is_dead_letter = message.is_dead_letter
    size = len(message.payload) + len(key if key.isascii() else encode_text(key))
    if not (key.isascii() or is_unicode(key) or is_dead_letter):
        raise InvalidMessage("the key has a lone surrogate, which UTF-8 cannot hold; remove it")
    if message.headers or is_dead_letter:
        refuse_delivery_options(message, "Kafka")
        for name, value in own_headers(message):
            size += len(name.encode()) + len(value or b"") + _HEADER_FRAMING_BYTES
    if is_dead_letter:
        max_bytes += ALLOWANCE_BYTES - _RECORD_FRAMING_BYTES
    if size > max_bytes:
        raise MessageTooLarge(
            f"the message has {size:,} bytes with its key and headers, and the handler takes at "
            f"most {max_bytes:,}; make it smaller, or raise max_message_bytes and the topic's limit"
        )


def encode_text(text: str) -> bytes:
    """Only a dead letter can have a lone surrogate here. It is escaped, to keep the letter."""
    return text.encode(errors="backslashreplace")


@lru_cache(maxsize=64)
def format_headers(body_format: Format | None) -> Headers:
    """Plain bytes need none. The list is shared, so do not change it."""
    if body_format is None or body_format == BINARY:
        return []
    headers: Headers = [("content-type", body_format.content_type.encode())]
    if body_format.content_encoding:
        headers.append(("content-encoding", body_format.content_encoding.encode()))
    return headers


def all_headers(message: Message) -> Headers:
    """A header of the message's own replaces one of the same name that its format would add."""
    return list(dict([*format_headers(message.format), *own_headers(message)]).items())


def own_headers(message: Message) -> Headers:
    """The caller's headers and a dead letter's notes, with each value as bytes or None."""
    headers = message.headers or {}
    if message.is_dead_letter:
        headers = {**headers, **dead_letter_notes(message)}
    encoded: Headers = []
    for name, value in headers.items():
        if name in DELIVERY_HEADERS or name.startswith(AMQP_PREFIX):
            continue
        try:
            encoded.append(_encode_header(name, value))
        except EncodeError:
            # A dead letter has nowhere else to go, so it loses only that header.
            if not message.is_dead_letter:
                raise
    return encoded


def _encode_header(name: str, value: Any) -> tuple[str, bytes | None]:
    if "\0" in name or not is_unicode(name):
        raise EncodeError(f"the header name {name!r} has a NUL or a lone surrogate; remove it")
    try:
        return name, None if value is None else DEFAULT_CODEC.encode(value, None)[0]
    except (TypeError, ValueError, OverflowError):
        raise EncodeError(
            f"Kafka cannot carry this {type(value).__name__} in the header {name!r}; "
            "use valid text, bytes, None or a value that has a JSON form"
        ) from None
