"""How a message becomes a log event, and which time it gets."""

import time
from datetime import datetime
from typing import Annotated

import msgspec

from ... import EncodeError, InvalidMessage, Message
from ...toolkit import MIB, event_time
from ..aws.records import envelope_of, plain_payload
from ..headers import TIME
from ..json_values import is_utf8
from .client import Event

MAX_REQUEST_BYTES = MIB
#: CloudWatch Logs counts this many bytes for each event, beside its text.
EVENT_OVERHEAD = 26
MAX_TEXT_BYTES = MAX_REQUEST_BYTES - EVENT_OVERHEAD

_YEAR_10000 = 253_402_300_800


class _LogRecord(msgspec.Struct, gc=False):
    """The fields that mark a payload as a `LogHandler`'s. Another `time` could mean anything."""

    time: Annotated[datetime, msgspec.Meta(tz=True)]
    level: str
    logger: str


_decode_log_record = msgspec.json.Decoder(_LogRecord).decode


def check_and_fix_the_time(message: Message) -> None:
    """Put the event's time in a header, so that a buffer, a retry or a spool does not change it."""
    headers = message.headers
    if message.is_dead_letter or (headers and TIME in headers):
        event_of(message)
    else:
        seconds = _time_of(_text_of(message))
        message.headers = {**headers, TIME: seconds} if headers else {TIME: seconds}


def event_of(message: Message) -> Event:
    """Raises InvalidMessage for one that CloudWatch Logs would refuse."""
    if message.is_dead_letter:
        # Its own time may be the very reason that it was given up.
        text = envelope_of(message, MAX_TEXT_BYTES) or _text_of(message)
        return Event(int(time.time() * 1000), text)
    text = _text_of(message)
    seconds = message.headers.get(TIME) if message.headers else None
    if seconds is None:
        seconds = _time_of(text)
    elif type(seconds) not in (float, int) or not 0 <= seconds < _YEAR_10000:
        raise InvalidMessage(f"the header {TIME} is not valid; use seconds, as time.time() gives")
    return Event(round(seconds * 1000), text)


def _text_of(message: Message) -> bytes:
    text = plain_payload(message, MAX_TEXT_BYTES)
    if not text or not (text.isascii() or is_utf8(text)):
        raise EncodeError(
            "a log event is UTF-8 text that is not empty, and this payload is not; put it in a dict"
        )
    return text


def _time_of(text: bytes) -> float:
    """A record that comes by way of a queue or a file has its time in its payload alone."""
    if text.startswith(b'{"time":'):
        try:
            return max(0, _decode_log_record(text).time.timestamp())
        except (msgspec.DecodeError, RecursionError):
            pass
    return event_time()
