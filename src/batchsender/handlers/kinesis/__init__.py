"""Amazon Kinesis Data Streams. Needs the `kinesis` extra."""

from ..._core.errors import needs_extra

with needs_extra("kinesis"):
    from .handler import KinesisHandler

__all__ = ["KinesisHandler"]
