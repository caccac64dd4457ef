"""Amazon CloudWatch Logs. Needs the `cloudwatch` extra."""

from ...toolkit import needs_extra

with needs_extra("cloudwatch"):
    from .handler import CloudWatchLogsHandler

__all__ = ["CloudWatchLogsHandler"]
