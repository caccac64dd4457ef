"""The jobs that a program has, and the queues that carry them."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, Unpack, overload
from weakref import WeakSet

import msgspec

from .._core.errors import ConfigurationError, InvalidMessage
from .._core.runtime.adapters import check_function
from .._core.settings import check_weight
from ..queues import DEFAULT_URL, Queue, Worker, WorkerSettings, open_queue
from . import builtin
from .dispatcher import Dispatcher
from .job import BoundJob, Hook, Job
from .options import JobOptions, changed
from .runner import Runner
from .wire import NO_OPTIONS, Options, Step

P = ParamSpec("P")
R = TypeVar("R")
H = TypeVar("H", bound=Hook)

SYNC_URL = "sync://"
DEFAULT_CHANNELS = {"default": 3, "slow": 1}


class Jobs:
    """Making one does no I/O. `queue` is a URL or a Queue; `sync://` runs each job at dispatch.

    `channels` gives each channel its weight, and its first is the default. `queues` names other
    queues, for the `queue` option. `timeout` is for jobs that have none of their own. `programs`
    are all that the `exec` job may run.
    """

    def __init__(
        self,
        queue: str | Queue = DEFAULT_URL,
        *,
        channels: Mapping[str, float] = DEFAULT_CHANNELS,
        queues: Mapping[str, str | Queue] | None = None,
        timeout: float | None = 600,
        dispatch_timeout: float = 10,
        programs: Iterable[builtin.Program] = (),
    ) -> None:
        if not isinstance(channels, Mapping) or not channels:
            raise ConfigurationError("channels must give a weight to each, as in {'default': 1}")
        for channel, weight in channels.items():
            check_weight(channel, weight)
        self.channels = dict(channels)
        self.default_channel = next(iter(channels))
        self.timeout = changed(NO_OPTIONS, {"timeout": timeout}).timeout
        self.queues = {name: _opened(each) for name, each in (queues or {}).items()}
        self.use(queue)
        self._registered: dict[str, Job[..., Any]] = {}
        self._workers: WeakSet[Worker] = WeakSet()
        self._before: list[Hook] = []
        self._after: list[Hook] = []
        self._dispatcher = Dispatcher(self, dispatch_timeout)
        self._runner = Runner(self)
        self._programs = builtin.Programs()
        self.programs = programs
        self.echo = self.job(builtin.echo, name=f"{builtin.PREFIX}echo")
        self.exec = self.job(self._programs.exec, name=f"{builtin.PREFIX}exec")

    def use(self, queue: str | Queue) -> None:
        """Replace the default queue, as with `sync://` in a test. Do it before any worker runs."""
        self.is_sync = queue == SYNC_URL
        self._queue = _opened("memory://" if self.is_sync else queue)

    @property
    def queue(self) -> Queue:
        """Raises Unsupported with `sync://`, which has none."""
        return open_queue(SYNC_URL) if self.is_sync else self._queue

    @property
    def programs(self) -> tuple[str, ...]:
        return tuple(self._programs.allowed)

    @programs.setter
    def programs(self, programs: Iterable[builtin.Program]) -> None:
        self._programs.allow_only(programs)

    # Registering.

    @overload
    def job(
        self,
        function: Callable[P, R],
        /,
        *,
        name: str | None = None,
        before: Sequence[Hook] = (),
        after: Sequence[Hook] = (),
        **options: Unpack[JobOptions],
    ) -> Job[P, R]: ...

    @overload
    def job(
        self,
        /,
        *,
        name: str | None = None,
        before: Sequence[Hook] = (),
        after: Sequence[Hook] = (),
        **options: Unpack[JobOptions],
    ) -> Callable[[Callable[P, R]], Job[P, R]]: ...

    def job(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        before: Sequence[Hook] = (),
        after: Sequence[Hook] = (),
        **options: Unpack[JobOptions],
    ) -> Any:
        """Register a function, async or plain. Its name is by default its dotted path."""
        _check_hooks(before, after)
        chosen = changed(NO_OPTIONS, options)

        def register(function: Callable[..., Any]) -> Job[..., Any]:
            check_function("a job", function)
            job = Job(self, function, name or _dotted_path(function), chosen, before, after)
            if job.name in self._registered:
                raise ConfigurationError(f"two jobs are named {job.name!r}; give one a name=")
            if chosen.channel is not None and chosen.channel not in self.channels:
                self.channels[chosen.channel] = 1
                for worker in self._workers:
                    worker.add_message_handler(self._runner, chosen.channel)
            self._checked(chosen)
            self._registered[job.name] = job
            return job

        return register if function is None else register(function)

    def before(self, hook: H) -> H:
        """Call it with the RunningJob before each attempt at any job."""
        _check_hooks([hook], [])
        self._before.append(hook)
        return hook

    def after(self, hook: H) -> H:
        """Call it with the RunningJob after each attempt at any job, failed or not."""
        _check_hooks([], [hook])
        self._after.append(hook)
        return hook

    # Finding.

    def find(self, name: str) -> Job[..., Any]:
        """The job of that full name or, if only one has it, of that last part."""
        if name in self._registered:
            return self._registered[name]
        similar = [each for each in self._registered if each.endswith(f".{name}")]
        similar = [each for each in similar if each != builtin.PREFIX + name] or similar
        if len(similar) == 1:
            return self._registered[similar[0]]
        choices = ", ".join(similar or self._registered)
        raise InvalidMessage(f"{len(similar) or 'no'} job(s) match {name!r}; use one of: {choices}")

    def from_json(self, text: str | bytes) -> BoundJob:
        """Read what `BoundJob.to_json` wrote, and check it as `bind` does."""
        try:
            step = msgspec.json.decode(text, type=Step)
        except (ValueError, RecursionError) as error:
            raise InvalidMessage(f"that is not a bound job: {error}") from None
        job = self.find(step.job)
        for name, data in step.args.items():
            job._arguments.decode_one(name, data)
        job._arguments.check_complete({**step.args, str(step.takes): None})
        options = self._checked(changed(step.options, {}))
        return BoundJob(self, Step(job.name, step.args, step.takes, options))

    # Working.

    def worker(self, settings: WorkerSettings | None = None, *, queue: str | None = None) -> Worker:
        """A worker for the jobs of the default queue, or of the one of that name."""
        source = self._queue_named(queue) if queue and not self.is_sync else self.queue
        settings = replace(settings or WorkerSettings(), handler_timeout=None)  # jobs have theirs
        worker = Worker(source, settings, name="jobs-worker")
        for channel, weight in self.channels.items():
            worker.add_message_handler(self._runner, channel)
            worker.set_channel_weight(channel, weight)
        self._workers.add(worker)
        return worker

    def close(self) -> None:
        """End the threads and connections of dispatching now, and not at exit. It stays usable."""
        self._dispatcher.close()

    def _queue_named(self, name: str | None) -> Queue:
        if name is not None and name not in self.queues:
            shown = "that URL" if "://" in name else repr(name[:100])
            raise ConfigurationError(f"no queue is named {shown}; add it to Jobs(queues={{...}})")
        return self._queue if name is None or self.is_sync else self.queues[name]

    def _checked(self, options: Options) -> Options:
        self._queue_named(options.queue)
        if options.channel is not None and options.channel not in self.channels:
            raise ConfigurationError(
                f"no worker would serve channel {options.channel!r}; add it to Jobs(channels=...)"
            )
        return options


def _check_hooks(before: Sequence[Hook], after: Sequence[Hook]) -> None:
    for hook in (*before, *after):
        check_function("a hook", hook)
    if any(getattr(hook, "needs_the_outcome", False) for hook in before):
        raise ConfigurationError("this hook needs the job's outcome; register it as after")


def _opened(queue: str | Queue) -> Queue:
    return queue if isinstance(queue, Queue) else open_queue(queue)


def _dotted_path(function: Callable[..., Any]) -> str:
    name = getattr(function, "__qualname__", "<lambda>")
    if name.endswith("<lambda>"):
        raise ConfigurationError("this function has no name of its own; register it with name=")
    module = function.__module__
    if module in ("__main__", "__mp_main__"):  # a worker will import it by its usual name
        main = sys.modules[module]
        spec = getattr(main, "__spec__", None)
        module = spec.name if spec else Path(getattr(main, "__file__", module)).stem
    return f"{module}.{name}"
