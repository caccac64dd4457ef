"""A message's delay, priority and time to live, which reach a queue in its headers."""

import math
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from .._core.delivery_headers import DELAY, DELIVERY_HEADERS, DUE_AT, EXPIRES_AT, PRIORITY, TTL
from .._core.errors import InvalidMessage
from .._core.message import Message
from .envelope import HIGHEST_PRIORITY as HIGHEST_PRIORITY
from .envelope import Envelope

#: Marks a dead letter whose body a user's codec has made for its destination already.
ENCODED = "batchsender-encoded"

LONGEST_SECONDS = 10 * 365 * 86400

Seconds = float | timedelta
#: A span of time, or the moment at which it ends.
When = Seconds | datetime

#: For each option that takes a `When`, the header for a span and the header for a moment.
_TIME_HEADERS = {"delay": (DELAY, DUE_AT), "ttl": (TTL, EXPIRES_AT)}
_EXPIRES_FIRST = "it would expire before it is due; use a ttl longer than the delay"


def delivery(
    *,
    delay: When | None = None,
    priority: int | None = None,
    ttl: When | None = None,
    headers: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return headers for `enqueue` that give a message in a queue a delay, priority or expiry.

    `delay` and `ttl` take seconds or a timedelta, counted from the `enqueue`, or a datetime. A
    datetime needs a time zone, and may be in the past.

    Args:
        delay: When the message becomes due.
        priority: From -100 to 100. Higher goes first.
        ttl: When the message expires. An expired message is set aside, and not handled.
        headers: Your own headers, to include in the result.

    Raises:
        InvalidMessage: A value is out of range, or the message would expire before it is due.
    """
    result = dict(headers or {})
    if priority is not None:
        result[PRIORITY] = priority
    for option, when in ("delay", delay), ("ttl", ttl):
        if when is not None:
            set_time(result, option, when)
    _check(result)
    if DUE_AT in result:
        expires_at = time.time() + result[TTL] if TTL in result else result.get(EXPIRES_AT)
        if expires_at is not None and expires_at <= result[DUE_AT]:
            raise InvalidMessage(_EXPIRES_FIRST)
    return result


def set_time(headers: dict[str, Any], option: str, when: When | None) -> None:
    """Replace what the headers say of "delay" or "ttl". With None, they say nothing of it."""
    span, moment = _TIME_HEADERS[option]
    headers.pop(span, None)
    headers.pop(moment, None)
    if isinstance(when, datetime):
        headers[moment] = _unix_time(option, when)
    elif when is not None:
        headers[span] = when.total_seconds() if isinstance(when, timedelta) else when


def seconds_until(option: str, when: When) -> float:
    if isinstance(when, datetime):
        return max(_unix_time(option, when) - time.time(), 0)
    return when.total_seconds() if isinstance(when, timedelta) else when


def _unix_time(option: str, moment: datetime) -> float:
    if moment.utcoffset() is None:
        raise InvalidMessage(
            f"{option}={moment} has no time zone; give it one, as in datetime.now(UTC), "
            "or call its astimezone() if it is local time"
        )
    if moment.timestamp() > time.time() + LONGEST_SECONDS:
        raise InvalidMessage(f"{option}={moment} is not valid; use a time up to 10 years ahead")
    return max(moment.timestamp(), 1.0)  # A stored time of 0 would be read as no time at all.


def _check(headers: Mapping[str, Any]) -> None:
    priority = headers.get(PRIORITY, 0)
    if type(priority) is not int or abs(priority) > HIGHEST_PRIORITY:
        raise InvalidMessage(f"priority={priority!r} is not valid; use an int from -100 to 100")
    for name in (DELAY, TTL, DUE_AT, EXPIRES_AT):
        value = headers.get(name, 0)
        most = LONGEST_SECONDS + (0 if name in (DELAY, TTL) else time.time())
        if type(value) not in (int, float) or not 0 <= value <= most:
            short_name = name.removeprefix("batchsender-")
            raise InvalidMessage(
                f"{short_name}={value!r} is not valid; "
                "use seconds, a timedelta or a datetime, up to 10 years ahead"
            )
    if headers.get(TTL, math.inf) <= headers.get(DELAY, 0):
        raise InvalidMessage(_EXPIRES_FIRST)


def fix_the_times(message: Message) -> None:
    """At `enqueue`, so that time in a buffer or a spool counts."""
    if message.headers and not DELIVERY_HEADERS.isdisjoint(message.headers):
        _check(message.headers)
        headers = message.headers = dict(message.headers)
        if headers.get(DUE_AT, math.inf) <= time.time():
            del headers[DUE_AT]  # Otherwise it would seem to have waited in the queue since then.
        for span, moment in _TIME_HEADERS.values():
            if span in headers:
                headers[moment] = time.time() + headers.pop(span)


def envelope_of(message: Message) -> Envelope:
    assert message.format is not None
    envelope = Envelope(id=message.id, body=message.payload, format=message.format, key=message.key)
    if headers := message.headers:
        envelope.headers = {
            n: value for n, value in headers.items() if n not in DELIVERY_HEADERS
        } or None
        envelope.priority = headers.get(PRIORITY, 0)
        envelope.due_at, envelope.expires_at = headers.get(DUE_AT), headers.get(EXPIRES_AT)
    return envelope
