"""Who is at fault for each error that librdkafka reports for a record."""

from confluent_kafka import KafkaError

from ... import BatchRefused, BatchTooLarge, DestinationError

# The names of librdkafka's own errors begin with an underscore, though they are public.
# ruff: noqa: SLF001
ALL_BROKERS_DOWN = KafkaError._ALL_BROKERS_DOWN
TIMEOUTS = {KafkaError._MSG_TIMED_OUT, KafkaError._TIMED_OUT}
_UNEXPLAINED = {*TIMEOUTS, KafkaError._FATAL, KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT}
_MISSING_TOPIC = {KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC}
# A broker gives these for all the records that came together for one partition.
_TOO_LARGE = {KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE}
_INVALID = {KafkaError.INVALID_RECORD, KafkaError.INVALID_MSG, KafkaError._INVALID_DIFFERENT_RECORD}


def translate(error: KafkaError, topic: str, client_error: str | None) -> Exception:
    """`client_error` is the latest trouble with a connection, which a bare timeout leaves out."""
    code = error.code()
    reason = f"Kafka did not confirm it for topic {topic!r}: {error.name()} ({error.str()})"
    if code in _TOO_LARGE:
        return BatchTooLarge(reason)
    if code in _INVALID:
        return BatchRefused(reason)
    if code in _MISSING_TOPIC:
        reason += "; create the topic"
    elif code in _UNEXPLAINED and client_error:
        reason += f"; {client_error}"
    return DestinationError(reason)
