"""Checks on a message's headers, for handlers whose destination cannot act on them."""

from .. import InvalidMessage, Message
from ..toolkit import DELIVERY_HEADERS, has_callers_headers


def refuse_delivery_options(message: Message, destination: str) -> None:
    """A dead letter passes, since its options were meant for the destination that gave it up."""
    if not (DELIVERY_HEADERS.isdisjoint(message.headers or ()) or message.is_dead_letter):
        raise InvalidMessage(
            f"{destination} cannot honour a delay, priority or ttl; leave out delivery(), "
            "or send the message to a queue whose worker has this handler"
        )


def must_keep_headers(message: Message) -> bool:
    """Trace context may be left out. So may a dead letter's headers, or all of it would be lost."""
    return has_callers_headers(message) and not message.is_dead_letter
