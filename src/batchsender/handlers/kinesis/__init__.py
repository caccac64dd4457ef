"""Amazon Kinesis Data Streams. Needs the `kinesis` extra."""

from ...toolkit import needs_extra

with needs_extra("kinesis"):
    from .handler import KinesisHandler

__all__ = ["KinesisHandler"]
