"""Apache Kafka, through librdkafka. Needs the `kafka` extra."""

from ...toolkit import needs_extra

with needs_extra("kafka"):
    from .handler import KafkaHandler

__all__ = ["KafkaHandler"]
