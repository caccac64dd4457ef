"""What handlers share about headers: a dead letter's notes, and which ones may be left out."""

from .. import Codec, EncodeError, InvalidMessage, Message
from ..toolkit import DELIVERY_HEADERS, has_callers_headers

#: When an event happened, in Unix seconds, for CloudWatch Logs.
TIME = "batchsender-time"
#: The names of the headers that `rabbitmq.properties` makes begin with this.
AMQP_PREFIX = "batchsender-amqp-"
#: The channel that gave a dead letter up.
CHANNEL = "batchsender-channel"


def dead_letter_notes(message: Message) -> dict[str, str]:
    """The headers that say where a dead letter came from, and why it was given up."""
    notes = {
        CHANNEL: message.channel,
        "batchsender-key": message.key,
        "batchsender-last-error": message.last_error,
    }
    return {
        name: text.encode(errors="backslashreplace").decode()
        for name, text in notes.items()
        if text is not None
    }


def refuse_delivery_options(message: Message, destination: str) -> None:
    """A dead letter passes, since its options were meant for the destination that gave it up."""
    if not (DELIVERY_HEADERS.isdisjoint(message.headers or ()) or message.is_dead_letter):
        raise InvalidMessage(
            f"{destination} cannot honour a delay, priority or ttl; leave out delivery(), "
            "or send the message to a queue whose worker has this handler"
        )


def refuse_headers(message: Message, destination: str, codec: Codec | None) -> None:
    """For a destination whose records are bytes and nothing else."""
    refuse_delivery_options(message, destination)
    if not (codec and codec.carries_headers) and must_keep_headers(message):
        raise EncodeError(
            f"{destination} records have no headers; put them in the payload, "
            "or give the handler a codec that carries them"
        )


def must_keep_headers(message: Message) -> bool:
    """A dead letter's headers may be left out, or all of it would be lost."""
    if message.is_dead_letter or not has_callers_headers(message):
        return False
    return not all(map(is_optional, message.headers or ()))


def is_optional(name: str) -> bool:
    """Trace context may be left out.

    So may what is meant for one kind of destination, so that a message can go to others too.
    """
    if name == TIME or name.startswith(AMQP_PREFIX):
        return True
    return not has_callers_headers(Message(None, "", None, {name: None}))
