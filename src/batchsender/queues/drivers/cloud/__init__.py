"""What the drivers of SQS, Azure and services like them have in common."""

from .base import FAILED, MARK, MissingQueue
from .driver import CloudDriver
from .messages import Outgoing, Received, due_since

__all__ = ["FAILED", "MARK", "CloudDriver", "MissingQueue", "Outgoing", "Received", "due_since"]
