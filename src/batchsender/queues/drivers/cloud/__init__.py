"""What the drivers of SQS and Azure have in common."""

from .base import FAILED, MARK, MissingQueue
from .driver import CloudDriver
from .messages import Outgoing, Received, due_since

__all__ = ["FAILED", "MARK", "CloudDriver", "MissingQueue", "Outgoing", "Received", "due_since"]
