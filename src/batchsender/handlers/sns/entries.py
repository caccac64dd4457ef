"""How a message becomes an entry of PublishBatch: its text, attributes and FIFO fields."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from ... import EncodeError, InvalidMessage, Message, MessageTooLarge
from ...toolkit import DELIVERY_HEADERS, is_unicode
from ..aws.records import envelope_of, plain_payload
from ..headers import dead_letter_notes, is_optional
from ..json_values import is_utf8

#: SNS takes more, and then discards the message on its way to a queue with raw delivery.
MAX_ATTRIBUTES = 10
#: It marks a dead letter whose text is a JSON envelope, and not the payload itself.
ENVELOPE = "batchsender-envelope"

_NAME = re.compile(r"(?!(?i:aws|amazon)\.|\.|.*\.\.)[A-Za-z0-9_.-]{1,256}(?<!\.)")
_FIFO_ID = re.compile(r"[!-~]{1,128}")
# SQS carries only what XML allows.
_CONTROL_CODES = bytes(set(range(32)) - set(b"\t\n\r"))
_NONCHARACTERS = re.compile("\ufffe|\uffff".encode())


class Attribute(NamedTuple):
    """A header in the form of SNS."""

    data_type: str
    value: bytes


class Entry(NamedTuple):
    """One message of a request."""

    text: bytes
    attributes: dict[str, Attribute]

    @property
    def size(self) -> int:
        """As SNS counts it."""
        size = len(self.text)
        for name, attribute in self.attributes.items():
            size += len(name) + len(attribute.data_type) + len(attribute.value)
        return size


def entry_of(message: Message, max_bytes: int) -> Entry:
    """Raises InvalidMessage for one that SNS would refuse, or could not deliver."""
    if message.is_dead_letter:
        return _dead_letter_entry(message, max_bytes)
    return _entry(plain_payload(message, max_bytes), message.headers or {}, max_bytes)


def _dead_letter_entry(letter: Message, max_bytes: int) -> Entry:
    """It has nowhere else to go, so it takes the first of three forms that SNS can carry."""
    headers = {n: v for n, v in (letter.headers or {}).items() if n not in DELIVERY_HEADERS}
    with suppress(InvalidMessage):
        headers |= dead_letter_notes(letter)
        return _entry(plain_payload(letter, max_bytes), headers, max_bytes)
    if envelope := envelope_of(letter, max_bytes):
        with suppress(InvalidMessage):
            return _entry(envelope, {ENVELOPE: True}, max_bytes)
    return _entry(plain_payload(letter, max_bytes), {}, max_bytes)


def _entry(text: bytes, headers: Mapping[str, Any], max_bytes: int) -> Entry:
    if not _is_text(text):
        raise EncodeError(
            "SNS carries UTF-8 text that is not empty and has no control codes, "
            "and this payload is not that; put it in a dict"
        )
    required = {n: _attribute(n, v) for n, v in headers.items() if not is_optional(n)}
    if len(required) > MAX_ATTRIBUTES:
        raise EncodeError(
            f"the message has {len(required)} headers, and SNS does not deliver one with over "
            f"{MAX_ATTRIBUTES} to every subscriber; put some in the payload"
        )
    entry = Entry(text, required)
    if entry.size > max_bytes:
        raise MessageTooLarge(
            f"the message has {entry.size:,} bytes with its headers and the topic takes at most "
            f"{max_bytes:,}; split it, or raise the topic's limit and max_message_bytes"
        )
    for name in [name for name in headers if name not in required]:
        with suppress(EncodeError):  # Trace context and the like go only where there is room.
            larger = Entry(text, {**entry.attributes, name: _attribute(name, headers[name])})
            if len(larger.attributes) <= MAX_ATTRIBUTES and larger.size <= max_bytes:
                entry = larger
    return entry


def _attribute(name: str, value: Any) -> Attribute:
    if not _NAME.fullmatch(name):
        raise EncodeError(
            f"SNS does not allow the header name {name[:60]!r}; use up to 256 letters, digits, "
            "'_', '-' and single inner dots, and do not begin with 'AWS.' or 'Amazon.'"
        )
    if isinstance(value, bytes | bytearray) and value:
        return Attribute("Binary", bytes(value))
    if isinstance(value, str) and is_unicode(value) and _is_text(value.encode()):
        return Attribute("String", value.encode())
    if isinstance(value, bool):
        return Attribute("String", msgspec.json.encode(value))
    if _is_number(value):
        return Attribute("Number", msgspec.json.encode(value))
    if isinstance(value, list | tuple) and all(map(_is_array_item, value)):
        return Attribute("String.Array", msgspec.json.encode(list(value)))
    raise EncodeError(
        f"SNS cannot carry the value of the header {name!r}; use a finite number, a boolean, "
        "bytes or text that is not empty and has no control codes, or a flat list"
    )


def _is_number(value: Any) -> bool:
    if type(value) is int:
        return abs(value) < 10**38  # SNS keeps 38 digits.
    return type(value) is float and math.isfinite(value)


def _is_array_item(value: Any) -> bool:
    if type(value) is str:
        return is_unicode(value)
    return value is None or isinstance(value, bool) or _is_number(value)


def _is_text(data: bytes) -> bool:
    if not data or len(data.translate(None, _CONTROL_CODES)) < len(data):
        return False
    return data.isascii() or (is_utf8(data) and not _NONCHARACTERS.search(data))


def check_group(message: Message) -> None:
    if (
        message.key is not None
        and not message.is_dead_letter
        and not _FIFO_ID.fullmatch(message.key)
    ):
        raise InvalidMessage(
            "on a FIFO topic the key, or else the channel's name, is the message group; "
            "use 1 to 128 ASCII letters, digits and punctuation marks, with no space"
        )


def fifo_id(text: str) -> str:
    """A dead letter's key, or an id that another system gave, may be any text."""
    if _FIFO_ID.fullmatch(text):
        return text
    return sha256(text.encode(errors="surrogatepass")).hexdigest()
