"""Feeds handlers from a queue, as the sender does from memory.

`Worker.run` makes a `WorkerSession`, which gives each free slot to a `ChannelPoller` by weighted
fair queuing. Idle channels stay out of that, with the `IdleWatcher`. A slot is one `LeaseTask`:

1. It leases messages. `Holdings` takes out any that this worker has already.
2. A `Selection` decides which of them run, and in what batches.
3. It decodes each batch and calls the handler. Its `Lease` decides what becomes of each message.
4. A `LeaseKeeper` renews the lease meanwhile, and reports the outcomes to the queue.

All of them run on the event loop's thread, and share one `WorkerContext`.
"""

from .settings import WorkerSettings
from .worker import Worker

__all__ = ["Worker", "WorkerSettings"]
