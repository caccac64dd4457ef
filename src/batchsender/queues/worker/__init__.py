"""Feeds handlers from a queue, as the sender does from memory.

`Worker.run` makes a `WorkerSession`, which gives each free slot to a `ChannelPoller` by weighted
fair queuing. A `LeaseTask` then leases messages, calls the handler and reports to the queue. Its
`Lease` decides what becomes of each message. All of them run on the event loop's thread, and share
one `WorkerContext`.
"""

from .settings import WorkerSettings
from .worker import Worker

__all__ = ["Worker", "WorkerSettings"]
