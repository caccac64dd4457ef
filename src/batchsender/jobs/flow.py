"""Jobs that wait for other jobs."""

from collections.abc import Sequence

from .._core.errors import ConfigurationError
from .dispatcher import Dispatcher
from .job import BoundJob, Dispatchable


class Chain(Dispatchable):
    """Jobs that run one after another. `chain` makes it."""

    def __repr__(self) -> str:
        return f"<Chain of {len(self._stages)} steps>"


class Group(Dispatchable):
    """Jobs that run side by side. `group` makes it."""

    def __repr__(self) -> str:
        return "<Group>"


def chain(*steps: BoundJob | Group | Chain, on_failure: BoundJob | None = None) -> Chain:
    """Make a chain, in which each step is dispatched when the one before has succeeded.

    `on_failure` is dispatched when a step is set aside. If one of its arguments was left out of
    `bind`, that argument gets the `Failure`.
    """
    parts: list[Dispatchable] = [*steps, *([on_failure] if on_failure else [])]
    if not steps:
        raise ConfigurationError("a chain takes one or more of job.bind(...)")
    dispatcher = _dispatcher_of("chain", parts, Dispatchable)
    if on_failure is not None and not isinstance(on_failure, BoundJob):
        raise ConfigurationError("on_failure must be one job; pass job.bind(...)")
    if any(step._on_failure for step in steps):
        raise ConfigurationError("a chain within a chain cannot have an on_failure; move it out")
    stages = [stage for step in steps for stage in step._stages]
    last_resort = on_failure._step if on_failure else None
    return Chain(dispatcher, stages, last_resort, _connection_of(parts))


def group(*members: BoundJob) -> Group:
    """Make a group of jobs that run side by side.

    In a chain, the next step waits for all of the members, and can take their results. With no
    members, that step follows at once, and the results are `[]`.
    """
    dispatcher = _dispatcher_of("group", members, BoundJob)
    steps = [member._step for member in members]
    return Group(dispatcher, [steps], connection=_connection_of(members))


def _connection_of(parts: Sequence[Dispatchable]) -> object:
    """A connection that any part names serves the whole, since that is dispatched at once."""
    named = [part._connection for part in parts if part._connection is not None]
    if any(each is not named[0] for each in named):
        raise ConfigurationError("a chain or a group is written in one transaction; name only one")
    return named[0] if named else None


def _dispatcher_of(
    what: str, parts: Sequence[Dispatchable], kind: type[Dispatchable]
) -> Dispatcher | None:
    """The one that all the parts share. None if they have no job among them."""
    if not all(isinstance(part, kind) for part in parts):
        raise ConfigurationError(f"a {what} takes each job as job.bind(...); unpack a list with *")
    dispatchers = {part._dispatcher for part in parts} - {None}
    if len(dispatchers) > 1:
        raise ConfigurationError(f"the jobs of a {what} must be registered with the same Jobs")
    return next(iter(dispatchers), None)
