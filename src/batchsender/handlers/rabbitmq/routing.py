"""Which routing key a message has, and which keys and names RabbitMQ takes."""

import inspect
import re
from collections.abc import Callable
from typing import cast

from pamqp.constants import DOMAIN_REGEX

from ... import ConfigurationError, InvalidMessage, Message
from .content import is_short_string

KeyFunction = Callable[[Message], str | None]

# A name may have what pamqp lets through, and pamqp 3 refuses "+".
_PUNCTUATION = "".join(filter(DOMAIN_REGEX["queue-name"].fullmatch, "-_.:@#,/+"))
_NAME = re.compile(rf"[a-zA-Z0-9 {re.escape(_PUNCTUATION)}]{{0,127}}")
_NAME_RULE = f"use up to 127 ASCII letters, digits, spaces and any of {_PUNCTUATION}"


def check_options(exchange: str, routing_key: str | KeyFunction | None, declares: bool) -> None:
    if not (isinstance(exchange, str) and _NAME.fullmatch(exchange)):
        raise ConfigurationError(f"exchange={exchange!r} is not valid; {_NAME_RULE}")
    if inspect.iscoroutinefunction(routing_key):
        raise ConfigurationError(
            "routing_key runs inside enqueue; use a function that is not async"
        )
    if routing_key is None or callable(routing_key):
        return
    if rule := broken_rule(routing_key, exchange, declares):
        raise ConfigurationError(f"routing_key={routing_key!r} is not valid; {rule}")


def broken_rule(routing_key: object, exchange: str, declares: bool) -> str | None:
    """The remedy, if the key cannot work. On the default exchange, it is the name of a queue."""
    if not is_short_string(routing_key):
        return "use text of at most 255 bytes in UTF-8"
    if exchange:
        return None
    if not routing_key:
        return "an empty key reaches no queue, so name a queue or an exchange"
    if declares and not _NAME.fullmatch(str(routing_key)):
        return f"for a queue that is declared, {_NAME_RULE}"
    return None


def key_of(message: Message, function: KeyFunction, exchange: str, declares: bool) -> str:
    """Raises InvalidMessage, which names only types, since a value may come from the payload."""
    try:
        key = function(message)
    except Exception as error:
        raise InvalidMessage(
            f"the routing_key function raised {type(error).__name__}; it gets the message with "
            "its payload encoded, so take the key from message.key or message.headers"
        ) from error
    if exchange and type(key) is str and key.isascii() and len(key) <= 255:
        return key  # This runs twice for each message, so the usual key takes a short cut.
    if rule := broken_rule(key, exchange, declares):
        raise InvalidMessage(
            f"the {type(key).__name__} that the routing_key function returned is not valid; {rule}"
        )
    return cast(str, key)
