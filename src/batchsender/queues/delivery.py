"""A message's delay, priority and time to live, which reach a queue in its headers."""

import math
import time
from collections.abc import Mapping
from datetime import timedelta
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


def delivery(
    *,
    delay: Seconds | None = None,
    priority: int | None = None,
    ttl: Seconds | None = None,
    headers: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Headers for `enqueue` that ask a queue for these. The times run from the `enqueue`."""
    asked = {DELAY: _as_number(delay), PRIORITY: priority, TTL: _as_number(ttl)}
    result = {**(headers or {}), **{n: value for n, value in asked.items() if value is not None}}
    _check(result)
    return result


def _as_number(seconds: Seconds | None) -> float | None:
    return seconds.total_seconds() if isinstance(seconds, timedelta) else seconds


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
                f"{short_name}={value!r} is not valid; use seconds, up to 10 years"
            )
    if headers.get(TTL, math.inf) <= headers.get(DELAY, 0):
        raise InvalidMessage("it would expire before it is due; use a ttl longer than the delay")


def fix_the_times(message: Message) -> None:
    """At `enqueue`, so that time in a buffer or a spool counts."""
    if message.headers and not DELIVERY_HEADERS.isdisjoint(message.headers):
        _check(message.headers)
        headers = message.headers = dict(message.headers)
        for span, moment in (DELAY, DUE_AT), (TTL, EXPIRES_AT):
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
