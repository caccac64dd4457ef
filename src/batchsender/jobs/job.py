"""A registered function, and a call of it that has its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

import msgspec

from .._core.errors import InvalidMessage
from .._core.runtime.tasks import as_async
from .arguments import Arguments
from .context import RunningJob
from .options import JobOptions, changed
from .wire import Options, Stage, Step

if TYPE_CHECKING:
    from .registry import Jobs

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

Hook = Callable[[RunningJob], object]

#: In `bind`, the place for the result of the chain's previous step.
PREVIOUS: Any = object()


class Dispatchable:
    def __init__(self, jobs: Jobs, stages: list[Stage], on_failure: Step | None = None) -> None:
        self._jobs, self._stages, self._on_failure = jobs, stages, on_failure

    async def dispatch(self, *, transaction_id: str | None = None) -> str:
        """Return its id once it is stored. Raises DeliveryFailed if the queue stays down."""
        dispatcher = self._jobs._dispatcher
        return await dispatcher.send(
            dispatcher.begin(self._stages, self._on_failure, transaction_id)
        )

    def dispatch_blocking(self, *, transaction_id: str | None = None) -> str:
        dispatcher = self._jobs._dispatcher
        outgoing = dispatcher.begin(self._stages, self._on_failure, transaction_id)
        return dispatcher.send_blocking(outgoing)


class BoundJob(Dispatchable):
    """A value: its arguments were copied when it was bound. It can be dispatched many times."""

    def __init__(self, jobs: Jobs, step: Step) -> None:
        super().__init__(jobs, [step])
        self._step = step

    def options(self, **options: Unpack[JobOptions]) -> BoundJob:
        new = self._jobs._checked(changed(self._step.options, options))
        return BoundJob(self._jobs, msgspec.structs.replace(self._step, options=new))

    def to_json(self) -> str:
        """`Jobs.from_json` reads it back."""
        return msgspec.json.encode(self._step).decode()

    def __repr__(self) -> str:
        return f"<BoundJob {self._step.job}>"


class Job(Generic[P, R]):
    """To call it is to call the function itself, here and now."""

    def __init__(
        self,
        jobs: Jobs,
        function: Callable[P, R],
        name: str,
        options: Options,
        before: Sequence[Hook],
        after: Sequence[Hook],
    ) -> None:
        update_wrapper(self, function, updated=())
        self.name, self.function = name, function
        self.before, self.after = list(before), list(after)
        self._jobs, self._options = jobs, options
        self._arguments, self._run = Arguments(function, name), as_async(function)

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
        return BoundJob(self._jobs, Step(self.name, stored, takes, self._options))

    def options(self, **options: Unpack[JobOptions]) -> Self:
        """The same job with other options, as in `mail.options(delay=60).dispatch(...)`."""
        twin = copy(self)
        twin._options = self._jobs._checked(changed(self._options, options))
        return twin

    def __repr__(self) -> str:
        return f"<Job {self.name}>"
