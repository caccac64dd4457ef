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

#: In `bind`, the place for the result of the chain's previous step.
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
        """Return its id once it is stored. Raises DeliveryFailed if the queue stays down."""
        if self._dispatcher is None:
            return new_id()
        dispatch = self._dispatcher.prepare(self._stages, self._on_failure, transaction_id)
        return await self._dispatcher.send(dispatch, self._connection)

    def dispatch_blocking(self, *, transaction_id: str | None = None) -> str:
        if self._dispatcher is None:
            return new_id()
        dispatch = self._dispatcher.prepare(self._stages, self._on_failure, transaction_id)
        return self._dispatcher.send_blocking(dispatch, self._connection)


class BoundJob(Dispatchable):
    """A value: its arguments were copied when it was bound. It can be dispatched many times."""

    _dispatcher: Dispatcher

    def __init__(self, dispatcher: Dispatcher, step: Step, connection: object = None) -> None:
        super().__init__(dispatcher, [step], connection=connection)
        self._step = step

    def options(self, **options: Unpack[DispatchOptions]) -> "BoundJob":
        connection = options.pop("connection", self._connection)
        new = self._dispatcher.settings.checked(changed(self._step.options, options))
        step = msgspec.structs.replace(self._step, options=new)
        return BoundJob(self._dispatcher, step, connection)

    def to_json(self) -> str:
        """`Jobs.from_json` reads it back."""
        return msgspec.json.encode(self._step).decode()

    def __repr__(self) -> str:
        return f"<BoundJob {self._step.job}>"


class Job(Generic[P, R]):
    """To call it is to call the function itself, here and now."""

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
        """Return the job's id once it is stored."""
        return await self.bind(*args, **kwargs).dispatch()

    def dispatch_blocking(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        return self.bind(*args, **kwargs).dispatch_blocking()

    @overload
    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> BoundJob: ...

    @overload
    def bind(self, /) -> BoundJob: ...  # type: ignore[overload-cannot-match]

    def bind(self, /, *args: Any, **kwargs: Any) -> BoundJob:
        """In a chain, the one required argument that is left out gets the previous result."""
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
        """The same job with other options, as in `mail.options(delay=60).dispatch(...)`."""
        twin = copy(self)
        twin._connection = options.pop("connection", self._connection)
        twin._options = self._dispatcher.settings.checked(changed(self._options, options))
        return twin

    def __repr__(self) -> str:
        return f"<Job {self.name}>"
