"""Turns messages into the records of one request, for the services that carry text."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from ... import EncodeError, InvalidMessage, Message, MessageTooLarge
from ...toolkit import BINARY
from ..json_values import as_json, decompressed, in_an_envelope, on_one_line

Record = TypeVar("Record")


def records_of(messages: list[Message], make: Callable[[Message], Record]) -> dict[Message, Record]:
    """A message that cannot go is rejected. It was stored or wrapped, and so passed no check."""
    records = {}
    for message in messages:
        try:
            records[message] = make(message)
        except InvalidMessage as error:
            message.reject(str(error))
    return records


def postpone_overflow(records: dict[Message, Record], sizes: Iterable[int], room: int) -> None:
    """Keep the first records that fit in `room`, and have the other messages brought again.

    The sender cannot know a record's size, which also counts what the handler adds to a payload.
    """
    sizes = list(sizes)
    excess = sum(sizes) - room
    while excess > 0 and len(records) > 1:
        message, _ = records.popitem()
        message.postpone()
        excess -= sizes.pop()


def plain_payload(message: Message, max_bytes: int) -> bytes:
    """The payload, less any compression, which a reader would have no way to learn of."""
    payload: bytes = message.payload
    if message.format is None or not message.format.content_encoding:
        return payload
    try:
        plain = decompressed(payload, message.format.content_encoding, max_bytes)
    except MessageTooLarge:
        raise MessageTooLarge(
            f"the payload has over {max_bytes:,} bytes once decompressed; split it"
        ) from None
    if plain is None:
        raise EncodeError("the payload cannot be decompressed; send it without compression")
    return plain


def envelope_of(letter: Message, max_bytes: int) -> bytes | None:
    """A dead letter as one line of JSON, with its channel, key and last error, if that fits."""
    try:
        value = as_json(letter.payload, letter.format or BINARY, max_bytes, for_envelope=True)
        envelope = on_one_line(in_an_envelope(letter, value))
    except InvalidMessage:
        return None
    return envelope if len(envelope) <= max_bytes else None
