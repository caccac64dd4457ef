"""Amazon Data Firehose. Needs the `firehose` extra."""

from ...toolkit import needs_extra

with needs_extra("firehose"):
    from .handler import FirehoseHandler

__all__ = ["FirehoseHandler"]
