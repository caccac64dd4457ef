"""Feeds handlers from a queue, as the sender does from memory."""

from .settings import WorkerSettings
from .worker import Worker

__all__ = ["Worker", "WorkerSettings"]
