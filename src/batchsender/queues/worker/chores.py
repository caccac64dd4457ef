"""Work that a worker repeats beside its handlers. Jobs use this."""

from collections.abc import Awaitable, Callable, Sequence

import anyio

from ..errors import QueueError
from ..queue import Queue
from .context import WorkerContext

#: Takes the worker's queue and the channels that it names. Returns the seconds until its next call.
#: After a QueueError it is called again. Any other error stops the worker.
Chore = Callable[[Queue, Sequence[str]], Awaitable[float]]

RETRY_SECONDS = 1.0


class RepeatedChore:
    """Owns the calls of one chore, for one session."""

    def __init__(
        self, chore: Chore, context: WorkerContext, channels: Callable[[], Sequence[str]]
    ) -> None:
        self._chore = chore
        self._context = context
        self._channels = channels
        #: The session leases nothing before that, so `max_idle` sees what the first call stores.
        self.has_run = False

    async def run(self) -> None:
        context = self._context
        while not context.is_stopping:
            try:
                pause = await self._chore(context.queue, self._channels())
            except QueueError as error:
                context.note_trouble(error)
                pause = RETRY_SECONDS
            if not self.has_run:
                self.has_run = True
                context.wake()
            await anyio.sleep(pause)
