"""The jobs that a program has, and the queues that carry them."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, cast, overload
from weakref import WeakKeyDictionary

import msgspec

from .._core.errors import ConfigurationError, InvalidMessage
from .._core.runtime.adapters import check_function
from ..queues import Queue, Worker, WorkerSettings, open_queue
from . import builtin
from .at_once import AtOnce
from .catalogue import Catalogue
from .chains import Chains
from .dispatcher import Dispatcher
from .hook_set import Hook, HookSet
from .job import BoundJob, Job
from .options import DecoratorOptions, changed, declare
from .process import path_of
from .recurring import Recurring, check_recurring
from .runner import Runner
from .settings import SYNC_URL, JobSettings
from .unique import KeySweeper
from .wire import Step

P = ParamSpec("P")
R = TypeVar("R")
H = TypeVar("H", bound=Hook)
T = TypeVar("T")

DEFAULT_CHANNELS = {"default": 3, "slow": 1}


class _Setting(Generic[T]):
    """A public attribute of Jobs, whose value is kept in its JobSettings under the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, jobs: "Jobs | None", owner: type | None = None) -> T:
        return cast(T, self if jobs is None else getattr(jobs._settings, self._name))

    def __set__(self, jobs: "Jobs", value: T) -> None:
        setattr(jobs._settings, self._name, value)


class Jobs:
    """A program's registry of jobs. It dispatches them to a queue, and makes workers for them.

    The constructor does no I/O.

    Args:
        queue: A URL or a `Queue`. `sync://` runs each job when it is dispatched. The default is
            `BATCHSENDER_URL`, as on the command line, or else the SQLite file `queue.db`.
        channels: The weight of each channel. The first channel is the default.
        queues: Other queues, by the names that a job's `queue` option uses.
        timeout: The time limit in seconds for jobs that have none of their own.
        dispatch_timeout: How many seconds a dispatch waits for a queue that is down.
        programs: The only programs that the built-in `exec` job may run.
    """

    #: The weight of each channel.
    channels = _Setting[dict[str, float]]()
    #: The channel of a job that names none.
    default_channel = _Setting[str]()
    #: The other queues, by name.
    queues = _Setting[dict[str, Queue]]()
    #: The time limit in seconds for jobs that have none of their own.
    timeout = _Setting[float | None]()
    #: Whether the queue is `sync://`.
    is_sync = _Setting[bool]()

    def __init__(
        self,
        queue: str | Queue | None = None,
        *,
        channels: Mapping[str, float] = DEFAULT_CHANNELS,
        queues: Mapping[str, str | Queue] | None = None,
        timeout: float | None = 600,
        dispatch_timeout: float = 10,
        programs: Iterable[builtin.Program] = (),
    ) -> None:
        self._settings = JobSettings(queue, channels, queues, timeout)
        self._catalogue = Catalogue(self._settings)
        self._registered = self._catalogue.jobs
        self._workers: WeakKeyDictionary[Worker, Runner] = WeakKeyDictionary()
        self._dispatcher = Dispatcher(self._settings, dispatch_timeout)
        chains = Chains(self._dispatcher, self._registered)
        self._dispatcher.at_once = AtOnce(self._catalogue, chains)
        self._programs = builtin.Programs()
        self.programs = programs
        #: A built-in job that does nothing.
        self.noop = self.job(builtin.noop, name=f"{builtin.PREFIX}noop")
        #: A built-in job that prints its text, and returns it.
        self.echo = self.job(builtin.echo, name=f"{builtin.PREFIX}echo")
        #: A built-in job that runs one of the `programs`.
        self.exec = self.job(self._programs.exec, name=f"{builtin.PREFIX}exec")

    def use(self, queue: str | Queue) -> None:
        """Replace the default queue, as with `sync://` in a test. Do it before any worker runs."""
        self._settings.use(queue)

    @property
    def queue(self) -> Queue:
        """The default queue. `sync://` has none, so reading this then raises `Unsupported`."""
        return open_queue(SYNC_URL) if self.is_sync else self._settings.default_queue

    @property
    def programs(self) -> tuple[str, ...]:
        """The only programs that the built-in `exec` job may run."""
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
        **options: Unpack[DecoratorOptions],
    ) -> Job[P, R]: ...

    @overload
    def job(
        self,
        /,
        *,
        name: str | None = None,
        before: Sequence[Hook] = (),
        after: Sequence[Hook] = (),
        **options: Unpack[DecoratorOptions],
    ) -> Callable[[Callable[P, R]], Job[P, R]]: ...

    def job(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        before: Sequence[Hook] = (),
        after: Sequence[Hook] = (),
        **options: Unpack[DecoratorOptions],
    ) -> Any:
        """Register a plain or async function as a job. Use it as `@jobs.job` or `@jobs.job(...)`.

        `name` defaults to the function's dotted path. `before` and `after` are hooks for this job
        alone.
        """
        declared, chosen = declare(options)

        def register(function: Callable[..., Any]) -> Job[..., Any]:
            check_function("a job", function)
            full_name = name or _dotted_path(function)
            if declared.process:
                path_of(function)  # Only to check it.
            job = Job(
                self._dispatcher, function, full_name, chosen, declared, HookSet(before, after)
            )
            check_recurring(job)
            if job.name in self._registered:
                raise ConfigurationError(f"two jobs are named {job.name!r}; give one a name=")
            if chosen.channel is not None and chosen.channel not in self.channels:
                self.channels[chosen.channel] = 1
                for worker, runner in self._workers.items():
                    worker.add_message_handler(runner, chosen.channel)
            self._settings.checked(chosen)
            self._registered[job.name] = job
            return job

        return register if function is None else register(function)

    @overload
    def before(self, hook: H, *, name: str | None = None) -> H: ...

    @overload
    def before(self, *, name: str) -> Callable[[H], H]: ...

    def before(self, hook: Hook | None = None, *, name: str | None = None) -> Any:
        """Register a hook that is called with the `RunningJob` before each attempt at any job.

        A hook with a `name` runs only for dispatches that choose it, with `options(hooks=[name])`.
        """
        return self._add_hook(HookSet.add_before, hook, name)

    @overload
    def around(self, hook: H, *, name: str | None = None) -> H: ...

    @overload
    def around(self, *, name: str) -> Callable[[H], H]: ...

    def around(self, hook: Hook | None = None, *, name: str | None = None) -> Any:
        """Like `before`, for a hook that yields where the job is to run.

        An error in the hook counts as an error of the job.
        """
        return self._add_hook(HookSet.add_around, hook, name)

    @overload
    def after(self, hook: H, *, name: str | None = None) -> H: ...

    @overload
    def after(self, *, name: str) -> Callable[[H], H]: ...

    def after(self, hook: Hook | None = None, *, name: str | None = None) -> Any:
        """As `before`, for a hook that follows each attempt, failed or not."""
        return self._add_hook(HookSet.add_after, hook, name)

    def _add_hook(
        self, add: Callable[[HookSet, Hook], None], hook: Hook | None, name: str | None
    ) -> Any:
        def register(hook: H) -> H:
            if name is None:
                add(self._catalogue.hooks_for_all, hook)
            else:
                add(self._settings.named_hooks.setdefault(name, HookSet()), hook)
            return hook

        return register if hook is None else register(hook)

    # Finding.

    def find(self, name: str) -> Job[..., Any]:
        """Return the job with this full name, or the only job whose name ends in `.name`.

        Raises:
            InvalidMessage: No job matches, or several do.
        """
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
        options = self._settings.checked(changed(step.options, {}))
        return BoundJob(self._dispatcher, Step(job.name, step.args, step.takes, options))

    # Working.

    def worker(self, settings: WorkerSettings | None = None, *, queue: str | None = None) -> Worker:
        """Return a worker for the jobs of the default queue, or of the one that `queue` names."""
        source = self._settings.queue_named(queue) if queue and not self.is_sync else self.queue
        # Each job has a timeout of its own.
        settings = replace(settings or WorkerSettings(), handler_timeout=None)
        worker = Worker(source, settings, name="jobs-worker")
        runner = self._workers[worker] = Runner(self._dispatcher, self._catalogue)
        for channel, weight in self.channels.items():
            worker.add_message_handler(runner, channel)
            worker.set_channel_weight(channel, weight)
        worker._add_chore(Recurring(self._dispatcher, self._registered, queue or None))
        worker._add_chore(KeySweeper())
        return worker

    def close(self) -> None:
        """Close the threads and connections that dispatching uses, without waiting for the exit.

        Jobs can still be dispatched afterward.
        """
        self._dispatcher.close()


def _dotted_path(function: Callable[..., Any]) -> str:
    name = getattr(function, "__qualname__", "<lambda>")
    if name.endswith("<lambda>"):
        raise ConfigurationError("this function has no name of its own; register it with name=")
    module = function.__module__
    if module in ("__main__", "__mp_main__"):  # A worker will import it by its usual name.
        main = sys.modules[module]
        spec = getattr(main, "__spec__", None)
        module = spec.name if spec else Path(getattr(main, "__file__", module)).stem
    return f"{module}.{name}"
