"""The other end of the pipe: queues that keep messages, and workers that consume them."""

from .._core.stats import WorkerStats
from .delivery import delivery
from .driver import Driver, Length, Refusal, State
from .envelope import ABANDONED, Envelope
from .errors import QueueError, Unsupported
from .queue import Queue
from .urls import DEFAULT_URL, open_queue
from .worker import Worker, WorkerSettings

__all__ = [
    "ABANDONED",
    "DEFAULT_URL",
    "Driver",
    "Envelope",
    "Length",
    "Queue",
    "QueueError",
    "Refusal",
    "State",
    "Unsupported",
    "Worker",
    "WorkerSettings",
    "WorkerStats",
    "delivery",
    "open_queue",
]
