"""A registered function, and a call of it that has its arguments."""

from collections.abc import Callable
from copy import copy
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

import msgspec

from .._core.errors import InvalidMessage
from .._core.message import new_id
from .arguments import Arguments
from .dispatcher import Dispatcher
from .hook_set import HookSet
from .options import Declared, DispatchOptions, changed
from .places import is_async
from .wire import Options, Stage, Step

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

#: Pass this to `bind` for the argument that gets the result of the chain's previous step.
PREVIOUS: Any = object()


class Dispatchable:
    """A job, a group or a chain that has its arguments. It never changes.

    One that has no job in it, such as an empty group, has no dispatcher and stores nothing.
    """

    def __init__(
        self,
        dispatcher: Dispatcher | None,
        stages: list[Stage],
        on_failure: Step | None = None,
        connection: object = None,
    ) -> None:
        self._dispatcher = dispatcher
        self._stages = stages
        self._on_failure = on_failure
        self._connection = connection

    async def dispatch(self, *, transaction_id: str | None = None) -> str:
        """Store the work for a worker, and return its id once it is stored.

        `transaction_id` sets `RunningJob.transaction_id`, which related jobs share.

        Raises:
            DeliveryFailed: The queue stayed down for `dispatch_timeout`.
        """
        if self._dispatcher is None:
            return new_id()
        dispatch = self._dispatcher.prepare(self._stages, self._on_failure, transaction_id)
        return await self._dispatcher.send(dispatch, self._connection)

    def dispatch_blocking(self, *, transaction_id: str | None = None) -> str:
        """Like `dispatch`, for blocking code."""
        if self._dispatcher is None:
            return new_id()
        dispatch = self._dispatcher.prepare(self._stages, self._on_failure, transaction_id)
        return self._dispatcher.send_blocking(dispatch, self._connection)


class BoundJob(Dispatchable):
    """A job together with its arguments. `Job.bind` makes it.

    The arguments were copied when they were bound. A bound job never changes, and can be dispatched
    many times.
    """

    _dispatcher: Dispatcher

    def __init__(self, dispatcher: Dispatcher, step: Step, connection: object = None) -> None:
        super().__init__(dispatcher, [step], connection=connection)
        self._step = step

    def options(self, **options: Unpack[DispatchOptions]) -> "BoundJob":
        """Return a copy with these options changed."""
        connection = options.pop("connection", self._connection)
        new = self._dispatcher.settings.checked(changed(self._step.options, options))
        step = msgspec.structs.replace(self._step, options=new)
        return BoundJob(self._dispatcher, step, connection)

    def to_json(self) -> str:
        """Return the job, its arguments and its options as JSON, for `Jobs.from_json` to read."""
        return msgspec.json.encode(self._step).decode()

    def __repr__(self) -> str:
        return f"<BoundJob {self._step.job}>"


class Job(Generic[P, R]):
    """A function that is registered with `@jobs.job`.

    `dispatch` stores a call for a worker. Calling the job directly runs the function at once, with
    no queue.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        function: Callable[P, R],
        name: str,
        options: Options,
        declared: Declared,
        hooks: HookSet,
    ) -> None:
        update_wrapper(self, function, updated=())
        self.name = name
        self.function = function
        self.before = hooks.before
        self.after = hooks.after
        self._dispatcher = dispatcher
        self._options = options
        self._connection: object = None
        self._arguments = Arguments(function, name)
        self._declared = declared
        self._is_plain = not is_async(function)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    async def dispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """Store a call with these arguments for a worker, and return its id once it is stored.

        Raises:
            DeliveryFailed: The queue stayed down for `dispatch_timeout`.
        """
        return await self.bind(*args, **kwargs).dispatch()

    def dispatch_blocking(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """Like `dispatch`, for blocking code."""
        return self.bind(*args, **kwargs).dispatch_blocking()

    @overload
    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> BoundJob: ...

    @overload
    def bind(self, /) -> BoundJob: ...  # type: ignore[overload-cannot-match]

    def bind(self, /, *args: Any, **kwargs: Any) -> BoundJob:
        """Return the job with these arguments, to dispatch later or to put in a chain or a group.

        In a chain, one required argument may be left out. It gets the previous step's result.
        """
        arguments = self._arguments
        given = arguments.by_name(args, kwargs)
        open_ones = [name for name, value in given.items() if value is PREVIOUS]
        open_ones += [name for name in arguments.required if name not in given]
        if len(open_ones) > 1:
            raise InvalidMessage(f"job {self.name!r}: the arguments {open_ones} are missing")
        stored = {n: arguments.encode(n, value) for n, value in given.items() if n not in open_ones}
        takes = open_ones[0] if open_ones else None
        step = Step(self.name, stored, takes, self._options)
        return BoundJob(self._dispatcher, step, self._connection)

    def options(self, **options: Unpack[DispatchOptions]) -> Self:
        """Return a copy with other options, as in `mail.options(delay=60).dispatch(...)`."""
        twin = copy(self)
        twin._connection = options.pop("connection", self._connection)
        twin._options = self._dispatcher.settings.checked(changed(self._options, options))
        return twin

    def __repr__(self) -> str:
        return f"<Job {self.name}>"
