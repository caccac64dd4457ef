"""The headers that ask for AMQP properties, and those that a dead letter is given.

A property travels as an ordinary header until it is published, so any spool or queue keeps it.
"""

import math
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from ... import InvalidMessage, Message
from ...toolkit import DELAY, DELIVERY_HEADERS, DUE_AT, EXPIRES_AT, PRIORITY, TTL
from ..headers import AMQP_PREFIX, dead_letter_notes
from .content import Fields, is_short_string, short_string

LONGEST_SECONDS = 10 * 365 * 86400  # RabbitMQ refuses a longer expiration.

_HEADER_FOR = {
    name: AMQP_PREFIX + name.replace("_", "-")
    for name in ("priority", "expiration", "correlation_id", "reply_to", "type", "message_id")
}
#: The headers that ask for something, and that no consumer sees.
OPTIONS = DELIVERY_HEADERS.union(_HEADER_FOR.values())
_DIRECT_REPLY_TO = "amq.rabbitmq.reply-to"


def properties(
    *,
    priority: int | None = None,
    expiration: float | timedelta | None = None,
    correlation_id: str | None = None,
    reply_to: str | None = None,
    type: str | None = None,
    message_id: str | None = None,
    headers: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return headers for `enqueue` that set these AMQP properties, added to your own `headers`.

    `expiration` is in seconds, and runs from the message's arrival in its RabbitMQ queue.

    Raises:
        InvalidMessage: RabbitMQ would refuse one of the values.
    """
    if isinstance(expiration, timedelta):
        expiration = expiration.total_seconds()
    values = (priority, expiration, correlation_id, reply_to, type, message_id)
    result = dict(headers or {})
    for (name, header), value in zip(_HEADER_FOR.items(), values, strict=True):
        if value is not None:
            _encode_field(name, value)
            result[header] = value
    return result


def fix_the_expiry(message: Message) -> None:
    """Start the time to live of `delivery()` now, so that time in a buffer or a spool counts."""
    if message.headers and TTL in message.headers and not message.is_dead_letter:
        headers = dict(message.headers)
        headers[EXPIRES_AT] = time.time() + _seconds("ttl", headers.pop(TTL))
        message.headers = headers


def translate(message: Message) -> tuple[Mapping[str, Any], Fields]:
    """The headers that a consumer is to see, and the properties that the others ask for.

    Raises:
        InvalidMessage: It asks for what RabbitMQ cannot do, or its time to live has run out.
    """
    headers = message.headers or {}
    if message.is_dead_letter:
        return _translate_a_dead_letter(message, headers)
    asked = _asked_for(headers)
    if not DELIVERY_HEADERS.isdisjoint(headers):
        _add_delivery_options(headers, asked)
    fields = {name: _encode_field(name, value) for name, value in asked.items()}
    return _without_options(headers), fields


def _translate_a_dead_letter(
    message: Message, headers: Mapping[str, Any]
) -> tuple[Mapping[str, Any], Fields]:
    """It has nowhere else to go, so it never expires, and no option gets it refused."""
    asked = {"priority": headers.get(PRIORITY), **_asked_for(headers)}
    asked.pop("expiration", None)
    fields = {}
    for name, value in asked.items():
        try:
            fields[name] = _encode_field(name, value)
        except InvalidMessage:
            continue
    return _without_options(headers) | dead_letter_notes(message), fields


def _asked_for(headers: Mapping[str, Any]) -> dict[str, Any]:
    return {name: headers[header] for name, header in _HEADER_FOR.items() if header in headers}


def _without_options(headers: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in headers.items() if name not in OPTIONS}


def _add_delivery_options(headers: Mapping[str, Any], asked: dict[str, Any]) -> None:
    now = time.time()
    if headers.get(DELAY) or _seconds("due-at", headers.get(DUE_AT, 0), now) > now:
        raise InvalidMessage(
            "RabbitMQ cannot delay a message that is published to an exchange; "
            "send it through open_queue('amqp://...'), which can"
        )
    if PRIORITY in headers and asked.setdefault("priority", headers[PRIORITY]) != headers[PRIORITY]:
        raise InvalidMessage("delivery() and properties() give different priorities; keep one")
    if TTL in headers:
        left = _seconds("ttl", headers[TTL])
    elif EXPIRES_AT in headers:
        left = _seconds("expires-at", headers[EXPIRES_AT], now) - now
    else:
        return
    if left <= 0:
        raise InvalidMessage("its time to live ran out")
    asked["expiration"] = min(left, _seconds("expiration", asked.get("expiration", left)))


def _encode_field(name: str, value: Any) -> bytes:
    if name == "priority":
        if type(value) is not int or not 0 <= value <= 255:
            raise InvalidMessage(f"priority={value!r} is not valid on RabbitMQ; use 0 to 255")
        return value.to_bytes(1)
    if name == "expiration":
        return short_string(str(math.ceil(round(_seconds(name, value) * 1000, 6))))
    if not is_short_string(value):
        raise InvalidMessage(f"{name} is not valid; use text of at most 255 bytes in UTF-8")
    if name == "reply_to" and value == _DIRECT_REPLY_TO:
        raise InvalidMessage(
            f"{_DIRECT_REPLY_TO} sends replies to the publisher, which reads none; name a queue"
        )
    return short_string(value)


def _seconds(name: str, value: Any, since: float = 0) -> float:
    if type(value) not in (int, float) or not 0 <= value <= since + LONGEST_SECONDS:
        raise InvalidMessage(f"{name}={value!r} is not valid; use seconds, up to 10 years")
    return float(value)
