"""The queues and channels of a Jobs, which its dispatcher and its runner both consult."""

import os
from collections.abc import Callable, Mapping

from .._core.errors import ConfigurationError
from .._core.settings import check_weight
from ..queues import DEFAULT_URL, Queue, open_queue
from .hook_set import HookSet
from .options import changed
from .wire import NO_OPTIONS, Options

SYNC_URL = "sync://"


class JobSettings:
    """Owns the queues, the channels and the default timeout. Any thread may read them.

    A program can change them through its Jobs, so readers look them up each time.
    """

    def __init__(
        self,
        queue: str | Queue | None,
        channels: Mapping[str, float],
        queues: Mapping[str, str | Queue] | None,
        timeout: float | None,
    ) -> None:
        if not isinstance(channels, Mapping) or not channels:
            raise ConfigurationError("channels must give a weight to each, as in {'default': 1}")
        for channel, weight in channels.items():
            check_weight(channel, weight)
        self.channels = dict(channels)
        self.default_channel = next(iter(channels))
        self.timeout = changed(NO_OPTIONS, {"timeout": timeout}).timeout
        self.queues = {name: _opened(each) for name, each in (queues or {}).items()}
        self.named_hooks: dict[str, HookSet] = {}
        #: Each child process calls it first, to load the program as its worker did.
        self.prepare_child: Callable[[], None] | None = None
        self.use(self._queue_of_the_environment() if queue is None else queue)

    def use(self, queue: str | Queue) -> None:
        """A queue with no prefix gets BATCHSENDER_PREFIX, as it would on the command line."""
        self.is_sync = queue == SYNC_URL
        # With sync:// it is a memory queue, which encodes the jobs and keeps track of groups.
        opened = _opened("memory://" if self.is_sync else queue)
        prefix = os.environ.get("BATCHSENDER_PREFIX")
        self.default_queue = opened.with_prefix(prefix) if prefix and not opened.prefix else opened

    def _queue_of_the_environment(self) -> str | Queue:
        url = os.environ.get("BATCHSENDER_URL")
        if not url or url in self.queues:  # A name only tells a worker which queue to serve.
            return DEFAULT_URL
        try:
            return url if url == SYNC_URL else open_queue(url)
        except ConfigurationError as error:
            raise ConfigurationError(f"BATCHSENDER_URL is not valid for jobs: {error}") from None

    def queue_named(self, name: str | None) -> Queue:
        """None means the default queue. With sync://, so does every valid name."""
        if name is not None and name not in self.queues:
            shown = "that URL" if "://" in name else repr(name[:100])
            raise ConfigurationError(f"no queue is named {shown}; add it to Jobs(queues={{...}})")
        return self.default_queue if name is None or self.is_sync else self.queues[name]

    def checked(self, options: Options) -> Options:
        """Raise ConfigurationError if the options name an unknown queue, channel or hook."""
        self.queue_named(options.queue)
        if options.channel is not None and options.channel not in self.channels:
            raise ConfigurationError(
                f"no worker would serve channel {options.channel!r}; add it to Jobs(channels=...)"
            )
        for name in options.hooks:
            if name not in self.named_hooks:
                raise ConfigurationError(
                    f"no hook is named {name!r}; register one, as in jobs.after(hook, name=...)"
                )
        return options


def _opened(queue: str | Queue) -> Queue:
    return queue if isinstance(queue, Queue) else open_queue(queue)
