"""The queue and the channels that a command looks at or changes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from difflib import get_close_matches

import click

from .._core.errors import ConfigurationError, InvalidMessage
from ..queues import Queue, QueueError, Unsupported
from .commands import without_a_list_of_channels
from .config import Config
from .target import load
from .terminal import complain
from .workers import worker_for

target_argument = click.argument("target", metavar="[MODULE:OBJECT]", required=False)


class Subject:
    """Owns a queue and a choice of its channels. With a target, they are what `work` would serve.

    Make it outside the event loop, since the target's module may run one as it is imported.
    """

    def __init__(self, config: Config, target: str | None) -> None:
        self._named = self._typed = config.channels
        self._skipped: set[str] = set()
        if target is None:
            self.queue = config.open_queue()
        elif isinstance(found := load(target), Queue):
            self.queue = config.queue_instead_of(found)
        else:
            worker = worker_for(target, config, {})
            self.queue = worker.queue
            if not (self._named or worker.serves_every_channel):
                self._named = worker._subscriptions.named_channels()
        for name in self._named:
            self.queue.check_channel(name)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Queue]:
        """Raises ConfigurationError if the queue does not exist."""
        async with self.queue as queue:
            scheme = queue._connection.scheme
            if not await queue.exists():
                which = f"queue in {queue.sqlite_file}" if queue.sqlite_file else f"{scheme} queue"
                which += f" with the prefix {queue.prefix!r}" if queue.prefix else ""
                raise ConfigurationError(
                    f"the {which} does not exist; "
                    "name the one that your workers use, with --url, -c or MODULE:OBJECT"
                )
            if scheme == "memory":
                complain("Each process has a memory queue of its own, so this reaches no other.")
            await self._point_out_typos()
            yield queue

    async def _point_out_typos(self) -> None:
        """Most services forget an empty channel, so a name that is not listed is no error."""
        with suppress(Unsupported, QueueError):
            listed = await self.queue.channels(of_longer_prefixes=True) if self._typed else []
            for name in (each for each in self._typed if each not in listed):
                for similar in get_close_matches(name, listed, n=1, cutoff=0.8):
                    complain(f"Channel {name!r} has no messages. Did you mean {similar!r}?")

    async def channels(self, *, only_looks: bool = False) -> list[str]:
        """Those that were named, or else all. Other environments' may be seen, but not changed."""
        if self._named:
            return self._named
        try:
            listed = await self.queue.channels(of_longer_prefixes=only_looks)
        except Unsupported as error:
            raise without_a_list_of_channels(error) from None
        return [name for name in listed if self._is_usable(name)]

    def _is_usable(self, name: str) -> bool:
        """Another program may have listed a name that no worker could ask for."""
        try:
            self.queue.check_channel(name)
        except InvalidMessage as error:
            if name not in self._skipped:
                self._skipped.add(name)
                complain(f"Skipped {name[:200]!r}, which no worker can serve: {error}")
            return False
        return True
