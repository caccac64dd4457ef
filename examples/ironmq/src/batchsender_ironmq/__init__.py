"""`ironmq://` queues for batchsender, on version 3 of IronMQ's HTTP API.

It was written from the vendor's documentation, and has never been run against IronMQ itself.
"""

from .driver import IronDriver

__all__ = ["IronDriver"]
