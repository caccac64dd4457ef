"""Checks on a message's headers, for handlers whose destination cannot act on them."""

from .. import InvalidMessage, Message
from ..toolkit import DELIVERY_HEADERS, has_callers_headers

#: The names of the headers that `rabbitmq.properties` makes begin with this.
AMQP_PREFIX = "batchsender-amqp-"


def refuse_delivery_options(message: Message, destination: str) -> None:
    """A dead letter passes, since its options were meant for the destination that gave it up."""
    if not (DELIVERY_HEADERS.isdisjoint(message.headers or ()) or message.is_dead_letter):
        raise InvalidMessage(
            f"{destination} cannot honour a delay, priority or ttl; leave out delivery(), "
            "or send the message to a queue whose worker has this handler"
        )


def must_keep_headers(message: Message) -> bool:
    """Trace context may be left out. So may a dead letter's headers, or all of it would be lost.

    So may AMQP properties, so that one message can go to RabbitMQ and to another destination.
    """
    if message.is_dead_letter or not has_callers_headers(message):
        return False
    others = {n: v for n, v in (message.headers or {}).items() if not n.startswith(AMQP_PREFIX)}
    return has_callers_headers(Message(None, message.channel, None, others))
